#!/usr/bin/env python3
"""Compare the planner with fixed draft depths on a make_model.py model.

Starts a server for each arm in turn, measures it as load.py does, and prints a Markdown table of the planner's tok/s
and its ratio to the best other arm. Fails if any arm gives another text.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator

import load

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


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """The port of a server that lasts as long as the context."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            said = ""
            for line in server.stdout or ():
                said += line
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    # A full pipe would stop the server.
                    threading.Thread(target=list, args=(server.stdout,), daemon=True).start()
                    yield int(address[1])
                    return
            sys.exit(said)
        finally:
            server.terminate()


def measure(port: int, case: Case, tokens: int, repeat: int, texts: dict[tuple[int, ...], str]) -> float:
    rates = []
    for run in range(repeat):
        prompts = load.prompts_of(*case, PROMPT_TOKENS, run)
        results = load.complete_together(port, prompts, tokens)
        for ids, (text, _) in zip(prompts, results, strict=True):
            if not texts.setdefault(tuple(ids), text).startswith(text):
                sys.exit(f"the text differs on {case[0]} at {case[1]} requests")
        rates.append(load.decode_rate(results))
    return statistics.mean(rates)


def print_table(speeds: dict[Case, dict[str, float]], workloads: list[str], widths: list[int]) -> None:
    def cell(arms: dict[str, float]) -> str:
        best = max(speed for arm, speed in arms.items() if arm != "auto")
        return f"{arms['auto']:,.0f} ({arms['auto'] / best:.2f})"

    print("| requests |", " | ".join(map(str, widths)), "|")
    print("| --- " * (len(widths) + 1) + "|")
    for workload in workloads:
        print(f"| `{workload}` |", " | ".join(cell(speeds[workload, width]) for width in widths), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--outrider", default="build/outrider", help="the program")
    parser.add_argument("--arms", choices=list(ARMS)[1:], nargs="+", default=list(ARMS)[1:], help="besides auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--workload", choices=load.PARITY, nargs="+", default=list(load.PARITY))
    parser.add_argument("--tokens", type=int, default=256, help="of a request; off makes a quarter as many")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()

    speeds: dict[Case, dict[str, float]] = {(w, width): {} for w in args.workload for width in args.concurrency}
    texts: dict[tuple[int, ...], str] = {}
    limits = ["--ctx", str(2 * (PROMPT_TOKENS + args.tokens)), "--max-requests", str(max(args.concurrency))]
    for arm in ["auto", *args.arms]:
        with serving([args.outrider, "serve", args.model, "--port", "0", *limits, *ARMS[arm]]) as port:
            load.complete(port, load.prompt(-1, 16, 0), 32)
            for case, arms in speeds.items():
                arms[arm] = measure(port, case, args.tokens // (4 if arm == "off" else 1), args.repeat, texts)
                print(f"{arm:6} {case[0]:5} C={case[1]:<2} {arms[arm]:7.0f} tok/s", file=sys.stderr, flush=True)
    print_table(speeds, args.workload, args.concurrency)


if __name__ == "__main__":
    main()
