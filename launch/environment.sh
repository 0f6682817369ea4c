# Sourced by the other scripts: creates .venv on first use, and again when setup.cfg has changed.
# PYTHON names the interpreter to build it from.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"

# install [EXTRA]: installs the package, with CUDA wheels where there is an NVIDIA GPU.
install() {
  local extras=${1:-}
  if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then extras="cuda${extras:+,$extras}"; fi
  local stamp="$root/.venv/installed-$extras"
  if cmp -s "$root/setup.cfg" "$stamp"; then return; fi
  echo "Installing phantom_jax into $root/.venv ..." >&2
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  "$python" -m pip install --quiet --no-compile --editable "$root${extras:+[$extras]}" >&2
  # Unlike pip, this uses every core and skips the libraries' tests. Some files are never valid.
  "$python" -m compileall -qq -j 0 -x '/tests?/|_test\.py' "$root/.venv/lib" "$root/phantom_jax" || true
  cp "$root/setup.cfg" "$stamp"
}
