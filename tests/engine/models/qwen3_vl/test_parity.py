"""A tiny Qwen3-VL that transformers saved gives transformers' answers, however the engine cuts up the work."""

import asyncio
import dataclasses
import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from testbed import standins
from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture, quantizers
from testbed.standins.adapters import adapted
from testbed.standins.quantized import matrices, with_modules
from tests.engine.models.qwen3_vl.conversations import (
    IMAGE,
    PARAMS,
    STEPS,
    answer_cases,
    cases,
    frames,
    oracle,
    reference,
    watching,
)
from tests.engine.worker.two_ranks import two_ranks
from vl_engine.frontend.regions import find_regions
from vl_engine.lora.store import AdapterStore
from vl_engine.models.config import ModelConfig
from vl_engine.models.qwen3_vl.config import Qwen3VLConfig
from vl_engine.protocol.prefix import page_hashes

SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_batched_patches": 64}


@pytest.mark.parametrize(
    "settings",
    [{}, SMALL_STEPS, {"capture": lambda run: run, "max_num_batched_tokens": 40, "async_scheduling": True}],
    ids=["whole", "in chunks and blocks", "padded as in graphs"],
)
def test_answers_equal_those_of_transformers_cold_and_cached(tiny_qwen3_checkpoint, settings):
    harness = Harness(tiny_qwen3_checkpoint, max_num_seqs=8, **settings)
    cold, warm = answer_cases(harness), answer_cases(harness)
    for answer, expected in cold + warm:
        assert_matches(answer, expected)
    assert all(answer.report.cached_tokens == (len(each.prompt_ids) - 1) // 16 * 16 for answer, each in warm)


@pytest.mark.parametrize("name", ["an image", "a video file"])
@pytest.mark.parametrize("cache_bytes", [0, 2**20], ids=["encoded again", "embedding cached"])
def test_a_prefix_hit_that_ends_inside_an_item_takes_the_right_rows_of_each_level(
    tiny_qwen3_checkpoint, name, cache_bytes
):
    harness, (messages, expected) = Harness(tiny_qwen3_checkpoint, mm_embedding_cache_bytes=cache_bytes), cases()[name]
    prompt = harness.answer(messages, PARAMS).prompt
    hit = max(end for end in range(0, 999, 16) if any(span.start < end < span.end for span in prompt.spans))
    harness.pool.unpublish(harness.pool.match(page_hashes(prompt))[hit // 16 :])
    answer = harness.answer(messages, PARAMS)
    assert (answer.report.cached_tokens, answer.report.cached_media) == (hit, (bool(cache_bytes),))
    assert_matches(answer, expected)


def test_a_preempted_request_gets_its_levels_again(tiny_qwen3_checkpoint):
    conversations = [IMAGE, cases()["ragged images"][0]]
    expected = [reference(messages, 24) for messages in conversations]
    pages = 1 + sum(-(-len(each.prompt_ids) // 16) for each in expected)
    harness = Harness(tiny_qwen3_checkpoint, pages=pages, enable_prefix_caching=False, mm_embedding_cache_bytes=2**20)
    answers = [harness.submit(messages, greedy(24))[0] for messages in conversations]
    harness.wait_until_decoded(4)
    harness.finish()
    assert harness.core.stats().counters.preemptions
    for answer, each in zip(answers, expected, strict=True):
        assert_matches(answer, each)


def test_drafts_are_checked_beside_the_chunks_of_another_requests_image(tiny_qwen3_checkpoint):
    expected = reference(IMAGE, 12)

    def guess(sequence):
        return expected.token_ids[len(sequence.tokens) - sequence.prompt_len :][:2]

    harness = Harness(tiny_qwen3_checkpoint, proposer=ScriptedDrafts(guess), **SMALL_STEPS)
    (first,), (second,) = harness.submit(IMAGE, greedy(12)), harness.submit(cases()["turns"][0], PARAMS)
    harness.finish()
    assert_matches(first, expected)
    assert_matches(second, cases()["turns"][1])
    assert harness.core.counters.accepted_draft_tokens


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_two_ranks_answer_as_transformers_does(tiny_qwen3_checkpoint, tmp_path, mode):
    with two_ranks(tiny_qwen3_checkpoint, tmp_path / "store", mode, **SMALL_STEPS) as (harness, tap):
        for answer, expected in answer_cases(harness):
            assert_matches(answer, expected)
        assert tap.clips, "the second rank encodes too"


@pytest.mark.slow
def test_the_interpreted_triton_kernels_answer_as_transformers_does_in_graphs(request, tmp_path):
    pytest.importorskip("triton")
    messages = [*watching(frames(3, size=(64, 64))), user(picture(3, 40, 150), picture(4, 7, 5))]
    torch.save((messages, reference(messages, 2)), tmp_path / "case.pt")
    module = "tests.engine.models.qwen3_vl.interpreted"
    command, environment = [sys.executable, "-m", module, tmp_path / "case.pt"], os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("level", range(3))
def test_dropping_one_deepstack_level_shows(tiny_qwen3_checkpoint, level):
    harness = Harness(tiny_qwen3_checkpoint)
    add = harness.model.decoder.after_layer
    harness.model.decoder.after_layer = lambda index, x, batch: x if index == level else add(index, x, batch)
    assert logprob_gap(harness.answer(IMAGE, greedy(1)), reference(IMAGE, 1)) > 1e-2


def test_the_old_mrope_layout_shows_on_an_image_and_not_on_text(tiny_qwen3_checkpoint, monkeypatch):
    monkeypatch.setattr(Qwen3VLConfig, "mrope_axes", ModelConfig.mrope_axes)
    harness, (text, expected) = Harness(tiny_qwen3_checkpoint), cases()["text"]
    assert_matches(harness.answer(text, PARAMS), expected)
    assert logprob_gap(harness.answer(IMAGE, greedy(1)), reference(IMAGE, 1)) > 1e-2


def test_a_prompt_that_ends_inside_an_image_gets_the_level_after_a_last_layer(tmp_path):
    """With three layers the last gets a level too. The last chunk is the image's last token alone."""
    folder, image = standins.tiny_qwen3(tmp_path, text={"num_hidden_layers": 3}), IMAGE[0]["content"][0]["image"]
    theirs, harness = Oracle(folder), Harness(folder, max_num_batched_tokens=70, capture=lambda run: run)
    text = "<|vision_start|><|image_pad|>"
    expected = theirs.model(**theirs.processor(text=[text], images=[image], return_tensors="pt")).logits[0, -1]
    prompt = asyncio.run(harness.builder.build(harness.builder.read_prompt(text, multi_modal_data={"image": image})))
    (step,) = harness.answer(prompt, greedy(1)).logprobs
    assert len(prompt.token_ids) == 71 and step.chosen == pytest.approx(expected.log_softmax(0).max().item(), abs=1e-3)


def test_the_embedding_cache_counts_all_four_outputs(tiny_qwen3_checkpoint):
    size = 70 * 4 * 96 * 4  # tokens, outputs, width and bytes
    for capacity, kept in (size, [size]), (size - 1, []):
        harness = Harness(tiny_qwen3_checkpoint, mm_embedding_cache_bytes=capacity)
        harness.answer(IMAGE, greedy(1))
        harness.step()
        assert [each.nbytes for each in harness.worker.encoder_runner.embeddings.values()] == kept


def test_an_fp8_checkpoint_answers_as_its_dequantised_weights_do(tiny_qwen3_checkpoint, tmp_path):
    """As in Qwen's own: scales by block in the decoder's layers, and nothing else quantised."""
    weights = matrices(tiny_qwen3_checkpoint, "model.language_model.layers.")
    config, tensors, dense = quantizers.block_fp8(weights, (32, 32))
    folder = with_modules(tiny_qwen3_checkpoint, tmp_path / "fp8", weights, tensors, config)
    plain = with_modules(tiny_qwen3_checkpoint, tmp_path / "plain", (), {f"{k}.weight": v for k, v in dense.items()})
    answer = Harness(folder).answer(IMAGE, greedy(1))
    assert_matches(answer, Oracle(plain).answer(IMAGE, 1, ignore_eos=True))
    assert logprob_gap(answer, reference(IMAGE, 1)) > 1e-3


def test_an_adapter_that_changes_deepstacks_mergers_and_the_position_table_matches_peft(
    tiny_qwen3_checkpoint, tmp_path
):
    trained = adapted(oracle(), tmp_path, target_modules="all-linear", modules_to_save=["merger", "pos_embed"])
    harness = Harness(tiny_qwen3_checkpoint, enable_lora=True, **SMALL_STEPS)
    with closing(AdapterStore(harness.checkpoint, harness.settings)) as store:
        prompts = harness.prompt(IMAGE, store.add("mine", str(tmp_path))), harness.prompt(IMAGE)
        with_adapter, without = harness.answer_all(prompts, PARAMS)
    assert_matches(with_adapter, trained.answer(IMAGE, STEPS, ignore_eos=True))
    assert_matches(without, cases()["an image"][1])


def test_the_8_bit_cache_survives_a_large_gain_of_the_key_norm(tiny_qwen3_checkpoint, tmp_path):
    """Qwen3 has no key bias; its outliers are in these gains. The queries' gains are small to match."""
    stored, gains = oracle().model.state_dict(), {}
    for name in (name for name in stored if name.endswith(("q_norm.weight", "k_norm.weight"))):
        gains[name] = stored[name].clone()
        gains[name][[15, 31]] *= 100 if "k_norm" in name else 0.01
    folder = with_modules(tiny_qwen3_checkpoint, tmp_path / "gains", (), gains)
    answer = Harness(folder, kv_cache_dtype="int8").answer(IMAGE, greedy(1))
    assert 1e-5 < logprob_gap(answer, Oracle(folder).answer(IMAGE, 1, ignore_eos=True)) < 0.03


def test_regions_run_from_0_to_1000_whatever_the_resize(tiny_qwen3_checkpoint):
    harness = Harness(tiny_qwen3_checkpoint, mm_processor_kwargs={"max_pixels": 10000})
    text = '[{"bbox_2d": [0, 500, 1000, 750], "label": "sea"}, {"point_2d": [100, 1000]}]'
    regions = find_regions(text, harness.prompt(IMAGE), harness.checkpoint.family)
    assert [dataclasses.astuple(each)[:3] for each in regions] == [
        ("box", "sea", (0, 108.5, 333, 162.8)),
        ("point", None, (33.3, 217)),
    ]
