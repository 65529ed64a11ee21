"""Products on FP8 tensor cores: where they are offered, what `scaled_mm` is given, and the rounding of activations."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.kernels.test_self_test import QWEN_7B, TINY
from vl_kernels import WeightFormat
from vl_kernels.selection import quantized_cases
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import WrongResult
from vl_kernels.selection.table import OPERATIONS

BY_ROW, BY_BLOCK = WeightFormat("fp8", None, True), WeightFormat("fp8", 128, True)
both_formats = pytest.mark.parametrize("weight_format", [BY_ROW, BY_BLOCK], ids=["by row", "by block"])


def offered(monkeypatch, weight_format, capability, version="2.14.1", cuda="13.0"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    shapes = dataclasses.replace(QWEN_7B, weight_formats=(weight_format,))
    operation = OPERATIONS[f"{weight_format.kind}_linear"]
    candidates = operation.candidates_for(KernelTarget(torch.device("cuda"), torch.bfloat16, shapes))
    return [each for each in candidates if not each.unavailable]


@pytest.mark.parametrize(
    ("weight_format", "capability", "version", "cuda", "expected"),
    [
        (BY_ROW, (8, 9), "2.11.0+cu128", "12.8", False),  # a graph that held it would hang
        (BY_ROW, (8, 9), "2.12.0+cu130", "13.0", True),
        (BY_ROW, (9, 0), "2.11.0+cu128", "12.8", True),
        (BY_ROW, (8, 0), "2.14.1", "13.0", False),
        (BY_BLOCK, (9, 0), "2.11.0+cu130", "13.0", True),
        (BY_BLOCK, (9, 0), "2.11.0+cu128", "12.8", False),
        (BY_BLOCK, (8, 9), "2.14.1", "13.0", False),
        (BY_BLOCK, (10, 0), "2.14.1", "13.0", False),
    ],
)
def test_scaled_mm_is_offered_only_where_it_works(monkeypatch, weight_format, capability, version, cuda, expected):
    candidates = offered(monkeypatch, weight_format, capability, version, cuda)
    assert any(each.backend == "scaled_mm" for each in candidates) == expected


@pytest.mark.parametrize(("weight_format", "backend"), [(BY_ROW, "scaled_mm"), (WeightFormat("int4", 128), "triton")])
def test_a_timed_size_lies_between_each_two_crossovers(monkeypatch, weight_format, backend):
    pytest.importorskip("triton")
    candidates = offered(monkeypatch, weight_format, (9, 0))
    crossovers = [each.options["fused_tokens"] for each in candidates if each.backend == backend]
    below = {sum(tokens <= crossover for tokens in quantized_cases._TIMED_TOKENS) for crossover in crossovers}
    assert len(below) == len(crossovers) >= 3 and OPERATIONS[f"{weight_format.kind}_linear"].timing_cases


def scaled_mm_on_the_cpu(monkeypatch):
    """Stand-ins that require the layouts that torch's CUDA code does. Returns the rows of each call."""
    calls = []

    def multiply(a, b, a_scales, b_scales):
        assert a.is_contiguous() and b.stride(0) == 1 and a.shape[1] % 16 == b.shape[1] % 16 == 0
        calls.append(len(a))
        a, b = (
            each.float() * scales.repeat_interleave(a.shape[1] // scales.shape[1], dim=1)
            for each, scales in ((a, a_scales), (b.t(), b_scales))
        )
        return a @ b.t()

    def by_row(a, b, a_scales, b_scales, bias, out_dtype):
        assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
        assert a_scales.is_contiguous() and b_scales.is_contiguous()
        return (multiply(a, b, a_scales, b_scales.t()) + (0 if bias is None else bias)).to(out_dtype)

    def by_block(a, b, a_scales, a_recipe, b_scales, b_recipe, output_dtype):
        assert a_recipe == b_recipe == F.ScalingType.BlockWise1x128 and len(a) % 4 == 0
        for scales, rows in (a_scales, len(a)), (b_scales, b.shape[1]):
            assert scales.shape == (rows, a.shape[1] // 128) and scales.t().is_contiguous()
        return multiply(a, b, a_scales, b_scales).to(output_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", by_row)
    monkeypatch.setattr(F, "scaled_mm", by_block)
    return calls


@pytest.fixture
def rounding(target, monkeypatch):
    """Triton's kernels, where they run. Its interpreter gets torch's cast to FP8, since its own rounds wrongly."""
    if target.name != "interpreter":
        pytest.skip("a GPU that has FP8 runs these in its self-test")
    import triton.language as tl
    from triton.runtime import interpreter

    from vl_kernels.gpu import fp8_rows

    convert = interpreter._convert_float

    def convert_exactly(values, source, dtype, mode):
        if dtype != tl.float8e4nv:
            return convert(values, source, dtype, mode)
        return torch.from_numpy(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert_exactly)
    return fp8_rows


def check(name, kernel, dtype, weight_format, cases=None):
    sizes = {"hidden_size": 320, "intermediate_size": 2240, "weight_formats": (weight_format,)}
    target, operation = KernelTarget(torch.device("cpu"), dtype, dataclasses.replace(TINY, **sizes)), OPERATIONS[name]
    assert [
        case.check_against(operation.reference.load(), target)(kernel) for case in (cases or operation.cases)(target)
    ]


@both_formats
def test_fp8_activations_reach_scaled_mm_in_its_layout(target, rounding, weight_format, monkeypatch):
    from vl_kernels.gpu import fp8_linear

    calls = scaled_mm_on_the_cpu(monkeypatch)
    monkeypatch.setattr(quantized_cases, "FUSED_TOKENS", 7)
    check("fp8_linear", partial(fp8_linear.prepare_quantized, fused_tokens=8), target.dtype, weight_format)
    assert calls == [12 if weight_format.group_size else 10] * 6


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_the_timed_cases_pass_with_a_right_kernel(kind):
    operation, weight_format = OPERATIONS[f"{kind}_linear"], WeightFormat(kind, 128, kind == "fp8")
    check(f"{kind}_linear", operation.reference.load(), torch.float32, weight_format, operation.timing_cases)


@both_formats
@pytest.mark.parametrize("name", ["rms_norm_fp8", "swiglu_fp8"])
def test_the_norm_and_swiglu_round_to_the_nearest_fp8_number(target, rounding, name, weight_format):
    check(name, getattr(rounding, name), target.dtype, weight_format)


@both_formats
@pytest.mark.parametrize("name", ["rms_norm_fp8", "swiglu_fp8"])
def test_the_cases_pass_the_reference_in_bfloat16_and_catch_a_code_that_is_off_by_one(name, weight_format):
    right = OPERATIONS[name].reference.load()

    def wrong(*arguments):
        rows = right(*arguments)
        rows.codes.view(torch.uint8)[2].bitwise_and_(254)
        return rows

    check(name, right, torch.bfloat16, weight_format)
    with pytest.raises(WrongResult):
        check(name, wrong, torch.bfloat16, weight_format)


@pytest.mark.parametrize("block", [None, [128, 128]], ids=["by row", "by block"])
def test_a_decoder_layer_rounds_three_of_its_four_inputs_without_a_launch_of_their_own(
    target, rounding, block, monkeypatch, tiny_checkpoint
):
    """The result is that of rounding each input separately."""
    from testbed.harness import Harness, greedy, user
    from vl_engine.layers.linear import LinearBase
    from vl_kernels import select_kernels
    from vl_kernels.gpu import fp8_linear

    if target.dtype != torch.float32:
        pytest.skip("in 16 bits a separate launch rounds once more")

    def kernels_for(device, dtype):
        kernels = select_kernels(device, dtype)
        kernels.prepare_quantized = {"fp8": partial(fp8_linear.prepare_quantized, fused_tokens=0)}
        return kernels

    def answer():
        return harness.answer([{"role": "system", "content": ""}, user("Hi")], greedy(1)).logprobs[0].chosen

    products, launches = scaled_mm_on_the_cpu(monkeypatch), []
    monkeypatch.setattr("testbed.harness.select_kernels", kernels_for)
    monkeypatch.setattr(
        fp8_linear, "quantize_rows", lambda *given: launches.append(1) or rounding.quantize_rows(*given)
    )
    overrides = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    harness = Harness(tiny_checkpoint, load_format="dummy", hf_overrides=overrides, enable_prefix_caching=False)
    fused = answer()
    assert len(products) == 4 * len(launches) == 4 * len(harness.model.decoder.layers)
    for layer in harness.model.decoder.modules():
        if isinstance(layer, LinearBase):
            layer._fp8 = None
    assert fused == pytest.approx(answer(), abs=1e-3) and len(launches) == 5 * len(harness.model.decoder.layers)
