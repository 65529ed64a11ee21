"""The published Qwen3.5, 3.6 and 3.8 configs and tensor names, and their memory plans, without their weights."""

import dataclasses
import json
import math
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.gpu_check.qwen3_5 import write_9b
from testbed.clusters import read_config
from testbed.standins.qwen3_5 import cached_hybrid
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, load_model, plain_model
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.models.registry import parse_config
from vl_engine.planning.context import with_fitting_context
from vl_engine.planning.gpus import GPUS
from vl_engine.planning.limits import GIB, DeviceMemory, valid_sizes
from vl_engine.planning.memory import plan_memory
from vl_engine.planning.plan import make_plan
from vl_kernels import select_kernels
from vl_kernels.delta_shapes import DeltaShapes

# KiB of KV for a token, and MiB of state for a sequence.
SIZES = {
    "3.5-0.8B": (12, 18.6),
    "3.5-2B": (12, 18.6),
    "3.5-4B": (32, 49.1),
    "3.5-9B": (32, 49.1),
    "3.8-27B": (64, 146.8),
    "3.6-35B-A3B": (20, 61.4),
    "3.5-122B-A10B": (24, 146.5),
    "3.5-397B-A17B": (30, 183.2),
}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def folder_of(reference_files):
    return lambda name: reference_files / "checkpoints" / f"Qwen{name}"


@pytest.mark.parametrize("name", SIZES)
def test_every_size_has_transformers_tensors_and_the_published_cache(folder_of, name):
    checkpoint, config = Checkpoint(str(folder_of(name))), AutoConfig.from_pretrained(folder_of(name))
    config.text_config.num_hidden_layers, config.vision_config.depth = 4, 1  # the others repeat these
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(config)
    ours, rename = plain_model(checkpoint.config), checkpoint.family.tensor_name
    shapes = {name: spec.shape for name, spec in ours.tensors().items()}
    for tensor, value in theirs.named_parameters():
        assert math.prod(shapes[rename(tensor)]) == value.numel(), tensor
    sizes = ours.decoder.kv_token_bytes(torch.bfloat16) / 2**10, ours.decoder.state_slot_bytes(torch.bfloat16) / 2**20
    assert sizes == pytest.approx(SIZES[name], abs=0.06)


def test_with_the_mtp_head_the_tensors_are_those_of_the_published_files(folder_of):
    def specs(checkpoint):
        return VisionLanguageModel(checkpoint.config, TensorParallelRank()).tensors()

    dense, experts = specs(Checkpoint(str(folder_of("3.8-27B")))), Checkpoint(str(folder_of("3.6-35B-A3B")))
    assert (len(dense), 2 * sum(math.prod(spec.shape) for spec in dense.values())) == (1199, 55_562_855_904)
    index = experts.read_json("model.safetensors.index.json")
    assert specs(experts).keys() == set(map(experts.family.tensor_name, index["weight_map"]))
    assert 2 * sum(math.prod(spec.shape) for spec in specs(experts).values()) == index["metadata"]["total_size"]


def test_ranks_get_whole_key_heads_and_two_kv_heads_are_duplicated(folder_of):
    checkpoint, meta = Checkpoint(str(folder_of("3.5-0.8B"))), HostDeviceCopier(torch.device("meta"))
    assert valid_sizes(checkpoint.config) == valid_sizes(Checkpoint(str(folder_of("3.8-27B"))).config) == [1, 2, 4, 8]
    group = TensorParallelGroup(TensorParallelRank(7, 8))
    model = load_model(checkpoint, meta, torch.bfloat16, partial(select_kernels, meta.device), group, dummy=True)
    shapes = kernel_shapes(model)
    assert (shapes.kv_heads, shapes.delta, shapes.float32_gains) == (1, DeltaShapes(2, 2, 128, 128), True)


@pytest.mark.parametrize(
    ("name", "gpu", "fp8"), [("3.5-9B", "l40s", False), ("3.8-27B", "h100", True), ("3.6-35B-A3B", "h100", True)]
)
def test_plan_fits_them_on_one_card_with_states_for_the_batch_and_for_checkpoints(folder_of, tmp_path, name, gpu, fp8):
    raw = json.loads((folder_of(name) / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(raw | ({"quantization_config": BLOCK_FP8} if fp8 else {})))
    plan = make_plan(EngineSettings(model=str(tmp_path)), gpu)
    (option,) = plan.options
    memory = option.memory
    assert plan.fits and memory.context >= 131072 and "States" in str(plan)
    assert 64 <= option.max_seqs <= memory.state_slots * 3 // 4
    assert memory.context <= 16 * memory.pages
    used = 16 * memory.pages * memory.kv_token + memory.state_slots * memory.state_slot
    assert 0.99 * memory.cache < used <= memory.cache


def test_the_example_config_keeps_its_batch_on_an_l40s(folder_of):
    arguments = read_config("qwen3.5-9b.yaml")["applications"][0]["args"]
    limits = {name: arguments[name] for name in ("max_model_len", "max_num_seqs")}
    (option,) = make_plan(EngineSettings(model=str(folder_of("3.5-9B")), **limits), "l40s").options
    assert option.memory.fits and option.memory.state_slots >= 2 * option.max_seqs == 2 * limits["max_num_seqs"]


@pytest.mark.parametrize("cache", [1.2, 2, 8, 20])
def test_a_small_cache_lowers_the_batch_and_keeps_a_context_that_was_set(folder_of, cache):
    checkpoint, total = Checkpoint(str(folder_of("3.5-9B"))), GPUS["h100"].memory
    memory = DeviceMemory(on_gpu=True, total=total, free=total)
    given = EngineSettings(model="unused", max_model_len=28000, kv_cache_memory_bytes=int(cache * GIB))
    settings = with_fitting_context(checkpoint, given, memory)
    plan = plan_memory(checkpoint, settings, memory)
    assert plan.fits and plan.context == 28000 <= 16 * plan.pages
    assert 1 <= settings.max_num_seqs <= plan.state_slots - 2 < 256


def test_the_gpu_checks_9b_has_the_published_shape(folder_of, tmp_path):
    ours = Checkpoint(str(write_9b(tmp_path))).config
    ids = {name: value for name, value in vars(ours).items() if name.endswith("token_id")}
    assert ours == dataclasses.replace(Checkpoint(str(folder_of("3.5-9B"))).config, **ids)


@pytest.mark.parametrize(
    "change",
    [
        {"linear_conv_kernel_dim": 3},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"layer_types": ["sliding_attention"] * 5},
        {"linear_num_value_heads": 5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_config_that_would_give_wrong_answers_is_refused_by_name(change):
    raw = json.loads((cached_hybrid() / "config.json").read_bytes())
    with pytest.raises(StartupError, match=next(iter(change))):
        parse_config(raw | {"text_config": raw["text_config"] | change})


def test_combining_marks_stay_with_their_letters_whatever_pattern_the_files_have(reference_files, tmp_path):
    AutoTokenizer.from_pretrained(reference_files / "checkpoints" / "tokenizer").save_pretrained(tmp_path)
    ids, text = {}, "नमस्ते दुनिया สวัสดีครับ"
    for family in "Qwen3-VL-2B-Instruct", "Qwen3.5-2B":
        shutil.copyfile(reference_files / "checkpoints" / family / "config.json", tmp_path / "config.json")
        ids[family] = Tokenizer(Checkpoint(str(tmp_path))).encode(text)
    assert ids["Qwen3-VL-2B-Instruct"] != ids["Qwen3.5-2B"] == AutoTokenizer.from_pretrained(tmp_path).encode(text)
