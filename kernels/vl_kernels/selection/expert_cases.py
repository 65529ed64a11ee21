"""Test cases for a mixture of experts, at a model's widths but with few experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vl_kernels.experts import Expert, Matrix, Routing
from vl_kernels.reference.experts import route as reference_route
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import KernelCase, NamedTensors, RandomInputs, prepared_once
from vl_kernels.selection.quantized_cases import random_matrix
from vl_kernels.shapes import TILE_INPUTS, WeightFormat

_EXPERTS = 4
_TIMED_EXPERTS, _TIMED_TOKENS = 16, 8192  # the tokens of a step, for all of a model's experts


def route(target: KernelTarget) -> Iterator[KernelCase]:
    """The logits are a slice of wider rows, and have ties."""
    shapes, random = target.shapes.experts, RandomInputs(target.dtype)
    assert shapes

    def call(kernel: Any, rows: Tensor, slots: Tensor | None, held: range) -> NamedTensors:
        routing = kernel(rows[:, : shapes.count], slots, shapes.chosen, held)
        # One column for each expert, so that a neighbour's id is no small error.
        columns = torch.arange(-1, len(held), device=rows.device)
        chosen = (routing.experts[:, :, None] == columns).flatten(1)
        return {"the experts": chosen.to(rows.dtype), "the weights": routing.weights.to(rows.dtype)}

    rows, slots = random.normal(9, shapes.count + 8, scale=8).round() / 4, torch.tensor([0, 5, -1] * 3)
    yield KernelCase("all the experts", call, (rows, None, range(shapes.count)))
    yield KernelCase("a rank's experts, and padding", call, (rows, slots, range(shapes.count // 2, shapes.count)))


def experts(target: KernelTarget) -> Iterator[KernelCase]:
    """Kernels differ by an expert's average rows. One expert gets no token, and some pairs get no expert."""

    def call(prepare: Any, matrices: tuple[Expert, ...], x: Tensor, chosen: Tensor, weights: Tensor) -> NamedTensors:
        layer, weights = prepare(matrices, len(matrices)), weights.float()
        alone = Routing(chosen[:1, :1].contiguous(), weights[:1, :1].contiguous())
        results = {"one pair": layer(x[:1], alone)}
        for rows in 2, 120 // max(chosen.shape[1], 2), len(x):
            results[f"the result of {rows} tokens"] = layer(x[:rows], Routing(chosen[:rows], weights[:rows]))
        return results

    shapes, random, tokens = target.shapes.experts, RandomInputs(target.dtype), 140
    assert shapes
    # Larger matrices would only take the reference longer: these compile to the same kernels.
    width, inner = (
        min(size, 2 * TILE_INPUTS + size % TILE_INPUTS) for size in (target.shapes.hidden_size, shapes.inner)
    )
    logits = random.normal(tokens, max(shapes.chosen, _EXPERTS + 1))
    logits[0, 0] = 9
    routing = reference_route(logits, None, shapes.chosen, range(_EXPERTS - 1))
    for weight_format in None, *shapes.formats:
        matrices = tuple(random_expert(weight_format, width, inner, random) for _ in range(_EXPERTS))
        inputs = matrices, random.normal(tokens, width), routing.experts, routing.weights
        yield KernelCase(str(weight_format or "unquantised"), call, inputs)


def experts_timing(target: KernelTarget) -> Iterator[KernelCase]:
    """A full step's rows for each of some unquantised experts. For quantised ones, the candidates are all alike."""
    shapes, random = target.shapes.experts, RandomInputs(target.dtype, target.device)
    assert shapes
    layer_of = prepared_once()

    def call(prepare: Any, matrices: tuple[Expert, ...], x: Tensor, chosen: Tensor, weights: Tensor) -> NamedTensors:
        return {"the result": layer_of(prepare, matrices, len(matrices))(x, Routing(chosen, weights))}

    count, width = max(_TIMED_EXPERTS, shapes.chosen), target.shapes.hidden_size
    tokens = min(_TIMED_TOKENS * count // shapes.count, _TIMED_TOKENS)
    routing = reference_route(random.normal(tokens, count), None, shapes.chosen, range(count))
    matrices = tuple(random_expert(None, width, shapes.inner, random) for _ in range(count))
    yield KernelCase(
        f"{tokens} tokens", call, (matrices, random.normal(tokens, width), routing.experts, routing.weights)
    )


def random_expert(weight_format: WeightFormat | None, width: int, inner: int, random: RandomInputs) -> Expert:
    def matrix(outputs: int, inputs: int) -> Matrix:
        if weight_format:
            return random_matrix(weight_format, outputs, inputs, random)
        return random.normal(outputs, inputs, scale=inputs**-0.5)

    return Expert(matrix(2 * inner, width), matrix(width, inner))
