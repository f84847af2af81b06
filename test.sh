#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the C++ and Python tests.
# With --require-gpu, a test that finds no GPU fails where it would skip.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "$0")/tools/setup.sh"
cd "$root"
if [[ $* != "" && $* != --require-gpu ]]; then
  echo "usage: ./test.sh [--require-gpu]" >&2
  exit 2
fi

build_tests "$*"

status=0
ctest --test-dir build --output-on-failure --no-tests=error --timeout 600 || status=1
.venv/bin/pytest "$@" || status=1
exit $status
