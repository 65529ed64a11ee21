"""Schemas as pydantic and Zod write them. `jsonschema` and `re` say which values fit."""

import itertools
import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.engine.inputs.shorthand import refused
from tests.engine.structured.test_grammar import compiler
from tests.engine.structured.test_schemas_and_gbnf import allows
from vl_engine import StructuredOutputsParams
from vl_engine.structured.lookahead import without_lookaheads

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
PRICE = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}$|(?=[\d.]{1,5}0*$)\d{0,2}\.\d{0,2}0*$)"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
RECORDS = [{}, {"a": 1}, {"a": 1, "bb": 2}, {"c": 1}, {"a": "x"}]


def record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": INTEGER}


def pet(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}, kind: INTEGER}, "required": ["kind", kind]}


PETS = {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}], "$defs": {"cat": pet("cat"), "dog": pet("dog")}}


@pytest.mark.parametrize(
    "schema, values",
    [
        (TEXT | {"pattern": DECIMAL}, ["1.5", "-.5", "7.", "", "+", "-.", "1e3", "\u0661"]),
        (TEXT | {"pattern": PRICE}, ["12.34", "0012.3400", "123", "1.234"]),
        (TEXT | {"pattern": EMAIL, "format": "email"}, ["a.b@c.de", ".a@c.de", "a..b@c.de"]),
        (TEXT | {"pattern": r"^[\d-]\d\D$"}, ["-1a", "11\u0661", "\u06611a", "1\u0661a"]),
        (record(TEXT), RECORDS),
        (record({"enum": ["a", "bb"]}), RECORDS),
        (record(TEXT | {"pattern": "^[ab]+$"}), RECORDS),
        (record({"maxLength": 1}), RECORDS),
        ({"type": "array", "uniqueItems": False}, [[1, 1], 1]),
        (TEXT | {"uniqueItems": True, "propertyNames": {"not": TEXT}}, ["aa", [1]]),
        (TEXT | {"pattern": r"\A[ab]+\Z"}, ["ab", "abc", "cab"]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a", 1]),
        ({"not": {"type": "null"}, "dependentRequired": {}}, [None, 1.5]),
        ({"properties": {"uniqueItems": INTEGER}, "unevaluatedProperties": False}, [{"uniqueItems": 1}, {"a": 1}]),
        (TEXT | {"format": "file-path"}, ["a b", 1]),
        (PETS, [{"kind": "dog", "dog": 1}, {"kind": "cat", "dog": 1}]),
    ],
)
def test_exactly_the_values_that_fit_are_allowed(schema, values):
    # JSON Schema's \d is ASCII's, and Python's is not.
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema).replace('"^', '"(?a)^')))
    expected = list(map(validator.is_valid, values))
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    assert [allows(StructuredOutputsParams(json=schema), text) for text in texts] == expected
    assert len(set(expected)) == 2


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Literal["green"] = "green"


class DryLeaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Literal["brown"] = "brown"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    parts: list["Part"]
    first: Leaf | None = None


Part = Annotated[Annotated[Leaf | DryLeaf, pydantic.Discriminator("colour")] | Branch, pydantic.Discriminator("kind")]


@pytest.mark.parametrize("strict", [False, True])
def test_a_discriminated_union_whose_tags_have_defaults_allows_what_pydantic_does(strict):
    adapter, leaf = pydantic.TypeAdapter(Part), {"kind": "leaf", "colour": "brown"}
    params = StructuredOutputsParams(json=adapter.json_schema(), disable_additional_properties=strict)
    for value in leaf, {"kind": "branch", "parts": [leaf, {"kind": "branch", "parts": []}], "first": {}}:
        assert adapter.validate_python(value) and allows(params, json.dumps(value))
    for value in {}, {"kind": "leaf"}, {"parts": []}, {"kind": "branch", "parts": [{"colour": "green"}]}:
        assert not allows(params, json.dumps(value))
        with pytest.raises(pydantic.ValidationError):
            adapter.validate_python(value)


def test_openapis_nullable_and_javascripts_class_of_all_characters():
    params = StructuredOutputsParams(json=TEXT | {"nullable": True, "pattern": "^a[^]$"})
    assert [allows(params, json.dumps(value)) for value in (None, "a\n", "a", 1)] == [True, True, False, False]


def test_a_uuids_version_is_enforced():
    params = StructuredOutputsParams(json=TEXT | {"format": "uuid4"})
    assert [allows(params, f'"123e4567-e89b-{version}2d3-a456-426614174000"') for version in "41"] == [True, False]


def test_a_regex_has_lookaheads_and_only_asciis_digits():
    for regex in (r"\d+", r"(?!0)\d+"):
        assert [allows(StructuredOutputsParams(regex=regex), text) for text in ("12", "١٢")] == [True, False]
    assert not allows(StructuredOutputsParams(regex=r"(?!0)\d+"), "012")


@pytest.mark.parametrize("pattern", [DECIMAL, PRICE, r"(?=.*0)(?!.*1$)\.", r"(^|\+)0(?![^.]{2})", r"^(?:(?!01).)+$"])
def test_a_pattern_without_its_lookaheads_matches_the_same_strings(pattern):
    rewritten = without_lookaheads(pattern, lambda steps: None)
    ours = re.compile(re.sub(r"\\x\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", rewritten))
    for text in ("".join(signs) for length in range(7) for signs in itertools.product("01.+", repeat=length)):
        assert bool(ours.fullmatch(text)) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    "schema, advice",
    [
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf.*Write anyOf"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems. Remove it"),
        (TEXT | {"pattern": r"(?<!a)b"}, "lookbehind.*Write it without"),
        (TEXT | {"pattern": r"(?!b)a.{30}$"}, "too complex|too large"),
    ],
)
def test_what_has_no_equivalent_is_refused_with_advice(schema, advice):
    with refused(advice, "response_format"):
        compiler().compile(StructuredOutputsParams(json=schema))
