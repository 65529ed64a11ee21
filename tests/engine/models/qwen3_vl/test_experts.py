"""A tiny Qwen3-VL with experts gives transformers' answers, however they are stored, split and batched."""

import math
import os
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture, quantizers, qwen3_moe
from testbed.standins.adapters import adapted
from testbed.standins.qwen3_moe import as_published, four_bits, fuse, matrices_of, one_by_one, rewritten
from tests.engine.worker.two_ranks import two_ranks_in_turn
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import dequantized_tensors
from vl_engine.lora.store import AdapterStore

IMAGE, TEXT = [user(picture(1, 333, 217), "What is this?")], [user("Tell me about the harbour.")]
SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_batched_patches": 64}
FP8 = partial(quantizers.block_fp8, block=(32, 32))
# The tool, and how its tensors are then laid out.
FORMATS = {
    "fp8 as published": (FP8, qwen3_moe.fp8_as_published),
    "fp8 one by one": (FP8, dict),
    "gptq": (partial(four_bits, "gptq"), dict),
    "gptq in act order": (partial(four_bits, "gptq", desc_act=True), dict),
    "awq": (partial(four_bits, "awq"), dict),
    "compressed-tensors": (qwen3_moe.packed_four_bits, dict),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_moe.tiny_qwen3_moe(tmp_path_factory.mktemp("experts") / "saved")


@pytest.fixture(scope="module")
def published(folder):
    return rewritten(folder, folder.with_name("published"), as_published)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def expected(oracle):
    return [oracle.answer(messages, 8, ignore_eos=True) for messages in (IMAGE, TEXT)]


@pytest.fixture(scope="module")
def quantized(folder):
    """Gives a format's checkpoint, the fused tensors that it stands for, and transformers' answer with those."""
    fused = {name: each for name, each in load_file(folder / "model.safetensors").items() if ".experts." in name}
    made, theirs = {}, Oracle(folder)

    def make(name):
        if name not in made:
            tool, lay_out = FORMATS[name]
            config, tensors, dense = tool(matrices_of(fused))
            assert not theirs.model.load_state_dict(fuse(dense), strict=False).unexpected_keys
            stored = rewritten(folder, folder.with_name(name), lambda _: lay_out(tensors), config)
            made[name] = stored, fuse(dense), theirs.answer(IMAGE, 3, ignore_eos=True)
        return made[name]

    return make


def assert_answers(harness, expected):
    answers = harness.answer_all([IMAGE, TEXT])
    for answer, each in zip(answers, expected, strict=True):
        assert_matches(answer, each)
    return answers


@pytest.mark.parametrize(
    "settings",
    [{}, SMALL_STEPS, {"capture": lambda run: run, "max_num_batched_tokens": 40, "async_scheduling": True}],
    ids=["whole", "in chunks", "padded as in graphs"],
)
def test_answers_equal_those_of_transformers_cold_and_cached(published, expected, settings):
    harness = Harness(published, max_num_seqs=4, **settings)
    assert_answers(harness, expected)
    assert assert_answers(harness, expected)[0].report.cached_tokens


@pytest.mark.parametrize("layout", [dict, one_by_one], ids=["as transformers saves it", "one by one"])
def test_each_layout_on_disk_is_read(folder, expected, tmp_path, layout):
    assert_answers(Harness(rewritten(folder, tmp_path / "model", layout)), expected)


@pytest.mark.parametrize("inner", [48, 96], ids=["square gate_up", "square down"])
def test_a_square_matrix_is_told_from_its_transpose_by_the_other(tmp_path, inner):
    saved = qwen3_moe.tiny_qwen3_moe(tmp_path / "saved", text={"moe_intermediate_size": inner, "num_hidden_layers": 1})
    answer = Oracle(saved).answer(TEXT, 1, ignore_eos=True)
    for each in saved, rewritten(saved, tmp_path / "published", as_published):
        assert_matches(Harness(each).answer(TEXT, greedy(1)), answer)


def test_a_preempted_request_answers_as_it_does_alone(published, oracle):
    expected = [oracle.answer(messages, 24, ignore_eos=True) for messages in (TEXT, IMAGE)]
    harness = Harness(published, pages=1 + sum(-(-len(each.prompt_ids) // 16) for each in expected))
    answers = [harness.submit(messages, greedy(24))[0] for messages in (TEXT, IMAGE)]
    harness.wait_until_decoded(1)
    harness.finish()
    assert harness.core.stats().counters.preemptions
    for answer, each in zip(answers, expected, strict=True):
        assert_matches(answer, each)


def test_drafts_change_no_answer(published, expected):
    def guess(sequence):
        return expected[0].token_ids[len(sequence.tokens) - sequence.prompt_len :][:3]

    harness = Harness(published, proposer=ScriptedDrafts(guess), **SMALL_STEPS)
    assert_answers(harness, expected)
    assert harness.core.counters.accepted_draft_tokens


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_experts_answer_as_their_dequantised_weights_do(quantized, oracle, name):
    stored, dense, expected = quantized(name)
    answer = Harness(stored, **SMALL_STEPS).answer(IMAGE, greedy(3))
    assert_matches(answer, expected)
    assert logprob_gap(answer, oracle.answer(IMAGE, 3, ignore_eos=True)) > 1e-3
    checkpoint = Checkpoint(str(stored))
    for_verify = dequantized_tensors(checkpoint, lambda _: torch.float32)
    for key, tensor in dense.items():
        assert torch.equal(for_verify[checkpoint.family.tensor_name(key)], tensor.float())


def test_experts_are_rounded_to_fp8_as_they_load(published, oracle):
    answer = Harness(published, quantization="fp8").answer(IMAGE, greedy(1))
    assert 1e-3 < logprob_gap(answer, oracle.answer(IMAGE, 1, ignore_eos=True)) < 0.5


@pytest.mark.parametrize("name", ["fp8 as published", "gptq in act order", "awq"])
def test_dummy_experts_need_only_the_config_and_most_get_tokens(quantized, tmp_path, name):
    folder = shutil.copytree(quantized(name)[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    harness = Harness(folder, load_format="dummy")
    layer, chosen = harness.model.decoder.layers[0].mlp, set()
    experts = layer.experts
    layer.experts = mock.Mock(held=experts.held, wraps=experts)
    answer = harness.answer(TEXT, greedy(2))
    assert all(math.isfinite(value) for step in answer.logprobs for _, value in step.top)
    for call in layer.experts.call_args_list:
        chosen.update(call.args[1].experts.flatten().tolist())
    assert len(chosen) > 2 * qwen3_moe.CHOSEN


def test_a_layer_whose_experts_differ_in_format_is_refused(folder, tmp_path):
    def all_but_one(fused):
        matrices = matrices_of(fused)
        plain = {f"{name}.weight": matrices.pop(name) for name in list(matrices) if ".layers.2.mlp.experts.5." in name}
        return four_bits("awq", matrices)[1] | plain

    with pytest.raises(StartupError, match=r"layers\.2\.mlp\.experts\.5 is quantised in another way than expert 0"):
        Harness(rewritten(folder, tmp_path / "model", all_but_one, four_bits("awq", {})[0]))


def test_an_adapter_of_the_attention_matches_peft_and_one_of_the_experts_is_refused(published, oracle, tmp_path):
    trained = adapted(oracle, tmp_path / "attention", target_modules=r".*language_model.*\.(q|k|v|o)_proj")
    adapted(oracle, tmp_path / "experts", target_modules=[], target_parameters=["mlp.experts.down_proj"])
    harness = Harness(published, enable_lora=True)
    with closing(AdapterStore(harness.checkpoint, harness.settings)) as store:
        prompts = harness.prompt(TEXT, store.add("mine", str(tmp_path / "attention"))), harness.prompt(TEXT)
        for answer, theirs in zip(harness.answer_all(prompts, greedy(2)), (trained, oracle), strict=True):
            assert_matches(answer, theirs.answer(TEXT, 2, ignore_eos=True))
        with pytest.raises(Exception, match="sets target_parameters"):
            store.add("other", str(tmp_path / "experts"))


@pytest.mark.slow
def test_two_ranks_answer_as_transformers_does_in_both_splits(folder, published, expected, quantized, tmp_path):
    separate = rewritten(folder, tmp_path / "separate", one_by_one)
    with two_ranks_in_turn(tmp_path / "store", "data") as start:
        for by_expert in False, True:
            for each in folder, published, separate:
                harness = start(each, enable_expert_parallel=by_expert, **SMALL_STEPS)
                assert len(harness.model.decoder.layers[0].mlp.experts.held) == (6 if by_expert else 12)
                assert_answers(harness, expected)
            for name in FORMATS:
                stored, _, theirs = quantized(name)
                assert_matches(start(stored, enable_expert_parallel=by_expert).answer(IMAGE, greedy(3)), theirs)


@pytest.mark.slow
def test_the_interpreted_triton_kernels_answer_as_transformers_does_in_graphs(request, tmp_path):
    pytest.importorskip("triton")
    saved = qwen3_moe.tiny_qwen3_moe(tmp_path / "saved", text={"num_hidden_layers": 2, "mlp_only_layers": []})
    config, stored = four_bits("gptq", {})[0], {}

    def quantize_the_first_layer(fused):
        _, tensors, dense = four_bits("gptq", matrices_of({k: v for k, v in fused.items() if ".layers.0." in k}))
        stored.update(fused | fuse(dense))
        return tensors | {name: each for name, each in fused.items() if ".layers.1." in name}

    mixed = rewritten(saved, tmp_path / "mixed", quantize_the_first_layer, config)
    theirs = Oracle(rewritten(saved, tmp_path / "plain", lambda _: stored))
    messages = [user(picture(3, 40, 150), "Why?")]
    torch.save((messages, theirs.answer(messages, 3, ignore_eos=True)), tmp_path / "case.pt")
    command = [sys.executable, "-m", "tests.engine.models.qwen3_vl.interpreted", tmp_path / "case.pt", mixed]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
