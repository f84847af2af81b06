#!/usr/bin/env python3
"""Rewrite the marked tables of README.md and docs/, and the chart, from docs/figures.json.

A table lies between the lines `<!-- figures: NAME -->` and `<!-- end -->`. A figure that has not been measured leaves
its cell empty, or its row out.
"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

import chart
import figures
from figures import ROOT, Figure, Figures

LONG_JOB = "16:8192:1024"
JOBS = ["agents:1", "agents:8", "agents:32", LONG_JOB, "64:256:128", "64:1024:256", "256:1024:256"]
WIDTHS = [1, 2, 4, 8, 16, 32]
FLASH_WIDTHS = [1, 2, 4, 8]
PEER = "llama.cpp b10470"
# The peer's tok/s, card and setting. docs/performance.md says how they were measured.
PEER_FIGURES = {
    "35b/agents:1": (136, "H200", "plain"),
    "35b/agents:8": (154, "H200", "16 slots"),
    "35b off/prefill 4096": (9993, "H100", "`llama-bench`"),
    "27b off/prefill 4096": (2722, "H100", "`llama-bench`"),
    "35b off/code 1": (221, "H100", "`llama-bench`"),
    "35b off/after 32768": (197, "H100", "`llama-bench`"),
    "35b/code 1": (286, "H100", "6 MTP drafts"),
    "35b/prose 1": (221, "H100", "plain, `llama-bench`"),
    "35b/mixed 4": (564, "H100", "`llama-batched-bench`"),
    "35b/mixed 8": (796, "H100", "`llama-batched-bench`"),
    "35b/mixed 16": (804, "H100", "`llama-batched-bench`"),
    "27b off/code 1": (80, "H100", "`llama-bench`"),
    "27b/code 1": (116, "H100", "3 MTP drafts"),
    "27b/prose 1": (87, "H100", "3 MTP drafts"),
    "35b 10GiB off/code 1": (57, "H100", "`llama-bench`"),
    "35b 10GiB off/prefill 4096": (999, "H100", "`llama-bench`"),
    "35b 10GiB/code 1": (67, "H100", "3 MTP drafts"),
    "35b 10GiB/prose 1": (57, "H100", "plain, `llama-bench`"),
    "35b small-host/code 1": (68.8, "H200", "3 MTP drafts, no limit on host memory"),
    "27b 15.5GiB/code 1": (55.6, "H200", "5 MTP drafts, streaming"),
    "27b 11.5GiB/code 1": (28.4, "H200", "7 MTP drafts, streaming; 256 tokens out"),
    "0.8b cpu off/prefill 512": (77, "AMD EPYC", "server"),
    "0.8b cpu off/code 1": (22.1, "AMD EPYC", "server"),
    "0.8b cpu/code 1": (22.1, "AMD EPYC", "server, plain"),
    "small-moe cpu off/prefill 512": (69, "AMD EPYC", "server"),
    "small-moe cpu off/code 1": (26.3, "AMD EPYC", "server"),
    "small-moe cpu/code 1": (26.3, "AMD EPYC", "server, plain"),
}

HEADLINES = {
    "35b/agents:1": "35B-A3B, one coding agent, prompts included",
    "35b/agents:8": "35B-A3B, eight coding agents, prompts included",
    f"35b/{LONG_JOB}": "35B-A3B, 16 clients, their prompts of 8,192 tokens included",
    "35b off/prefill 4096": "35B-A3B, reading a prompt of 4,096 tokens",
    "35b/code 1": "35B-A3B, writing code",
    "35b off/code 1": "35B-A3B, writing without speculation",
    "35b 10GiB off/code 1": "the same in 10 GiB of the GPU",
    "27b/code 1": "27B, writing code",
    "27b 15.5GiB/code 1": "the same in 15.5 GiB of the GPU",
    "flash/code 1": "Flash-Next, writing code",
}
PREFILL = {
    **{f"35b off/prefill {n}": f"35B, {n:,} tokens" for n in (4096, 32768, 131072)},
    "27b off/prefill 4096": "27B, 4,096 tokens",
}
DECODING = {
    "35b off/code 1": "35B plain",
    **{f"35b off/after {n}": f"35B plain after {n:,} tokens" for n in (32768, 131072)},
    "35b/code 1": "35B code",
    "35b/prose 1": "35B prose",
    **{f"35b/mixed {n}": f"35B mixed, {n} requests" for n in (4, 8, 16)},
    "27b off/code 1": "27B plain",
    "27b/code 1": "27B code",
    "27b/prose 1": "27B prose",
}
OFFLOAD = {
    "35b 10GiB off/code 1": "plain decoding",
    "35b 10GiB/code 1": "code",
    "35b 10GiB/prose 1": "prose",
    "35b 10GiB off/prefill 4096": "prefill of 4,096 tokens",
}
CONVERSATION = "conversation 120000"
SHARING = {
    "35b 10GiB/agents:1": "10 GiB, `agents:1`",
    f"35b 10GiB/{CONVERSATION}": "10 GiB, code after 120,000 tokens",
    "35b 23GiB/code 1": "23 GiB, code",
    f"35b 23GiB/{CONVERSATION}": "23 GiB, code after 120,000 tokens",
    f"35b/{CONVERSATION}": "all on the GPU, code after 120,000 tokens",
}
SMALL_HOST = {
    "35b small-host/code 1": "code",
    "35b small-host/prefill 4096": "prefill of 4,096 tokens",
    "35b small-host mapped/code 1": "code, with the experts mapped from the file",
}
STREAMING = {
    f"27b {size}GiB/{case}": f"{size} GiB, {label}"
    for size in ("15.5", "11.5")
    for case, label in (("code 1", "code"), ("prefill 4096", "prefill of 4,096 tokens"))
}
FLASH = {
    "flash off/code 1": "plain",
    **{f"flash off/prefill {n}": f"prefill of {n:,} tokens" for n in (4096, 131072)},
    "flash off/after 131072": "plain after 131,072 tokens",
    "flash/code 1": "code",
    "flash/prose 1": "prose",
    "flash/mixed 16": "mixed, 16 requests",
    "flash-3bit 11.5GiB/code 1": "code, as a 3-bit GGUF with `--gpu-memory 11.5 --threads 8`",
}
TYPES = {
    "35b-q8 off/after 32768": "35B plain after 32,768 tokens, with `--kv-type q8_0`",
    "27b-nvfp4 off/code 1": "27B plain, in NVIDIA's mix of NVFP4 and FP8",
}
CPU = {
    f"{model} cpu{case}": f"`{model}` {label}"
    for model in ("0.8b", "small-moe")
    for case, label in ((" off/prefill 512", "prefill of 512 tokens"), (" off/code 1", "plain"), ("/code 1", "code"))
}
JOB_NAMES = [*(f"35b/{case}" for case in JOBS), "35b small-cache/agents:8", f"27b/{LONG_JOB}"]

Table = list[list[str]]  # the first row is the heading


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == round(value) else f"{value:.1f}"


def card(figure: Figure) -> str:
    return re.sub(r"^NVIDIA | \d+GB.*", "", figure["card"])


def peer(name: str, figure: Figure) -> list[str]:
    """The peer's speed, with its card if that is another, and its setting."""
    if name not in PEER_FIGURES:
        return ["", ""]
    speed, its_card, setting = PEER_FIGURES[name]
    return [number(speed) + ("" if its_card == card(figure) else f" ({its_card})"), setting]


def speeds(known: Figures, labels: dict[str, str], columns: int = 5) -> Table:
    table = [["tok/s", "on", "Outrider", PEER, "its setting"]]
    for name, label in labels.items():
        if figure := known.get(name):
            table.append([label, card(figure), number(figure["tok_s"]), *peer(name, figure)])
    return [row[:columns] for row in table]


def job_label(name: str) -> str:
    server, case = name.split("/")
    return f"{server.split()[0].upper()} `{case}`" + (", small cache" if "small-cache" in server else "")


def jobs(known: Figures) -> Table:
    table = [["case", "on", "tok/s out", "first token, ms", "gap, ms", "`--spec off`", "ladder", PEER]]
    for name in JOB_NAMES:
        if figure := known.get(name):
            arms = [known.get(name.replace("/", f" {arm}/")) for arm in ("off", "ladder")]
            table.append(
                [job_label(name), card(figure)]
                + [number(figure[key]) for key in ("tok_s", "first_token_ms", "gap_ms")]
                + [number(arm["tok_s"]) if arm and figures.comparable(arm, figure) else "" for arm in arms]
                + peer(name, figure)[:1]
            )
    return table


def depths(known: Figures, models: dict[str, str], widths: list[int]) -> Table:
    table = [["requests", "on", *map(str, widths)]]
    for model, label in models.items():
        for workload in ("code", "prose", "mixed"):
            names = [f"{model} depths/{workload} {width}" for width in widths]
            if not known.keys() >= set(names):
                continue
            row = [known[name] for name in names]
            cells = [f"{number(figure['tok_s'])} ({figure['ratio']:.2f})" for figure in row]
            table.append([f"{label} {workload}", ", ".join(sorted(set(map(card, row)))), *cells])
    return table


def images(known: Figures) -> Table:
    labels = {
        "image_adds": "a new screenshot",
        "resent_image_adds": "the same, resent in the next turn",
        "longest_gap_beside_an_image": "the longest gap in another stream meanwhile",
        "transformers_tower": "transformers' tower alone, in the same run",
    }
    figure = known.get("35b images/screenshot", {})
    rows = [[label, card(figure), number(figure[key])] for key, label in labels.items() if figure.get(key) is not None]
    return [["case", "on", "ms"], *rows]


def resume(known: Figures) -> Table:
    figure = known["35b resume/100000"]
    labels = {"anew_seconds": "read anew", "resumed_seconds": "resumed from the disk"}
    return [["prompt", "on", "seconds"], *([label, card(figure), number(figure[key])] for key, label in labels.items())]


TABLES: dict[str, Callable[[Figures], Table]] = {
    "headlines": lambda known: speeds(known, HEADLINES, columns=4),
    "jobs": jobs,
    "prefill": lambda known: speeds(known, PREFILL),
    "decoding": lambda known: speeds(known, DECODING),
    "depths": lambda known: depths(known, {"35b": "35B", "27b": "27B"}, WIDTHS),
    "flash": lambda known: speeds(known, FLASH, 3),
    "flash-depths": lambda known: depths(known, {"flash": "Flash-Next"}, FLASH_WIDTHS),
    "images": images,
    "resume": resume,
    "offload": lambda known: speeds(known, OFFLOAD),
    "sharing": lambda known: speeds(known, SHARING, 3),
    "small-host": lambda known: speeds(known, SMALL_HOST),
    "streaming": lambda known: speeds(known, STREAMING),
    "types": lambda known: speeds(known, TYPES),
    "cpu": lambda known: speeds(known, CPU),
}
MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(table: Table) -> str:
    """Columns with no figure are left out."""
    if len(table) == 1:
        return "This has not been measured.\n"
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    heading, *rows = zip(*columns, strict=True)
    lines = ["| " + " | ".join(row) + " |\n" for row in (heading, ["---"] * len(heading), *rows)]
    return "".join(lines).replace("  ", " ")


def bars(known: Figures) -> str:
    labels = {name: job_label(name).replace("`", "") for name in JOB_NAMES}
    labels |= {name: f"prefill, {label}" for name, label in PREFILL.items()} | DECODING
    pairs = [
        (label, [(known[name]["tok_s"], card(known[name])), PEER_FIGURES[name][:2]])
        for name, label in labels.items()
        if name in known and name in PEER_FIGURES
    ]
    return chart.draw([(label, [(value, f"{number(value)} ({on})") for value, on in pair]) for label, pair in pairs])


def stale_files(known: Figures) -> dict[Path, str]:
    """The files that do not show these figures, with what they should hold."""
    wanted = {ROOT / "docs/performance.svg": bars(known)}
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        text = page.read_text(encoding="utf-8")
        wanted[page] = MARKED.sub(lambda found: found[1] + markdown(TABLES[found[2]](known)) + found[3], text)
    return {path: text for path, text in wanted.items() if text != path.read_text(encoding="utf-8")}


def rewrite(known: Figures) -> None:
    for path, text in stale_files(known).items():
        path.write_text(text, encoding="utf-8")
        print("rewrote", path.relative_to(ROOT))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    rewrite(figures.read())
    if differing := figures.other_texts(figures.read()):
        sys.exit(f"these gave another text than the default server: {', '.join(differing)}")
