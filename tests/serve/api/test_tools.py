"""Structured answers and tools through the `openai` client, on trained weights."""

import json
from typing import Literal

import openai
import pydantic

from testbed.standins import data_url, picture
from tests.serve.servers import HELLO, joined


class Temperature(pydantic.BaseModel):
    degrees: int


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Tokyo"]


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    in_europe: bool


TOOL = openai.pydantic_function_tool(Weather, name="weather")
CALLS = 'I look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def test_parse_returns_a_validated_model(smollm):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    completion = smollm.openai.chat.completions.parse(
        model="smol", messages=messages, response_format=Capital, temperature=0, max_tokens=60
    )
    assert completion.choices[0].message.parsed.city == "Paris"


def test_a_whole_tool_round_trip(smollm):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    request = {"model": "smol", "messages": messages, "tools": [TOOL], "temperature": 0, "max_tokens": 60}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    choice = smollm.openai.chat.completions.parse(**request, **forced).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.parsed_arguments) == ("weather", Weather(city="Paris"))

    with smollm.openai.chat.completions.stream(**request, **forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments and streamed.id != call.id

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}]
    answer = smollm.openai.chat.completions.parse(**request, tool_choice="none", response_format=Temperature)
    assert answer.choices[0].message.parsed == Temperature(degrees=17)


def test_a_tool_result_may_hold_an_image(api):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    result = [{"type": "image_url", "image_url": {"url": data_url(picture(1))}}]
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]
    assert api.chat(messages, max_tokens=1)["media"][0]["original_size"] == [112, 84]


def test_a_named_tool_is_called_and_its_deltas_have_openais_shape(api):
    other = {"type": "function", "function": {"name": "other"}}
    fields = {"tools": [other, TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    [call] = api.chat(**fields, max_tokens=200)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "weather" and Weather.model_validate_json(call["function"]["arguments"])
    chunks = api.chat_chunks(**fields, max_tokens=200)
    first, *rest = (delta for chunk in chunks for delta in chunk["choices"][0]["delta"].get("tool_calls", ()))
    assert (first["type"], first["function"]["name"]) == ("function", "weather") and first["id"].startswith("call_")
    assert all(delta.keys() == {"index", "function"} and delta["index"] == 0 for delta in rest)
    assert "".join(delta["function"]["arguments"] for delta in (first, *rest)) == call["function"]["arguments"]
    assert (joined(chunks), chunks[-1]["choices"][0]["finish_reason"]) == ("", "tool_calls")


def test_with_tool_choice_auto_plain_text_stays_content_and_with_none_so_does_a_call(api):
    choice = api.chat(tools=[TOOL], max_tokens=8, temperature=0)["choices"][0]
    assert choice["message"]["content"] and "tool_calls" not in choice["message"]
    assert api.text(tools=[TOOL], tool_choice="none", guided_choice=[CALLS]) == CALLS


def test_with_tools_and_a_schema_the_model_may_call_or_answer(api):
    fields = {"tools": [TOOL], "guided_json": {"const": {"a": 1}}, "temperature": 0, "max_tokens": 100}
    call, brace = (api.post("/tokenize", json={"prompt": text}).json()["tokens"][0] for text in ("<tool_call>", "{"))
    fields["logit_bias"] = {brace: 100}
    assert json.loads(api.text(**fields)) == {"a": 1}
    fields |= {"logit_bias": {call: 100}, "parallel_tool_calls": False}
    assert api.chat(**fields)["choices"][0]["finish_reason"] == "tool_calls"


def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(api):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    loose = {"type": "function", "function": {"name": "tag", "parameters": schema}}
    assert api.chat(tools=[TOOL, loose], max_tokens=2)["usage"]["completion_tokens"] > 0
    strict = {"type": "function", "function": loose["function"] | {"strict": True}}
    for fields in ({"tools": [TOOL, strict]}, {"tools": [TOOL, loose], "tool_choice": "required"}):
        error = api.refusal({"messages": HELLO, **fields})
        assert error["param"] == "tools" and "'tag'" in error["message"] and "uniqueItems" in error["message"]


def test_json_object_gives_an_object(smollm):
    messages = [{"role": "user", "content": 'Reply with exactly this JSON: {"a": 1}'}]
    text = smollm.text(messages, response_format={"type": "json_object"}, temperature=0, max_tokens=60)
    assert isinstance(json.loads(text), dict)


def test_strict_closes_a_plain_pydantic_schema(smollm):
    def answer(**options):
        schema = {"name": "weather", "schema": Weather.model_json_schema(), **options}
        body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 16}
        comma = smollm.post("/tokenize", json={"prompt": '",'}).json()["tokens"][0]  # it leads to another key
        return smollm.post("/v1/chat/completions", json=body | {"temperature": 0, "logit_bias": {comma: 30}}).json()

    assert answer()["choices"][0]["finish_reason"] == "length"
    assert json.loads(answer(strict=True)["choices"][0]["message"]["content"]).keys() == {"city"}


def test_gbnf_and_the_options_of_structured_outputs(api):
    def text(**constraint):
        answer = api.openai.chat.completions.create(
            model="demo", messages=HELLO, extra_body={"structured_outputs": constraint}
        )
        return answer.choices[0].message.content

    assert text(grammar='root ::= "red" | "blue"') in ("red", "blue")
    compact = text(json=Weather.model_json_schema(), disable_any_whitespace=True, disable_additional_properties=True)
    assert compact in ('{"city":"Paris"}', '{"city":"Tokyo"}')
