import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/check_includes.py"


@pytest.mark.parametrize(
    ("file", "include", "problem"),
    [
        ("engine/round.cpp", '"model/model.h"', ""),
        ("ops/cuda/device.cpp", "<cuda_runtime.h>", ""),
        ("model/model.cpp", '"engine/request.h"', "model/ may not depend on engine/"),
        ("ops/step.h", '"ops/cuda/open.h"', "ops/ may not depend on ops/cuda/"),
        ("spec/planner/planner.h", '"ops/device.h"', "spec/planner/ may not depend on ops/"),
        ("ops/tiles/layout.h", "<cuda_fp16.h>", "CUDA belongs in ops/cuda/"),
        ("text/nfc.cpp", '"text/../cli/run.h"', "not a path from src/"),
        ("utils/strings.h", "<string>", "is in no room"),
    ],
)
def test_includes_must_point_down(tmp_path, file, include, problem):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include {include}\n")
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == bool(problem)
    assert problem in result.stderr
