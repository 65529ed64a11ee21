"""Test cases for the norms, the activations, the rotary embeddings and the matrix product, at a model's shapes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from vl_kernels.batch import QKNorm, kv_cache_shape
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import KernelCase, NamedTensors, RandomInputs

TILE_ELEMENTS = 4096  # no program of these kernels takes more, unless one row is longer
LARGE_EPS = 0.1  # so that a kernel that leaves it out fails


def rms_norm(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, x: Tensor, weight: Tensor) -> NamedTensors:
        return {"the output": kernel(x, weight, LARGE_EPS), "the input": x}

    random = RandomInputs(target.dtype)
    for width in _norm_widths(target):
        x = random.normal(_rows(width), width)
        x[1] *= 1000  # its squares overflow float16
        yield KernelCase(f"width {width}", call, (x, _gains(target, random, width)))


def add_rms_norm(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, x: Tensor, residual: Tensor, weight: Tensor) -> NamedTensors:
        out, total = kernel(x, residual, weight, LARGE_EPS)
        return {"the output": out, "the sum": total, "the residual": residual}

    random = RandomInputs(target.dtype)
    for width in _norm_widths(target):
        inputs = *random.normal(2, _rows(width), width), _gains(target, random, width)
        yield KernelCase(f"width {width}", call, inputs)


def add_layer_norm(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> NamedTensors:
        out, total = kernel(x, residual, weight, bias, LARGE_EPS)
        return {"the output": out, "the sum": total, "the residual": residual}

    random, width = RandomInputs(target.dtype), target.shapes.vision_hidden_size
    x, residual = random.normal(2, _rows(width), width)
    yield KernelCase("rows with a mean", call, (x + 1, residual, *random.normal(2, width)))


def swiglu(target: KernelTarget) -> Iterator[KernelCase]:
    random = RandomInputs(target.dtype)
    for width in filter(None, (target.shapes.intermediate_size, target.shapes.vision_intermediate_size)):
        gate_up = random.normal(_rows(width), 2 * width, scale=3)
        yield KernelCase(f"width {width}", lambda kernel, x: {"the output": kernel(x)}, (gate_up,))


def gelu_tanh(target: KernelTarget) -> Iterator[KernelCase]:
    x = RandomInputs(target.dtype).normal(70, 333, scale=3)
    yield KernelCase("a ragged width", lambda kernel, x: {"the output": kernel(x)}, (x,))


def rope_and_cache(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, caches: Tensor, norm: QKNorm | None, *step: Tensor) -> NamedTensors:
        return {"q": kernel(*step, caches[1], caches[2], norm), "the KV cache": caches}

    shapes, random = target.shapes, RandomInputs(target.dtype)
    width = (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim
    tokens = _rows(width)
    pages = tokens // shapes.page_size + 2
    slots = random.permutation(pages * shapes.page_size)[:tokens]
    slots[1::4] = -1
    # The keys and values lie behind a third cache, which would show a write to slot -1.
    caches = random.normal(3, *kv_cache_shape(pages, shapes.page_size, shapes.kv_heads, shapes.head_dim))
    step = random.normal(tokens, width), *random.cos_and_sin(tokens, shapes.head_dim), slots
    yield KernelCase("shuffled slots and padding", call, (caches, qk_norm(target, random), *step))


def qk_norm(target: KernelTarget, random: RandomInputs) -> QKNorm | None:
    return QKNorm(_gains(target, random, 2, target.shapes.head_dim), LARGE_EPS) if target.shapes.qk_norm else None


def vision_rope(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> NamedTensors:
        kernel(qkv, cos, sin)
        return {"qkv": qkv}

    heads, head_dim, random = target.shapes.vision_heads, target.shapes.vision_head_dim, RandomInputs(target.dtype)
    patches = _rows(2 * heads * head_dim)
    inputs = random.normal(patches, 3, heads, head_dim), *random.cos_and_sin(patches, head_dim)
    yield KernelCase(f"{patches} patches", call, inputs)


def linear(target: KernelTarget) -> Iterator[KernelCase]:
    """Kernels differ by the number of rows, and by whether a 16-bit type holds the weight exactly."""

    def call(prepare: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> NamedTensors:
        layer = prepare(weight, bias)
        return {f"the product of {rows} rows": layer(x[:rows]) for rows in (1, 7, len(x))}

    width, random = target.shapes.hidden_size, RandomInputs(target.dtype)
    x, weight, bias = random.normal(300, width), random.normal(72, width, scale=width**-0.5), random.normal(72)
    yield KernelCase("a bfloat16 weight with a bias", call, (weight.bfloat16().to(target.dtype), bias, x))
    yield KernelCase("a float16 weight", call, (weight.half().to(target.dtype), bias, x[:20]))
    yield KernelCase("no bias", call, (weight, None, x))


def _gains(target: KernelTarget, random: RandomInputs, *shape: int) -> Tensor:
    gains = random.normal(*shape)
    return gains.float() if target.shapes.float32_gains else gains


def _norm_widths(target: KernelTarget) -> list[int]:
    shapes = target.shapes
    return [shapes.hidden_size, shapes.vision_hidden_size] if shapes.vision_intermediate_size else [shapes.hidden_size]


def _rows(width: int) -> int:
    """Enough for more than one tile."""
    return TILE_ELEMENTS // width + 5
