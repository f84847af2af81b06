#!/usr/bin/env python3
"""Checks that includes in src/ point down the list of folders, or rooms: tools/check_includes.py [SOURCE_FOLDER]."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A file belongs to the longest of these that begins its path. It may include its own room and those before it.
ROOMS = [
    "formats/",
    "formats/hub/",
    "text/",
    "ops/",
    "ops/ranks/",
    "ops/tiles/",
    "ops/cpu/",
    "ops/offload/",
    "ops/cuda/",
    "model/",
    "vision/",
    "spec/planner/",
    "spec/drafters/",
    "engine/memory/",
    "engine/",
    "chat/",
    "api/",
    "server/",
    "cli/",
]
# These rooms must do without some of what lies below them.
FORBIDDEN = {
    "model/": ("ops/tiles/", "ops/cpu/", "ops/offload/", "ops/cuda/"),
    "vision/": ("ops/tiles/", "ops/cpu/", "ops/offload/", "ops/cuda/"),
    "spec/planner/": ("formats/", "ops/", "model/", "vision/"),
    "spec/drafters/": ("ops/tiles/", "ops/cpu/", "ops/offload/", "ops/cuda/"),
}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)


def room_of(path: str) -> str | None:
    return max((room for room in ROOMS if path.startswith(room)), key=len, default=None)


def problems(source: Path) -> Iterator[str]:
    for file in sorted(source.rglob("*")):
        if file.suffix not in {".h", ".cpp", ".cu", ".cuh"}:
            continue
        name = file.relative_to(source).as_posix()
        room = room_of(name)
        if room is None:
            yield f"{name} is in no room"
            continue
        for bracket, included in INCLUDE.findall(file.read_text()):
            target = room_of(included)
            if bracket == "<":
                if included.startswith("cuda") and room != "ops/cuda/":
                    yield f"{name} includes {included}, but CUDA belongs in ops/cuda/"
            elif target is None or ".." in included:
                if included != "outrider/outrider.h":
                    yield f"{name} includes {included}, which is not a path from src/"
            elif ROOMS.index(target) > ROOMS.index(room) or included.startswith(FORBIDDEN.get(room, ())):
                yield f"{name} includes {included}, but {room} may not depend on {target}"


if __name__ == "__main__":
    found = list(problems(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "src"))
    sys.exit("\n".join(found) or None)
