"""Requests that name their end user share the pages of the system prompt and the tools, and nothing else."""

import asyncio
import dataclasses

import pytest

from testbed.standins.pictures import data_url, picture
from tests.engine.inputs.media import pdfs
from tests.engine.inputs.shorthand import builder, chat, image_part, opened, user
from tests.serve.servers import RESPONSES
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.protocol.prefix import PAGE_SIZE, page_hashes, prefix_hashes

SYSTEM = [{"role": "system", "content": "Answer in a few plain words. " * 8}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds a customer's record. " * 4}}]
SECRET = "My account has the number 1234 5678 and is overdrawn. " * 3


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("field", ["user", "safety_identifier"])
def test_another_user_finds_only_the_system_prompt_cached(api, field):
    def ask(*parts, **who):
        return api.chat(SYSTEM + user(*parts), max_tokens=1, cache_salt=field, **who)

    parts = image_part(data_url(picture(1))), pdfs.file_part(pdfs.greys(1)), SECRET
    ask(*parts, **{field: "ann"})
    again, other, nameless = ask(*parts, **{field: "ann"}), ask(*parts, **{field: 7}), ask(*parts)
    unrelated = ask("Something else.", **{field: "cat"})
    assert [item["cached"] for item in again["media"]] == [True, True]
    assert not any(item["cached"] for item in other["media"] + nameless["media"])
    assert (
        PAGE_SIZE < cached_tokens(unrelated) == cached_tokens(other) == cached_tokens(nameless) < cached_tokens(again)
    )


def test_completions_and_responses_keep_users_apart_too(api):
    def complete(name):
        return cached_tokens(api.complete(SECRET, max_tokens=1, user=name))

    def respond(name):
        answer = api.post(RESPONSES, json={"input": SECRET, "max_output_tokens": 1, "safety_identifier": name}).json()
        return answer["usage"]["input_tokens_details"]["cached_tokens"]

    assert complete("ann") == complete("bob") == 0 < complete("ann")
    assert respond("ann") <= respond("bob") <= 2 * PAGE_SIZE < respond("ann")


@pytest.mark.parametrize("checkpoint", ["tiny_checkpoint", "tiny_qwen3_checkpoint"])
def test_the_shared_pages_hold_the_tools_and_end_before_the_users_words(checkpoint, request):
    folder = request.getfixturevalue(checkpoint)
    messages = [*SYSTEM, *user(SECRET), {"role": "system", "content": SECRET}, *user("Go on.")]
    ann, bob = (chat(messages, builder(folder), tools=TOOLS, end_user=name) for name in ("ann", "bob"))
    shared = opened(folder)[1].decode(ann.token_ids[: ann.shared_tokens])
    assert "look_up" in shared and shared.endswith("<|im_start|>user\n") and "account" not in shared
    assert len(set(page_hashes(ann)) & set(page_hashes(bob))) == ann.shared_tokens // PAGE_SIZE
    assert max(length for length, _ in set(prefix_hashes(ann)) & set(prefix_hashes(bob))) <= ann.shared_tokens
    elsewhere = chat(messages, builder(folder), "another key", tools=TOOLS, end_user="ann")
    assert not set(page_hashes(ann)) & set(page_hashes(elsewhere))


def test_an_answers_pages_follow_from_a_private_one_however_short_the_question():
    ann, bob = (chat(SYSTEM + user("Hi"), end_user=name) for name in ("ann", "bob"))
    for length in range(ann.shared_tokens, len(ann.token_ids)):
        last = [page_hashes(dataclasses.replace(each, token_ids=each.token_ids[:length]))[-1] for each in (ann, bob)]
        assert last[0] != last[1]


@pytest.mark.parametrize(("path", "field"), [("/tokenize", "messages"), (f"{RESPONSES}/input_tokens", "input")])
def test_counting_tokens_shares_no_opened_file(api, monkeypatch, path, field):
    salts, load = [], MediaLoader.load
    monkeypatch.setattr(MediaLoader, "load", lambda *given: salts.append(given[2]) or load(*given))
    for _ in range(2):
        assert api.post(path, json={field: user(image_part(data_url(picture(2))))}).status_code == 200
    assert len(set(salts) - {b""}) == 2


def test_a_compiled_constraint_is_private_and_the_tools_grammar_is_shared():
    using = builder()
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["1234"]))
    tools = using.read_chat(user("a"), tools=TOOLS, tool_choice="required").tools

    async def salts(params, tools):
        return {(await using.check(params, tools, end_user=name)).structured_outputs.salt for name in ("ann", "bob")}

    assert len(asyncio.run(salts(choice, None))) == 2
    assert len(asyncio.run(salts(SamplingParams(), tools))) == 1
