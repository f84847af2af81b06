#!/usr/bin/env bash
# Checks the direction of includes, format, lint and types: tools/lint.sh [FILE...], by default every tracked file.
# clang-tidy reads the compile commands in build/, and sees a header through the sources that include it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if (($#)); then
  mapfile -t files < <(realpath -e --relative-to="$root" "$@")
  ((${#files[@]} == $#))
else
  mapfile -t files < <(git -C "$root" ls-files)
fi
cd "$root"
PATH=$root/.venv/bin:$PATH
status=0

matching() { printf '%s\n' "${files[@]}" | grep -E "$1" || true; }
# Runs a command on the files named on standard input, if there are any.
check() { xargs --no-run-if-empty --delimiter='\n' "$@" || status=1; }

tools/check_includes.py || status=1
check clang-format-22 --dry-run --Werror < <(matching '\.(h|cpp|cu|cuh)$')
check ruff format --check --quiet < <(matching '\.py$')
check ruff check --quiet < <(matching '\.py$')
check -n 1 mypy --no-error-summary < <(matching '\.py$' | grep -vE '(^|/)(test_[^/]*|conftest)\.py$')
check shellcheck --external-sources < <(matching '\.sh$|^\.ci/')

# clang cannot read GCC's precompiled headers. Without them it also finds a missing include.
commands=$(mktemp -d)
trap 'rm -r "$commands"' EXIT
sed -E 's/ -include [^ ]*cmake_pch\.hxx//' build/compile_commands.json >"$commands/compile_commands.json"
check -P "$(nproc)" -n 1 clang-tidy-22 --quiet -p "$commands" --extra-arg=-Wno-unknown-warning-option \
  < <(matching '\.cpp$')

# clang cannot read nvcc's command lines, so CUDA files get flags of their own.
if nvcc=$(command -v nvcc); then
  toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
  cuda_flags=(-xcuda --cuda-host-only "--cuda-path=$toolkit" -Wno-unknown-cuda-version -std=c++20
    "-I$root/src" "-I$root/tests" "-isystem$toolkit/include/cccl")
  check -P "$(nproc)" -I FILE clang-tidy-22 --quiet FILE -- "${cuda_flags[@]}" < <(matching '\.cu$')
else
  echo "lint: skipped clang-tidy on CUDA files, since there is no nvcc"
fi
exit $status
