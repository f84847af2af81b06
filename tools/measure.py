#!/usr/bin/env python3
"""Measure the manual's figures of speed, store them in docs/figures.json, and rewrite the tables from that.

A figure is named SERVER/CASE, such as "35b off/agents:8". Each server is started once for all its cases, in the order
in which the groups first name it. Every figure is stored as soon as it is known, and the others keep their old values.
The exit status is 1 if a case failed, or if speculation or memory settings changed a text.
"""

import argparse
import dataclasses
import datetime
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare_arms
import figures
import load
import tables
import traffic
from figures import Figure
from serving import serving

# name: (the tool that makes it, its arguments, those that stand in for them in a rehearsal)
MODELS = {
    "35b": ("make_model.py", "35b-a3b", "tiny-moe"),
    "27b": ("make_model.py", "27b", "tiny-dense"),
    "27b-nvfp4": ("make_nvfp4.py", "27b", "tiny-dense"),
    "35b-q8": ("make_model.py", "35b-a3b", "tiny-moe"),
    "flash": ("make_qwen4.py", "fp4-local", "fp4-local --shape tiny"),
    "flash-3bit": ("make_qwen4.py", "gguf", "gguf --shape tiny"),
    "0.8b": ("make_model.py", "0.8b", "tiny-dense"),
    "small-moe": ("make_model.py", "small-moe", "tiny-moe"),
}
ENDINGS = {"make_model.py": ".gguf", "make_nvfp4.py": "-nvfp4", "make_qwen4.py": "-flash"}
# A server's name is that of a model and of any settings. Each word adds these flags.
FLAGS = {
    "35b-q8": ["--kv-type", "q8_0"],  # a model of its own, since it may give another text
    "off": compare_arms.ARMS["off"],
    "ladder": compare_arms.ARMS["ladder"],
    **{f"{size}GiB": ["--gpu-memory", size, "--threads", "8"] for size in ("10", "11.5", "15.5", "23")},
    "small-host": ["--gpu-memory", "15.5", "--pinned-memory", "1", "--threads", "8"],  # and SMALL_HOST_GIB
    "mapped": ["--expert-host-mb", "0"],
    "small-cache": ["--ctx", "65536", "--cache-tokens", "131072"],
    "cpu": ["--threads", "2", "--ctx", "2048"],
}
REHEARSAL_SHRINK = 256
SMALL_HOST_GIB = 16


def rows(server: str, *cases: str) -> list[str]:
    return [f"{server}/{case}" for case in cases]


GROUPS = {
    "jobs": rows("35b", *tables.JOBS),
    "decoding": rows("35b", "code 1", "prose 1", "mixed 4", "mixed 8", "mixed 16") + rows("27b", "code 1", "prose 1"),
    # "after" comes second, since it resends the prompt of "prefill" and so need not wait for it.
    "prompts": rows("35b off", "code 1", "prefill 4096", "prefill 32768", "after 32768")
    + rows("35b off", "prefill 131072", "after 131072")
    + rows("27b off", "prefill 4096", "code 1"),
    "jobs-27b": rows("27b", tables.LONG_JOB),
    "jobs-off": rows("35b off", *tables.JOBS) + rows("27b off", tables.LONG_JOB),
    "jobs-ladder": rows("35b ladder", *tables.JOBS) + rows("27b ladder", tables.LONG_JOB),
    "images": rows("35b images", "screenshot"),
    "resume": rows("35b resume", "100000"),
    "small-cache": rows("35b small-cache", "agents:8"),
    "offload": rows("35b 10GiB off", "prefill 4096", "code 1") + rows("35b 10GiB", "code 1", "prose 1"),
    "sharing": [name for server in ("35b", "35b 10GiB") for name in rows(server, "agents:1", tables.CONVERSATION)]
    + rows("35b 23GiB", "code 1", tables.CONVERSATION),
    "small-host": rows("35b", "code 1")
    + rows("35b small-host", "code 1", "prefill 4096")
    + rows("35b small-host mapped", "code 1"),
    "streaming": list(tables.STREAMING),
    "flash": list(tables.FLASH),
    "flash-depths": [f"flash depths/{workload} {width}" for workload in load.PARITY for width in tables.FLASH_WIDTHS],
    "types": rows("35b-q8 off", "after 32768") + rows("27b-nvfp4 off", "code 1"),
    "depths": [
        f"{model} depths/{workload} {width}"
        for model in ("35b", "27b")
        for workload in load.PARITY
        for width in tables.WIDTHS
    ],
    "cpu": [
        name
        for model in ("0.8b", "small-moe")
        for name in rows(f"{model} cpu off", "prefill 512", "code 1") + rows(f"{model} cpu", "code 1")
    ],
}


def model_path(args: argparse.Namespace, server: str) -> tuple[Path, list[str]]:
    """Where the server's model is kept, and the command that makes it."""
    tool, shape, small = MODELS[server.split()[0]]
    words = (small if args.rehearse else shape).split()
    name = "-".join(word for word in words if not word.startswith("-")) + ENDINGS[tool]
    return args.models / name, [sys.executable, str(Path(__file__).with_name(tool)), *words]


def make_models(args: argparse.Namespace, servers: list[str]) -> None:
    def make(path: Path, command: list[str]) -> None:
        partial = path.with_name(path.name + ".partial")
        subprocess.run([*command, partial], check=True)
        partial.rename(path)

    args.models.mkdir(parents=True, exist_ok=True)
    missing = dict(model_path(args, server) for server in servers if not model_path(args, server)[0].exists())
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, missing, missing.values()))


def on_cpu(args: argparse.Namespace, server: str) -> bool:
    return args.rehearse or "cpu" in server.split()


def card(cpu: bool) -> str:
    if cpu:
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()[0]


def server_arguments(args: argparse.Namespace, server: str) -> list[str]:
    flags = [flag for word in server.split() for flag in FLAGS.get(word, [])]
    device = ["--device", "cpu" if on_cpu(args, server) else "cuda"]
    if args.rehearse:
        # Sizes of memory mean nothing at this scale.
        kept = [word for word in server.split() if word in ("35b-q8", "off", "ladder")]
        flags = ["--ctx", "2048", "--threads", "1", *(flag for word in kept for flag in FLAGS[word])]
    return [str(model_path(args, server)[0]), *device, *flags]


def speed(rates: list[float]) -> Figure:
    return {"tok_s": round(statistics.median(rates), 1), "runs": [round(rate, 1) for rate in rates]}


def measure_conversation(port: int, length: int, reply: int) -> Figure:
    """Two turns that end at `length` tokens. The speed is that of the second reply."""
    ids = load.prompt(-length, length - 3 * reply, 0)
    start = time.monotonic()
    first = load.complete(port, ids, reply)
    ids += [int(word[1:]) for word in first[0].split()] + load.prompt(length, reply, 0)
    second = load.complete(port, ids, reply)
    digest = hashlib.sha256((first[0] + second[0]).encode()).hexdigest()[:8]
    return speed([load.decode_rate([second])]) | {"seconds": round(time.monotonic() - start, 1), "digest": digest}


def measure_case(port: int, case: str, cpu: bool, shrink: int) -> Figure:
    if ":" in case:
        job = traffic.measure(traffic.Settings(port=port, shrink=shrink), case)
        return dataclasses.asdict(job)
    kind, size = case.split()[0], int(case.split()[1])
    if kind == "conversation":
        return measure_conversation(port, size // shrink, 4 if shrink > 1 else 256)
    if kind in ("prefill", "after"):
        # Each length has prompts of its own, so that none begins with a cached one.
        prompts = [load.prompt(-size - run, size // shrink, 0) for run in range(1 if size > 32768 else 3)]
        if kind == "prefill":
            return speed([load.prefill_rate(port, ids) for ids in prompts])
        return speed([load.decode_rate([load.complete(port, ids, 32 if cpu else 256)]) for ids in prompts])
    length, tokens = (8, 32) if shrink > 1 else (32, 128) if cpu else (128, 512)
    runs = [load.complete_together(port, load.prompts_of(kind, size, length, run), tokens) for run in range(3)]
    digest = hashlib.sha256("".join(text for run in runs for text, _ in run).encode()).hexdigest()[:8]
    return speed([load.decode_rate(run) for run in runs]) | {"digest": digest}


def time_screenshot(args: argparse.Namespace, arguments: list[str]) -> Figure:
    model, *flags = arguments
    tool = Path(__file__).with_name("time_images.py")
    lines = subprocess.check_output([sys.executable, tool, args.outrider, model, "--", *flags], text=True).splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def time_resume(args: argparse.Namespace, arguments: list[str], length: int) -> Figure:
    """The seconds of a prompt and 16 tokens of reply, when it is new and after a restart."""
    figure, texts = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("anew_seconds", "resumed_seconds"):
            os.sync()
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                with file.open("rb") as block:
                    os.posix_fadvise(block.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with serving(args.outrider, [*arguments, "--cache-dir", folder], args.log) as port:
                start = time.monotonic()
                texts.add(load.complete(port, load.prompt(-length, length, 0), 16)[0])
                figure[name] = round(time.monotonic() - start, 2)
    if len(texts) > 1:
        raise RuntimeError("the resumed conversation gave another text")
    return figure


def measure_server(args: argparse.Namespace, server: str, cases: list[str]) -> Iterator[tuple[str, Figure]]:
    shrink = REHEARSAL_SHRINK if args.rehearse else 1
    arguments = server_arguments(args, server)
    if "depths" in server:
        pairs = [(workload, int(width)) for workload, width in map(str.split, cases)]
        if args.rehearse:
            arguments = arguments[:3]
        names = ("auto", "7", "ladder") if server.startswith("flash") else tuple(compare_arms.ARMS)
        speeds = compare_arms.compare(args.outrider, arguments, pairs, 64 if args.rehearse else 256, names)
        for case, arms in zip(cases, speeds.values(), strict=True):
            yield case, {"tok_s": round(arms["auto"], 1), "ratio": round(compare_arms.ratio(arms), 2)}
        return
    if "resume" in server:
        yield cases[0], time_resume(args, arguments, int(cases[0]) // shrink)
        return
    if "images" in server:
        if not args.rehearse:  # the tiny vocabularies have no tokens for images
            yield cases[0], time_screenshot(args, arguments)
        return
    limit = [str(Path(__file__).with_name("with_memory.sh")), str(SMALL_HOST_GIB), arguments[0]]
    with serving(
        args.outrider, arguments, args.log, limit if "small-host" in server and not args.rehearse else []
    ) as port:
        load.complete(port, load.prompt(-1, 16, 0), 32)
        traffic.warm_up(traffic.Settings(port=port, shrink=shrink))
        for case in cases:
            yield case, measure_case(port, case, on_cpu(args, server), shrink)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"all by default: {', '.join(GROUPS)}")
    parser.add_argument("--models", type=Path, required=True, help="a folder for the models, which are made once")
    parser.add_argument("--outrider", type=Path, default=figures.ROOT / "build/outrider", help="the program")
    parser.add_argument("--commit", help="the one that the program was built from; by default the checkout's")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="measure the figures that match")
    parser.add_argument("--skip", type=re.compile, default="^$", metavar="REGEX", help="leave out those that match")
    parser.add_argument("--output", type=Path, help="another file for the figures; the tables are then left alone")
    parser.add_argument("--log", type=Path, help="a file for the servers' output")
    parser.add_argument("--list", action="store_true", help="print the chosen figures' names and stop")
    parser.add_argument("--make-only", action="store_true", help="make the models and stop")
    parser.add_argument("--rehearse", action="store_true", help="tiny models and requests on the CPU, to try the tool")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if args.rehearse and not args.output:
        parser.error("a rehearsal needs --output, since its figures are not for the manual")
    return args


def main() -> int:
    args = parse_arguments()
    names = [name for group in args.groups or GROUPS for name in GROUPS[group]]
    servers: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if args.only.search(name) and not args.skip.search(name):
            server, case = name.split("/")
            servers.setdefault(server, []).append(case)
    if args.list:
        print(*(name for server, cases in servers.items() for name in rows(server, *cases)), sep="\n")
        return 0
    make_models(args, list(servers))
    if args.make_only:
        return 0

    describe = ["git", "-C", str(figures.ROOT), "describe", "--always", "--dirty"]
    commit = args.commit or subprocess.check_output(describe, text=True).strip()
    path = args.output or figures.PUBLISHED
    known = figures.read(path if path.exists() else figures.PUBLISHED)
    start, failed = time.monotonic(), False
    for server, cases in servers.items():
        try:
            origin = {"card": card(on_cpu(args, server)), "commit": commit, "date": str(datetime.date.today())}
            for case, figure in measure_server(args, server, cases):
                known[f"{server}/{case}"] = figure | origin
                figures.write(known, path)
                print(f"{time.monotonic() - start:4.0f} s  {server}/{case}: {figure}", flush=True)
        except Exception as error:  # The other servers' figures are still worth having.
            print(f"{server} failed, and its remaining cases were skipped: {error!r}", flush=True)
            failed = True
    for name in figures.other_texts(known):
        print(f"{name} gave another text than the default server")
        failed = True
    if not args.output:
        tables.rewrite(known)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
