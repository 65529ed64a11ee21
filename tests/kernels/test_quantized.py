"""Products with packed weights against float64, and the self-test of those kernels and of the 8-bit cache's."""

import dataclasses
from functools import partial

import pytest
import torch

from tests.kernels.test_self_test import FOR_QUANTIZATION, QWEN_7B, TINY
from vl_kernels import Int8Pages, PagedBatch, QuantizedMatrix, WeightFormat, self_test
from vl_kernels.quantized import FP8, unpack_nibbles
from vl_kernels.reference import quantized_linear as reference
from vl_kernels.reference.rotary import rope_and_quantize
from vl_kernels.selection import quantized_cases, table
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import RandomInputs, WrongResult
from vl_kernels.vendor import int4

CPU = torch.device("cpu")
INT4, FP8_ROWS = WeightFormat("int4", 128), WeightFormat("fp8", fp8_activations=True)
FORMATS = INT4, WeightFormat("int4", 32), WeightFormat("int8", 64), WeightFormat("fp8", 128), FP8_ROWS


def exact(matrix):
    group = torch.arange(matrix.codes.shape[1]) // (matrix.format.group_size or 2**30)
    codes = matrix.codes.view(FP8) if matrix.format.kind == "fp8" else matrix.codes
    return (codes.double() - matrix.zeros[:, group]) * matrix.scales[:, group].double()


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_ragged_products_in_splits_and_in_slices(target, weight_format, monkeypatch):
    prepare = target.kernels.prepare_quantized.get(weight_format.kind, reference.prepare_quantized)
    if target.name != "numba":
        limit = "_SLICE_WEIGHTS" if prepare is reference.prepare_quantized else "SCRATCH_WEIGHTS"
        monkeypatch.setattr(f"{prepare.__module__}.{limit}", 64 * 600)
    matrix = quantized_cases.random_matrix(weight_format, 72, 600, RandomInputs(target.dtype))
    weight, bias = exact(matrix).to(target.device), target.random(72)
    tensors = (each.to(target.device) for each in (matrix.codes, matrix.scales, matrix.zeros))
    layer = prepare(QuantizedMatrix(weight_format, *tensors), bias)
    for rows in 3, 40, 130, 257:
        x = target.random(rows, 600)
        target.assert_close(layer(x), x.double() @ weight.T + bias.double())


def test_the_real_kernels_pass_the_self_test(target, monkeypatch, tmp_path):
    monkeypatch.setattr("vl_kernels.selection.timing.cache_folder", lambda _: tmp_path)
    wanted = [*FOR_QUANTIZATION, "decode_attention", "prefill_attention"]
    monkeypatch.setattr(table, "OPERATIONS", {name: table.OPERATIONS[name] for name in wanted})
    shapes = QWEN_7B if target.name == "gpu" else dataclasses.replace(TINY, heads=2, kv_heads=1)
    formats = INT4, WeightFormat("int8", 128), FP8_ROWS
    shapes = dataclasses.replace(shapes, weight_formats=formats, int8_kv_cache=True)
    kernels, report = self_test(target.device, target.dtype, shapes)
    assert report.failures == (), report.lines()
    assert list(report.chosen) == wanted
    assert "reference" not in [report.chosen[name] for name in wanted if name.endswith("linear")]
    assert ("decode" in kernels.capturable) == (target.name in ("interpreter", "gpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_a_cpu_without_the_numba_kernels_dequantises_once(dtype, monkeypatch):
    monkeypatch.setattr("vl_kernels.selection.candidates.why_unavailable", lambda: "Numba is not installed")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    kernels, report = self_test(torch.device("cpu"), dtype, dataclasses.replace(TINY, weight_formats=(INT4,)))
    assert report.failures == () and not kernels.prefers_packed
    layer = kernels.prepare_quantized["int4"](quantized_cases.random_matrix(INT4, 8, 256, RandomInputs(dtype)), None)
    monkeypatch.delattr(QuantizedMatrix, "dequantized")
    assert layer(torch.ones(2, 256, dtype=dtype)).dtype == dtype


def check(cases, judge, kernel, dtype=torch.bfloat16, **shapes):
    target = KernelTarget(CPU, dtype, dataclasses.replace(TINY, **shapes))
    errors = [case.check_against(judge, target)(kernel) for case in cases(target)]
    assert errors


def check_product(kernel, weight_format):
    cases = partial(quantized_cases.product, weight_format.kind)
    check(cases, reference.prepare_quantized, kernel, weight_formats=(weight_format,))


@pytest.mark.parametrize(
    "fault",
    [
        lambda matrix: {"zeros": matrix.zeros + 1},
        lambda matrix: {"codes": matrix.codes.unflatten(1, (-1, 2)).flip(2).flatten(1)},
        lambda matrix: {"scales": matrix.scales.roll(1, 1)},
    ],
    ids=["a zero point off by one", "swapped nibbles", "another group's scale"],
)
def test_the_self_tests_cases_catch_a_wrong_product(fault):
    def faulty(matrix, bias):
        return reference.prepare_quantized(dataclasses.replace(matrix, **fault(matrix)), bias)

    check_product(reference.prepare_quantized, INT4)
    with pytest.raises(WrongResult):
        check_product(faulty, INT4)


@pytest.mark.parametrize("fault", ["no ranges", "a code off by one", "writes to slot -1"])
def test_the_self_tests_cases_catch_a_wrong_write_to_the_8_bit_cache(fault):
    def faulty(qkv, cos, sin, slots, keys, values, ranges, norm):
        slots = slots.clamp(min=0) if fault == "writes to slot -1" else slots
        q = rope_and_quantize(qkv, cos, sin, slots, keys, values, ranges ** (fault != "no ranges"), norm)
        values.codes.flatten(1, 2)[0, slots[0], 0] ^= fault == "a code off by one"
        return q

    with pytest.raises(WrongResult):
        check(quantized_cases.rope_and_quantize, rope_and_quantize, faulty, torch.float32)


@pytest.mark.parametrize("decodes", [0, 1], ids=["prefill", "decode"])
def test_faint_attention_to_small_values_in_the_8_bit_cache_does_not_underflow(target, decodes):
    """The first key takes nearly all the weight and has no value, as in a long context of a trained model."""
    keys, values = torch.zeros((1, 4, 16, 16)), torch.full((1, 4, 16, 16), 0.25)
    keys[0, 0, 0, 0], values[0, 0, 0] = 4 * 8.25, 0
    caches = (Int8Pages.of(each.to(target.device)) for each in (keys, values))
    table, lengths, starts = (torch.tensor(each, device=target.device) for each in ([[0, 1, 2, 3]], [64], [0, 1]))
    q = torch.eye(1, 16)[None].to(target.device, target.dtype)
    out = target.kernels.paged_attention(q, *caches, PagedBatch(table.int(), lengths, starts, decodes, 1 - decodes))
    faint = 63 * torch.tensor(-8.25, dtype=torch.float64, device=target.device).exp()
    target.assert_close(out, (0.25 * faint / (1 + faint)).expand(1, 16))


def test_torchs_int4_product_passes_around_its_cpu_counterpart(monkeypatch):
    def convert(pairs, inner_tiles):  # CUDA's takes the even input in the high half of a byte
        assert pairs.dtype == torch.uint8 and 2 * pairs.shape[1] % (16 * inner_tiles) == 0
        codes = unpack_nibbles(pairs).unflatten(1, (-1, 2)).flip(2).flatten(1)
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), inner_tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    check_product(int4.prepare_quantized, INT4)


def test_every_fp8_number_is_widened_exactly_on_a_card_without_that_type(target, monkeypatch):
    prepare = target.kernels.prepare_quantized.get("fp8", reference.prepare_quantized)
    if target.name in ("interpreter", "gpu"):
        monkeypatch.setattr("vl_kernels.gpu.packed_weights.has_fp8", lambda device: False)
    codes = torch.tensor([[code] + [0] * 15 for code in range(256) if code % 128 != 127], device=target.device).byte()
    ones = torch.ones((len(codes), 1), device=target.device)
    x = torch.eye(1, 16).to(target.device, target.dtype)
    product = prepare(QuantizedMatrix(FP8_ROWS, codes, ones, 0 * ones.byte()), None)(x)
    assert torch.equal(product[0].float(), codes[:, 0].view(FP8).float())
