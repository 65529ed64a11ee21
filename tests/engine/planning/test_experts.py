"""The published models with experts: their tensors, their plans, and how a step's cost grows with its tokens."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes
from vl_engine.config.settings import EngineSettings
from vl_engine.core.rates import RateEstimator
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.layers.tensors import StoredTensor
from vl_engine.planning.floors import decode_seconds, prefill_flops, step_growth
from vl_engine.planning.gpus import Gpu
from vl_engine.planning.limits import GIB
from vl_engine.planning.plan import make_plan
from vl_engine.scheduler.drafts.policy import break_even, draft_lengths
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_serve.fleet.replica.cost import ReplicaLoad, step_s

MEASURED_H100 = Gpu(0, 3.0e12, 798e12)
EXPERTS = "model.layers.7.mlp.experts"


@pytest.fixture(scope="module")
def published(reference_files):
    return lambda name: Checkpoint(str(reference_files / "checkpoints" / f"Qwen3-VL-{name}"))


@pytest.mark.parametrize("name", ["30B-A3B-Thinking", "235B-A22B"])
def test_the_real_configs_give_the_tensors_of_transformers(published, name):
    checkpoint = published(name)
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(checkpoint.folder))
    rename, ours = checkpoint.family.tensor_name, VisionLanguageModel(checkpoint.config, TensorParallelRank())
    shapes = {name: spec.shape for name, spec in ours.tensors().items()}
    assert shapes == {rename(name): tuple(value.shape) for name, value in theirs.named_parameters()}
    if name != "235B-A22B":  # whose index we lack
        index = checkpoint.read_json("model.safetensors.index.json")
        assert shapes.keys() == set(map(rename, index["weight_map"]))
        assert 2 * sum(np.prod(shape) for shape in shapes.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(("ranks", "gate_up", "scales"), [(2, (128, 2048, 768), 128), (4, (32, 2048, 1536), 32)])
def test_a_rank_reads_its_slice_of_the_published_fp8_and_cuts_no_block(published, ranks, gate_up, scales):
    shapes = {
        "gate_up_proj": ((128, 2048, 1536), torch.float8_e4m3fn),
        "gate_up_proj_scale_inv": ((128, 16, 12), torch.float32),
        "down_proj": ((128, 768, 2048), torch.float8_e4m3fn),
        "down_proj_scale_inv": ((128, 6, 16), torch.float32),
    }
    stored = {f"{EXPERTS}.{name}": StoredTensor(None, name, *each) for name, each in shapes.items()}
    model = VisionLanguageModel(published("30B-A3B-Thinking-FP8").config, TensorParallelRank(1, ranks), stored)
    specs = model.decoder.layers[7].mlp.experts.tensors()
    assert {name: (each.shape, each.dtype) for name, each in specs.items()} == {
        name: (each.shape, each.dtype) for name, each in stored.items()
    }
    assert specs[f"{EXPERTS}.gate_up_proj"].local_shape == gate_up
    assert specs[f"{EXPERTS}.down_proj_scale_inv"].local_shape == (scales, 6, 16)
    assert [each.group_size for each in kernel_shapes(model).experts.formats] == [128]


@pytest.mark.parametrize("with_index", [False, True], ids=["from the config", "with an index"])
def test_the_30b_in_fp8_fits_one_h100(published, tmp_path, with_index):
    (tmp_path / "config.json").write_text(json.dumps(published("30B-A3B-Thinking-FP8").raw_config))
    if with_index:
        names = list(published("30B-A3B-Thinking").read_json("model.safetensors.index.json")["weight_map"])
        names += [f"{name}_scale_inv" for name in names if ".layers." in name and "_proj" in name]
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, "a")}))
    plan = make_plan(EngineSettings(model=str(tmp_path), max_model_len=131072), "h100")
    (option,) = plan.options
    assert option.memory.fits and 30 * GIB < option.memory.weights < 32 * GIB and option.kv_tokens > 300_000
    assert "At batch 32" in str(plan)


def test_the_floors_follow_the_experts_that_a_step_touches(published):
    config = published("30B-A3B-Thinking").config
    floors = [decode_seconds(config, MEASURED_H100, 1, tokens) * 1000 for tokens in (1, 8, 32, 128)]
    assert floors == pytest.approx([2.0, 8.6, 18, 20], rel=0.03)
    assert MEASURED_H100.flops / prefill_flops(config, 1) == pytest.approx(146_000, rel=0.01)
    assert step_growth(config, MEASURED_H100, 1)[1] == pytest.approx(8 / 128)
    assert step_growth(published("8B-Instruct").config, MEASURED_H100, 1) == (0, 0)


def test_the_engine_learns_the_curve_and_the_fleet_goes_by_it(published):
    def seconds(tokens):
        return 0.004 + 3e-5 * tokens + 0.012 * (1 - (15 / 16) ** (tokens - 1))

    estimator = RateEstimator(published("30B-A3B-Thinking").config, True, 1)
    for tokens in np.random.default_rng(0).choice([1, 2, 4, 16, 64, 256], 2000):
        estimator.decoder.observe(seconds(tokens), 1, 0, tokens)
    load = partial(ReplicaLoad, **vars(estimator.rates))
    for tokens in 1, 8, 32, 128:
        assert estimator.step_cost(1).seconds(tokens) == pytest.approx(seconds(tokens), rel=0.05)
        assert step_s(load(sequences=tokens)) == pytest.approx(seconds(tokens), rel=0.05)


def test_drafts_must_pay_for_the_experts_that_they_add():
    flat = StepCost(0.002, 1e-5, 0.0)
    growing = flat._replace(growth_s=0.018, growth_rate=1 / 16)
    assert break_even(1, flat) < 0.01 and 0.5 < break_even(1, growing) < 0.6
    likely = [0.8**depth for depth in range(1, 9)]
    assert (draft_lengths([likely], flat, 99), draft_lengths([likely], growing, 99)) == ([8], [2])
    assert draft_lengths([likely] * 128, growing, 9999)[0] >= 4  # such a batch reads every expert anyway
