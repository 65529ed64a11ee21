"""Checkpoints in every layout load, and those that cannot work are refused by name."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from testbed.harness import Harness, assert_matches, greedy, user
from testbed.standins import Oracle, cached, picture, tiny
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, load_model
from vl_engine.checkpoints.weights import RandomWeights, check_names
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.kv_cache import KVCache, KVSpec
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.planning.limits import valid_sizes
from vl_kernels import select_kernels

MESSAGES = [user(picture(1, 150, 100), "What is this?")]
META = HostDeviceCopier(torch.device("meta"))
KERNELS = partial(select_kernels, META.device)
HEAD = "lm_head.weight"
PUBLISHED = [f"Qwen2.5-VL-{size}B-Instruct" for size in (3, 7, 32, 72)] + ["Qwen2-VL-7B-finetune-AIN"]


@pytest.mark.parametrize(
    "layout",
    [
        {"config_layout": "flat", "tensor_names": "old", "processor_files": "old", "shards": 3},
        {"config_layout": "nested", "tensor_names": "new", "processor_files": "new", "max_pixels": 10000},
        {"config_layout": "both", "tied": True, "max_pixels": 10000},
        {"config_layout": "nested", "tied": True, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_every_layout_gives_transformers_answer(layout):
    folder = cached(tiny, **layout)
    assert_matches(Harness(folder).answer(MESSAGES), Oracle(folder).answer(MESSAGES, ignore_eos=True))


def test_a_checkpoint_saved_by_transformers_gives_its_answer(tiny_checkpoint, tmp_path):
    oracle = Oracle(tiny_checkpoint)
    oracle.model.save_pretrained(tmp_path, max_shard_size="500KB")
    oracle.processor.save_pretrained(tmp_path)
    assert_matches(Harness(tmp_path).answer(MESSAGES), oracle.answer(MESSAGES, ignore_eos=True))


def test_a_hub_id_is_found_in_the_hubs_cache(tiny_checkpoint, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--someone--tiny"
    shutil.copytree(tiny_checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Harness("someone/tiny").answer(MESSAGES).token_ids == Harness(tiny_checkpoint).answer(MESSAGES).token_ids
    with pytest.raises(StartupError, match="someone/else is not a folder, and the model hub did not supply it"):
        Checkpoint("someone/else")


@pytest.fixture
def copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("visual.blocks.1.attn.qkv.bias", None, r"lacks visual\.blocks\.1\.attn\.qkv\.bias"),
        ("model.layers.0.lora_A.weight", torch.zeros(1), r"unexpected model\.layers\.0\.lora_A\.weight"),
        (
            "model.norm.weight",
            torch.zeros(3),
            r"model\.norm\.weight has shape \(3,\), but config.json implies \(128,\)",
        ),
    ],
)
def test_a_wrong_tensor_stops_start_up_by_name(copy, name, tensor, message):
    tensors = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()} | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, copy / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        Harness(copy)


def test_a_cut_off_or_absent_weight_file_is_named_and_dummy_weights_need_none(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged or incomplete"):
        Harness(copy)
    weights.unlink()
    with pytest.raises(StartupError, match=r"lacks model\.safetensors"):
        Harness(copy)
    answer = Harness(copy, load_format="dummy").answer(MESSAGES)
    assert (answer.error, len(answer.token_ids)) == (None, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "'llama' model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"rope_scaling": {"type": "dynamic", "mrope_section": [2, 3, 3]}}, "rope type is 'dynamic'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(StartupError, match=message):
        Checkpoint(str(copy))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_float32(tiny_checkpoint, dtype):
    half, full = (Harness(tiny_checkpoint, dtype=each).answer(MESSAGES, greedy(1)) for each in (dtype, "auto"))
    assert 0 < abs(half.logprobs[0].chosen - full.logprobs[0].chosen) < 0.1


def test_float16_survives_a_vision_encoder_whose_last_block_exceeds_its_range(copy):
    tensors = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()}
    for name in ("up_proj", "down_proj"):
        tensors[f"visual.blocks.3.mlp.{name}.weight"] *= 1000
    save_file(tensors, copy / "model.safetensors")
    oracle = Oracle(copy)
    inputs = oracle.inputs(MESSAGES)
    theirs = oracle.model.half().get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output[0]
    assert not theirs.isfinite().all()
    half, full = (Harness(copy, dtype=each).answer(MESSAGES, greedy(1)) for each in ("float16", "float32"))
    assert abs(half.logprobs[0].chosen - full.logprobs[0].chosen) < 0.1


def test_the_vision_encoder_gives_the_same_embeddings_in_chunks_of_rows(tiny_checkpoint, monkeypatch):
    model, clip = Harness(tiny_checkpoint).model, torch.randint(256, (2, 140, 196, 3), dtype=torch.uint8)
    (whole,) = model.vision([clip], model.pixels)
    monkeypatch.setattr("vl_engine.models.vit.CHUNK_PATCHES", 32)
    monkeypatch.setattr(model.vision, "_chunk_tokens", 8)
    torch.testing.assert_close(model.vision([clip], model.pixels)[0], whole)


@pytest.mark.parametrize("name", ["Qwen2.5-VL-7B-Instruct", "Qwen2-VL-7B-finetune-AIN"])
def test_the_real_index_maps_onto_the_model_completely(reference_files, name):
    checkpoint = Checkpoint(str(reference_files / "checkpoints" / name))
    index = checkpoint.read_json("model.safetensors.index.json")
    model = VisionLanguageModel(checkpoint.config, TensorParallelRank())
    entries = model.tensors()
    check_names(entries, index["weight_map"])
    assert entries.keys() == index["weight_map"].keys()
    assert index["metadata"]["total_size"] / model.nbytes(torch.uint8) == (4 if "AIN" in name else 2)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_real_configs_build_with_transformers_shapes(reference_files, name, monkeypatch):
    folder = reference_files / "checkpoints" / name
    checkpoint, taken = Checkpoint(str(folder)), set()
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    shapes = {checkpoint.family.tensor_name(key): tuple(value.shape) for key, value in theirs.named_parameters()}
    assert {
        key: entry.shape
        for key, entry in VisionLanguageModel(checkpoint.config, TensorParallelRank()).tensors().items()
    } == shapes
    assert (HEAD in shapes) == ("3B" not in name)

    take = RandomWeights.read
    monkeypatch.setattr(RandomWeights, "read", lambda self, key, dtype: taken.add(key) or take(self, key, dtype))
    load_model(checkpoint, META, torch.bfloat16, KERNELS, dummy=True)
    assert taken == shapes.keys()


@pytest.mark.parametrize("shard_vision", [False, True])
@pytest.mark.parametrize(("size", "sizes"), [(7, [1, 2, 4]), (32, [1, 2, 4, 8]), (72, [1, 2, 4, 8, 16])])
def test_the_real_configs_shard_at_every_valid_size(reference_files, size, sizes, shard_vision):
    checkpoint = Checkpoint(str(reference_files / "checkpoints" / f"Qwen2.5-VL-{size}B-Instruct"))
    config = checkpoint.config
    assert valid_sizes(config, shard_vision) == sizes
    for ranks in sizes:
        parts = [
            VisionLanguageModel(config, TensorParallelRank(rank, ranks, shard_vision)).tensors()
            for rank in range(ranks)
        ]
        for name, entry in parts[0].items():
            if entry.shards and (shard_vision or not name.startswith("visual")):
                runs = sorted({(run.start, run.stop) for part in parts for run in part[name].shards})
                assert [start for start, _ in runs] + [entry.shape[entry.dim]] == [0] + [stop for _, stop in runs]
        group = TensorParallelGroup(TensorParallelRank(ranks - 1, ranks, shard_vision))
        model = load_model(checkpoint, META, torch.bfloat16, KERNELS, group, dummy=True)
        cache = KVCache(model.decoder.cache_specs(KVSpec), 1, torch.bfloat16, META.device)
        keys, _ = cache[model.decoder.layers[-1].self_attn.attention]
        assert keys.numel() == 16 * 128 * max(config.kv_heads // ranks, 1)
