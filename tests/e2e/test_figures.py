"""The command that measures the manual's figures, and the tables that are written from them."""

import json
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / "tools"
sys.path.insert(0, str(TOOLS))

import figures  # noqa: E402
import measure  # noqa: E402
import tables  # noqa: E402


def test_the_manual_shows_the_stored_figures():
    known = figures.read()
    assert list(tables.stale_files(known)) == [], "run tools/tables.py"
    assert figures.other_texts(known) == []


def test_every_figure_can_be_measured_and_is_shown():
    measurable = {name for group in measure.GROUPS.values() for name in group}
    assert set(figures.read()) | set(tables.PEER_FIGURES) <= measurable
    values = {"tok_s": 1, "first_token_ms": 1, "gap_ms": 1, "ratio": 1, "card": "any", "commit": "any"}
    values |= {"anew_seconds": 1, "resumed_seconds": 1}
    known = dict.fromkeys(measurable, values)
    for name in measurable:
        changed = tables.stale_files(
            known | {name: values | dict.fromkeys(["tok_s", "image_adds", "resumed_seconds"], 987654)}
        )
        assert any("987,654" in text for text in changed.values()), name


def test_texts_are_compared_within_one_build_and_card():
    figure = {"digest": "a", "card": "H200", "commit": "1"}
    others = {"35b off/x": {"digest": "b"}, "35b ladder/x": {"digest": "b", "commit": "2"}, "35b 10GiB/x": {}}
    known = {"35b/x": figure} | {name: figure | change for name, change in others.items()}
    assert figures.other_texts(known) == ["35b off/x"]


def test_a_rehearsal_replaces_only_the_chosen_figures(outrider, tmp_path):
    command = [sys.executable, TOOLS / "measure.py", "--rehearse", "--outrider", outrider, "--commit", "abc"]
    command += ["--models", tmp_path, "--output", tmp_path / "figures.json"]
    chosen = "^(35b|35b off)/(64:1024:256|code 1|prefill 4096)"
    subprocess.run([*command, "jobs", "jobs-off", "prompts", "decoding", "--only", chosen], check=True)
    before, after = figures.read(), json.loads((tmp_path / "figures.json").read_text())
    fresh = {name: figure for name, figure in after.items() if figure != before.get(name)}
    assert sorted(fresh) == [
        "35b off/64:1024:256",
        "35b off/code 1",
        "35b off/prefill 4096",
        "35b/64:1024:256",
        "35b/code 1",
    ]
    assert all(figure["tok_s"] > 0 and figure["commit"] == "abc" for figure in fresh.values())
    assert fresh["35b/code 1"]["digest"] == fresh["35b off/code 1"]["digest"] != fresh["35b/64:1024:256"]["digest"]
