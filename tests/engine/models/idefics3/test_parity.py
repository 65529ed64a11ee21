"""A tiny Idefics3 that transformers saved gives transformers' answers, however the engine cuts up the work."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from testbed import standins
from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture
from testbed.standins.adapters import adapted
from tests.engine.models.idefics3.conversations import (
    IMAGE,
    PARAMS,
    STEPS,
    answer_cases,
    cases,
    folder,
    oracle,
    reference,
)
from tests.engine.worker.two_ranks import two_ranks
from vl_engine.core.warmup import measure_rates, warm_up
from vl_engine.lora.store import AdapterStore
from vl_engine.protocol.prefix import page_hashes
from vl_engine.worker import self_test

SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_batched_patches": 40}  # less than a tile


@pytest.mark.parametrize(
    "settings",
    [{}, SMALL_STEPS, {"capture": lambda run: run, "max_num_batched_patches": 320, "async_scheduling": True}],
    ids=["whole", "in chunks and blocks", "padded as in graphs"],
)
def test_answers_equal_those_of_transformers_cold_and_cached(settings):
    harness = Harness(folder(), max_num_seqs=8, **settings)
    cold, warm = answer_cases(harness), answer_cases(harness)
    for answer, expected in cold + warm:
        assert_matches(answer, expected)
    assert all(answer.report.cached_tokens == (len(each.prompt_ids) - 1) // 16 * 16 for answer, each in warm)


@pytest.mark.parametrize("options", [{"tied": True}, {"tile": 70}], ids=["a tied head", "pixels past the last patch"])
def test_other_checkpoints_of_the_family(tmp_path, options):
    other = standins.tiny_idefics3(tmp_path, **options)
    assert_matches(
        Harness(other).answer(IMAGE, PARAMS), Oracle(other, backend="pil").answer(IMAGE, STEPS, ignore_eos=True)
    )


def test_patches_in_the_wrong_places_show():
    harness = Harness(folder())
    harness.model.vision.pos_embed._table = harness.model.vision.pos_embed._table.roll(1, 0)
    assert logprob_gap(harness.answer(IMAGE, greedy(1)), reference(IMAGE, 1)) > 1e-2


def test_a_prefix_hit_that_ends_between_tiles_takes_the_right_rows():
    harness, (messages, expected) = Harness(folder(), mm_embedding_cache_bytes=0), cases()["an image"]
    prompt = harness.answer(messages, PARAMS).prompt
    harness.pool.unpublish(harness.pool.match(page_hashes(prompt))[3:])
    answer = harness.answer(messages, PARAMS)
    assert prompt.spans[0].end < answer.report.cached_tokens == 48 < prompt.spans[-1].start
    assert_matches(answer, expected)


def test_a_preempted_request_gets_its_tiles_again():
    conversations = [IMAGE, [user(picture(5, 200, 90), "Why?")]]
    expected = [reference(messages, 24) for messages in conversations]
    pages = 1 + sum(-(-len(each.prompt_ids) // 16) for each in expected)
    harness = Harness(folder(), pages=pages, enable_prefix_caching=False)
    answers = [harness.submit(messages, greedy(24))[0] for messages in conversations]
    harness.wait_until_decoded(2)
    harness.finish()
    assert harness.core.stats().counters.preemptions
    for answer, each in zip(answers, expected, strict=True):
        assert_matches(answer, each)


def test_drafts_change_no_answer():
    expected = reference(IMAGE, 12)
    drafts = ScriptedDrafts(lambda sequence: expected.token_ids[len(sequence.tokens) - sequence.prompt_len :][:2])
    harness = Harness(folder(), proposer=drafts)
    assert_matches(harness.answer(IMAGE, greedy(12)), expected)
    assert harness.core.counters.accepted_draft_tokens


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_two_ranks_answer_as_transformers_does(tmp_path, mode):
    with two_ranks(folder(), tmp_path / "store", mode, max_num_batched_patches=128) as (harness, tap):
        for answer, expected in answer_cases(harness):
            assert_matches(answer, expected)
        assert tap.clips, "the second rank encodes too"


@pytest.mark.slow
def test_the_interpreted_triton_kernels_answer_as_transformers_does_in_graphs(request, tmp_path):
    pytest.importorskip("triton")
    messages = [user(picture(3, 150, 30), "What?")]
    torch.save((messages, reference(messages, 2)), tmp_path / "case.pt")
    module = "tests.engine.models.idefics3.interpreted"
    command, environment = [sys.executable, "-m", module, tmp_path / "case.pt"], os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_gpus_warm_up_and_graph_check_run_on_tiles():
    harness = Harness(folder(), capture=lambda run: run, max_num_batched_patches=200, max_num_batched_tokens=64)
    assert harness.worker.encoder_runner.graphs.buckets == [64, 128, 192, 256]
    assert [error for _, error in self_test._vision_errors(harness.worker)] == [0, 0]
    assert warm_up(harness.make_core, harness.limits)
    assert min(measure_rates(harness.make_core, harness.limits)) > 0
    assert_matches(harness.answer(IMAGE, PARAMS), cases()["an image"][1])


@pytest.mark.parametrize("settings", [{"quantization": "fp8"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_eight_bits_change_the_answer_a_little(settings):
    assert 1e-5 < logprob_gap(Harness(folder(), **settings).answer(IMAGE, greedy(1)), reference(IMAGE, 1)) < 0.2


def test_an_adapter_on_every_linear_layer_matches_peft(tmp_path):
    trained = adapted(oracle(), tmp_path, target_modules="all-linear")
    harness = Harness(folder(), enable_lora=True)
    with closing(AdapterStore(harness.checkpoint, harness.settings)) as store:
        prompts = harness.prompt(IMAGE, store.add("mine", str(tmp_path))), harness.prompt(IMAGE)
        with_adapter, without = harness.answer_all(prompts, PARAMS)
    assert_matches(with_adapter, trained.answer(IMAGE, STEPS, ignore_eos=True))
    assert_matches(without, cases()["an image"][1])


def test_a_raw_prompt_may_hold_one_placeholder_or_the_processors_tokens():
    harness, expected, image = Harness(folder()), cases()["an image"][1], IMAGE[0]["content"][0]["image"]
    text = oracle().processor.apply_chat_template(IMAGE, add_generation_prompt=True, tokenize=False)
    for written in text, expected.prompt_ids:
        raw = harness.builder.read_prompt(written, multi_modal_data={"image": image})
        assert_matches(harness.answer(asyncio.run(harness.builder.build(raw)), PARAMS), expected)
