"""Which texts a constraint allows."""

import itertools
import json
import re

import pytest
from pydantic import BaseModel

from tests.engine.inputs.shorthand import opened, refused
from tests.engine.structured.test_grammar import allowed, compiler, constraint
from vl_engine import RequestError, StructuredOutputsParams
from vl_engine.config.input_settings import InputSettings
from vl_engine.structured.grammar import GrammarCompiler


class Line(BaseModel):
    price: int
    parts: list["Line"] = []


class Invoice(BaseModel):
    lines: list[Line]
    best: Line | None = None
    notes: dict[str, Line] = {}


def allows(params, text, using=None):
    checkpoint, tokenizer = opened()
    try:
        matcher = (using or compiler()).compile(params, tokenizer.encode_plain(text))
        return checkpoint.eos_token_ids <= set(allowed(matcher))
    except RequestError:
        return False


def strict(schema):
    return StructuredOutputsParams(json=schema, disable_additional_properties=True)


def numbers(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    "schema, right, invented",
    [
        (Invoice.model_json_schema(), {"lines": []}, {"lines": [], "total": 1}),
        (Invoice.model_json_schema(), {"lines": [{"price": 1}]}, {"lines": [{"price": 1, "x": 1}]}),
        (Invoice.model_json_schema(), {"lines": [], "best": None}, {"lines": [], "best": {"price": 1, "x": 1}}),
        (
            Invoice.model_json_schema(),
            {"lines": [], "notes": {"any": {"price": 1}}},
            {"lines": [], "notes": {"any": {"price": 1, "x": 1}}},
        ),
        (
            Line.model_json_schema(),
            {"price": 1, "parts": [{"price": 2}]},
            {"price": 1, "parts": [{"price": 2, "x": 1}]},
        ),
        (numbers("properties", required=["b"]), {"properties": 1, "b": "x"}, {"b": 1, "c": 1}),
        ({"allOf": [numbers("a"), numbers("b")]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
        (numbers("a", anyOf=[numbers("b"), numbers("c")]), {"a": 1, "c": 2}, {"a": 1, "d": 2}),
        (
            {
                "allOf": [{"$ref": "#/$defs/a"}, {"properties": {"b": {"$ref": "#/$defs/a"}}}],
                "$defs": {"a": numbers("a")},
            },
            {"a": 1, "b": {"a": 2}},
            {"a": 1, "b": {"a": 2, "b": 3}},
        ),
    ],
)
def test_a_closed_schema_allows_no_invented_key_at_any_depth(schema, right, invented):
    before = json.dumps(schema)
    assert allows(strict(schema), json.dumps(right)) and not allows(strict(schema), json.dumps(invented))
    assert allows(StructuredOutputsParams(json=schema), json.dumps(invented))
    assert json.dumps(schema) == before


def test_an_object_that_says_it_is_open_or_lists_nothing_stays_open():
    for schema in (numbers("a", additionalProperties=True), {"type": "object"}):
        assert allows(strict(schema), '{"a": 1, "b": 2}')
    assert allows(strict({"const": {"properties": {}}}), '{"properties": {}}')


def test_whitespace_is_bounded_at_every_place_in_an_answer_and_in_a_call():
    tokens = ["{", '"lines"', ":", "[", "{", '"price"', ":", "1", "}", "]", "}"]
    tools = [{"function": {"name": "f", "parameters": Invoice.model_json_schema()}}]
    forms = {
        strict(json.dumps(Invoice.model_json_schema())): str,
        constraint(tools, "required"): lambda a: call("f", a),
    }
    for params, wrap in forms.items():
        assert allows(params, wrap("\n  ".join(tokens)))
        for place, space in itertools.product(range(len(tokens) + 1), (" " * 30, "\n\n")):
            assert not allows(params, wrap("".join([*tokens[:place], space, *tokens[place:]])))


def test_whitespace_can_be_forbidden_or_chosen_by_a_request_or_the_server():
    compact = StructuredOutputsParams(json=numbers("a", "b"), disable_any_whitespace=True)
    assert allows(compact, '{"a":1,"b":2}') and not allows(compact, '{"a": 1}')
    tabs = StructuredOutputsParams(json_object=True, whitespace_pattern=r"\t")
    assert allows(tabs, '{"a":\t1}') and not allows(tabs, '{"a": 1}')
    config = {"disable_any_whitespace": True, "disable_additional_properties": True, "backend": "xgrammar"}
    server = GrammarCompiler(opened()[0], InputSettings(structured_outputs_config=config))
    texts = ('{"a":1}', '{"a": 1}', '{"a":1,"c":1}')
    assert [allows(StructuredOutputsParams(json=numbers("a")), text, server) for text in texts] == [True, False, False]


def test_a_strict_tool_is_held_to_its_schema_when_the_model_may_also_just_answer():
    tools = [
        {"function": {"name": "f", "parameters": numbers("a"), "strict": True}},
        {"function": {"name": "g", "parameters": numbers("a")}},
    ]
    params, good = constraint(tools, "auto"), call("f", '{"a": 1}')
    for text in ("", "Hello <tool> 世界\n", good, f"Let me see.\n{good}\n{good}", call("g", '{"b": "x"}')):
        assert allows(params, text)
    for text in (call("f", '{"a": "x"}'), "So: " + call("f", '{"a": 1, "b": 2}'), call("h", "{}"), "<tool_call>"):
        assert not allows(params, text)
    assert not allows(constraint(tools, "auto", parallel=False), f"{good}\n{good}")


def test_a_thousand_optional_properties_work_and_more_get_advice_that_applies():
    assert allows(StructuredOutputsParams(json=numbers(*map(str, range(1000)))), '{"549": 1, "999": 2}')
    with refused("1001 optional properties.*required"):
        compiler().compile(StructuredOutputsParams(json={"items": numbers(*map(str, range(1001)))}))
    wide = f"start: %json {json.dumps({'type': 'object', 'properties': {str(i): {} for i in range(1100)}})}"
    with refused("too many alternatives") as caught:
        allowed(compiler().compile(StructuredOutputsParams(grammar=wide), opened()[1].encode('{"7": 1')))
    assert "recursive" not in str(caught.value)


@pytest.mark.parametrize(
    "gbnf, regex",
    [
        ('root ::= "a" | "bb"', "a|bb"),
        ('root ::= word "b"\nword ::= [a-b]+', "[ab]+b"),
        ('root ::= ("a" | "ab") "b-"', "(a|ab)b-"),
        (
            '\ufeff# a "comment"\r\nroot ::=\r\n    "a" # more\r\n  | my-Rule{2, 3}\r\nmy-Rule ::= [^a\\n]\r\n',
            "a|[^a\n]{2,3}",
        ),
        (r'root ::= "\x61" "\u0062"? [\-\n]*', "ab?[-\n]*"),
        ('root ::= | "a" ( | "b") start\nstart ::= [b-]{1,}', "|ab?[b-]+"),
        ("root ::= . .", "(?s).."),
        ('root ::= "a" root "b" | gap\ngap ::= "-"?', "-?|a-?b"),
    ],
)
def test_gbnf_allows_exactly_its_language(gbnf, regex):
    texts = ["".join(text) for length in range(4) for text in itertools.product("ab-\n", repeat=length)]
    params = StructuredOutputsParams(grammar=gbnf)
    assert [text for text in texts if allows(params, text)] == [text for text in texts if re.fullmatch(regex, text)]


def test_a_recursive_gbnf_grammar_of_json():
    gbnf = r"""
        root  ::= value
        value ::= ("[" ws (value ("," ws value)*)? "]" | text | "-"? [0-9]+) ws
        text  ::= "\"" ([^"\\] | "\\" ["\\/n])* "\""
        ws    ::= | " " | "\n" [ \t]{0,4}
    """
    params = StructuredOutputsParams(grammar=gbnf)
    assert allows(params, '[ -12, ["a\\"é/", []\n  ]]') and not allows(params, "[1,]")


@pytest.mark.parametrize(
    "gbnf, message",
    [
        ('top ::= "a"', "no rule 'root'"),
        ("root ::= colour", "no rule 'colour'"),
        ('root ::= "a"\nb ::= "b', "line 2"),
        ('root ::= ("a"', "parentheses"),
        (r'root ::= "\q"', "no escape"),
        ('root ::= "a"\nroot ::= "b"', "two rules"),
    ],
)
def test_a_mistake_in_gbnf_is_named(gbnf, message):
    with refused(message, "structured_outputs"):
        compiler().compile(StructuredOutputsParams(grammar=gbnf))
