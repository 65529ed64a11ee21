"""Tiny hybrids, dense and with experts, give transformers' answers, however the engine cuts up the work."""

import os
import subprocess
import sys
import time
from contextlib import closing
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture
from testbed.standins.adapters import adapted
from testbed.standins.quantized_hybrids import quantized_as_published
from testbed.standins.qwen3_5 import cached_hybrid
from testbed.standins.right_head import cached_right_head
from tests.engine.models.qwen3_vl.conversations import IMAGE, PARAMS, STEPS, frames, watching
from tests.engine.worker.two_ranks import two_ranks_in_turn
from vl_engine import LLM
from vl_engine.lora.store import AdapterStore
from vl_engine.protocol.step import ZERO_STATE

SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_batched_patches": 64}  # so chunks end inside images
TEXT = [user("Tell me about the harbour. " * 3)]
TURNS = [*IMAGE, {"role": "assistant", "content": "Nothing."}, *watching(frames(4, 3)), user(picture(2, 64, 64))]
CONVERSATIONS = [TEXT, IMAGE, watching(frames(5)), TURNS]
both_kinds = pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
both_formats = pytest.mark.parametrize("method", ["fp8", "gptq"])


def folder_of(experts):
    return cached_hybrid(mtp=True, experts=experts)


@cache
def oracle(experts):
    return Oracle(folder_of(experts))


@cache
def references(experts):
    return [oracle(experts).answer(each, STEPS, ignore_eos=True, do_sample_frames=False) for each in CONVERSATIONS]


def assert_answers(harness, experts):
    answers = harness.answer_all(CONVERSATIONS, PARAMS)
    for answer, expected in zip(answers, references(experts), strict=True):
        assert_matches(answer, expected)
    return answers


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Gives a quantised checkpoint, and transformers' answer with the weights that it stands for."""

    @cache
    def make(method, experts):
        stored, plain = quantized_as_published(folder_of(experts), tmp_path_factory.mktemp(method), method)
        return stored, Oracle(plain).answer(IMAGE, STEPS, ignore_eos=True)

    return make


@both_kinds
@pytest.mark.parametrize(
    "settings",
    [{}, SMALL_STEPS, {"capture": lambda run: run, "max_num_batched_tokens": 40, "async_scheduling": True}],
    ids=["whole", "in chunks", "padded as in graphs"],
)
def test_answers_equal_those_of_transformers_cold_and_cached(experts, settings):
    harness = Harness(folder_of(experts), max_num_seqs=4, **settings)
    assert_answers(harness, experts)
    for answer in assert_answers(harness, experts):
        assert 0 < len(answer.prompt.token_ids) - answer.report.cached_tokens <= 32


@both_kinds
@pytest.mark.parametrize("caching", [True, False], ids=["from a checkpoint", "from the start"])
def test_a_preempted_request_goes_on_as_transformers_does(experts, caching):
    expected = [oracle(experts).answer(messages, 36, ignore_eos=True) for messages in (TEXT, IMAGE)]
    pages = 2 + sum(-(-len(each.prompt_ids) // 16) for each in expected)
    harness = Harness(folder_of(experts), pages=pages, enable_prefix_caching=caching)
    answers = [harness.submit(messages, greedy(36))[0] for messages in (TEXT, IMAGE)]
    harness.wait_until_decoded(1)
    harness.finish()
    assert harness.core.stats().counters.preemptions
    for answer, each in zip(answers, expected, strict=True):
        assert_matches(answer, each)


@both_kinds
@pytest.mark.parametrize("fault", ["lost", "doubled"])
def test_a_state_that_is_lost_or_advanced_twice_in_an_early_chunk_shows(experts, fault):
    harness, steps = Harness(folder_of(experts), **SMALL_STEPS), []
    runner = harness.worker.model_runner
    forward = runner.forward

    def faulty(inputs):
        steps.append(inputs)
        if len(steps) == 2 and fault == "lost":
            inputs.states.sources[:] = ZERO_STATE
        elif len(steps) == 2:
            forward(inputs)
        return forward(inputs)

    runner.forward = faulty
    answer = harness.answer(IMAGE, PARAMS)
    assert len(answer.prompt.token_ids) > 3 * 24
    assert logprob_gap(answer, references(experts)[1]) > 1e-2


@both_kinds
@both_formats
def test_a_quantised_checkpoint_answers_as_its_dequantised_weights_do(quantized, method, experts):
    stored, expected = quantized(method, experts)
    answer = Harness(stored, **SMALL_STEPS).answer(IMAGE, PARAMS)
    assert_matches(answer, expected)
    assert logprob_gap(answer, references(experts)[1]) > 1e-3


def test_an_adapter_of_every_linear_layer_matches_peft_and_shares_no_checkpoint(tmp_path):
    trained = adapted(oracle(False), tmp_path, target_modules="all-linear")
    assert any("in_proj_a" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    harness = Harness(folder_of(False), enable_lora=True, **SMALL_STEPS)
    expected = trained.answer(IMAGE, STEPS, ignore_eos=True), references(False)[1]
    with closing(AdapterStore(harness.checkpoint, harness.settings)) as store:
        prompts = harness.prompt(IMAGE, store.add("mine", str(tmp_path))), harness.prompt(IMAGE)
        for _ in ("cold", "cached"):
            for answer, each in zip(harness.answer_all(prompts, PARAMS), expected, strict=True):
                assert_matches(answer, each)


@pytest.mark.slow
def test_two_ranks_answer_as_transformers_does(quantized, tmp_path):
    with two_ranks_in_turn(tmp_path / "store", "data") as start:
        for experts in False, True:
            harness = start(folder_of(experts), **SMALL_STEPS)
            assert_answers(harness, experts)
            assert all(answer.report.cached_tokens for answer in assert_answers(harness, experts))
            for method in "fp8", "gptq":
                stored, expected = quantized(method, experts)
                assert_matches(start(stored).answer(IMAGE, PARAMS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("experts", [False, True], ids=["dense with a right head", "experts"])
def test_the_interpreted_triton_kernels_answer_as_transformers_does_in_graphs(request, tmp_path, experts):
    pytest.importorskip("triton")
    small = (("num_hidden_layers", 2), ("layer_types", None), ("full_attention_interval", 2))
    folder = cached_hybrid(experts=True, text=small) if experts else cached_right_head(text=small)
    messages = [user("Look at this. " * 3, picture(3, 130, 130), "Why?")]  # two chunks
    torch.save((messages, Oracle(folder).answer(messages, 3 if experts else 7, ignore_eos=True)), tmp_path / "case.pt")
    command = [sys.executable, "-m", "tests.engine.models.qwen3_5.interpreted", tmp_path / "case.pt", folder]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{}, {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}], ids=["default", "vLLM's"]
)
def test_llm_drafts_with_the_head_and_answers_a_second_question_from_a_checkpoint(config):
    questions = [[user(picture(1, 333, 217), text)] for text in ("What is this?", "Why?")]
    expected = Oracle(cached_right_head()).answer(questions[1], 48, ignore_eos=True)
    with LLM(str(cached_right_head()), device="cpu", max_num_seqs=2, speculative_config=config) as llm:
        _, (second,) = (llm.chat(messages, greedy(48), use_tqdm=False) for messages in questions)
        deadline = time.monotonic() + 10
        while not llm._engine.stats.counters.accepted_draft_tokens and time.monotonic() < deadline:
            time.sleep(0.05)
        assert llm._engine.stats.counters.accepted_draft_tokens, "no token repeats, so only the head can guess one"
    assert list(second.outputs[0].token_ids) == expected.token_ids and second.num_cached_tokens >= 64


def test_the_method_ngram_leaves_the_head_unloaded():
    assert Harness(cached_right_head(), speculative_config={"method": "suffix"}).model.decoder.mtp
    assert not Harness(cached_right_head(), speculative_config={"method": "ngram"}).model.decoder.mtp
