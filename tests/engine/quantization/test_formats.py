"""Checkpoints that each format's own tool wrote give transformers' answers, on one rank and on two."""

import functools
import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture
from testbed.standins.quantized import RECIPES, as_the_tool_dequantizes, matrices, with_modules
from tests.engine.worker.two_ranks import two_ranks_in_turn
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_kernels import QuantizedMatrix
from vl_kernels.cpu import linear

MESSAGES = [user(picture(1, 112, 84), "What is this?")]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def reference(written_by_its_tool):
    def answer(recipe):
        return Oracle(as_the_tool_dequantizes(*written_by_its_tool(recipe))).answer(MESSAGES, 4, ignore_eos=True)

    return functools.cache(answer)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    with two_ranks_in_turn(tmp_path_factory.mktemp("ranks") / "store", "weights") as start:
        yield start


@pytest.fixture
def changed(written_by_its_tool, tmp_path):
    """A recipe's checkpoint after `change(tensors)`, and with other values in its quantization_config."""

    def write(recipe, change=lambda tensors: None, **options):
        folder = shutil.copytree(written_by_its_tool(recipe)[0], tmp_path / "changed")
        tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= options
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_format_gives_transformers_answer_on_one_rank_and_on_two(
    written_by_its_tool, reference, on_two_ranks, recipe
):
    folder, _ = written_by_its_tool(recipe)
    for harness in Harness(folder), on_two_ranks(folder):
        answer = harness.answer(MESSAGES, greedy(4))
        print(f"{recipe} on {harness.model.tp.size}: {logprob_gap(answer, reference(recipe)):.1e}")
        assert_matches(answer, reference(recipe))


def test_fp8_at_load_gives_transformers_answer_on_the_rounded_weights(tiny_checkpoint, on_two_ranks, tmp_path):
    rounded = {}
    for name, weight in matrices(tiny_checkpoint, "model.layers.").items():
        scales = weight.abs().amax(1, keepdim=True) / 448
        rounded[f"{name}.weight"] = (weight / scales).to(torch.float8_e4m3fn).float() * scales
    expected = Oracle(with_modules(tiny_checkpoint, tmp_path / "rounded", (), rounded)).answer(
        MESSAGES, ignore_eos=True
    )
    for start in Harness, on_two_ranks:
        assert_matches(start(tiny_checkpoint, quantization="fp8").answer(MESSAGES), expected)
    assert logprob_gap(Harness(tiny_checkpoint).answer(MESSAGES), expected) > 0.01


def test_a_cpu_keeps_a_quantised_head_and_vision_encoder_packed(changed, on_two_ranks, monkeypatch):
    names = ["lm_head", "visual.blocks.0.attn.qkv", "visual.blocks.0.attn.proj", "visual.merger.mlp.2"]

    def store(as_fp8, tensors):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
        for name in names:
            matrix = QuantizedMatrix.fp8_of(tensors[f"{name}.weight"].float())
            tensors[f"{name}.weight"] = matrix.codes.view(torch.float8_e4m3fn) if as_fp8 else matrix.dequantized()
            if as_fp8:
                tensors[f"{name}.weight_scale"] = matrix.scales

    def answers(as_fp8):
        dense, pack = [], linear.pack_dense
        folder = changed("fp8-dynamic", partial(store, as_fp8))
        with monkeypatch.context() as patch:
            patch.setattr(linear, "pack_dense", lambda weight: dense.append(weight.shape) or pack(weight))
            harness = Harness(folder)
        results = [each.answer(MESSAGES, greedy(4)) for each in (harness, on_two_ranks(folder))]
        shutil.rmtree(folder)
        return results, len(dense)

    (packed, few), ((expected, _), many) = answers(as_fp8=True), answers(as_fp8=False)
    assert many - few == len(names)
    for answer in packed:
        assert answer.token_ids == expected.token_ids
        for ours, theirs in zip(answer.logprobs, expected.logprobs, strict=True):
            assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)


def each(suffix, change, tensors):
    tensors.update({name: change(tensor) for name, tensor in tensors.items() if name.endswith(suffix)})


def swap_nibbles(words):
    pairs = words.view(torch.uint8)
    return (pairs << 4 | pairs >> 4).view(torch.int32)


@pytest.mark.parametrize(
    ("recipe", "suffix", "fault"),
    [
        ("awq", "qweight", swap_nibbles),
        ("w4a16", "weight_packed", swap_nibbles),
        ("awq", "qzeros", lambda words: words + 0x11111111),
        ("gptq-4", "qzeros", lambda words: words + 0x11111111),
        ("gptq-4-act-order", "g_idx", lambda index: index.sort().values),
    ],
)
def test_the_comparison_notices_a_wrong_nibble_order_zero_point_or_group(changed, reference, recipe, suffix, fault):
    answer = Harness(changed(recipe, partial(each, suffix, fault))).answer(MESSAGES, greedy(4))
    assert logprob_gap(answer, reference(recipe)) > 0.3


def test_gptq_v2_stores_zero_points_as_they_are(changed, reference):
    folder = changed("gptq-4", partial(each, "qzeros", lambda words: words + 0x11111111), checkpoint_format="gptq_v2")
    assert_matches(Harness(folder).answer(MESSAGES, greedy(4)), reference("gptq-4"))


@pytest.mark.parametrize(
    ("recipe", "packing", "zero_offset"),
    [("gptq-4", "auto_round:auto_gptq", 0), ("gptq-4", "auto_round", 0x11111111), ("awq", "auto_round:auto_awq", 0)],
)
def test_auto_round_is_read_by_its_packing_format(changed, reference, recipe, packing, zero_offset):
    def change(tensors):
        each("qzeros", lambda words: words + zero_offset, tensors)
        for name in [name for name in tensors if name.endswith("g_idx")]:
            del tensors[name]

    unquantised = {"lm_head": {"bits": 16, "data_type": "float"}}
    folder = changed(recipe, change, quant_method="auto-round", packing_format=packing, extra_config=unquantised)
    assert_matches(Harness(folder, quantization="auto-round").answer(MESSAGES, greedy(4)), reference(recipe))


def test_modules_may_have_different_schemes_and_transformers_newer_names(changed, written_by_its_tool, tmp_path):
    def mix(tensors):
        eight = load_file(written_by_its_tool("gptq-8")[0] / "model.safetensors")
        tensors.update({name: tensor for name, tensor in eight.items() if name.startswith(DOWN)})
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)

    folder = changed("gptq-4", mix, dynamic={"+:.*down.*": {"bits": 8, "group_size": 128}, "-:visual.*": {}})
    digests = written_by_its_tool("gptq-4")[1] | {DOWN: written_by_its_tool("gptq-8")[1][DOWN]}
    expected = Oracle(as_the_tool_dequantizes(folder, digests)).answer(MESSAGES, ignore_eos=True)
    assert_matches(Harness(folder).answer(MESSAGES), expected)


def without(name):
    return lambda tensors: tensors.pop(f"{DOWN}.{name}")


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("awq", without("scales"), f"lacks {DOWN}.scales"),
        ("awq", without("qweight"), f"lacks {DOWN}.qweight"),
        ("gptq-4-act-order", without("g_idx"), f"lacks {DOWN}.g_idx"),
        ("w4a16-asymmetric", without("weight_zero_point"), f"lacks {DOWN}.weight_zero_point"),
        ("fp8-dynamic", without("weight_scale"), f"lacks {DOWN}.weight_scale"),
        ("fp8-block", without("weight_scale_inv"), f"lacks {DOWN}.weight_scale_inv"),
        ("gptq-4", partial(each, f"{DOWN}.g_idx", lambda index: index + 1), f"{DOWN}.g_idx names groups outside the 6"),
        ("w8a8", partial(each, f"{DOWN}.weight", lambda codes: codes.byte()), f"{DOWN}.weight is torch.uint8"),
        ("w8a8", partial(each, "model.norm.weight", lambda gains: gains.char()), "model.norm.weight is torch.int8"),
        ("awq", lambda tensors: tensors.update({f"{DOWN}.lora": torch.zeros(1)}), f"unexpected {DOWN}.lora"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(changed, recipe, change, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        Harness(changed(recipe, change))


@pytest.mark.parametrize(
    ("recipe", "size", "message"),
    [
        ("awq", 48, r"tensor \S+\.scales groups of 48, which do not divide the \d+ inputs"),
        ("awq", 32, r"tensor \S+\.qzeros has shape \(5, 16\), but config.json implies \(10, 16\)"),
        ("gptq-4", 48, r"tensor \S+q_proj\.qzeros has shape \(4, 16\), but config.json implies \(3, 16\)"),
    ],
)
def test_a_wrong_group_size_names_a_tensor(changed, recipe, size, message):
    with pytest.raises(StartupError, match=message):
        Harness(changed(recipe, group_size=size))


def test_a_truncated_file_names_the_tensor_that_it_cuts(changed):
    path = changed("awq") / "model.safetensors"
    content, cut = path.read_bytes(), load_file(path)[f"{DOWN}.qweight"].numpy().tobytes()
    path.write_bytes(content[: content.index(cut) + 100])
    with pytest.raises(StartupError, match=rf"model\.safetensors is damaged .* the tensor {DOWN}\.qweight "):
        Harness(path.parent)


def scheme(weights, **others):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}, **others}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantised with bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "an unnamed method"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 0}, "group size 0"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        (scheme({"num_bits": 4, "type": "float"}, format="nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (scheme({"num_bits": 2}, format="pack-quantized"), "num_bits 2"),
        (scheme({"num_bits": 8}, sparsity_config={"format": "sparse-24-bitmask"}), "format 'sparse-24-bitmask'"),
        (scheme({"num_bits": 4}, transform_config={"config_groups": {"R1": {}}}), "transforms ['R1']"),
    ],
)
def test_another_format_is_refused_from_the_config_alone_with_those_that_work(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl", "quantization_config": config}))
    with pytest.raises(StartupError, match=rf"{re.escape(named)}\. vl-serve runs AWQ .*GPTQ.*compressed-tensors.*FP8"):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("recipe", "accepted", "refused"),
    [
        ("awq", ["awq", "AWQ_Marlin", "None"], ["gptq", "fp8"]),
        ("gptq-8", ["gptq", "gptq_marlin"], ["awq_marlin"]),
        ("w4a16", ["compressed-tensors"], ["awq", "fp8"]),
        ("fp8-dynamic", ["compressed-tensors", "fp8"], ["gptq"]),
    ],
)
def test_the_flag_is_accepted_if_it_agrees_with_the_checkpoint(written_by_its_tool, recipe, accepted, refused):
    settings = EngineSettings(model=str(written_by_its_tool(recipe)[0]))
    for value in accepted:
        assert (
            Checkpoint.from_settings(settings.replace(quantization=value)).config == Checkpoint(settings.model).config
        )
    for value in refused:
        with pytest.raises(StartupError, match="but the checkpoint is quantised with"):
            Checkpoint.from_settings(settings.replace(quantization=value))


@pytest.mark.parametrize("recipe", ["awq", "gptq-4-act-order", "w4a16", "w8a8", "fp8-block"])
def test_dummy_weights_give_logits_of_a_usual_size(written_by_its_tool, recipe):
    answer = Harness(written_by_its_tool(recipe)[0], load_format="dummy").answer([user("Hello")], greedy(2))
    assert answer.error is None and all(-6 < step.chosen < -1 for step in answer.logprobs)


def test_dummy_weights_take_activation_order_with_one_group_for_all_inputs(changed):
    harness = Harness(changed("gptq-4-act-order", group_size=-1), load_format="dummy")
    assert harness.answer([user("Hello")], greedy(2)).error is None


def test_two_ranks_round_the_8_bit_cache_as_one_does(written_by_its_tool, on_two_ranks):
    folder, _ = written_by_its_tool("awq")
    one, two = (start(folder, kv_cache_dtype="int8").answer(MESSAGES) for start in (Harness, on_two_ranks))
    assert one.token_ids == two.token_ids
    assert [step.chosen for step in two.logprobs] == pytest.approx([step.chosen for step in one.logprobs], abs=5e-3)
