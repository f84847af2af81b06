#!/usr/bin/env python3
"""Compare the planner with fixed draft depths on a make_model.py model.

Starts a server for each arm in turn, measures it as load.py does, and prints a Markdown table of the planner's tok/s
and its ratio to the best other arm. Fails if any arm gives another text.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import load
from serving import serving

ARMS = {
    "auto": [],
    "off": ["--spec", "off"],
    "1": ["--draft-tokens", "1"],
    "3": ["--draft-tokens", "3"],
    "7": ["--draft-tokens", "7"],
    "ladder": ["--draft-ladder", "1:7,4:3,8:3,16:1,32:1"],
}
PROMPT_TOKENS = 128

Case = tuple[str, int]  # workload and requests


def measure(port: int, case: Case, tokens: int, repeat: int, texts: dict[tuple[int, ...], str]) -> float:
    rates = []
    for run in range(repeat):
        prompts = load.prompts_of(*case, PROMPT_TOKENS, run)
        results = load.complete_together(port, prompts, tokens)
        for ids, (text, _) in zip(prompts, results, strict=True):
            if not texts.setdefault(tuple(ids), text).startswith(text):
                raise RuntimeError(f"the text differs on {case[0]} at {case[1]} requests")
        rates.append(load.decode_rate(results))
    return statistics.mean(rates)


def compare(
    outrider: Path, model: list[str], cases: list[Case], tokens: int, arms: Sequence[str] = tuple(ARMS), repeat: int = 1
) -> dict[Case, dict[str, float]]:
    """The tok/s of each arm in each case. `model` is its path, and any flags."""
    speeds: dict[Case, dict[str, float]] = {case: {} for case in cases}
    texts: dict[tuple[int, ...], str] = {}
    limits = ["--ctx", str(2 * (PROMPT_TOKENS + tokens)), "--max-requests", str(max(width for _, width in cases))]
    for arm in arms:
        with serving(outrider, [*model, *limits, *ARMS[arm]]) as port:
            load.complete(port, load.prompt(-1, 16, 0), 32)
            for case, row in speeds.items():
                row[arm] = measure(port, case, tokens // (4 if arm == "off" else 1), repeat, texts)
                print(f"{arm:6} {case[0]:5} C={case[1]:<2} {row[arm]:7.0f} tok/s", file=sys.stderr, flush=True)
    return speeds


def ratio(arms: dict[str, float]) -> float:
    return arms["auto"] / max(speed for arm, speed in arms.items() if arm != "auto")


def print_table(speeds: dict[Case, dict[str, float]], workloads: list[str], widths: list[int]) -> None:
    def cell(arms: dict[str, float]) -> str:
        return f"{arms['auto']:,.0f} ({ratio(arms):.2f})"

    print("| requests |", " | ".join(map(str, widths)), "|")
    print("| --- " * (len(widths) + 1) + "|")
    for workload in workloads:
        print(f"| `{workload}` |", " | ".join(cell(speeds[workload, width]) for width in widths), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--outrider", type=Path, default="build/outrider", help="the program")
    parser.add_argument("--arms", choices=list(ARMS)[1:], nargs="+", default=list(ARMS)[1:], help="besides auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--workload", choices=load.PARITY, nargs="+", default=list(load.PARITY))
    parser.add_argument("--tokens", type=int, default=256, help="of a request; off makes a quarter as many")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()

    cases = [(workload, width) for workload in args.workload for width in args.concurrency]
    speeds = compare(args.outrider, [args.model], cases, args.tokens, ["auto", *args.arms], args.repeat)
    print_table(speeds, args.workload, args.concurrency)


if __name__ == "__main__":
    main()
