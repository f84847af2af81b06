#!/usr/bin/env bash
# Runs a command with at most GIB of host memory and no swap, in a control group. It needs root.
# MODEL is first dropped from the file cache, whose pages would otherwise count against whoever read them first.
set -euo pipefail
[[ $# -ge 3 ]] || { echo "usage: $0 GIB MODEL COMMAND..." >&2; exit 2; }
bytes=$(($1 << 30))
find "$2" -type f -exec sync {} + -exec dd if={} iflag=nocache count=0 status=none \;
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
  group=/sys/fs/cgroup/outrider-$1GiB limit=memory.max swap=(memory.swap.max 0)
  echo +memory > /sys/fs/cgroup/cgroup.subtree_control
else
  group=/sys/fs/cgroup/memory/outrider-$1GiB limit=memory.limit_in_bytes swap=(memory.swappiness 0)
fi
mkdir -p "$group"
echo "$bytes" > "$group/$limit"
[[ ! -e $group/${swap[0]} ]] || echo "${swap[1]}" > "$group/${swap[0]}"
echo $$ > "$group/cgroup.procs"
exec "${@:3}"
