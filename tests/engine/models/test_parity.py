"""In float32 the engine gives transformers' tokens and logprobs, however a request is batched, cut or cached."""

import dataclasses

import pytest

from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture
from vl_engine import LLM
from vl_engine.models.qwen2_vl.family import Qwen2VL

NEW_TOKENS = 20  # enough to cross into a new page

CONVERSATIONS = {
    "text": [user("Tell me about the harbour, its ships and the weather there in winter.")],
    "one image": [user(picture(1, 310, 200), "What is this?")],
    "several images": [user("Compare", picture(2, 56, 140), "with", picture(3, 260, 150), picture(4, 30, 30), "now.")],
    "several turns": [
        {"role": "system", "content": "Be brief."},
        user(picture(5, 150, 150), "What is this?"),
        {"role": "assistant", "content": "A picture."},
        user("And this?", picture(6, 200, 90)),
    ],
}


@pytest.fixture(scope="module", params=["tiny_checkpoint", "tiny_qwen2_checkpoint"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def references(folder):
    oracle = Oracle(folder)
    return [oracle.answer(messages, NEW_TOKENS, ignore_eos=True) for messages in CONVERSATIONS.values()]


def check(harness, references, conversations=None):
    answers = harness.answer_all(conversations or CONVERSATIONS.values(), greedy(NEW_TOKENS))
    for answer, reference in zip(answers, references, strict=True):
        assert_matches(answer, reference)
    return answers


def test_alone(folder, references):
    for messages, reference in zip(CONVERSATIONS.values(), references, strict=True):
        assert_matches(Harness(folder).answer(messages, greedy(NEW_TOKENS)), reference)


@pytest.mark.parametrize("overlap", [False, True])
class TestInCompany:
    def test_in_a_batch_that_mixes_prefills_and_decodes(self, folder, references, overlap):
        harness, answers = Harness(folder, async_scheduling=overlap), []
        for messages in CONVERSATIONS.values():
            answers += harness.submit(messages, greedy(NEW_TOKENS))
            for _ in range(3):
                harness.step()
        harness.finish()
        for answer, reference in zip(answers, references, strict=True):
            assert_matches(answer, reference)

    def test_with_16_token_chunks_and_an_encoder_cut_into_steps(self, folder, references, overlap):
        harness = Harness(folder, max_num_batched_tokens=16, max_num_batched_patches=64, async_scheduling=overlap)
        check(harness, references)

    @pytest.mark.parametrize("caching", [False, True])
    def test_after_preemption(self, folder, references, overlap, caching):
        harness = Harness(folder, async_scheduling=overlap, enable_prefix_caching=caching, mm_embedding_cache_bytes=0)
        for messages, reference in zip(CONVERSATIONS.values(), references, strict=True):
            check_preempted(harness, messages, reference)

    def test_from_a_warm_cache(self, folder, references, overlap):
        harness = Harness(folder, async_scheduling=overlap)
        check(harness, references)
        before = dataclasses.replace(harness.core.counters)
        for answer in check(harness, references):
            assert answer.report.cached_tokens == (len(answer.prompt.token_ids) - 1) // 16 * 16
            assert all(answer.report.cached_media)
        assert (harness.core.counters.decoded_media, harness.core.counters.encoded_media) == (6, 6)
        assert (before.decoded_media, before.encoded_media) == (6, 6)


def check_preempted(harness, messages, reference):
    """Takes all the spare pages away in the middle of the answer, until the sequence has lost its own."""
    (answer,) = harness.submit(messages, greedy(NEW_TOKENS))
    preemptions = harness.core.scheduler.preemptions
    while not answer.token_ids:
        harness.step()
    taken = [harness.pool.allocate() for _ in range(harness.pool.available)]
    for _ in range(NEW_TOKENS):
        if harness.core.scheduler.preemptions == preemptions:
            harness.step()
    harness.pool.release(taken)
    harness.finish()
    assert harness.core.scheduler.preemptions == preemptions + 1
    assert_matches(answer, reference)


def test_through_llm_and_its_own_process(folder, references):
    with LLM(str(folder)) as llm:
        results = llm.chat(list(CONVERSATIONS.values()), greedy(NEW_TOKENS), use_tqdm=False)
    for result, reference in zip(results, references, strict=True):
        assert result.prompt_token_ids == reference.prompt_ids
        assert result.outputs[0].token_ids == reference.token_ids
        for step, expected in zip(result.outputs[0].logprobs, reference.logprobs, strict=True):
            assert all(abs(entry.logprob - expected[token]) < 1e-3 for token, entry in step.items())


def test_the_tolerance_would_catch_a_wrong_image(folder, references):
    wrong = Harness(folder).answer([user(picture(99, 310, 200), "What is this?")], greedy(NEW_TOKENS))
    assert logprob_gap(wrong, references[1]) > 0.05


def test_the_tolerance_would_catch_swapped_position_axes(folder, references, monkeypatch):
    right = Qwen2VL.positions

    def swapped(*arguments):
        positions, offset = right(*arguments)
        return positions[:, [0, 2, 1]], offset

    monkeypatch.setattr(Qwen2VL, "positions", swapped)
    assert logprob_gap(Harness(folder).answer(CONVERSATIONS["one image"], greedy(NEW_TOKENS)), references[1]) > 0.01


@pytest.mark.slow
def test_trained_weights_give_transformers_text_in_every_mode(smollm_checkpoint):
    conversations = [
        [user("What is the capital of France?")],
        [user("Name a fruit."), {"role": "assistant", "content": "An apple."}, user("Describe it.")],
    ]
    oracle = Oracle(smollm_checkpoint)
    references = [oracle.answer(messages, NEW_TOKENS, ignore_eos=True) for messages in conversations]
    assert "Paris" in references[0].text

    harness = Harness(smollm_checkpoint, max_model_len=256, pages=32, enable_prefix_caching=False)
    check(harness, references[:1], conversations[:1])  # alone
    check_preempted(harness, conversations[1], references[1])
    harness = Harness(smollm_checkpoint, max_model_len=256, pages=32, max_num_batched_tokens=16)
    check(harness, references, conversations)  # in chunks, so one still prefills while the other decodes
    for answer in check(harness, references, conversations):
        assert answer.report.cached_tokens == (len(answer.prompt.token_ids) - 1) // 16 * 16
