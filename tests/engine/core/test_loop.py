"""Caching, batching and the isolation of faults, on a real model."""

import dataclasses
import math

import pytest
import torch

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine import EngineError, RequestError, SamplingParams
from vl_engine.core.rates import LinearCost
from vl_engine.core.warmup import run_sample_requests
from vl_engine.protocol.messages import Abort
from vl_engine.protocol.prefix import page_hashes
from vl_engine.protocol.request import Prompt, Span

TEXT = [user("Tell me about the harbour.")]


def ask(seed, question="What is this?", side=168):
    return [user(picture(seed, side, side), question)]


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def make(request, tiny_checkpoint):
    return lambda **settings: Harness(tiny_checkpoint, async_scheduling=request.param, **settings)


def test_images_that_differ_in_one_pixel_share_no_page(make):
    harness, first = make(), picture(1, 168, 168)
    second = first.copy()
    second.putpixel((167, 167), tuple(value ^ 1 for value in first.getpixel((167, 167))))
    a, b = (harness.answer([user(image, "What is this?")]) for image in (first, second))
    assert a.prompt.token_ids == b.prompt.token_ids
    before_image = a.prompt.spans[0].start // 16
    assert set(page_hashes(a.prompt)) & set(page_hashes(b.prompt)) == set(page_hashes(a.prompt)[:before_image])
    assert (b.report.cached_tokens, b.report.cached_media) == (before_image * 16, (False,))


def test_a_known_image_behind_new_text_is_prefilled_but_not_decoded_or_encoded(make):
    harness, messages = make(), [user("Some other opening words.", picture(1, 168, 168))]
    harness.answer(ask(1))
    answer = harness.answer(messages)
    assert answer.report.cached_media == (True,)
    assert answer.report.cached_tokens <= answer.prompt.spans[0].start
    assert (harness.core.counters.decoded_media, harness.core.counters.encoded_media) == (1, 1)
    assert answer.token_ids == make().answer(messages).token_ids


def test_cached_pages_spare_an_image_whose_embedding_has_gone(make):
    harness, messages = make(mm_embedding_cache_bytes=0), ask(1, "A question long enough to fill another page. " * 2)
    first, second = harness.answer(messages), harness.answer(messages)
    assert not harness.worker.encoder_runner.embeddings
    assert (second.token_ids, harness.core.counters.decoded_media) == (first.token_ids, 1)


def test_one_image_sent_by_many_at_once_is_encoded_once(make):
    harness = make()
    harness.answer_all([[user(f"Question {number}:", picture(1, 168, 168))] for number in range(8)])
    assert (harness.core.counters.decoded_media, harness.core.counters.encoded_media) == (1, 1)


@pytest.mark.parametrize(("budget", "batches"), [(4 * 144, 1), (2 * 144, 2)])
def test_images_of_different_requests_share_encoder_batches_under_the_budget(make, budget, batches):
    harness = make(max_num_batched_patches=budget)
    for seed in range(4):
        harness.submit(ask(seed))
    harness.wait_until_decoded(4)
    harness.finish()
    assert harness.core.counters.encoder_batches == batches


def test_a_stream_keeps_running_while_a_large_image_is_encoded(make):
    harness = make(max_num_batched_patches=16)
    (talker,) = harness.submit(TEXT, greedy(200))
    harness.submit(ask(1, side=336))
    harness.wait_until_decoded(1)
    while not harness.core.counters.encoded_media:
        harness.step()
    assert len(talker.token_ids) >= harness.model.config.vision.depth - 1


def test_the_embedding_cache_keeps_to_its_bytes(make):
    size = 3 * 36 * 128 * 4  # three of these images
    harness = make(mm_embedding_cache_bytes=size)
    for seed in range(7):
        harness.submit(ask(seed))
    while harness.core.busy:
        harness.step()
        assert sum(tensor.nbytes for tensor in harness.worker.encoder_runner.embeddings.values()) <= size
    assert len(harness.worker.encoder_runner.embeddings) == 3


def test_image_rows_go_by_spans_and_not_by_token_id(make):
    harness = make(enable_prefix_caching=False)
    prompt = harness.prompt(ask(1))
    (span,) = prompt.spans
    relabelled = [7 if span.start <= index < span.end else token for index, token in enumerate(prompt.token_ids)]
    assert harness.answer(Prompt(relabelled, prompt.spans)).token_ids == harness.answer(prompt).token_ids
    placeholder = harness.model.config.image_token_id
    assert harness.answer(prompt, greedy(4, logit_bias={placeholder: 100})).token_ids == [placeholder] * 4


@pytest.mark.parametrize("caching", [True, False])
def test_the_choices_of_one_request_share_its_prefill(make, caching):
    harness = make(enable_prefix_caching=caching)
    answers = harness.answer_all([ask(1)], SamplingParams(n=3, seed=1, max_tokens=6, ignore_eos=True))
    shared = (len(answers[0].prompt.token_ids) - 1) // 16 * 16
    assert [answer.report.cached_tokens for answer in answers] == [0, shared, shared]
    assert len({tuple(answer.token_ids) for answer in answers}) == 3
    assert harness.answer(ask(1)).report.cached_tokens == (shared if caching else 0)


def test_a_seeded_answer_is_the_same_alone_in_a_batch_and_after_preemption(make):
    params = SamplingParams(seed=5, max_tokens=60, ignore_eos=True, top_p=0.9, frequency_penalty=0.5)
    alone = make().answer(ask(1), params)
    crowded = make(pages=14, max_model_len=200)
    answers = crowded.answer_all([TEXT, [user("Hello there")], ask(1)], params)
    assert crowded.core.scheduler.preemptions
    assert answers[-1].token_ids == alone.token_ids


@pytest.mark.parametrize("steps", range(7))
def test_an_abort_at_any_moment_frees_everything_and_spares_the_others(make, steps):
    harness = make(max_num_batched_tokens=32, max_num_batched_patches=72)
    (victim,), (other,) = harness.submit(ask(1), greedy(500)), harness.submit(ask(2))
    for _ in range(steps):
        harness.step()
    harness.core.post(Abort((victim.seq_id,)))
    harness.finish()
    assert len(victim.token_ids) <= steps
    assert other.token_ids == make().answer(ask(2)).token_ids
    assert not any(entry.holders for entry in harness.core.scheduler.embeddings)


@pytest.mark.parametrize(
    ("raised", "seen"), [(RequestError("The file is cut short."), RequestError), (OSError("/secret"), EngineError)]
)
def test_a_file_that_cannot_be_decoded_fails_its_own_request_only(make, raised, seen):
    class Damaged:
        def load(self):
            raise raised

    harness = make()
    prompt = harness.prompt(ask(1))
    span = Span(prompt.spans[0].start, dataclasses.replace(prompt.spans[0].media, source=Damaged()))
    bad, good = harness.answer_all([Prompt(prompt.token_ids, (span,)), ask(2)])
    assert type(bad.error) is seen and "/secret" not in str(bad.error)
    assert (good.error, len(good.token_ids)) == (None, 8)


def test_running_out_of_memory_in_the_encoder_fails_only_the_image_that_is_too_large(make):
    harness = make()
    block = harness.model.vision.blocks[1]

    def cramped(batch):
        if len(batch.x) > 300:
            raise torch.OutOfMemoryError("CUDA out of memory")
        block(batch)

    harness.model.vision.blocks[1] = cramped
    (small,), (large,), (other,) = (harness.submit(m) for m in (ask(1), ask(2, side=336), ask(3)))
    harness.wait_until_decoded(3)
    harness.finish()
    assert "out of memory" in str(large.error)
    assert [small.token_ids, other.token_ids] == [answer.token_ids for answer in make().answer_all([ask(1), ask(3)])]


@pytest.mark.parametrize("params", [greedy(), SamplingParams(seed=1, top_p=0.9, max_tokens=8, ignore_eos=True)])
def test_non_finite_logits_fail_their_own_request_and_poison_no_cache(make, monkeypatch, params):
    harness = make()
    merge = harness.model.vision.merge
    with monkeypatch.context() as patch:
        patch.setattr(harness.model.vision, "merge", lambda batch: (merge(batch)[0].fill_(math.nan),))
        bad, good = harness.answer_all([ask(1), TEXT], params)
    assert "not finite" in str(bad.error) and not bad.token_ids
    assert good.token_ids == make().answer(TEXT, params).token_ids
    assert harness.answer(ask(1), params).token_ids == make().answer(ask(1), params).token_ids


def test_stats_count_the_work_that_waits(make):
    harness = make(max_num_seqs=1)
    harness.submit(TEXT, greedy(50))
    (waiting,) = harness.submit(ask(1))
    harness.step()
    stats, shared = harness.core.stats(), harness.pool.match(page_hashes(waiting.prompt))
    [image] = waiting.prompt.media
    assert (image.grid.patches, image.weighted_patches) == (144, 24)
    assert (stats.running, stats.waiting, stats.pending_patches) == (1, 1, 24)
    assert stats.pending_prefill_tokens == len(waiting.prompt.token_ids) - 16 * len(shared)
    harness.finish()
    stats = harness.core.stats()
    assert (stats.pending_patches, stats.pending_prefill_tokens, stats.kv_used_tokens) == (0, 0, 0)
    assert (len(stats.cached_media), stats.counters.output_tokens) == (1, 58)


def test_the_meter_learns_rates_that_start_far_off():
    cost, true = LinearCost(1.0, 1.0, 1.0), (0.01, 1e-4, 5e-4)
    for step in range(2000):
        amounts = (1, 1000 * (step % 5 == 0), (1, 8, 64)[step % 3])
        cost.observe(sum(rate * amount for rate, amount in zip(true, amounts, strict=True)), *amounts)
    assert cost.rates == pytest.approx(true, rel=0.05)


def test_the_warm_up_encodes_prefills_and_decodes_and_leaves_nothing_on_the_ranks(make):
    harness = make()
    harness.core._send = lambda _: None
    run_sample_requests(harness.core, harness.limits)
    assert (harness.core.counters.encoded_media, harness.core.counters.output_tokens) == (3, 12)
    assert not harness.worker.encoder_runner.embeddings
