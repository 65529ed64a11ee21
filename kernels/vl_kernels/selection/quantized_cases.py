"""Test cases for the products with quantised weights, and for the write to an 8-bit KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.batch import INT8_MAX, Int8Pages, QKNorm, kv_cache_shape
from vl_kernels.quantized import FP8, FP8_BLOCK, FP8_MAX, Fp8Layout, Fp8Rows, QuantizedMatrix
from vl_kernels.reference import activation, rotary
from vl_kernels.reference.norm import rms_norm
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import KernelCase, NamedTensors, RandomInputs, prepared_once
from vl_kernels.selection.layer_cases import LARGE_EPS, qk_norm
from vl_kernels.shapes import FUSED_TOKENS, FUSED_TOKENS_CHOICES, TILE_INPUTS, TILE_OUTPUTS, WeightFormat

_HALF_STEP = 0.501  # the most that rounding to a code moves a value, with room for float32's own error
_TIMED_TOKENS = (24, 48, 96, 192, 384, 768)  # between and beyond the crossovers that the candidates have
_TIMED_WEIGHTS = 2**27  # more than a GPU's L2 cache holds


def product(kind: str, target: KernelTarget) -> Iterator[KernelCase]:
    """Kernels differ by the number of rows, and by whether the inputs are many enough to split."""

    def call(prepare: Any, matrix: QuantizedMatrix, bias: Tensor | None, x: Tensor) -> NamedTensors:
        layer = prepare(matrix, bias)
        return {f"the product of {rows} rows": layer(x[:rows]) for rows in (1, 7, 40, 70, len(x))}

    random, outputs = RandomInputs(target.dtype), TILE_OUTPUTS + 16
    tokens = 3 + (max(FUSED_TOKENS_CHOICES) if target.platform == "cuda" else FUSED_TOKENS)
    for weight_format in (each for each in target.shapes.weight_formats if each.kind == kind):
        for inputs, bias in (target.shapes.hidden_size, random.normal(outputs)), (TILE_INPUTS + 64, None):
            matrix, x = random_matrix(weight_format, outputs, inputs, random), random.normal(tokens, inputs)
            inputs_of_case = matrix, bias, _held_by_fp8(x) if weight_format.fp8_activations else x
            yield KernelCase(f"{weight_format}, {inputs} inputs", call, inputs_of_case)


def product_timing(kind: str, target: KernelTarget) -> Iterator[KernelCase]:
    """The candidate with the least sum over these sizes has its crossover in the right place."""
    layer_of, random = prepared_once(), RandomInputs(target.dtype, target.device)

    def call(prepare: Any, matrix: QuantizedMatrix, x: Tensor) -> NamedTensors:
        layer = layer_of(prepare, matrix, None)
        return {f"the product of {rows} rows": layer(x[:rows]) for rows in _TIMED_TOKENS}

    weight_format = next(each for each in target.shapes.weight_formats if each.kind == kind)
    inputs = target.shapes.hidden_size
    outputs = min(2 * target.shapes.intermediate_size, _TIMED_WEIGHTS // inputs // TILE_OUTPUTS * TILE_OUTPUTS)
    matrix, x = random_matrix(weight_format, outputs, inputs, random), random.normal(_TIMED_TOKENS[-1], inputs)
    yield KernelCase(f"{outputs} outputs", call, (matrix, _held_by_fp8(x) if weight_format.fp8_activations else x))


def rms_norm_fp8(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, layout: tuple[int, bool], x: Tensor, residual: Tensor | None, weight: Tensor) -> NamedTensors:
        total = x.float() if residual is None else (x + residual).float()
        exact = rms_norm(total, weight.float(), LARGE_EPS)
        results = _beyond_rounding(kernel(x, residual, weight, LARGE_EPS, Fp8Layout(*layout)), exact)
        return results | ({} if residual is None else {"the residual": residual})

    width, random = target.shapes.hidden_size, RandomInputs(target.dtype)
    x, residual, weight = random.normal(7, width), random.normal(7, width), random.normal(width)
    for layout in _fp8_layouts(target, width):
        yield KernelCase(f"{layout}", call, (layout, x, None, weight))
        yield KernelCase(f"{layout}, with a residual", call, (layout, x, residual, weight))


def swiglu_fp8(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, layout: tuple[int, bool], gate_up: Tensor) -> NamedTensors:
        exact = activation.swiglu(gate_up.float())
        return _beyond_rounding(kernel(gate_up, Fp8Layout(*layout)), exact)

    width = target.shapes.intermediate_size
    for layout in _fp8_layouts(target, width):
        yield KernelCase(f"{layout}", call, (layout, RandomInputs(target.dtype).normal(7, 2 * width, scale=3)))


def _fp8_layouts(target: KernelTarget, inputs: int) -> set[Fp8Layout]:
    formats = (each for each in target.shapes.weight_formats if each.fp8_activations)
    return {Fp8Layout(inputs + -inputs % TILE_INPUTS, bool(each.group_size)) for each in formats}


def _beyond_rounding(rows: Fp8Rows, exact: Tensor) -> NamedTensors:
    """`exact`, plus any error beyond half a step of FP8, and each block's largest value as its scale implies it."""
    exact = F.pad(exact, (0, rows.codes.shape[1] - exact.shape[1], 0, len(rows.codes) - len(exact)))
    scales = rows.scales.t().repeat_interleave(exact.shape[1] // len(rows.scales), dim=1)
    half_steps = exact.abs().maximum(scales * torch.finfo(FP8).tiny) * (_HALF_STEP * torch.finfo(FP8).eps)
    excess = ((rows.dequantized() - exact).abs() - half_steps).clamp(min=0)
    peaks = rows.scales.t()[: rows.tokens] * FP8_MAX
    return {"the values": (exact + excess).to(rows.dtype), "their peaks": peaks.to(rows.dtype)}


def random_matrix(weight_format: WeightFormat, outputs: int, inputs: int, random: RandomInputs) -> QuantizedMatrix:
    """Each group has a magnitude and a zero point of its own. The scales are float16's, as most checkpoints' are."""
    levels, groups = 2**weight_format.bits, weight_format.groups(inputs)
    codes, zeros = random.integers(levels, outputs, inputs), random.integers(levels // 2, outputs, groups) + levels // 4
    if weight_format.kind == "fp8":
        codes, zeros = codes.masked_fill_(codes % 128 == 127, 0), zeros.zero_()  # those two codes are NaN
    scales = random.normal(outputs, groups, scale=0.3).float().exp() * (3 / levels * inputs**-0.5)
    return QuantizedMatrix(weight_format, codes, scales.half().float(), zeros)


def _held_by_fp8(x: Tensor) -> Tensor:
    """Rows that lose nothing in FP8, with scales by row or by block, so that the usual limits apply."""
    values = (x.float() * 64).clamp_(-FP8_MAX, FP8_MAX).to(FP8).float()
    values[:, 3::FP8_BLOCK] = FP8_MAX
    return (values * 2.0 ** -(5 + torch.arange(len(x), device=x.device)[:, None] % 3)).to(x.dtype)


def rope_and_quantize(target: KernelTarget) -> Iterator[KernelCase]:
    """A value halfway between two codes may get either, so only an error beyond half a step counts."""

    def call(kernel: Any, norm: QKNorm | None, *tensors: Tensor) -> NamedTensors:
        qkv, cos, sin, slots, key_ranges, codes, scales = tensors
        exact = codes * scales[..., None]
        rotary.rope_and_cache(qkv.to(torch.float32, copy=True), cos, sin, slots, exact[1], exact[2], norm)
        written, keys, (centres, widths) = slots[slots >= 0], exact[1].flatten(1, 2), key_ranges[:, :, None]
        keys[:, written] = (keys[:, written] - centres) / widths
        caches = Int8Pages(codes[1], scales[1]), Int8Pages(codes[2], scales[2])
        q = kernel(qkv, cos, sin, slots, *caches, key_ranges, norm)
        excess = ((codes * scales[..., None] - exact).abs() - _HALF_STEP * scales[..., None]).clamp(min=0)
        results = {"q": q, "the KV cache": exact + excess, "its scales": scales * INT8_MAX}
        return {name: result.to(qkv.dtype) if name != "q" else result for name, result in results.items()}

    shapes, random, tokens = target.shapes, RandomInputs(target.dtype), 21
    pages = tokens // shapes.page_size + 2
    slots = random.permutation(pages * shapes.page_size)[:tokens]
    slots[1::4] = -1
    # The keys and values lie behind a third cache, which would show a write to slot -1.
    caches = Int8Pages.of(random.normal(3, *kv_cache_shape(pages, shapes.page_size, shapes.kv_heads, shapes.head_dim)))
    key_ranges = random.normal(2, shapes.kv_heads, shapes.head_dim).float().sigmoid()
    qkv = random.normal(tokens, (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim)
    inputs = qkv, *random.cos_and_sin(tokens, shapes.head_dim), slots, key_ranges, caches.codes, caches.scales
    yield KernelCase("shuffled slots and padding", call, (qk_norm(target, random), *inputs))
