#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install test
cd "$root"
exec "$python" -m pytest --numprocesses=2 --dist=loadfile "$@"
