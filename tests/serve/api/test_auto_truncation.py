"""`truncation: "auto"` keeps the instructions, the task and the newest steps that fit every limit."""

import contextlib
import re

import pytest

from testbed.standins.pictures import data_url, picture
from tests.engine.inputs.shorthand import builder, chat, image_part, user
from tests.serve.servers import RESPONSES, serving
from vl_engine.inputs.media.budget import reporting_reads
from vl_engine.inputs.prompts.conversation import AutoTruncation
from vl_engine.protocol.request import Update
from vl_serve.fleet.backend import LocalBackend

CONTEXT = 1024
TASK, GO_ON = {"role": "user", "content": "The task."}, {"role": "user", "content": "Go on."}


class Recording(LocalBackend):
    async def stream(self, request, record=None):
        self.request = request
        yield [Update(0, [1], "a", finish_reason="stop")]


def steps(count, broken=()):
    items = []
    for number in range(count):
        url = "data:;base64,AAAA" if number in broken else data_url(picture(number, 56, 56))
        output = [{"type": "input_text", "text": f"<{number}>"}, {"type": "input_image", "image_url": url}]
        items.append({"type": "function_call", "call_id": str(number), "name": f"[{number}]", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": str(number), "output": output})
    return items


@contextlib.contextmanager
def truncating(engine, **settings):
    """Yields the client, and a function that gives the kept steps, the prompt and the room for the answer."""
    backend = Recording(engine)

    def ask(items, **fields):
        body = {"instructions": "Be brief.", "input": items, "truncation": "auto", **fields}
        assert (response := api.post(RESPONSES, json=body)).status_code == 200, response.text
        token_ids = backend.request.prompt.token_ids
        assert api.post(f"{RESPONSES}/input_tokens", json=body).json()["input_tokens"] == len(token_ids)
        text = engine.tokenizer.decode(token_ids)
        assert "Be brief." in text and re.findall(r"<(\d+)>", text) == re.findall(r"\[(\d+)\]", text)
        return list(map(int, re.findall(r"<(\d+)>", text))), text, backend.request.params.max_tokens

    with serving(engine, backend=backend, **{"max_model_len": CONTEXT} | settings) as api:
        yield api, ask


@pytest.mark.parametrize("ending", [[], [GO_ON]])
def test_a_tool_loop_keeps_its_task_and_all_the_newest_steps_that_leave_room(demo_engine, ending):
    with truncating(demo_engine) as (api, ask):
        kept, text, room = ask([TASK, *steps(30), *ending], max_output_tokens=400)
        assert "The task." in text and 1 < len(kept) < 30 and kept == list(range(kept[0], 30)) and room == 400
        one_more = {"instructions": "Be brief.", "input": [TASK, *steps(30)[2 * kept[0] - 2 :], *ending]}
        assert api.post(f"{RESPONSES}/input_tokens", json=one_more).json()["input_tokens"] > CONTEXT - 400
        assert ask([TASK, *steps(30), *ending])[2] >= CONTEXT // 8
        kept, _, room = ask([TASK, *steps(30), *ending], max_output_tokens=10**6)
        assert len(kept) > 1 and room > CONTEXT // 3
        assert ask([TASK, *steps(2), *ending])[0] == [0, 1]


@pytest.mark.parametrize(
    "limit",
    [
        {"limit_mm_per_prompt": {"image": 3}},
        {"max_media_bytes": int(3.5 * 0.75 * len(data_url(picture(0, 56, 56))))},
        {"max_messages": 8},
    ],
)
def test_steps_are_dropped_for_every_limit(demo_engine, limit):
    with truncating(demo_engine, max_model_len=8192, **limit) as (_, ask):
        assert ask([TASK, *steps(12)])[0] == [9, 10, 11]


def test_a_broken_picture_matters_only_in_a_step_that_would_stay(demo_engine):
    with truncating(demo_engine, limit_mm_per_prompt={"image": 6}, max_model_len=8192) as (api, ask):
        assert ask([TASK, *steps(12, broken=[0, 5])])[0] == list(range(6, 12))
        error = api.refusal({"input": [TASK, *steps(12, broken=[8])], "truncation": "auto"}, RESPONSES)
        assert error["param"] == "input[18].output[1].image_url"
        error = api.refusal({"input": [TASK, *steps(12)], "truncation": "auto", "regions_media_index": 1}, RESPONSES)
        assert "count from the end" in error["message"]


def test_kept_steps_bring_the_message_that_asked_for_them(demo_engine):
    with truncating(demo_engine) as (_, ask):
        kept, text, _ = ask([TASK, {"role": "assistant", "content": "Done."}, GO_ON, *steps(30)])
        assert kept[0] > 0 and "The task." in text and "Go on." in text and "Done." not in text


def test_a_task_that_can_never_fit_is_dropped_only_if_the_user_has_asked_something_since(demo_engine):
    huge = {"role": "user", "content": "a " * 5000}
    with truncating(demo_engine) as (api, ask):
        assert "Go on." in ask([huge, {"role": "assistant", "content": "Done."}, GO_ON])[1]
        error = api.refusal({"input": [huge, *steps(2)], "truncation": "auto"}, RESPONSES)
        assert "maximum context length" in error["message"]


def test_a_task_that_follows_a_greeting_outlasts_the_screenshots_that_come_as_the_users(demo_engine):
    greeting = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    loop = steps(20)
    screens = [item for at in range(0, 40, 2) for item in (*loop[at : at + 2], {"role": "user", "content": "See."})]
    with truncating(demo_engine) as (_, ask):
        kept, text, _ = ask([*greeting, TASK, *screens])
        assert kept[0] > 0 and "The task." in text


def test_each_file_is_read_once_however_many_histories_are_tried():
    urls = [data_url(picture(number, 224, 224)) for number in range(12)]
    messages = [TASK]
    for url in urls:
        messages += [{"role": "assistant", "content": "a"}, *user(image_part(url))]
    with reporting_reads((reads := []).append):
        prompt = chat(messages, builder(max_model_len=700), auto_truncation=AutoTruncation(100))
    assert 1 < len(prompt.media) < 12 and prompt.file_bytes < sum(reads) <= 0.75 * sum(map(len, urls))
