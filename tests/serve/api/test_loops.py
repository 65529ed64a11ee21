"""`repetition_detection` and `prediction` through each API, on a real engine."""

import asyncio
import dataclasses

import pytest

from tests.serve.api.test_responses import events, whole
from tests.serve.servers import COMPLETIONS, HELLO, serving
from vl_engine.demo.drawings import example
from vl_serve.fleet.backend import LocalBackend
from vl_serve.fleet.failover import StreamProgress

RULE = {"max_pattern_size": 8, "min_count": 5}
BEGINNING, PATTERN = "Total: ", "red, "
# The grammar makes a loop, which its forced tokens and the drafts from the answer itself run through quickly.
LOOPING = {"guided_regex": f"{BEGINNING}({PATTERN}){{200}}", "temperature": 0, "max_tokens": 40}


class FailingOver(LocalBackend):
    """Moves a request to a new attempt after every third token, as a fleet does when it loses a replica."""

    async def stream(self, request, record=None):
        progress = StreamProgress(request)
        for attempt in range(request.params.max_tokens):
            remainder = dataclasses.replace(progress.remainder(), id=f"{request.id}-{attempt}")
            for update in await self._first_updates(remainder, 3):
                progress.add(update, 0.0)
                yield [update]
            if progress.finished:
                return

    async def _first_updates(self, request, count):
        arrived, loop, updates = asyncio.Queue(), asyncio.get_running_loop(), []
        self._engine.submit(request, lambda item: loop.call_soon_threadsafe(arrived.put_nowait, item))
        while len(updates) < count and not (updates and updates[-1].finish_reason):
            updates.append(await arrived.get())
        self._engine.abort(request.id)
        return updates


def test_a_loop_ends_a_chat_and_a_completion_at_the_token_that_completes_it(api):
    endless = api.chat(**LOOPING, return_token_ids=True)["choices"][0]
    assert endless["finish_reason"] == "length"
    ids = endless["token_ids"]
    end = next(
        n for n in range(len(ids)) if any(n >= 5 * s and ids[n - 5 * s : n] == ids[n - s : n] * 5 for s in range(1, 9))
    )
    body = {**LOOPING, "repetition_detection": RULE, "return_token_ids": True}
    create = api.openai.chat.completions.create
    choice = create(model="demo", messages=HELLO, extra_body=body).choices[0]
    assert (choice.finish_reason, choice.stop_reason, choice.token_ids) == (
        "repetition",
        "repetition_detected",
        ids[:end],
    )
    chunks = [chunk.choices[0] for chunk in create(model="demo", messages=HELLO, extra_body=body, stream=True)]
    assert ("".join(each.delta.content for each in chunks), chunks[-1].finish_reason) == (
        choice.message.content,
        "repetition",
    )
    assert api.post(COMPLETIONS, json={"prompt": "Hello", **body}).json()["choices"][0]["finish_reason"] == "repetition"
    late = create(model="demo", messages=HELLO, extra_body=body | {"min_tokens": end + 7})
    assert (late.choices[0].finish_reason, late.usage.completion_tokens) == ("repetition", end + 7)


def test_a_loop_ends_at_the_same_token_after_failovers(api, demo_engine):
    request = {"model": "demo", "messages": HELLO, "extra_body": {**LOOPING, "repetition_detection": RULE}}
    with serving(demo_engine, backend=FailingOver(demo_engine)) as fleet:
        assert (
            fleet.openai.chat.completions.create(**request).choices
            == api.openai.chat.completions.create(**request).choices
        )


def test_a_response_that_loops_is_incomplete_in_a_way_that_openais_types_allow(api):
    body = {"input": "Hello", **LOOPING, "repetition_detection": RULE}
    for response in (whole(api, **body), events(api, **body)[-1]["response"]):
        assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens", "stop_reason": "repetition_detected"}


def test_the_servers_default_holds_unless_the_request_has_its_own(demo_engine):
    with serving(demo_engine, repetition_detection=RULE) as api:
        create = api.openai.chat.completions.create
        for value, reason in ((None, "repetition"), (False, "length"), ({}, "length"), (True, "length")):
            body = {**LOOPING, "repetition_detection": value}
            assert create(model="demo", messages=HELLO, extra_body=body).choices[0].finish_reason == reason


def test_a_prediction_reaches_the_engine_as_tokens_within_the_context_and_changes_no_answer(demo_engine):
    class Watched(LocalBackend):
        def stream(self, request, record=None):
            self.request = request
            return super().stream(request, record)

    question = example(1, "colour")
    with serving(demo_engine, backend=(backend := Watched(demo_engine)), max_model_len=256) as api:
        parts = [{"type": "text", "text": text} for text in (question.answer[:4], question.answer[4:])]
        for content, text in ((question.answer, question.answer), (parts, question.answer), ("a " * 10**6, "a " * 999)):
            prediction = {"type": "content", "content": content}
            assert api.text(question.messages(), temperature=0, prediction=prediction) == question.answer
            assert list(backend.request.prediction_ids) == demo_engine.tokenizer.encode(text)[:256]
            assert backend.request.params.prediction is None


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection.min_count"),
        ({"repetition_detection": {"max_pattern": 3}}, "repetition_detection.max_pattern"),
        ({"repetition_detection": "on"}, "repetition_detection"),
        ({"prediction": "text"}, "prediction"),
        ({"prediction": {"type": "content", "content": [{"type": "image_url"}]}}, "prediction"),
    ],
)
def test_a_bad_field_is_named(api, fields, param):
    assert api.refusal({"messages": HELLO, **fields})["param"].startswith(param)
