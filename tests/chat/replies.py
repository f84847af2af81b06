"""Drives the program random_replies, and has `jsonschema` judge what it writes."""

import contextlib
import json
import subprocess
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Any

import jsonschema

ROOT = Path(__file__).parents[2]
Json = Any


def run_cases(build_dir: Path, cases: list[Json]) -> list[Json]:
    lines = "".join(json.dumps({"strict": True, "count": 0, "texts": [], **case}) + "\n" for case in cases)
    command = [build_dir / "random_replies"]
    run = subprocess.run(command, input=lines, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)
    results = [json.loads(line) for line in run.stdout.splitlines()]
    assert (run.returncode, run.stderr) == (0, ""), cases[len(results) : len(results) + 1]
    return results


def without_repeats(pairs: list[tuple[str, Json]]) -> Json:
    assert len(dict(pairs)) == len(pairs), f"a key is repeated in {pairs}"
    return dict(pairs)


def validator_for(schema: Json) -> Any:
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def is_valid(schema: Json, text: str) -> bool:
    """A double cannot tell whether 0.07 is a multiple of 0.01, nor hold 1e999, so exact numbers are tried too."""
    with contextlib.suppress(OverflowError):
        if validator_for(schema).is_valid(json.loads(text, object_pairs_hook=without_repeats)):
            return True
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    with localcontext(prec=3000):
        return bool(validator_for(exact).is_valid(json.loads(text, parse_float=Decimal)))
