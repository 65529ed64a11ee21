"""A feed-forward block in which a router sends each token to a few of many experts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vl_engine.errors import StartupError
from vl_engine.layers.experts.config import ExpertsConfig
from vl_engine.layers.experts.matrices import ExpertReader, unquantized
from vl_engine.layers.experts.storage import ExpertShard, stored_experts
from vl_engine.layers.linear import Activations, ColumnParallelLinear
from vl_engine.layers.mlp import GatedMLP
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.tensors import TensorSpecs, WeightSource
from vl_kernels import LoraRows
from vl_kernels.experts import Routing
from vl_kernels.shapes import ExpertShapes, experts_workspace_bytes


class RoutedExperts(Module):
    """A rank's experts, or its cut of every expert. The result is its part of the sum over the ranks."""

    def __init__(self, context: LayerContext, name: str, width: int, config: ExpertsConfig) -> None:
        self._config, self._width = config, width
        self._stored = stored_experts(_shard(context, name, width, config), context.linear_method)
        self.held = self._stored.shard.held
        self._method, self._projections = self._stored.method, self._stored.projections(self.held.start)

    def tensors(self) -> TensorSpecs:
        return self._stored.tensors()

    def nbytes(self, dtype: torch.dtype) -> int:
        return len(self.held) * sum(self._method.nbytes(each, dtype) for each in self._projections)

    def read_bytes(self, tokens: int, dtype: torch.dtype) -> float:
        """With even routing. Real routing is skewed, and touches fewer experts."""
        return self.nbytes(dtype) * (1 - (1 - self._config.chosen / self._config.count) ** tokens)

    @property
    def parameters(self) -> int:
        one = sum(each.local_outputs * len(each.local_inputs) for each in self._projections)
        return one * len(self.held) * self._config.chosen // self._config.count

    def workspace_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        pairs, inner = tokens * self._config.chosen, len(self._projections[-1].local_inputs)
        gathered = pairs * self._width * (2 * dtype.itemsize + 8) if self._method.reorders_inputs else 0
        return experts_workspace_bytes(pairs, self._width, inner, dtype.itemsize) + gathered

    def kernel_sizes(self) -> dict[str, Any]:
        formats = {found for each in self._projections for found in self._method.packed_formats(each)}
        config, inner = self._config, len(self._projections[-1].local_inputs)
        return {"experts": ExpertShapes(config.count, config.chosen, inner, tuple(sorted(formats, key=repr)))}

    def dequantized(self, weights: WeightSource, dtype_of: Callable[[str], torch.dtype]) -> dict[str, Tensor]:
        dtype = dtype_of(self._stored.shard.name)
        return unquantized(self._stored, lambda name: weights.read(name, dtype), dtype)

    def load(self, context: LoadContext) -> None:
        reader = ExpertReader(self._stored, context.read, context.dtype)
        with context.weights.keeping_files_open():
            self._experts = context.kernels.prepare_experts(reader, len(self.held))
        self._input_orders = reader.input_orders()

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        if self._input_orders is None:
            return self._experts(x, routing)
        # Each pair of token and expert becomes a token of its own, with its values in that expert's order.
        tokens, chosen = routing.experts.shape
        orders = self._input_orders.index_select(0, routing.experts.flatten().clamp(min=0))
        rows = x.gather(1, orders.view(tokens, -1)).view(tokens * chosen, -1)
        results = self._experts(rows, Routing(routing.experts.view(-1, 1), routing.weights.view(-1, 1)))
        return results.view(tokens, chosen, -1).sum(1)


class SparseMLP(Module):
    """Every rank routes every token alike, so one all-reduce ends the layer however the experts are split."""

    def __init__(self, context: LayerContext, name: str, width: int, config: ExpertsConfig) -> None:
        self._config, self._width = config, width
        outputs = {f"{name}.gate": (config.count, (range(config.count),))}
        if config.shared_inner:
            outputs[f"{name}.shared_expert_gate"] = (1, (range(1),))
        unpacked = dataclasses.replace(context, linear_method=context.linear_method.dequantizing())
        self.router = ColumnParallelLinear(unpacked, width, outputs, bias=False, aligned=True)
        self.experts = RoutedExperts(context, f"{name}.experts", width, config)
        self.shared_expert = None
        if config.shared_inner:
            self.shared_expert = GatedMLP(context, f"{name}.shared_expert", width, config.shared_inner, bias=False)
        self.peak_values = 2 * config.count + width + (self.shared_expert.peak_values if self.shared_expert else 0)

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._route, self._group = context.kernels.route, context.group
        self._shared_gate = self.router.lora_layout(context.copier.device.type == "cuda").starts[1]

    def __call__(self, x: Activations, adapters: LoraRows | None = None, slots: Tensor | None = None) -> Tensor:
        """A row whose slot is -1 pads a graph, and goes to no expert."""
        assert isinstance(x, Tensor)  # the router needs it as it is
        logits = self.router(x, adapters)
        routing = self._route(logits[:, : self._config.count], slots, self._config.chosen, self.experts.held)
        y = self.experts(x, routing)
        if self.shared_expert:
            y.addcmul_(self.shared_expert.partial_sum(x, adapters), logits.narrow(1, self._shared_gate, 1).sigmoid())
        return self._group.all_reduce(y)

    def all_reduce_widths(self) -> list[int]:
        return [self._width]


def _shard(context: LayerContext, name: str, width: int, config: ExpertsConfig) -> ExpertShard:
    """By inner width, which gives every rank the same work, unless that would cut a group of quantised weights."""
    tp, method = context.tp, context.linear_method
    cuts_groups = config.inner % (tp.size * method.input_multiple) != 0 or method.reorders_inputs
    if not (config.expert_parallel or cuts_groups):
        return ExpertShard(name, config.count, width, config.inner, range(config.count), tp.share(config.inner))
    if config.count < tp.size:
        raise StartupError(f"This model's {config.count} experts do not split over {tp.size} ranks.")
    return ExpertShard(name, config.count, width, config.inner, tp.share(config.count), range(config.inner))
