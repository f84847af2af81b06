"""The tool that compares the planner with fixed depths."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def test_its_table_holds_the_ratio_to_the_best_other_arm(outrider, tmp_path):
    model = tmp_path / "tiny.gguf"
    subprocess.run([sys.executable, TOOLS / "make_model.py", "tiny-dense", model], check=True)
    flags = ["--outrider", outrider, "--arms", "1", "3", "--workload", "code", "--concurrency", "1", "--tokens", "200"]
    run = subprocess.run(
        [sys.executable, TOOLS / "compare_arms.py", model, *flags], capture_output=True, text=True, check=True
    )
    speeds = {arm: float(speed) for arm, speed in re.findall(r"(\w+) +code +C=1 +(\d+) tok/s", run.stderr)}
    ratio = float(re.search(r"\| `code` \| [\d,]+ \(([\d.]+)\) \|", run.stdout)[1])
    assert ratio == pytest.approx(speeds["auto"] / max(speeds["1"], speeds["3"]), rel=0.02, abs=0.01)
