"""/v1/messages, through the `anthropic` client."""

import base64
import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.engine.inputs.media.pdfs import greys
from tests.serve.api.test_reasoning import TEMPLATE, Scripted
from tests.serve.api.test_responses import CALL, EXAMPLE, FUNCTION, QUESTION, URL, Shape
from tests.serve.api.test_streams import Failing
from tests.serve.servers import HELLO, serving, validate
from vl_serve.api.messages import shapes
from vl_serve.fleet.backend import UnavailableError

MESSAGES = "/v1/messages"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
ASKING = {"model": "demo", "messages": [{"role": "user", "content": [IMAGE, QUESTION]}]}
GREEDY = {"max_tokens": 60, "extra_body": {"temperature": 0}}
TOOL = {"name": "weather", "description": "Looks it up.", "input_schema": {"type": "object"}}


def client_of(api, key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=api.url, api_key=key, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def client(api):
    with client_of(api) as client:
        yield client


@pytest.fixture(scope="module")
def scripted(demo_engine):
    backend = Scripted(demo_engine)
    with serving(demo_engine, backend=backend, chat_template=TEMPLATE) as api, client_of(api) as client:
        yield api, client, backend


def test_a_picture_is_answered_whole_and_streamed_and_counted(client, api):
    message = client.messages.create(**ASKING, **GREEDY)
    with client.messages.stream(**ASKING, **GREEDY) as stream:
        assert "".join(stream.text_stream) == message.content[0].text == EXAMPLE.answer
        usage = stream.get_final_message().usage
    assert (message.stop_reason, usage.output_tokens) == ("end_turn", message.usage.output_tokens)
    counted = client.messages.count_tokens(**ASKING).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted > usage.input_tokens
    assert counted == api.chat(EXAMPLE.messages(), max_tokens=1)["usage"]["prompt_tokens"]


def test_an_answer_ends_at_a_limit_or_a_stop_sequence_and_goes_on_from_a_prefill(client):
    start = client.messages.create(**ASKING, **GREEDY | {"max_tokens": 1})
    stopped = client.messages.create(**ASKING, **GREEDY, stop_sequences=[EXAMPLE.answer[-2:]])
    assert (start.stop_reason, stopped.stop_reason) == ("max_tokens", "stop_sequence")
    assert stopped.content[0].text + stopped.stop_sequence == EXAMPLE.answer
    messages = [*ASKING["messages"], {"role": "assistant", "content": start.content}]
    rest = client.messages.create(model="demo", messages=messages, **GREEDY)
    assert start.content[0].text + rest.content[0].text == EXAMPLE.answer


def test_a_schema_and_a_chosen_tool_are_enforced(client):
    assert isinstance(client.messages.parse(**ASKING, **GREEDY, output_format=Shape).parsed_output, Shape)
    tools, choice = [TOOL | {"input_schema": Shape.model_json_schema()}], {"type": "tool", "name": "weather"}
    message = client.messages.create(**ASKING, **GREEDY | {"max_tokens": 200}, tools=tools, tool_choice=choice)
    assert message.stop_reason == "tool_use" and Shape.model_validate(message.content[0].input)


@pytest.mark.parametrize("size", [1, 1000])
def test_thinking_text_and_calls_are_blocks_whole_and_streamed(scripted, size):
    api, client, backend = scripted
    backend.text, backend.size = f"Hm.\n</think>\n\nI look.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}", size
    request = {"model": "demo", "messages": HELLO, "tools": [TOOL], "max_tokens": 2000}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with client.messages.stream(**request) as stream:
        for message in (stream.get_final_message(), client.messages.create(**request)):
            thinking, text, *calls = message.content
            assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "I look.", "tool_use")
            assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert backend.request.params.thinking_token_budget == 1024
    validate(api.post(MESSAGES, json=request).json(), Message, shapes.MessageObject)
    for block in api.post(MESSAGES, json=request | {"stream": True}).text.removesuffix("\n\n").split("\n\n"):
        validate(json.loads(block.partition("data: ")[2]), RawMessageStreamEvent, shapes.MessageEvent)


def test_an_agents_history_gives_the_prompt_of_the_same_chat(scripted):
    api, client, backend = scripted
    backend.text, backend.size = f"Hm.\n</think>\n\n{CALL % 'Oslo'}", 1000
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "Be brief.", "Rhyme.")]
    request = {"model": "demo", "system": system, "tools": [TOOL], "max_tokens": 99}
    answer = client.messages.create(messages=HELLO, **request).content
    data = base64.b64encode(greys(2)).decode()
    document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}
    result = {"type": "tool_result", "tool_use_id": answer[-1].id, "content": [IMAGE], "cache_control": {"type": "x"}}
    turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": [result, document, QUESTION]}]
    small = {"mm_processor_kwargs": {"max_pixels": 112 * 112}}
    client.beta.messages.create(messages=[*HELLO, *turns], **request, extra_body=small)
    prompt = backend.request.prompt

    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [{"role": "system", "content": "Be brief.\nRhyme."}, *HELLO]
    chat += [{"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}, {"role": "tool", "images": [URL]}]
    chat += [{"role": "user", "content": [{"type": "file", "file_data": data}, QUESTION]}]
    api.chat(chat, tools=[{"type": "function", "function": FUNCTION}], **small)
    assert (prompt.token_ids, len(prompt.media)) == (backend.request.prompt.token_ids, 3)


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def defining(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


def test_the_model_sees_the_tools_that_additions_and_removals_leave(scripted):
    _, client, backend = scripted
    backend.text, backend.size = "Hm", 1000
    kept, dropped, added = TOOL, TOOL | {"name": "tides"}, TOOL | {"name": "stars"}

    def prompt(tools, *blocks):
        messages = [*HELLO, {"role": "system", "content": list(blocks)}]
        client.beta.messages.create(model="demo", max_tokens=9, messages=messages, tools=tools)
        return backend.request.prompt.token_ids

    changes = [change("removal", "weather"), change("removal", "tides"), change("addition", "weather")]
    changes += [defining(added | {"description": "An earlier one."}), defining(added)]
    assert prompt([kept, dropped], *changes) == prompt([kept, added]) != prompt([kept, dropped])


def showing(*blocks):
    return {"system": "Hi", "messages": [{"role": "user", "content": [QUESTION, *blocks]}]}


@pytest.mark.parametrize(
    "fields, words",
    [
        (showing({"type": "image", "source": {"type": "url", "url": "data:,a"}}), "messages[0].content[1].source"),
        (showing({"type": "image", "source": {"type": "file", "file_id": "1"}}), "stores no files"),
        (showing({"type": "tool_use"}), "messages[0].content[1].type must be"),
        (showing({"type": "text", "text": "a " * 50_000}), "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0] needs an input_schema"),
        ({"tools": [TOOL | {"input_schema": 5}]}, "tools[0].input_schema must be an object"),
        (showing(change("removal", "weather")), "messages[0].content[1].tool.name must name a tool"),
        (showing(defining(TOOL | {"input_schema": 5})), "content[1].tool.definition.input_schema must be an object"),
        ({"tool_choice": {"type": "all"}}, "tool_choice.type"),
    ],
)
def test_a_bad_field_is_named_as_the_client_wrote_it_in_anthropics_shape(api, fields, words):
    response = api.post(MESSAGES, json={"messages": HELLO, **fields})
    validate(response.json(), anthropic.types.ErrorResponse, shapes.MessageError)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_the_key_comes_in_its_own_header(demo_engine):
    with serving(demo_engine, keys=("secret",)) as api, client_of(api, "secret") as right, client_of(api) as wrong:
        assert right.messages.count_tokens(**ASKING).input_tokens and right.models.list().data[0].id == "demo"
        with pytest.raises(anthropic.AuthenticationError) as caught:
            wrong.messages.create(**ASKING, **GREEDY)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_stream_that_fails_raises_in_the_client(demo_engine):
    backend = Failing(demo_engine, UnavailableError("No replica is up."), after=1)
    with serving(demo_engine, backend=backend) as api, client_of(api) as client:
        stream = client.messages.create(**ASKING, **GREEDY, stream=True)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(stream)
