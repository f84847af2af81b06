"""Random schemas and patterns, against `jsonschema` and `re`. For a longer search, run this file with a build folder
and a number of seeds."""

import itertools
import json
import random
import re
import sys
from pathlib import Path

from replies import is_valid, run_cases

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
NUMBERS = [-10, -1.5, 0, 0.25, 1, 2, 7, 10, 99.5, 1e3, 2**64]
VALUES = ["", "a", "ab", "1", "null", "a\n", 0, 1, 2.5, -10, True, False, None, [], [1, "a"], {}, {"a": 1}]
KEYS = ["a", "ab", "b", "é"]
ATOMS = ["a", "b", "1", " ", r"\n", ".", "[ab]", "[^a]", r"\d", r"\w", r"\W", r"\s", r"\S", "[a-b1]"]
TEXTS = ["".join(letters) for length in range(4) for letters in itertools.product("ab1 \n", repeat=length)]


def random_pattern(rng, depth=0):
    def item():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b"])
        if depth < 3 and rng.random() < 0.1:
            return f"(?{rng.choice('=!')}{random_pattern(rng, depth + 1)})"
        atom = f"({random_pattern(rng, depth + 1)})" if depth < 3 and rng.random() < 0.3 else rng.choice(ATOMS)
        return atom + rng.choice(["", "", "", "*", "+", "?", "*?", "{2}", "{0,2}", "{1,3}", "{2,}"])

    return "|".join("".join(item() for _ in range(rng.randrange(4))) for _ in range(rng.choice([1, 1, 2])))


def random_schema(rng, depth=0):
    if depth > 0 and rng.random() < 0.08:
        return rng.choice([True, False, {"$ref": "#/$defs/shared"}])

    def part():
        return random_schema(rng, depth + 1)

    def some(values):
        return rng.sample(values, rng.randint(1, 3))

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), some(TYPES)]),
        "enum": lambda: some(VALUES),
        "const": lambda: rng.choice(VALUES),
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]{1,2}$", "^(ab)*$", r"^\d+$", r"\W", "^(?!a)"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "uniqueItems": lambda: True,
        "required": lambda: some(KEYS),
        "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS)},
    }
    makers |= dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice(NUMBERS))
    for side, counted in itertools.product(["min", "max"], ["Length", "Items", "Properties"]):
        makers[side + counted] = lambda: rng.randrange(4)
    if depth < 3:
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [part(), part()])
        makers |= dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties", "propertyNames"], part)
        makers |= dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], part)
        makers |= dict.fromkeys(["properties", "dependentSchemas"], lambda: {key: part() for key in some(KEYS)})
        makers["patternProperties"] = lambda: {pattern: part() for pattern in some(["^a", "b$", "^.$"])}
    names = rng.choices(
        [*makers, *["type", "properties", "required", "items"] * (3 if depth < 3 else 0)], k=rng.randint(1, 4)
    )
    return {name: makers[name]() for name in names}


def check_patterns(build_dir, seed, count):
    """Returns how many were accepted. The automaton must agree with `re` on every short text."""
    rng = random.Random(seed)
    patterns = [rng.choice(["{}", "^({})$"]).format(random_pattern(rng)) for _ in range(count)]
    texts = [json.dumps(text) for text in TEXTS]
    results = run_cases(build_dir, [{"schema": {"type": "string", "pattern": p}, "texts": texts} for p in patterns])
    for pattern, result in zip(patterns, results, strict=True):
        expected = [re.search(pattern.replace("$", r"\Z"), text) is not None for text in TEXTS]
        if "refused" in result:
            assert "cannot be enforced where" in result["refused"] or not any(expected), (pattern, result)
        else:
            assert result.get("allowed") == expected, pattern
    return sum("allowed" in result for result in results)


def check_schemas(build_dir, seed, count):
    """Returns how many replies finished. They are valid, no mask is empty, and only strict schemas are refused."""
    rng = random.Random(seed)
    texts = [json.dumps(value) for value in VALUES]
    cases = []
    for _ in range(count):
        call, schema = rng.random() < 0.4, random_schema(rng)
        if call and rng.random() < 0.7:
            schema = {"properties": {"v": schema}, "required": ["v"]}
        schema["$defs"] = {
            "shared": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"$ref": "#/$defs/shared"}}]}
        }
        cases.append(
            {"schema": schema, "call": call, "strict": rng.random() < 0.85, "count": 3, "texts": [] if call else texts}
        )
    finished = 0
    for case, result in zip(cases, run_cases(build_dir, cases), strict=True):
        assert "fault" not in result, (case, result)
        assert case["strict"] or "refused" not in result, (case, result)
        if "refused" in result or result["notes"] or (case["call"] and not case["strict"]):
            continue
        for text in [*result["replies"], *itertools.compress(texts, result["allowed"])]:
            # Python's $ also matches before a last line break, so under a negation it asks for more than the standard.
            assert is_valid(json.loads(json.dumps(case["schema"]).replace('$"', r'\\Z"')), text), (case, text)
        finished += len(result["replies"])
    return finished


def test_a_pattern_allows_just_what_re_finds_it_in(build_dir):
    assert check_patterns(build_dir, seed=1, count=60) > 40


def test_replies_to_random_schemas_validate(build_dir):
    assert check_schemas(build_dir, seed=1, count=150) > 100


def test_damaged_patterns_are_compiled_or_refused(build_dir):
    rng = random.Random(1)
    pieces = [*"()[]{}|*+?^$-,.\\", "(?", "(?<", "\\u", "\\x", "\\p{", "\\p{L}", "d83d", "9999999999", "a", "é", "🙂"]
    patterns = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(1500)]
    results = run_cases(build_dir, [{"schema": {"type": "string", "pattern": pattern}} for pattern in patterns])
    assert {next(iter(result)) for result in results} == {"refused", "notes"}


if __name__ == "__main__":
    for round_seed in range(2, 2 + int(sys.argv[2])):
        folder = Path(sys.argv[1]).resolve()
        print(round_seed, check_patterns(folder, round_seed, 100), check_schemas(folder, round_seed, 1000), flush=True)
