"""Every finished constrained reply validates: random walks through the masks, judged by `jsonschema`."""

import copy
import datetime
import enum
import json
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from replies import ROOT, is_valid, run_cases

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri", "path"]
FORMATS += ["uri-reference", "iri", "uri-template", "json-pointer", "relative-json-pointer", "regex"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def pet(kind, **more):
    return record(kind={"const": kind}, **more)


def sized(least, most):
    return {"type": "string", "minLength": least, "maxLength": most}


ENFORCED = {
    "string": STRING,
    "anything": {},
    "object": {"type": "object"},
    "array": {"type": "array"},
    "short string": {"type": "string", "minLength": 2, "maxLength": 5},
    "string with a minimum": {"type": "string", "minLength": 1},
    "string with a maximum": {"type": "string", "maxLength": 9},
    "long string": {"type": "string", "minLength": 1, "maxLength": 50000},
    "string of one length": {"type": "string", "minLength": 4, "maxLength": 4},
    "empty string": {"type": "string", "maxLength": 0},
    "strings with different limits": record(a=sized(0, 1), b=STRING, c={"type": "array", "items": sized(3, 6)}),
    "lengths that overlap": {"anyOf": [sized(1, 4), sized(3, 9), {"const": "a longer constant"}]},
    "lengths that do not overlap": {"anyOf": [record(a=sized(0, 1), b=INTEGER), record(a=sized(4, 6), c=INTEGER)]},
    "short string or null": {"anyOf": [sized(1, 2), {"type": "null"}, {"type": "boolean"}]},
    "short string or more": {"anyOf": [sized(2, 3), INTEGER, {"type": "array", "items": sized(5, 6)}]},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d+(\.\w)?$|^x$"},
    "loose pattern": {"type": "string", "pattern": "^(é|d).{0,200}$"},
    "unanchored pattern": {"type": "string", "pattern": "u[^a]"},
    "optional group": {"type": "string", "pattern": r"^a(\.\d{1,3})?(-\d+)?(bc?){2,}(ud?)*(8u*)+$"},
    **{name: {"type": "string", "format": name} for name in FORMATS},
    "integer range": {"type": "integer", "exclusiveMinimum": -7.5, "maximum": 120.5},
    "number range": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.25},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": -50, "maximum": 50},
    "enum": {"enum": ['a/"b"\n', "", "42", 7, 0.1, None, True, [1], {"k": "é"}]},
    "enum with a type": {"type": "string", "enum": ["a", 1, None]},
    "types": {"type": ["string", "integer", "null"], "minimum": 1000, "minLength": 1},
    "string or list": {"anyOf": [STRING, {"type": "array", "items": STRING, "minItems": 2, "maxItems": 3}]},
    "tuple": {"type": "array", "prefixItems": [INTEGER, {"type": "boolean"}], "items": False, "minItems": 1},
    "optional": {"type": "object", "properties": {"a": INTEGER, "b": STRING, "c": False}, "required": ["b"]},
    "required but not listed": {"type": "object", "required": ["id"], "additionalProperties": INTEGER},
    "map": {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER, "maxProperties": 2},
    "properties named like remarks": record(a=record(title=INTEGER), b=record(title={"type": "boolean"})),
    "keywords beside anyOf": {
        "type": "integer",
        "minimum": 5,
        "anyOf": [{"maximum": 6}, {"const": "x", "type": "string"}],
    },
    "allOf": {"allOf": [{"properties": {"a": INTEGER}, "required": ["a"]}, {"properties": {"a": {"minimum": 90}}}]},
    "oneOf": {"oneOf": [pet("cat", lives=INTEGER), pet("dog"), {"type": "null"}]},
    "keyword beside $ref": {"$ref": "#/$defs/count", "maximum": 3},
    "pattern and lengths": {"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 7},
    "format and lengths": {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083},
    "lookahead": {"type": "string", "pattern": r"^(?!\.)(?=.*\d)(?!.*\.\.)[a\d.]{2,6}\b$"},
    "pattern with quotes": {"type": "string", "pattern": '^"a\\\\"\n</b>$'},
    "number or digits": {"anyOf": [{"type": "integer", "minimum": 90}, {"type": "string", "pattern": r"^\d\d$"}]},
    "fraction steps": {"type": "number", "multipleOf": 0.25, "exclusiveMinimum": -1, "maximum": 2},
    "keyword beside enum": {"enum": ["a", "bb", 3, 30], "minLength": 2, "maximum": 5},
    "unique words": {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "ab", 1, 12, None]}, "minItems": 2},
    "unique integers": {
        "type": "array",
        "uniqueItems": True,
        "items": INTEGER | {"minimum": 8, "maximum": 11},
        "minItems": 4,
    },
    "unique strings": {"type": "array", "uniqueItems": True, "items": {"pattern": "^[ab]{1,2}$"}, "minItems": 5},
    "patternProperties": {"patternProperties": {"^[ab]$": INTEGER, "^[bc]$": {"minimum": 5}}, "minProperties": 2},
    "propertyNames": {"propertyNames": {"pattern": "^[xy]$"}, "additionalProperties": {"type": "null"}},
    "dependencies": {"properties": {"a": INTEGER, "b": INTEGER}, "dependentRequired": {"a": ["b"]}, "minProperties": 1},
    "not": {"type": "string", "pattern": "^[abc]$", "not": {"enum": ["a", "b"]}},
    "overlapping oneOf": {
        "properties": {"a": INTEGER, "b": INTEGER},
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "if": record(a={"type": "boolean"}, n=INTEGER)
    | {"if": {"properties": {"a": {"const": True}}}, "then": {"properties": {"n": {"const": 1}}}},
    "unevaluated": {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": {"type": "null"}},
    "unevaluated constant": {"enum": [{"a": 1}, {"a": None}], "unevaluatedProperties": INTEGER},
    "recursion": {"$ref": "#/$defs/tree"},
}
DEFINITIONS = {
    "count": {"type": "integer", "minimum": 0},
    "tree": record(n={"$ref": "#/$defs/count"}, next={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}),
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]},
}
REFUSED = [
    ("uniqueItems", {"type": "array", "uniqueItems": True, "items": record(a=INTEGER)}),
    ("uniqueItems", {"type": "array", "uniqueItems": True, "items": {"enum": [1, 2]}, "minItems": 3}),
    ("contains", {"type": "array", "contains": INTEGER}),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
    ("not", {"type": "integer", "not": {"multipleOf": 2}}),
    ("pattern", {"type": "string", "pattern": "(?<!x)y"}),
    ("pattern", {"type": "string", "pattern": r"^(a)\1$"}),
    ("pattern", {"type": "string", "pattern": "^((a{100}){100}){100}$"}),
    ("minLength", {"type": "string", "minLength": "2"}),
    ("$ref", {"$ref": "other.json"}),
    ("$ref", {"$ref": "#/$defs/loop"}),
]
# For each schema, texts that are allowed as they are spelled, and texts that are not.
SPELLINGS = [
    ({"const": 2**64 - 1}, [str(2**64 - 1)], [str(2**64), "1.8446744073709552e19"]),
    ({"type": "integer", "minimum": 2**70, "maximum": 2**70 + 1}, [str(2**70 + 1)], [str(2**70 - 1), str(2**70 + 2)]),
    ({"type": "integer", "minimum": 0}, ["0", "9" * 60], ["-0", "01", "1.5"]),
    ({"type": "number"}, ["-0.0", "1.50", "6.02214076E+23", "1e-400", "0." + "3" * 40], ["1.", ".5", "+1", "1e"]),
    (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        ["5e-05", "0.000000001", "1.0", "1e0"],
        ["0", "1.01", "5"],
    ),
    ({"type": "number", "exclusiveMaximum": 0.25}, ["0.2499999", "-1e300"], ["0.25", "0.24" + "9" * 20]),
    ({"type": "number", "multipleOf": 0.01}, ["0.07", "19.90", "-3"], ["0.075"]),
    ({"type": "string", "pattern": "^#!"}, [r'"#!/bin/sh\n\techo \"a\\b\"\n"'], ['"echo"']),
    ({"type": "string", "pattern": "^..$"}, [r'"\u00e9\ud83d\ude42"', '"é🙂"'], [r'"a\ud83d"', r'"a\n"']),
    ({"type": "string", "pattern": r"^(\S+\s*){0,200}$"}, ['"' + "ab " * 200 + '"'], ['"' + "ab " * 200 + 'c"']),
    (
        {"properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER}, "required": ["b", "c"]},
        ['{"b": 1, "c": 2, "a": 3}', '{"a":1,"b":2,"c":3}'],
        ['{"c": 1, "b": 2}', '{"b": 1, "b": 1, "c": 2}', '{"b": 1}'],
    ),
]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PYDANTIC = [
    (pydantic.HttpUrl, "https://example.com/a?b=1"),
    (pydantic.AnyUrl, "s3://bucket/key"),
    (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    (pydantic.IPvAnyAddress, "192.0.2.1"),
    (pydantic.SecretStr, "x"),
    (pydantic.JsonValue, {"a": [1]}),
    (pydantic.PositiveFloat, 1e-9),
    (datetime.datetime, "2024-02-29T12:30:00Z"),
    (datetime.timedelta, "P3DT12H"),
    (Path, "a/b c.txt"),
    (re.Pattern, r"^(\d{3}|[a-z]+)\.x$"),
    (Decimal, "-12.50"),
    (pydantic.condecimal(max_digits=5, decimal_places=2), "123.45"),
    (pydantic.conint(gt=0, multiple_of=2), 4096),
    (pydantic.confloat(ge=0, le=5, multiple_of=0.5), 2.5),
    (pydantic.constr(pattern=r"^[\w-]+$", min_length=3, max_length=20), "a-b"),
    (pydantic.constr(pattern=r"(?i)^\p{L}+ street$"), "Åsa STREET"),
    (set[str], ["a", "ab"]),
    (set[float], [1.5, 2]),
    (frozenset[int], [1, 12]),
    (set[Colour], ["green", "red"]),
    (tuple[int, str], [1, "a"]),
    (dict[Colour, int], {"green": 1}),
    (dict[uuid.UUID, bool], {"123e4567-e89b-42d3-a456-426614174000": True}),
    (dict[pydantic.constr(pattern="^x-"), Any], {"x-a": None}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "cat", "kittens": [{"kind": "cat"}]}),
    (int | str | None, "3 apples"),
]
LIBRARIES = {
    f"pydantic {index}": {
        "schema": pydantic.create_model("Reply", value=(kind, ...)).model_json_schema(),
        "value": {"value": value},
    }
    for index, (kind, value) in enumerate(PYDANTIC)
} | {f"zod {name}": case for name, case in json.loads((ROOT / "tests/chat/data/zod.json").read_text()).items()}
# Python's `re` has no \p, and refuses it.
UNKNOWN_TO_PYTHON = r"\\p{"


def case_of(mode, schema, **more):
    whole = (record(value=schema, last=INTEGER) if mode == "call" else schema) | {"$defs": DEFINITIONS}
    return {"schema": whole, "call": mode == "call", **more}


def check_replies(case, result, at_least):
    assert result.keys() == {"notes", "replies", "allowed"}, result
    assert len(result["replies"]) >= at_least
    for reply in result["replies"]:
        assert UNKNOWN_TO_PYTHON in json.dumps(case["schema"]) or is_valid(case["schema"], reply), reply


@pytest.mark.parametrize("mode", ["answer", "call"])
def test_every_finished_reply_validates(build_dir, subtests, mode):
    cases = [case_of(mode, schema, count=24) for schema in ENFORCED.values()]
    for name, case, result in zip(ENFORCED, cases, run_cases(build_dir, cases), strict=True):
        with subtests.test(name):
            check_replies(case, result, at_least=3)
            assert result["notes"] == []


@pytest.mark.parametrize("call", [False, True])
def test_what_pydantic_and_zod_write_is_taken(build_dir, subtests, call):
    cases = [
        {"schema": case["schema"], "call": call, "count": 6, "texts": [] if call else [json.dumps(case["value"])]}
        for case in LIBRARIES.values()
    ]
    for name, case, result in zip(LIBRARIES, cases, run_cases(build_dir, cases), strict=True):
        with subtests.test(name):
            check_replies(case, result, at_least=0)
            assert all(result["allowed"])


def test_values_keep_their_spelling_and_their_range(build_dir):
    results = run_cases(build_dir, [{"schema": schema, "texts": good + bad} for schema, good, bad in SPELLINGS])
    for (schema, good, bad), result in zip(SPELLINGS, results, strict=True):
        assert result["allowed"] == [True] * len(good) + [False] * len(bad), schema


@pytest.mark.parametrize("mode", ["answer", "call"])
def test_what_cannot_be_enforced_is_refused_by_name_or_else_named(build_dir, mode):
    strict = run_cases(build_dir, [case_of(mode, schema) for _, schema in REFUSED])
    lenient = run_cases(build_dir, [case_of(mode, schema, strict=False) for _, schema in REFUSED])
    for (keyword, _), refusal, result in zip(REFUSED, strict, lenient, strict=True):
        assert f'the keyword "{keyword}" cannot be enforced' in refusal["refused"]
        assert keyword in result["notes"][0].split("not enforced: ")[1].split(", ")


def test_the_rest_of_a_schema_that_is_not_strict_is_enforced(build_dir):
    rest = record(n={"type": "integer", "minimum": 7}, list={"type": "array", "items": sized(1, 2)})
    odd = copy.deepcopy(rest)
    odd["properties"]["list"]["contains"] = {"const": "never"}
    (result,) = run_cases(build_dir, [{"schema": odd, "strict": False, "count": 24}])
    assert result["notes"] == ["the response format's schema: these keywords are not enforced: contains"]
    check_replies({"schema": rest}, result, at_least=5)
