"""Ranks in real processes, on gloo, answer as one rank does."""

import dataclasses
import logging
from collections import Counter

import pytest
import torch.distributed as dist

from testbed import plants
from testbed.harness import Harness, assert_same_output, greedy, user
from testbed.standins import cached, picture, tiny
from tests.engine.worker.two_ranks import cramp, two_ranks
from vl_engine import LLM, SamplingParams
from vl_engine.core.warmup import warm_up
from vl_engine.worker.encoder_runner import EncoderRunner

VIDEO, GROWN, SLID = (
    {"role": "user", "content": [{"type": "video", "video": [picture(n, 84, 56) for n in frames], "fps": 2}]}
    for frames in (range(6), range(8), range(4, 12))
)
BATCHES = {
    "no image": [[user("Tell me about the harbour.")]],
    "fewer images than ranks": [[user(picture(1, 140, 112), "What is this?")]],
    "very uneven images": [
        [user(picture(2, 420, 310), picture(3, 56, 56), picture(4, 56, 84), "Compare them.")],
        [user(picture(5, 56, 56), picture(6, 112, 56))],
    ],
    "a video": [[VIDEO]],
    "videos with some of its frame pairs": [[GROWN], [SLID]],
}
SEEDED = SamplingParams(seed=3, top_p=0.9, repetition_penalty=1.2, max_tokens=4, logprobs=5, ignore_eos=True)
LONGER = dataclasses.replace(SEEDED, max_tokens=12, min_tokens=12, ignore_eos=False)  # drafted from, the second time
SCORED = dataclasses.replace(SEEDED, prompt_logprobs=2)


def answers(llm):
    results = [result for batch in BATCHES.values() for result in llm.chat(batch, greedy(4), use_tqdm=False)]
    return results + llm.chat(BATCHES["no image"], LONGER, use_tqdm=False)


def prompt_scores(llm):
    (result,) = llm.chat(BATCHES["fewer images than ranks"], SCORED, use_tqdm=False)
    steps = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [value for token, step in steps for value in (step[token].logprob, max(e.logprob for e in step.values()))]


@pytest.fixture(scope="module")
def folder():
    return str(cached(tiny, vocab_size=601))  # it does not divide among the ranks


@pytest.fixture(scope="module")
def one_rank(folder):
    with LLM(folder) as llm:
        return answers(llm), prompt_scores(llm)


@pytest.fixture(scope="module")
def expected(one_rank):
    return one_rank[0]


@pytest.fixture(scope="module")
def expected_scores(one_rank):
    return one_rank[1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["data", "weights"])
@pytest.mark.parametrize("ranks", [2, 4], ids=["2 ranks", "4 ranks with replicated KV heads"])
def test_ranks_give_one_ranks_logprobs_chunked_and_cached(folder, expected, expected_scores, ranks, mode):
    settings = {"max_num_batched_tokens": 48, "max_num_batched_patches": 400, "async_scheduling": mode == "data"}
    with LLM(folder, tensor_parallel_size=ranks, mm_encoder_tp_mode=mode, **settings) as llm:
        cold, warm = answers(llm), answers(llm)
        assert prompt_scores(llm) == pytest.approx(expected_scores, abs=1e-3)
        assert llm._engine.stats.counters.accepted_draft_tokens
    for first, second, alone in zip(cold, warm, expected, strict=True):
        assert_same_output(first, alone)
        assert_same_output(second, alone)
        assert second.num_cached_tokens == (len(second.prompt_token_ids) - 1) // 16 * 16


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_collectives_and_pixels_of_the_encoder(tiny_checkpoint, tmp_path, monkeypatch, mode):
    calls, phase = Counter(), ["decoder"]

    def count(name, collective):
        return lambda *arguments, **keywords: calls.update([(phase[-1], name)]) or collective(*arguments, **keywords)

    def within(name, method):
        def run(*arguments):
            phase.append(name)
            result = method(*arguments)
            phase.pop()
            return result

        return run

    for name in ("all_reduce", "all_gather", "all_gather_single", "broadcast"):
        monkeypatch.setattr(dist, name, count(name.removesuffix("_single"), getattr(dist, name)))
    for name in ("encode", "store"):
        monkeypatch.setattr(EncoderRunner, name, within(name, getattr(EncoderRunner, name)))
    with two_ranks(tiny_checkpoint, tmp_path / "store", mode) as (harness, tap):
        harness.submit([user(picture(1, 224, 224), picture(2, 56, 56), picture(3, 84, 56))], greedy(1))
        harness.wait_until_decoded(3)
        harness.finish()
        harness.answer([user(picture(4, 56, 112))], greedy(1))

    encoder = {key: number for key, number in calls.items() if key[0] != "decoder"}
    assert harness.core.counters.encoder_batches == 2
    if mode == "data":
        assert encoder == {("store", "all_gather"): 2}
        assert tap.clips == [(1, 56, 56, 3), (1, 56, 84, 3)]
    else:
        assert encoder == {("encode", "all_reduce"): 2 * (2 * harness.model.config.vision.depth + 1)}
        assert len(tap.clips) == 4
    assert tap.longest_message < 56 * 56 * 3, "pixels go through shared memory"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["data", "weights"])
def test_every_rank_warms_its_encoder_and_one_that_runs_out_of_memory_stops_none(tiny_checkpoint, tmp_path, mode):
    settings = {"max_num_seqs": 4, "max_num_batched_patches": 240, "async_scheduling": True}
    conversations = [[user(picture(1, 168, 168), "What is this?")], [user("Tell me about the harbour.")]]
    # Both are over the follower's limit, and each rank takes one.
    large = [user(picture(2, 280, 280), picture(3, 280, 280))]
    with two_ranks(tiny_checkpoint, tmp_path / "store", mode, cramp, **settings) as (harness, tap):
        answers = harness.answer_all(conversations, SCORED)
        assert harness.core.counters.out_of_memory >= 2
        (crowded,) = harness.submit(large, SEEDED)
        harness.wait_until_decoded(3)
        harness.finish()
        tap.clips.clear()
        limits = dataclasses.replace(harness.limits, image_patches=240, step_tokens=16, max_logits=16, max_model_len=24)
        assert warm_up(harness.make_core, limits)
    assert tap.clips[0] == (1, 6 * 28, 10 * 28, 3)
    alone = Harness(tiny_checkpoint)
    for ours, theirs in zip(answers, alone.answer_all(conversations, SCORED), strict=True):
        scores = [[entry.chosen for entry in each.prompt_logprobs if entry] for each in (ours, theirs)]
        assert ours.token_ids == theirs.token_ids and scores[0] == pytest.approx(scores[1], abs=1e-3)
    if mode == "data":  # tried again one by one, both go to rank 0
        assert crowded.token_ids == alone.answer(large, SEEDED).token_ids
    else:
        assert "out of memory" in str(crowded.error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "line", "fallbacks"),
    [
        ("one_shot", "one_shot chosen: faster up to 32 KiB", ()),
        ("wrong_one_shot", "one_shot failed: its sums are wrong", (("all_reduce", "one_shot"),)),
    ],
)
def test_the_one_shot_all_reduce_is_used_only_where_it_is_right_and_faster(
    folder, expected, monkeypatch, caplog, plant, line, fallbacks
):
    monkeypatch.syspath_prepend(plants.FOLDER)
    monkeypatch.setenv("PLANT", plant)
    with caplog.at_level(logging.INFO), LLM(folder, tensor_parallel_size=2) as llm:
        (result,) = llm.chat(BATCHES["no image"], greedy(4), use_tqdm=False)
        assert llm._engine.info.kernel_fallbacks == fallbacks
    assert line in caplog.text
    assert_same_output(result, expected[0])
