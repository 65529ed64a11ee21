"""/v1/responses, through the `openai` client and the Agents SDK."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serve.api.test_streams import Failing
from tests.serve.servers import RESPONSES, serving, validate
from vl_engine.demo.drawings import example
from vl_engine.protocol.request import Update
from vl_serve.api.responses import shapes
from vl_serve.fleet.backend import LocalBackend, UnavailableError

EXAMPLE = example(1, "colour")
[IMAGE, QUESTION] = EXAMPLE.messages()[0]["content"]
URL = IMAGE["image_url"]["url"]
PARTS = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": QUESTION["text"]}]
INPUT = [{"role": "user", "content": PARTS}]
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object"}}
TOOL = {"type": "function", **FUNCTION}
BOX = "<|box_start|>(0,28),(84,56)<|box_end|>"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


class Shape(pydantic.BaseModel):
    colour: Literal["red", "green"]


def whole(api, **body):
    response = api.post(RESPONSES, json=body)
    assert response.status_code == 200, response.text
    validate(response.json(), Response, shapes.ResponseObject)
    return response.json()


def events(api, **body):
    """They are checked against the `openai` package's types."""
    response = api.post(RESPONSES, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    found = []
    for number, block in enumerate(response.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        found.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        validate(event, ResponseStreamEvent, shapes.ResponseEvent)
    return found


def kinds(found):
    """The events' types, with each run of deltas as one."""
    names = [event["type"].removeprefix("response.") for event in found]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


class Scripted(LocalBackend):
    """Answers with a given text, in pieces of a given length, and keeps the last prompt."""

    text, size, tokens = "", 1, (5,)

    async def stream(self, request, record=None):
        self.prompt = request.prompt
        for start in range(0, len(self.text) + 1, self.size):
            last = start + self.size > len(self.text)
            yield [
                Update(
                    0, list(self.tokens), self.text[start : start + self.size], finish_reason="stop" if last else None
                )
            ]


@pytest.fixture(scope="module")
def scripted(demo_engine):
    with serving(demo_engine, backend=(backend := Scripted(demo_engine)), max_model_len=2048) as api:
        yield api, backend


def test_create_answers_about_a_picture_as_a_chat_does(api):
    chat = api.chat(EXAMPLE.messages(), temperature=0)
    response = api.openai.responses.create(model="demo", input=INPUT, temperature=0, metadata={"job": "7"})
    assert response.output_text == chat["choices"][0]["message"]["content"] == EXAMPLE.answer
    assert (response.status, response.metadata, response.media[0]["cached"]) == ("completed", {"job": "7"}, True)
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        chat["usage"]["completion_tokens"],
    )
    assert usage.input_tokens_details.cached_tokens == (usage.input_tokens - 1) // 16 * 16
    assert api.openai.responses.input_tokens.count(model="demo", input=INPUT).input_tokens == usage.input_tokens


def test_stream_gives_openais_events_in_order(api):
    with api.openai.responses.stream(model="demo", input=INPUT, temperature=0) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == EXAMPLE.answer
    assert kinds(events(api, input=INPUT, temperature=0)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_parse_returns_a_validated_model_whole_and_streamed(api):
    request = {"model": "demo", "input": INPUT, "text_format": Shape, "temperature": 0}
    parsed = api.openai.responses.parse(**request).output_parsed
    with api.openai.responses.stream(**request) as stream:
        assert isinstance(parsed, Shape) and stream.get_final_response().output_parsed == parsed


def test_an_answer_that_is_cut_short_is_incomplete(api):
    body = {"input": "Hello", "max_output_tokens": 2, "ignore_eos": True}
    last = events(api, **body)[-1]
    assert last["type"] == "response.incomplete"
    for response in (whole(api, **body), last["response"]):
        assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
        assert (response["incomplete_details"], response["usage"]["output_tokens"]) == (
            {"reason": "max_output_tokens"},
            2,
        )


def test_logprobs_regions_and_timings_are_those_of_a_chat(api):
    messages = example(1, "locate").messages()
    fields = {"temperature": 0, "top_logprobs": 2, "return_regions": True, "return_timings": True}
    [choice] = api.chat(messages, logprobs=True, **fields)["choices"]
    body = {"input": messages, "include": ["message.output_text.logprobs"], **fields}
    found = events(api, **body)
    for response in (whole(api, **body), found[-1]["response"]):
        ours, theirs = response["output"][0]["content"][0]["logprobs"], choice["logprobs"]["content"]
        assert [(each["token"], len(each["top_logprobs"])) for each in ours] == [(each["token"], 2) for each in theirs]
        assert [each["logprob"] for each in ours] == pytest.approx([each["logprob"] for each in theirs], abs=1e-3)
        assert response["regions"] == choice["regions"] != [] and response["timings"]["generation"] > 0
    streamed = [each for event in found if event["type"].endswith("delta") for each in event["logprobs"]]
    assert streamed == ours[: len(streamed)] and len(streamed) >= len(ours) - 1  # the end token adds no text


def test_the_caller_chooses_the_picture_that_regions_belong_to(scripted):
    api, backend = scripted
    backend.text, backend.size, backend.tokens = "", 1, api.post("/tokenize", json={"prompt": BOX}).json()["tokens"]
    body = {"input": [{"role": "user", "content": [PARTS[0], *PARTS]}]}
    for index in (0, 1):
        assert [each["media_index"] for each in whole(api, regions_media_index=index, **body)["regions"]] == [index]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_text_and_calls_become_items_however_they_arrive(scripted, size):
    api, backend = scripted
    backend.text, backend.size = f"I look.\n{CALL % 'Paris'}\n{CALL % 'Oslo'}", size
    found = events(api, input="Hello", tools=[TOOL])
    for response in (whole(api, input="Hello", tools=[TOOL]), found[-1]["response"]):
        message, *calls = response["output"]
        assert message["content"][0]["text"] == "I look." and len({call["call_id"] for call in calls}) == 2
        assert [(call["name"], json.loads(call["arguments"])["city"]) for call in calls] == [
            ("weather", "Paris"),
            ("weather", "Oslo"),
        ]
    call_events = [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
    ]
    assert kinds(found)[8:] == [*call_events, *call_events, "completed"]
    assert [event["item"] for event in found if event["type"] == "response.output_item.done"] == response["output"]
    for call in calls:
        assert "".join(e.get("delta", "") for e in found if e.get("item_id") == call["id"]) == call["arguments"]


def test_an_empty_answer_is_an_empty_message(scripted):
    api, backend = scripted
    backend.text = ""
    for response in (whole(api, input="Hello"), events(api, input="Hello")[-1]["response"]):
        assert [item["content"][0]["text"] for item in response["output"]] == [""]


def test_a_history_of_items_makes_the_same_prompt_as_its_chat(scripted):
    api, backend = scripted
    backend.text, backend.size = f"I look.\n{CALL % 'Paris'}\n{CALL % 'Oslo'}", 1000
    output = api.openai.responses.create(model="demo", input="Hello", tools=[TOOL]).output
    results = ["Sunny.", [{"type": "input_text", "text": "See:"}, PARTS[0]]]
    history = [{"role": "user", "content": "Hello"}, {"type": "reasoning", "id": "rs_1", "summary": []}, *output]
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(output[1:], results, strict=True)
    ]
    api.openai.responses.create(model="demo", instructions="Be brief.", input=history, tools=[TOOL])
    calls = [{"function": {"name": "weather", "arguments": call.arguments}} for call in output[1:]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "I look.", "tool_calls": calls},
        {"role": "tool", "content": "Sunny."},
        {"role": "tool", "content": [{"type": "text", "text": "See:"}, IMAGE]},
    ]
    chat = api.post("/tokenize", json={"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]})
    assert backend.prompt.token_ids == chat.json()["tokens"] and len(backend.prompt.media) == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "b"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "b"}]},
    ],
)
def test_tool_choice_forces_a_call(api, choice):
    tools = [{"type": "function", "name": name} for name in "abc"]
    [call] = whole(api, input="Hello", tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=0)[
        "output"
    ]
    assert (call["type"], call["name"], json.loads(call["arguments"])) == ("function_call", "b", {})


def test_truncation_drops_the_oldest_turns_only_if_asked(scripted, demo_engine):
    api, backend = scripted
    turns = [
        {"role": role, "content": f"<{number}> " + "a " * 20} for number in range(60) for role in ("user", "assistant")
    ]
    body = {"instructions": "Be brief.", "input": [*turns, {"role": "user", "content": "The last."}]}
    error = api.refusal(body, RESPONSES)
    assert error["param"] == "input" and "maximum context length" in error["message"]
    whole(api, truncation="auto", **body)
    prompt = demo_engine.tokenizer.decode(backend.prompt.token_ids)
    assert [words in prompt for words in ("Be brief.", "<0>", "<59>", "The last.")] == [
        True
    ] * 4 and "<1>" not in prompt
    assert api.refusal({"input": "a " * 5000, "truncation": "auto"}, RESPONSES)["param"] == "input"


def showing(**part):
    return {
        "instructions": "Look.",
        "input": [{"role": "user", "content": [PARTS[1], {"type": "input_image", **part}]}],
    }


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing. Send the whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"input": []}, "input", "at least one message"),
        ({"input": 5}, "input", "a string or a list of items"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "set store to false"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "custom_tool_call"),
        ({"input": [{"role": "wizard", "content": "a"}], "instructions": "b"}, "input[0].role", "input[0].role must"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].output", "input[0].output must"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].arguments", "string"),
        (showing(file_id="file-1"), "input[0].content[1].file_id", "data URL"),
        (showing(type="input_audio"), "input[0].content[1].type", "input_image"),
        (showing(image_url="data:,text"), "input[0].content[1].image_url", "input[0].content[1].image_url"),
        (
            showing(image_url=example(1, "colour", (640, 480)).drawings[0].data_url()[:422]),
            "input[0].content[1].image_url",
            "damaged",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "runs no tool itself"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0]", "beside type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "tools[0].name must be a string"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "b"}}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}}, "text.format", "text.format cannot"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"instruction": "a"}, "instruction", "Did you mean 'instructions'?"),
        ({"messages": INPUT}, "messages", "Use /v1/chat/completions"),
    ],
)
def test_a_bad_field_is_named_as_the_client_wrote_it(api, fields, param, words):
    error = api.refusal({"input": "Hello", "stream": True, **fields}, RESPONSES)
    assert error["param"] == param and words in error["message"]


def test_the_routes_for_stored_things_say_why_they_are_missing(api):
    for call in (lambda: api.openai.responses.retrieve("resp_1"), api.openai.conversations.create):
        with pytest.raises(openai.NotFoundError, match="stores nothing"):
            call()


def test_a_failure_in_mid_stream_raises_in_the_client_and_ends_in_a_failed_response(demo_engine):
    with serving(demo_engine, backend=Failing(demo_engine, UnavailableError("No replica is left."), 1)) as api:
        endless = {"ignore_eos": True}
        *_, error, failed = events(api, input="Hello", **endless)
        with pytest.raises(openai.APIError, match="No replica is left"):
            list(api.openai.responses.create(model="demo", input="Hello", stream=True, extra_body=endless))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": "No replica is left."}


@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_of_the_agents_sdk_calls_a_tool_and_answers_from_its_result(smollm, streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = set()

    class Temperature(pydantic.BaseModel):
        degrees: int

    @agents.function_tool
    def weather(city: Literal["Paris", "Tokyo"]) -> str:
        """Gives the weather in a city."""
        asked.add(city)
        return f"It is 17 degrees in {city}."

    settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=60)
    agent = agents.Agent(
        name="forecaster", model="smol", tools=[weather], output_type=Temperature, model_settings=settings
    )

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{smollm.url}/v1", api_key="none", http_client=http) as client:
            provider = agents.OpenAIProvider(openai_client=client)
            assert isinstance(provider.get_model("smol"), agents.OpenAIResponsesModel)
            options = {"run_config": agents.RunConfig(model_provider=provider, tracing_disabled=True), "max_turns": 5}
            if not streamed:
                return await agents.Runner.run(agent, "What is the weather in Paris?", **options)
            result = agents.Runner.run_streamed(agent, "What is the weather in Paris?", **options)
            assert "run_item_stream_event" in [event.type async for event in result.stream_events()]
            return result

    assert (asyncio.run(run()).final_output, asked) == (Temperature(degrees=17), {"Paris"})
