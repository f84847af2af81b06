#!/usr/bin/env python3
"""Compile the decoding kernels for GeForce cards, and fail if one spills more registers than its budget allows.

No such card runs the tests, and a spill in these kernels' main loops costs speed that nothing else would show.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
FILES = ["experts/down.cu", "experts/gate_up.cu", "matmul/small_m.cu"]
# The bytes of spill stores in one kernel. On sm_120 the half-occupancy kernels have 64 registers, as on Hopper.
BUDGETS = {86: 0, 120: 0}
REPORT = re.compile(r"Function properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill stores")


def spills(nvcc: str, file: str, architecture: int) -> dict[str, int]:
    flags = f"-std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr --fmad=false -arch=sm_{architecture} -cubin -Xptxas -v"
    command = [nvcc, *flags.split(), f"-I{SOURCE}", "-o", os.devnull, str(SOURCE / "ops/cuda" / file)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = {name: int(stored) for name, stored in REPORT.findall(done.stderr)}
    if done.returncode or not found:
        sys.exit(f"{file} gave no report for sm_{architecture}:\n{done.stderr}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvcc", default="nvcc")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    cases = [(file, architecture) for architecture in BUDGETS for file in FILES]
    within = True
    with ThreadPoolExecutor(args.jobs) as pool:
        for (file, architecture), found in zip(
            cases, pool.map(lambda case: spills(args.nvcc, *case), cases), strict=True
        ):
            print(f"sm_{architecture} {file}: {sorted(found.values())} bytes spilled")
            for name, stored in found.items():
                if stored > BUDGETS[architecture]:
                    print(f"  {name} spills {stored} bytes, over the budget of {BUDGETS[architecture]}")
                    within = False
    sys.exit(0 if within else 1)


if __name__ == "__main__":
    main()
