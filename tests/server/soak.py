#!/usr/bin/env python3
"""Starts a server and keeps it busy with good clients, ones that hang up or stop reading, and bad or awkward requests.

    tests/server/soak.py --seconds 600 -- build/outrider serve MODEL --port 0

It fails on a 5xx, on text that differs from the same request's when alone and without speculation, on memory that
grows, on a request left running, on a sanitizer's report, or if the server does not then exit cleanly. Standard library
only.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import awkward_requests
import wire

ROUTES = [*wire.CHAT_ROUTES, wire.COMPLETIONS]
BAD_BODIES = [b"", b'{"messages": [', b"[" * 5000, b"\xff\xfe{", b'{"messages": 1, "input": 1, "prompt": [-1]}']
TEXT_KEYS = ("reasoning_content", "content", "thinking", "text")
AWKWARD_SHARE = 0.2
SHORTEST_MEMORY_RUN = 60  # seconds; before that, caches are still filling


@dataclass
class Case:
    route: str
    body: dict[str, Any]
    text: str | None = None  # None for an awkward request, which may be answered or refused


def strings(holder: dict[str, Any]) -> str:
    return "".join(holder.get(key) or "" for key in TEXT_KEYS)


def plain_text(route: str, reply: Any) -> str:
    if route == wire.RESPONSES:
        return "".join(strings(part) for item in reply["output"] for part in item["content"])
    if route == wire.MESSAGES:
        return "".join(map(strings, reply["content"]))
    return strings(reply["choices"][0].get("message", reply["choices"][0]))


def streamed_text(route: str, events: list[Any]) -> str:
    if route in (wire.RESPONSES, wire.MESSAGES):
        deltas = [event["delta"] for event in events if "delta" in event]
        return "".join(delta if isinstance(delta, str) else strings(delta) for delta in deltas)
    return "".join(strings(event["choices"][0].get("delta", event["choices"][0])) for event in events)


def make_cases(url: str, count: int, tokens: int) -> list[Case]:
    rng, cases = random.Random(0), []
    for i in range(count):
        route = ROUTES[i % len(ROUTES)]
        code = "".join(f"    total += x * {rng.randrange(99)}\n" for _ in range(rng.randrange(1, 12)))
        body = wire.question(route, f"Rename x to item in this code:\n\n```python\ndef f{i}(x):\n{code}```")
        body |= {"max_tokens": tokens, "max_output_tokens": tokens, "seed": i, "temperature": rng.choice([0, 0.8])}
        alone = wire.fetch(url, route, {**body, "speculation": "never"})
        assert alone.status == 200, alone.text
        cases.append(Case(route, body, plain_text(route, alone.json)))
    assert any(case.text for case in cases), "the model wrote nothing to compare"
    return cases


def make_awkward_cases(url: str) -> list[Case]:
    cases = [Case(route, body) for route, body in awkward_requests.requests()]
    for case in cases:
        alone = wire.fetch(url, case.route, case.body)
        assert alone.status in (200, 400), alone.text
    return cases


def judge(case: Case, reply: wire.Reply, streamed: bool) -> str:
    if reply.status == 429:
        return "queue full"
    if case.text is None and reply.status in (200, 400):
        return "awkward request settled"
    if reply.status != 200:
        return f"FAULT: status {reply.status}: {reply.text[:200]}"
    text = streamed_text(case.route, reply.events) if streamed else plain_text(case.route, reply.json)
    return "right text" if text == case.text else f"FAULT: {case.route} gave {text!r} for {case.text!r}"


def abandon_a_schema(url: str, rng: random.Random) -> str:
    body = awkward_requests.held_to(awkward_requests.slow_schema(rng.getrandbits(32)))
    with wire.begin(url, wire.CHAT, body):
        time.sleep(rng.uniform(0, 0.3))
    return "hung up on a slow schema"


def upload_in_vain(url: str, rng: random.Random) -> str:
    path, headers, status = rng.choice([("/nowhere", {}, 404), (wire.CHAT, {"Host": "rebound.example"}, 403)])
    got = wire.fetch(url, path, bytes(4 << 20), headers).status
    return "refused unread" if got == status else f"FAULT: an upload to {path} got status {got}"


def act(url: str, case: Case, rng: random.Random) -> str:
    """Behaves as one client, and says what came of it."""
    streamed, kind = rng.random() < 0.7, rng.random()
    body = {**case.body, "stream": streamed, "speculation": rng.choice(["auto", "always", "never"])}
    if kind < 0.02:
        return abandon_a_schema(url, rng)
    if kind < 0.04:
        return upload_in_vain(url, rng)
    if kind < 0.1:
        status = wire.fetch(url, case.route, rng.choice(BAD_BODIES)).status
        return "refused" if status == 400 else f"FAULT: a bad request got status {status}"
    request = wire.raw_post(case.route, body)
    with wire.connect(url) as connection:
        connection.settimeout(600)
        if kind < 0.15:
            connection.sendall(request[: rng.randrange(len(request))])
            return "hung up while sending"
        connection.sendall(request)
        if kind < 0.3:
            time.sleep(rng.expovariate(10))
            return "hung up while waiting"
        if kind < 0.4:
            time.sleep(rng.uniform(0, 2))  # a stalled reader
        return judge(case, wire.read_reply(connection), streamed)


def run_client(url: str, cases: list[Case], awkward: list[Case], seed: int, deadline: float) -> Counter[str]:
    rng = random.Random(seed)
    outcomes: Counter[str] = Counter()
    while time.monotonic() < deadline:
        outcomes[act(url, rng.choice(awkward if rng.random() < AWKWARD_SHARE else cases), rng)] += 1
    return outcomes


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def soak(url: str, pid: int, args: argparse.Namespace) -> Counter[str]:
    cases, awkward = make_cases(url, args.cases, args.tokens), make_awkward_cases(url)
    deadline, memory = time.monotonic() + args.seconds, []
    with ThreadPoolExecutor(args.clients) as pool:
        clients = [pool.submit(run_client, url, cases, awkward, seed, deadline) for seed in range(args.clients)]
        while time.monotonic() < deadline:
            memory.append(resident_mib(pid))
            time.sleep(min(1, args.seconds / 12))
    outcomes = sum((client.result() for client in clients), Counter[str]())
    peaks = [max(memory[i * len(memory) // 3 : (i + 1) * len(memory) // 3], default=0) for i in range(3)]
    print("peak resident MiB in each third:", ", ".join(f"{peak:.0f}" for peak in peaks))
    if args.seconds < SHORTEST_MEMORY_RUN:
        print(f"memory is not judged in a run of under {SHORTEST_MEMORY_RUN} s")
    elif peaks[2] > peaks[1] + args.memory_slack_mb:
        outcomes["FAULT: memory grew in the last third"] += 1
    wire.wait_for(lambda: not any(wire.metrics(url)[f"outrider_requests_{state}"] for state in ("running", "waiting")))
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cases", type=int, default=32, help="different requests")
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--memory-slack-mb", type=float, default=16, help="growth allowed over the middle third")
    parser.add_argument("command", nargs="+", help="a server that prints its loopback URL")
    args = parser.parse_args()

    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(args.command, stdout=file, stderr=file) as server:
        log, passed = Path(file.name), False
        try:
            found = wire.wait_for(
                lambda: re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log.read_text()) or server.poll() is not None, 600
            )
            assert server.poll() is None, "the server did not start"
            outcomes = soak(found.group(), server.pid, args)
            server.terminate()
            if status := server.wait(timeout=60):
                outcomes[f"FAULT: the server exited with status {status}"] += 1
            if "Sanitizer" in log.read_text(errors="replace"):
                outcomes["FAULT: a sanitizer reported an error"] += 1
            for outcome, count in outcomes.most_common():
                print(f"{count:8} {outcome}")
            passed = outcomes["right text"] > 0 and not any(outcome.startswith("FAULT") for outcome in outcomes)
        finally:
            server.kill()
            if not passed:
                print(log.read_text(errors="replace")[-8000:], file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
