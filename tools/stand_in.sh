#!/usr/bin/env bash
# Runs the GPU tests on a Hopper card as if it were another; docs/architecture/testing.md says what that proves.
#
#   tools/stand_in.sh [--jobs N] [--no-build] [CARD...]
#
# The cards are those of tests/cards.h. Each architecture is built in a folder of its own, such as build-80-virtual.
# --jobs runs each program as N processes at once, and --no-build takes the programs that are in those folders.
set -euo pipefail
# shellcheck source=tools/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

jobs=1 builds=true cards=()
while (($#)); do
  case $1 in
    --jobs) jobs=${2:?--jobs needs a number} && shift ;;
    --no-build) builds=false ;;
    *) grep -qF "{\"$1\"," tests/cards.h || { echo "$1 is no card of tests/cards.h" >&2 && exit 2; } && cards+=("$1") ;;
  esac
  shift
done
((${#cards[@]})) || cards=(rtx3060 rtx4060ti-wsl2 rtx5090)
programs=(ops_tests model_tests bits_tests engine_tests)
# This test measures the card's free memory, which other processes would move.
alone='*WhereverTheTowerLives*cuda'

# run_tests FOLDER CARD PROGRAM SHARDS FILTER prints a line for each process, and what failed.
run_tests() {
  local shard log processes=() status=0
  for ((shard = 0; shard < $4; shard++)); do
    log=$(mktemp "$1/$2-$3-XXXX.log")
    {
      GTEST_TOTAL_SHARDS=$4 GTEST_SHARD_INDEX=$shard "$1/$3" --require-gpu --as-card "$2" --gtest_filter="$5" >"$log" 2>&1 ||
        { echo "$2 $3 FAILED; see $log" && grep -m 20 '^\[  FAILED  \]' "$log" && false; } &&
        echo "$2 $3: $(grep -c '^\[       OK \]' "$log") passed, $(grep -c '^\[  SKIPPED \].*ms)' "$log") skipped"
    } &
    processes+=($!)
  done
  for shard in "${processes[@]}"; do wait "$shard" || status=1; done
  return $status
}

status=0
for card in "${cards[@]}"; do
  # The driver compiles the PTX of sm_80 for Hopper, and sm_90 without its `a` has just the instructions of sm_120.
  if [[ $card == rtx5* ]]; then architecture=90-real; else architecture=80-virtual; fi
  folder=build-$architecture
  if $builds; then
    configure "$folder" -DOUTRIDER_CUDA=ON "-DCMAKE_CUDA_COMPILER=$(choose_compiler "")" \
      "-DOUTRIDER_CUDA_ARCHITECTURES=$architecture"
    cmake --build "$folder" --parallel "$(nproc)" --target "${programs[@]}"
  fi
  for program in "${programs[@]}"; do
    run_tests "$folder" "$card" "$program" "$jobs" "*cuda*:*Gpu*-*cuda_portable*:$alone" || status=1
  done
  run_tests "$folder" "$card" engine_tests 1 "$alone" || status=1
done
exit $status
