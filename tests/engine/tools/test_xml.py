"""Tool calls in Qwen3.5's XML: how they are read, and how they are held to a schema."""

import json
from datetime import date
from typing import Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests.engine.inputs.shorthand import opened, refused
from tests.engine.structured.test_grammar import allowed, compiler
from tests.engine.structured.test_schemas_and_gbnf import allows
from vl_engine.frontend.output_processor import OutputCollector, OutputProcessor
from vl_engine.protocol.request import Update
from vl_engine.tools.constraint import tool_constraint
from vl_engine.tools.toolset import read_tools

TEXT, NULL = {"type": "string"}, {"type": "null"}


def offered(properties=None, choice=None, strict=False, parallel=True, **schema):
    parameters = schema | ({"properties": properties} if properties else {})
    functions = [{"name": "f", "parameters": parameters, "strict": strict}, {"name": "g"}]
    return read_tools([{"function": function} for function in functions], choice, parallel, "qwen3_xml")


def call(name="f", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def answer(text, tools, step, reasoning="", finish="stop"):
    updates = [Update(0, [], reasoning=reasoning[at : at + step]) for at in range(0, len(reasoning), step)]
    updates += [Update(0, [], text[at : at + step]) for at in range(0, len(text), step)]
    processor, collector = OutputProcessor(tools, None, splits_reasoning=True), OutputCollector()
    for update in (*updates, Update(0, [], finish_reason=finish)):
        collector.add(processor.process(update, None))
    return collector.whole()


def parsed(text, tools, reasoning="", finish="stop"):
    """The reasoning, the content and the calls, which are the same however the text is cut."""
    whole, *streamed = (answer(text, tools, step, reasoning, finish) for step in (10**6, 1, 7))
    assert streamed == [whole, whole]
    return whole.reasoning, whole.content, [(each.name, each.arguments) for each in whole.tool_calls]


def arguments(text, tools):
    _, content, [(_, written)] = parsed(text, tools)
    assert not content
    return json.loads(written)


@pytest.mark.parametrize(
    "schema, written, meant",
    [
        *((TEXT, text, text) for text in ("1", "null", '"a"', "{}", "", "\n  a\n\n", "a</parameter>\n<b>", 'é\\"')),
        ({"type": "integer"}, " 1 ", 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None,]", ["a", None]),
        ({"type": "object"}, '{"a": "1"}', {"a": "1"}),
        *(({"anyOf": [TEXT, NULL]}, text, None) for text in ("None", "null")),
        *(({"type": ["string", "null"]}, text, text) for text in ("007", "12", "true", "null and void")),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 5}]}, "4", "4"),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 5}]}, "5", 5),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["fast", "slow"]}, '"fast"', "fast"),
        ({"enum": ["auto", False]}, " false ", False),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({}, "[1]", [1]),
        ({}, "[1", "[1"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, written, meant):
    found = arguments(call(a=written), offered({"a": schema}, **{"$defs": {"code": TEXT}}))
    assert json.dumps(found) == json.dumps({"a": meant})


@pytest.mark.parametrize(
    "text",
    [
        call(a="x", b=1),
        "<tool_call><function=f><parameter=a>x</parameter><parameter=b>1</parameter></function></tool_call>",
        call(a="x", b=1).replace("\n</parameter>", ""),
        call(a="x", b=1).replace("\n</parameter>", "</parameter>"),
        call(a="x", b=1).replace("</function>\n", ""),
        call(a="x", b=1).removesuffix("\n</tool_call>"),
        call(a="x", b=1).removesuffix("\n</function>\n</tool_call>"),
    ],
)
def test_a_missing_tag_or_line_break_loses_nothing(text):
    assert arguments(text, offered({"a": TEXT})) == {"a": "x", "b": 1}


def test_calls_are_parted_from_content():
    both = f"I look.\n\n{call('g')}\n{call(a=1)}\n"
    assert parsed(both, offered()) == ("", "I look.", [("g", "{}"), ("f", '{"a": 1}')])
    assert parsed(both, offered(parallel=False))[2] == [("g", "{}")]
    for text in (call("other", a=1), "Write <tool_call> and </tool_call>.", "<tool_call>\n<functi"):
        assert parsed(text, offered()) == ("", text, [])


def test_a_string_streams_and_a_call_that_is_cut_short_is_no_json():
    tools, begun = offered({"a": TEXT}), "<tool_call>\n<function=f>\n<parameter=a>\nrm -rf /"
    [delta] = OutputProcessor(tools, None).process(Update(0, [], begun), None).tool_calls
    assert (delta.name, delta.arguments) == ("f", '{"a": "rm -rf /')
    assert parsed(begun, tools, finish="length")[2] == [("f", '{"a": "rm -rf /')]
    assert parsed(f"{begun}\n</parameter>\n", tools, finish="length")[2] == [("f", '{"a": "rm -rf /"')]


def test_calls_that_end_the_reasoning_count_only_where_no_answer_follows():
    thought, tools = f"I need <tool_call> now.\n{call(a=1)}\n{call('g')}\n", offered()
    assert parsed("", tools, thought) == ("I need <tool_call> now.", "", [("f", '{"a": 1}'), ("g", "{}")])
    assert parsed("No.", tools, thought) == (thought, "No.", [])
    assert parsed("", tools, f"{thought}Or not.") == (f"{thought}Or not.", "", [])
    assert parsed("", tools, thought, "length") == parsed("", offered(strict=True), thought) == (thought, "", [])


SCRAPS = [
    "<tool_call>",
    "</tool_call>",
    "</function>",
    "</parameter>",
    "<parameter=a>",
    "<parameter=b>",
    "<function=f>",
]


@given(st.lists(st.sampled_from([*SCRAPS, "<tool_call><function=f><parameter=a>", "null", *"\n\n <>1x"]), max_size=20))
@settings(max_examples=300)
def test_any_text_parses_the_same_however_it_is_cut(scraps):
    text, tools = "".join(scraps), offered({"a": {"type": ["string", "null"]}})
    _, content, calls = parsed(text, tools)
    assert calls or content == text
    reasoning, _, calls = parsed("", tools, text)
    assert calls or reasoning == text


class Point(BaseModel):
    x: int = Field(ge=0, le=9)
    near: "Point | None" = None


class Action(BaseModel):
    kind: Literal["click", "1", 2]
    at: Point
    note: str | None = Field(None, max_length=4)
    code: str = Field("", pattern=r"^\d{2}$|^x$")
    day: date | None = None
    size: float | list[bool] | Literal["auto"] = 0
    fast: bool = False


@pytest.mark.parametrize("seed", range(6))
def test_any_walk_through_the_masks_is_a_call_that_fits(seed):
    schema, (checkpoint, tokenizer) = Action.model_json_schema(), opened()
    tools = offered(choice={"function": {"name": "f"}}, **schema)
    matcher, random, ids = compiler().compile(tool_constraint(tools)), np.random.default_rng(seed), []
    while len(ids) < 3000 and (token := int(random.choice(allowed(matcher)))) not in checkpoint.eos_token_ids:
        matcher.accept(token)
        ids.append(token)
    jsonschema.validate(arguments(tokenizer.decode(ids), tools), schema, format_checker=jsonschema.FormatChecker())


def test_the_grammar_allows_what_fits_and_nothing_else():
    tools, point = offered(choice="required", **Action.model_json_schema()), '{"x": 1, "near": {"x": 2}}'
    grammar, least = tool_constraint(tools), {"kind": "click", "at": point}
    right = {
        "note": ["None", "null", "", "<\n/"],
        "code": ["12", "x"],
        "day": ["2024-02-29"],
        "fast": ["True", "false"],
    }
    wrong = {"note": ["12345"], "code": ["1", "١٢"], "day": ["2023-02-29"], "fast": ["1"], "at": ["{}"], "other": ["1"]}
    for cases, fits in ((right | {"size": ["1.5", "[true]", "auto"]}, True), (wrong, False)):
        for key, value in ((key, value) for key, values in cases.items() for value in values):
            assert allows(grammar, call(**least | {key: value})) == fits, (key, value)
    assert allows(grammar, f"{call(**least)}\n{call('g')}")
    assert not any(allows(grammar, text) for text in (call(kind="click"), call("g", a=1), "No."))


def test_beside_a_strict_tool_the_model_may_answer_or_call_another_freely():
    grammar = tool_constraint(offered({"a": TEXT}, strict=True, required=["a"]))
    code = 'if a < b:\n    print("</parameter>")\n'
    assert all(allows(grammar, text) for text in ("No.", f"So:\n\n{call(a=code)}", call("g", any="{}", more="x")))
    assert not allows(grammar, call())


def test_what_xml_cannot_hold_is_refused_by_name():
    with refused("tool 'f'.*'a>b' cannot stand in an XML tag", "tools"):
        tool_constraint(offered({"a>b": TEXT}, "required"))
