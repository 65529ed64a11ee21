"""A mixture of experts, one chosen expert after another."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.experts import Expert, Experts, Matrix, Routing, shape_of
from vl_kernels.linear import Linear
from vl_kernels.reference.activation import swiglu
from vl_kernels.reference.quantized_linear import prepare_quantized


def route(logits: Tensor, slots: Tensor | None, chosen: int, held: range) -> Routing:
    values, experts = logits.float().sort(dim=1, descending=True, stable=True)
    experts = experts[:, :chosen].int() - held.start
    skipped = (experts < 0) | (experts >= len(held))
    if slots is not None:
        skipped |= slots[:, None] < 0
    return Routing(experts.masked_fill_(skipped, -1), values[:, :chosen].softmax(1))


def prepare_experts(experts: Iterable[Expert], count: int) -> Experts:
    products, width = [], 0
    for expert in experts:
        products.append((_product(expert.gate_up), _product(expert.down)))
        width = shape_of(expert.down)[0]

    def mixture(x: Tensor, routing: Routing) -> Tensor:
        total = x.new_zeros((len(x), width), dtype=torch.float32)
        for index in routing.experts[routing.experts >= 0].unique().tolist():
            (gate_up, down), (tokens, choices) = products[index], torch.where(routing.experts == index)
            total[tokens] += down(swiglu(gate_up(x[tokens].float()))) * routing.weights[tokens, choices, None]
        return total.to(x.dtype)

    return mixture


def _product(matrix: Matrix) -> Linear:
    """In float32. In 16 bits an expert would round six times or more, and could fail the self-test."""
    if isinstance(matrix, Tensor):
        return lambda x: F.linear(x, matrix.float())
    return prepare_quantized(matrix, None)
