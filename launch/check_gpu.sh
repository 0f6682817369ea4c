#!/usr/bin/env bash
# Checks a GPU machine: gradients against the CPU, bfloat16 against float32, resuming, and then the
# speed tables. After installing, it stops at ten minutes. With --tiny it runs without a GPU.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install peers
cd "$root"
if [ "${1:-}" != --tiny ]; then
  "$python" -c 'import jax, sys; sys.exit("JAX sees no GPU." if jax.default_backend() != "gpu" else 0)'
fi

SECONDS=0
timeout 600 "$python" -m benchmarks.check_device "$@"
timeout --signal=INT $((601 - SECONDS)) "$python" -m benchmarks.speed "$@" || {
  [ $? -eq 124 ] || exit 1
  echo "Timed out after ten minutes. For the other tables, run: $python -m benchmarks.speed TABLE..."
}
