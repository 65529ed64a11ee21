import asyncio
import json
import re
from functools import cache

import jsonschema
import numpy as np
import pytest

from tests.engine.inputs.shorthand import default_builder, opened, parse_tool_calls, refused
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.config.input_settings import InputSettings
from vl_engine.structured.grammar import GrammarCompiler
from vl_engine.tools.constraint import tool_constraint
from vl_engine.tools.toolset import read_tools

LEVEL = {"type": "object", "properties": {"level": {"$ref": "#/$defs/n"}}, "required": ["level"]}
LEVEL["$defs"] = {"n": {"type": "integer", "minimum": 1, "maximum": 9}}
TOOLS = [{"function": {"name": "zoom", "parameters": LEVEL}}, {"function": {"name": "放弃"}}]


@cache
def compiler():
    return GrammarCompiler(opened()[0], InputSettings())


def constraint(tools, tool_choice, parallel=True, answer=None):
    return tool_constraint(read_tools(tools, tool_choice, parallel), answer)


def allowed(matcher):
    row = np.zeros(-(-opened()[0].config.vocab_size // 32), np.int32)
    matcher.fill(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def random_answer(params, seed):
    checkpoint, tokenizer = opened()
    matcher, random, ids = compiler().compile(params), np.random.default_rng(seed), []
    for _ in range(2000):
        choices = allowed(matcher)
        assert choices == allowed(compiler().compile(params, ids)) if len(ids) == 3 else choices  # as after a failover
        token_id = int(random.choice(choices))
        matcher.accept(token_id)
        if token_id in checkpoint.eos_token_ids:
            return tokenizer.decode(ids)
        assert token_id < tokenizer.size and token_id not in tokenizer.special_ids.values()
        ids.append(token_id)
    pytest.fail("the answer did not end")


@pytest.mark.parametrize("seed", range(5))
def test_any_walk_through_the_masks_fits_the_constraint(seed):
    choices = ["a/b", 'say "é"\n', "<|im_end|>", "\\", "\x7f\x01🚀"]
    assert random_answer(StructuredOutputsParams(choice=choices), seed) in choices
    for regex in (r"\d{3}/[a-f]{2}", r"^(yes|no)$", r".{5}"):
        assert re.fullmatch(regex, random_answer(StructuredOutputsParams(regex=regex), seed))
    assert random_answer(StructuredOutputsParams(grammar='start: "a" ("b" | "c")'), seed) in ("ab", "ac")
    schema = LEVEL | {"additionalProperties": False}
    jsonschema.validate(json.loads(random_answer(StructuredOutputsParams(json=json.dumps(schema)), seed)), schema)


def test_a_complete_answer_allows_every_end_token_and_nothing_else():
    checkpoint, tokenizer = opened()
    matcher = compiler().compile(StructuredOutputsParams(json_object=True), tokenizer.encode('{"a": [1]}'))
    for end in sorted(checkpoint.eos_token_ids):
        assert set(allowed(matcher)) == checkpoint.eos_token_ids
        matcher.accept(end)


@pytest.mark.parametrize("space", [" " * 40, "\n" * 5])
def test_whitespace_is_bounded(space):
    compiler().compile(StructuredOutputsParams(json_object=True), opened()[1].encode('{\n    "a": {\n\t\t"b":1\n}}'))
    with refused("cannot be enforced"):
        compiler().compile(StructuredOutputsParams(json_object=True), opened()[1].encode("{" + space))


@pytest.mark.parametrize("seed", range(5))
def test_a_forced_tool_choice_gives_calls_that_fit_their_schemas(seed):
    named = {"type": "function", "function": {"name": "zoom"}}
    for choice, parallel in (("required", True), ("required", False), (named, True)):
        content, calls = parse_tool_calls(random_answer(constraint(TOOLS, choice, parallel), seed), TOOLS)
        assert not content and calls and (len(calls) == 1 or (choice, parallel) == ("required", True))
        for call in calls:
            assert call.name == "zoom" or choice == "required"
            jsonschema.validate(json.loads(call.arguments), LEVEL if call.name == "zoom" else {"const": {}})


def test_with_tools_and_a_schema_the_model_may_call_or_answer():
    answer = StructuredOutputsParams(json={"enum": ["done"]})
    texts = [random_answer(constraint(TOOLS, "auto", False, answer), seed) for seed in range(12)]
    assert {(content, len(calls)) for content, calls in (parse_tool_calls(text, TOOLS) for text in texts)} == {
        ('"done"', 0),
        ("", 1),
    }
    assert constraint(TOOLS, "none", answer=answer) is constraint(None, None, answer=answer) is answer


def test_tool_choice_must_name_an_offered_tool():
    assert constraint(TOOLS, "auto") is None
    for tools, choice in ((None, "required"), (TOOLS, {"function": {"name": "other"}}), (TOOLS, "zoom")):
        with refused(None, "tool_choice"):
            constraint(tools, choice)
    bad = constraint([{"function": {"name": "f", "parameters": {"type": "thing"}}}], "required")
    with refused("thing", "tools"):
        asyncio.run(default_builder().check(SamplingParams(structured_outputs=bad)))


def test_a_drafts_masks_owe_nothing_to_the_rejected_draft_before_it():
    params, encode = StructuredOutputsParams(grammar='start: "(" W ")" | "[" W "]"\nW: /[xy]+/'), opened()[1].encode
    (round_bracket,), (square_bracket,), (letter,) = map(encode, "([x")
    matcher = compiler().compile(params)
    rejected = matcher.fork()
    for token_id in (round_bracket, letter):
        rejected.accept(token_id)
        allowed(rejected)
    matcher.accept(square_bracket)
    fork = matcher.fork()
    fork.accept(letter)
    assert allowed(fork) == allowed(compiler().compile(params, [square_bracket, letter])) != allowed(rejected)
