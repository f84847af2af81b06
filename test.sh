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

install_build_packages
install_packages dpkg-dev file libgmock-dev libgtest-dev librapidcheck-dev python3-venv
if ! cmp --silent tests/requirements.txt .venv/requirements.txt; then
  python3 -m venv .venv
  .venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
  cp tests/requirements.txt .venv
fi
build -DOUTRIDER_TESTS=ON "-DOUTRIDER_TEST_ARGUMENTS=$*"

status=0
ctest --test-dir build --output-on-failure --no-tests=error --timeout 600 || status=1
.venv/bin/pytest "$@" || status=1
exit $status
