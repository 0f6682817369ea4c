#!/usr/bin/env bash
# Runs the command line with the given arguments, or the quick start without any.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install
[ $# -gt 0 ] || set -- --config=quickstart --workdir=runs/quickstart
exec "$python" -m phantom_jax.main "$@"
