"""Quantised models at their real sizes: their plans, their shards, and the memory that loading and a step take."""

import json
import shlex

import pytest
import torch
import yaml
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.gpu_check.sizes import SIZES
from tests.engine.planning.test_working_memory import LiveBytes
from tests.engine.worker.fake_cuda import FakeCopier, without_a_driver
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, load_model
from vl_engine.config.settings import EngineSettings
from vl_engine.core.rates import RateEstimator
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.planning.floors import decode_seconds
from vl_engine.planning.gpus import GPUS, Gpu
from vl_engine.planning.limits import DeviceMemory, decide_limits
from vl_engine.planning.memory import plan_memory
from vl_engine.planning.refusals import as_flags, size_cache
from vl_kernels import WeightFormat, select_kernels
from vl_serve.cli import main

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
WIDTHS_72B = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}
L4 = DeviceMemory(on_gpu=True, total=GPUS["l4"].memory, free=GPUS["l4"].memory)


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    """Settings for the 7B's shape."""
    return EngineSettings(model=str(SIZES["7b"].write_checkpoint(tmp_path_factory.mktemp("7b"))))


@pytest.mark.parametrize(
    ("config", "name", "gpu", "context"),
    [("awq-7b.yaml", "7B-Instruct-AWQ", "rtx-4080", 32768), ("awq-72b.yaml", "72B-Instruct", "h100", 16384)],
)
def test_the_awq_configs_fit_one_card(reference_files, request, capsys, config, name, gpu, context):
    (application,) = yaml.safe_load((request.config.rootpath / "configs" / config).read_text())["applications"]
    known = {declared.name for declared in EngineSettings.declarations()} - {"model"}
    flags = shlex.split(as_flags({key: value for key, value in application["args"].items() if key in known}))
    folder = reference_files / "checkpoints" / f"Qwen2.5-VL-{name}"
    assert main(["plan", str(folder), "--gpu", gpu, "--hf-overrides", json.dumps(AWQ), *flags]) == 0
    printed = capsys.readouterr().out
    assert "weights in int4 in groups of 128" in printed
    assert f"Recommended: --tensor-parallel-size 1 --data-parallel-size 1 --max-model-len {context}" in printed


@pytest.mark.parametrize(("ranks", "groups"), [(2, [116, 115]), (4, [58, 58, 58, 57]), (8, [29] * 7 + [28])])
def test_the_72bs_231_groups_are_dealt_out_whole(seven, ranks, groups):
    config, cuts = Checkpoint.from_settings(seven.replace(hf_overrides=AWQ | WIDTHS_72B)).config, []
    for rank in range(ranks):
        model = VisionLanguageModel(config, TensorParallelRank(rank, ranks))
        mlp = model.decoder.layers[0].mlp
        (cut,) = {each.shards for each in mlp.gate_up_proj.projections + mlp.down_proj.projections}
        cuts += cut
        assert kernel_shapes(model).weight_formats == (WeightFormat("int4", 128),)
    assert [len(cut) / 128 for cut in cuts] == groups
    assert [cut.start for cut in cuts] + [29568] == [0] + [cut.stop for cut in cuts]


def test_the_floor_and_the_first_rates_follow_the_packed_bytes(seven):
    plain, awq, fp8 = (
        Checkpoint.from_settings(seven.replace(**changes)).config
        for changes in ({}, {"hf_overrides": AWQ}, {"quantization": "fp8"})
    )
    floors = [decode_seconds(config, Gpu(0, 3.0e12, 0), 1) for config in (plain, awq, fp8)]
    assert floors == pytest.approx([4.7e-3, 1.52e-3, 2.54e-3], rel=0.01)
    assert RateEstimator(awq, True, 1).rates.step_s < 0.5 * RateEstimator(plain, True, 1).rates.step_s
    assert RateEstimator(awq, False, 1).rates.step_s < 0.5 * RateEstimator(plain, False, 1).rates.step_s


def test_a_cpu_is_planned_for_packed_weights_and_a_gpu_for_bfloat16_activations(seven):
    cpu, awq = DeviceMemory(False, 2**36, 2**36), seven.replace(hf_overrides=AWQ | {"torch_dtype": "float16"})
    checkpoint = Checkpoint.from_settings(awq)
    assert (
        plan_memory(checkpoint, awq, cpu).weights
        < 0.4 * plan_memory(Checkpoint.from_settings(seven), seven, cpu).weights
    )
    assert (checkpoint.config.dtype, decide_limits(checkpoint, awq, L4).dtype) == ("float16", "bfloat16")


def test_the_8_bit_cache_takes_little_more_than_half_and_a_refusal_offers_it_last(seven):
    checkpoint, tight = Checkpoint.from_settings(seven), seven.replace(gpu_memory_utilization=0.88)
    assert plan_memory(checkpoint, seven.replace(kv_cache_dtype="fp8"), L4).kv_token == 57_344 * 132 // 256
    with pytest.raises(StartupError, match=r"Use --max-model-len .* or --kv-cache-dtype int8 or --quantization fp8\.$"):
        size_cache(checkpoint, tight, L4)


@pytest.mark.parametrize("changes", [{"hf_overrides": AWQ}, {"quantization": "fp8"}], ids=["awq", "fp8"])
def test_loading_holds_little_more_than_the_planned_weights_and_a_step_stays_within_its_plan(
    seven, monkeypatch, changes
):
    """Every layer has the same temporaries, so with 3 layers in place of 28 their share is only the larger."""
    without_a_driver(monkeypatch)
    shallow = changes.get("hf_overrides", {}) | {"num_hidden_layers": 3, "vision_config": {"depth": 1}}
    checkpoint = Checkpoint.from_settings(seven.replace(**changes | {"hf_overrides": shallow}))
    with FakeTensorMode():
        copier = FakeCopier()
        with LiveBytes() as loading:
            model = load_model(checkpoint, copier, torch.bfloat16, lambda _: select_kernels(copier.device), dummy=True)
        planned = model.nbytes(torch.bfloat16)
        assert loading.held == pytest.approx(planned, rel=0.002) and loading.peak < 1.3 * planned
        for tokens in 1, 256, 2048:
            x = torch.empty((tokens, 3584), dtype=torch.bfloat16, device=copier.device)
            with LiveBytes() as step:
                model.decoder.layers[0].mlp(x)
            assert step.peak <= model.decoder.peak_bytes(tokens, torch.bfloat16)
