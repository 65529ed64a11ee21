import asyncio
import itertools
import threading

import pytest

from tests.engine.inputs.shorthand import builder, default_builder, refused
from tests.engine.structured.test_grammar import compiler
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.config.input_settings import InputSettings
from vl_engine.inputs import isolation
from vl_engine.inputs.grammar_checker import GrammarChecker
from vl_engine.tools.constraint import tool_constraint
from vl_engine.tools.toolset import read_tools

SCHEMA = {"type": "object", "properties": {"level": {"type": "integer"}}}


def check(using=None, **constraint):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint))
    asyncio.run((using or default_builder()).check(params))


def chain(length):
    links = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}


@pytest.mark.parametrize(
    "constraint, message",
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "[Uu]nsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"maximum": float("inf")}}, "NaN"),
        ({"json": {"description": "x" * 2_621_440}}, "max_schema_bytes"),
        ({"json": chain(5000)}, "cannot be enforced"),
        ({"regex": "(a"}, "cannot be enforced"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": []}, "empty"),
        ({"choice": "ab"}, "must be a list"),
        ({"grammar": "start: missing"}, "missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_before_it_is_queued(constraint, message):
    with refused(message):
        check(**constraint)


def test_compiling_has_a_time_limit_and_is_done_once(monkeypatch):
    with refused("grammar_timeout_s"):
        check(builder(grammar_timeout_s=1e-6), json=SCHEMA)
    check(json=SCHEMA)
    monkeypatch.setattr("vl_engine.inputs.isolation.run_isolated", lambda *_, **__: pytest.fail("compiled again"))
    check(json=SCHEMA)


def test_different_salts_share_no_compiled_grammar(monkeypatch):
    calls, checker = [], GrammarChecker(InputSettings())
    monkeypatch.setattr(isolation, "run_isolated", lambda *_, **__: calls.append(1) or "")
    checked = [asyncio.run(checker.check(StructuredOutputsParams(json=SCHEMA), salt)) for salt in (b"a", b"b", b"a")]
    first, other, again = (compiler().compile(each)._lock for each in checked)
    assert len(calls) == 2 and first is again is not other


def test_a_grammar_may_name_special_tokens_that_the_check_does_not_know():
    check(grammar='start: <|box_start|> "a" <[300-310]>')


def test_seven_thousand_optional_strings_are_refused_without_being_compiled(monkeypatch):
    monkeypatch.setattr(isolation, "run_isolated", lambda *_, **__: pytest.fail("compiled"))
    with refused("7000 optional properties", "response_format"):
        check(json={"properties": {f"p{i}": {"type": "string"} for i in range(7000)}})


def shared_parts(references):
    large = {"properties": {f"{i:x}": {} for i in range(900)}, "description": "x" * 100_000}
    return {"anyOf": [{"$ref": each, "allOf": [{}]} for each in references], "$defs": {"abcdefghijkl": large}}


def test_a_strict_schema_that_would_multiply_is_refused_before_it_is_written_out(monkeypatch):
    monkeypatch.setattr(isolation, "run_isolated", lambda *_, **__: pytest.fail("compiled"))
    spellings = itertools.product(*((letter, f"%{ord(letter):x}") for letter in "abcdefghijkl"))
    for references in (["#/$defs/abcdefghijkl"] * 3000, ["#/$defs/" + "".join(next(spellings)) for _ in range(20)]):
        with refused("too large once the parts", "response_format"):
            check(json=shared_parts(references), disable_additional_properties=True)
        with refused("tool 'f0'.*too large once the parts", "tools"):
            tool_constraint(strict_tools(shared_parts(references)))


def strict_tools(*schemas):
    functions = [{"name": f"f{i}", "parameters": schema, "strict": True} for i, schema in enumerate(schemas)]
    return read_tools([{"function": function} for function in functions])


def test_the_limits_hold_for_all_tools_together():
    names = {"properties": {f"{i:x}": {} for i in range(900)}}
    schema = {"anyOf": [{"$ref": "#/$defs/a", "allOf": [{}]}] * 20, "$defs": {"a": names}}
    assert tool_constraint(strict_tools(schema))
    with refused("too large once the parts", "tools"):
        tool_constraint(strict_tools(*[schema] * 10))
    with refused("max_schema_bytes", "tools"):
        tool_constraint(strict_tools(*[schema] * 100))


def test_slow_grammars_delay_no_small_one_and_their_timeouts_are_remembered(monkeypatch):
    release, calls = threading.Event(), []

    def compile(_, grammar, seconds, **__):
        calls.append((grammar, seconds))
        if "slow" in grammar and seconds > 1:
            assert release.wait(60)
        if "slowest" in grammar or ("slow" in grammar and seconds < 1):
            raise TimeoutError
        return ""

    async def checked(word):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[word]))
        return (await using.check(params)).structured_outputs

    async def scenario():
        slowest = [asyncio.create_task(checked(f"slowest {i % 20}")) for i in range(40)]
        slow = asyncio.create_task(checked("slow"))
        assert not (await checked("small")).slow and not any(task.done() for task in slowest)
        release.set()
        errors = await asyncio.gather(*slowest, checked("slowest 0"), return_exceptions=True)
        assert all("grammar_timeout_s" in str(error) for error in errors) and (await slow).slow
        with refused("grammar_timeout_s"):
            await checked("slowest 1")

    monkeypatch.setattr(isolation, "run_isolated", compile)
    using = builder()
    asyncio.run(scenario())
    assert len(calls) == len(set(calls)) == 2 * 21 + 1
