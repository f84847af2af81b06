"""docs/figures.json, the one source of the manual's tables of speed.

It maps "SERVER/CASE", in measure.py's names, to that figure's values and the card, commit and date that gave them.
"""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "docs/figures.json"

Figure = dict[str, Any]
Figures = dict[str, Figure]


def read(path: Path = PUBLISHED) -> Figures:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def write(figures: Figures, path: Path) -> None:
    """One figure a line. The file is replaced at once, so a run that is killed keeps what it had measured."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(figure)}" for name, figure in sorted(figures.items()))
    partial = path.with_name(path.name + ".partial")
    partial.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    partial.replace(path)


def comparable(a: Figure, b: Figure) -> bool:
    return a["commit"] is not None and (a["card"], a["commit"]) == (b["card"], b["commit"])


def other_texts(figures: Figures) -> list[str]:
    """The figures whose text is not that of the same case with the model's default server, in the same build."""
    names = []
    for name, figure in figures.items():
        server, case = name.split("/")
        default = figures.get(f"{server.split()[0]}/{case}")
        if default and "digest" in figure and comparable(figure, default) and figure["digest"] != default["digest"]:
            names.append(name)
    return names
