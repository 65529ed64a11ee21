"""A thinking model through each API: the demo model, under a template that opens <think>, which a budget closes."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.serve.api.test_loops import FailingOver
from tests.serve.api.test_responses import BOX, CALL, INPUT, TOOL, Shape, events, kinds, whole
from tests.serve.servers import HELLO, RESPONSES, joined, serving
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.client.detokenizer import Detokenizer
from vl_engine.demo.drawings import example
from vl_engine.protocol.request import Update
from vl_serve.fleet.backend import LocalBackend

_TURN = "{{- '<|im_start|>' ~ turn['role'] ~ '\\n' -}}"
TEMPLATE = (
    (DEMO_FOLDER / "chat_template.jinja")
    .read_text()
    .replace("assistant\\n'", "assistant\\n<think>\\n'")
    .replace(_TURN, _TURN + "{{- '<think>' ~ turn.reasoning_content ~ '</think>' if turn.reasoning_content -}}")
)
MESSAGES = example(1, "colour").messages()
BUDGET = {"thinking_token_budget": 3, "temperature": 0}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": Shape.model_json_schema(), "strict": True}}


class Scripted(LocalBackend):
    """Writes a given output through the real detokeniser, `size` tokens at a time, and keeps the last request."""

    text, size = "", 1

    async def stream(self, request, record=None):
        self.request, tokenizer = request, self._engine.tokenizer
        detokenizer = Detokenizer(tokenizer, request.params, request.reasoning, request.splits_reasoning)
        token_ids = tokenizer.encode(self.text)
        for start in range(0, len(token_ids), self.size):
            update = Update(0, token_ids[start : start + self.size])
            for token in update.token_ids:
                update.reasoning_tokens += detokenizer.in_reasoning
                update.text += detokenizer.push(token)
            update.reasoning = detokenizer.take_reasoning()
            update.finish_reason = "stop" if start + self.size >= len(token_ids) else None
            yield [update]


@pytest.fixture(scope="module")
def thinker(demo_engine):
    with serving(demo_engine, chat_template=TEMPLATE) as api:
        yield api


@pytest.fixture(scope="module")
def scripted(demo_engine):
    with serving(demo_engine, backend=(backend := Scripted(demo_engine)), chat_template=TEMPLATE) as api:
        yield api, backend


def reasoning_of(chunks):
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert all(delta.get("reasoning") == delta.get("reasoning_content") for delta in deltas)
    return "".join(delta.get("reasoning", "") for delta in deltas)


def test_output_that_never_closes_the_tag_is_all_reasoning(thinker):
    options = {"max_tokens": 5, "ignore_eos": True, "temperature": 0}
    answer = thinker.chat(MESSAGES, return_token_ids=True, **options)
    [choice] = answer["choices"]
    text = thinker.post("/detokenize", json={"tokens": choice["token_ids"]}).json()["prompt"].replace("<|im_end|>", "")
    assert choice["message"] == {"role": "assistant", "content": "", "reasoning": text, "reasoning_content": text}
    assert (choice["finish_reason"], answer["usage"]["completion_tokens_details"]["reasoning_tokens"]) == ("length", 5)
    response = whole(thinker, input=INPUT, **options)
    assert [(item["type"], item["status"]) for item in response["output"]] == [("reasoning", "incomplete")]


@pytest.mark.parametrize("budget", [0, 3])
def test_a_schema_begins_after_the_budget_has_closed_the_reasoning(thinker, demo_engine, budget):
    options = {"thinking_token_budget": budget, "temperature": 0, "response_format": SCHEMA, "n": 2}
    answer, encode = thinker.chat(MESSAGES, return_token_ids=True, **options), demo_engine.tokenizer.encode
    closing = encode("\n") + encode("</think>")
    for choice in answer["choices"]:
        Shape.model_validate_json(choice["message"]["content"])
        assert choice["token_ids"][budget : budget + len(closing)] == closing
        assert choice["message"]["reasoning"] == demo_engine.tokenizer.decode(choice["token_ids"][:budget], None)
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * (budget + len(closing))
    chunks, message = thinker.chat_chunks(MESSAGES, **options | {"n": 1}), answer["choices"][0]["message"]
    assert (reasoning_of(chunks), joined(chunks)) == (message["reasoning"], message["content"])


def test_a_required_call_and_allowed_tokens_begin_after_the_reasoning(thinker, demo_engine):
    tools = [openai.pydantic_function_tool(Shape, name="record")]
    [choice] = thinker.chat(MESSAGES, tools=tools, tool_choice="required", parallel_tool_calls=False, **BUDGET)[
        "choices"
    ]
    Shape.model_validate_json(choice["message"]["tool_calls"][0]["function"]["arguments"])
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["reasoning"]
    only_x = {"allowed_token_ids": demo_engine.tokenizer.encode("x"), "max_tokens": 20}
    message = thinker.chat(MESSAGES, **BUDGET, **only_x)["choices"][0]["message"]
    assert set(message["content"]) == {"x"} and set(message["reasoning"]) - {"x"}


def test_failovers_in_the_reasoning_in_the_tag_and_in_the_answer_change_nothing(thinker, demo_engine):
    options = {"thinking_token_budget": 7, "seed": 1, "temperature": 1.5, "response_format": SCHEMA, "max_tokens": 60}
    expected = thinker.chat(MESSAGES, **options)
    with serving(demo_engine, backend=FailingOver(demo_engine), chat_template=TEMPLATE) as fleet:
        answer = fleet.chat(MESSAGES, **options)
    assert answer["choices"] == expected["choices"]
    assert len({each["usage"]["completion_tokens_details"]["reasoning_tokens"] for each in (answer, expected)}) == 1


def test_a_completion_keeps_its_text_whole(api):
    answer = api.complete("Why?<think>\n", guided_choice=["red", "blue"], max_tokens=30, **BUDGET)
    reasoning, _, rest = answer["choices"][0]["text"].partition("\n</think>\n\n")
    assert reasoning and rest in ("red", "blue")


def test_a_regex_that_spells_out_the_reasoning_holds_from_the_first_token(thinker):
    message = thinker.chat(guided_regex=r"Hm\.<\/think>Yes")["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Hm.</think>Yes"}
    for limit in ({"thinking_token_budget": 2}, {"reasoning_effort": "high"}, {"enable_thinking": False}):
        error = thinker.refusal({"messages": HELLO, "guided_regex": "Hm</think>Yes", **limit})
        assert error["param"] == "guided_regex" and "no budget" in error["message"]


def test_a_server_can_leave_the_reasoning_in_the_content(demo_engine):
    backend = Scripted(demo_engine)
    backend.text = "Hm.\n</think>\n\nRed."
    with serving(demo_engine, backend=backend, chat_template=TEMPLATE, enable_reasoning=False) as api:
        assert api.chat()["choices"][0]["message"] == {"role": "assistant", "content": backend.text}


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_calls_and_boxes_in_the_reasoning_are_only_thoughts(scripted, size):
    api, backend = scripted
    thought, box = f"Maybe {CALL % 'Oslo'} or {BOX}", BOX.replace("84", "56")
    backend.text, backend.size = f"{thought}\n</think>\n\n{box}\n{CALL % 'Paris'}", size
    options = {"tools": [{"function": {"name": "weather"}}], "return_regions": True}
    [choice], chunks = api.chat(MESSAGES, **options)["choices"], api.chat_chunks(MESSAGES, **options)
    message = choice["message"]
    assert (message["reasoning"], message["content"]) == (reasoning_of(chunks), joined(chunks)) == (thought, box)
    assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == [{"city": "Paris"}]
    assert len(choice["regions"]) == 1 and choice["regions"] == chunks[-1]["choices"][0]["regions"]

    found = events(api, input=INPUT, tools=[TOOL])
    assert kinds(found)[:11] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
    ]
    assert "".join(event["delta"] for event in found if event["type"] == "response.reasoning_text.delta") == thought
    for response in (whole(api, input=INPUT, tools=[TOOL]), found[-1]["response"]):
        assert [item["type"] for item in response["output"]] == ["reasoning", "message", "function_call"]
        assert response["output"][0]["content"] == [{"type": "reasoning_text", "text": thought}]


def test_the_reasoning_can_be_left_out_and_is_still_counted(scripted):
    api, backend = scripted
    backend.text, backend.size = "Hm, well.\n</think>\n\nRed.", 1
    answer, chunks = api.chat(include_reasoning=False), api.chat_chunks(include_reasoning=False)
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "Red."}
    assert (reasoning_of(chunks), joined(chunks)) == ("", "Red.")
    response = whole(api, input="Hello", include_reasoning=False)
    assert [item["type"] for item in response["output"]] == ["message"]
    counted = answer["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert 0 < counted == response["usage"]["output_tokens_details"]["reasoning_tokens"]


def test_reasoning_that_is_sent_back_reaches_the_template_from_both_apis(scripted, demo_engine):
    api, backend = scripted
    backend.text, backend.size = "Hm, well.\n</think>\n\nRed.", 1000
    message = api.openai.chat.completions.create(model="demo", messages=HELLO).choices[0].message
    api.openai.chat.completions.create(model="demo", messages=[*HELLO, message, *HELLO])
    prompt = backend.request.prompt.token_ids
    assert "assistant\n<think>Hm, well.</think>Red.<|im_end|>" in demo_engine.tokenizer.decode(prompt)
    output = api.openai.responses.create(model="demo", input=HELLO).output
    api.openai.responses.create(model="demo", input=[*HELLO, *output, *HELLO])
    assert backend.request.prompt.token_ids == prompt


@pytest.mark.parametrize(
    "fields, budget",
    [
        ({}, None),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "low"}, 1024),
        ({"reasoning_effort": "high"}, -1),
        ({"reasoning_effort": "low", "thinking_token_budget": 9}, 9),
        ({"enable_thinking": False}, 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 0),
    ],
)
def test_an_effort_stands_for_a_budget(scripted, fields, budget):
    api, backend = scripted
    backend.text = "Hm"
    api.chat(**fields)
    assert backend.request.params.thinking_token_budget == budget


def test_a_model_that_does_not_reason_shows_none(api):
    answer = api.chat(thinking_token_budget=2, reasoning_effort="none", max_tokens=4)
    assert answer["choices"][0]["message"].keys() == {"role", "content"}
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0
    assert api.refusal({"messages": HELLO, "thinking_token_budget": -2})["param"] == "thinking_token_budget"
    item = {"type": "reasoning", "content": [{"text": 5}]}
    assert api.refusal({"input": [item, *HELLO]}, RESPONSES)["param"] == "input[0].content[0].text"


def test_the_openai_client_parses_a_response_and_its_logprobs_are_the_answers(thinker):
    request = {"model": "demo", "input": INPUT, "text_format": Shape, "top_logprobs": 1, "extra_body": BUDGET}
    with thinker.openai.responses.stream(**request) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Shape)
    reasoning, message = response.output
    assert reasoning.content[0].text == thinker.openai.responses.parse(**request).output[0].content[0].text
    spelled = "".join(entry.token for entry in message.content[0].logprobs[:-1])  # the last is the end token
    assert spelled == f"\n\n{response.output_text}"


@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_of_the_agents_sdk_reasons_before_its_call_and_before_its_answer(thinker, streamed):
    import agents

    class Reading(pydantic.BaseModel):
        sky: Literal["clear"]

    @agents.function_tool
    def look() -> str:
        """Looks."""
        return "Clear."

    # The second turn may call again or answer, so the first call's result ends the run, and a second run goes on.
    settings = agents.ModelSettings(tool_choice="look", max_tokens=80, extra_body=BUDGET)
    caller = agents.Agent("caller", tools=[look], model_settings=settings, tool_use_behavior="stop_on_first_tool")
    reader = agents.Agent("reader", output_type=Reading, model_settings=agents.ModelSettings(extra_body=BUDGET))

    async def run(agent, items):
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{thinker.url}/v1", api_key="none", http_client=http) as client:
            config = agents.RunConfig(model=agents.OpenAIResponsesModel("demo", client), tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, items, run_config=config)
            result = agents.Runner.run_streamed(agent, items, run_config=config)
            assert "reasoning_item_created" in [getattr(event, "name", "") async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    first = asyncio.run(run(caller, "Look."))
    assert [item.type for item in first.new_items] == ["reasoning_item", "tool_call_item", "tool_call_output_item"]
    second = asyncio.run(run(reader, first.to_input_list()))
    assert second.final_output == Reading(sky="clear")
    assert second.context_wrapper.usage.output_tokens_details.reasoning_tokens > 3
