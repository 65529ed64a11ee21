"""The two ways in which a checkpoint stores a layer's experts: one by one, or fused into two tensors.

Either way an expert's matrix is an ordinary projection, so every format of the linear layers reads it.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache

from torch import Tensor

from vl_engine.layers.quantization.method import LinearMethod, ReadTensor
from vl_engine.layers.quantization.shards import Projection
from vl_engine.layers.tensors import StoredTensor, TensorSpec, TensorSpecs

_FUSED_SUFFIXES = ("", "_scale_inv", "_scale")  # of the tensors that a matrix would call `weight` and so on


@dataclasses.dataclass(frozen=True)
class ExpertShard:
    """A layer's experts, and a rank's part of them."""

    name: str  # such as `model.layers.0.mlp.experts`
    count: int
    width: int
    inner: int
    held: range
    held_inner: range

    def down(self, name: str) -> Projection:
        return Projection(f"{name}.down_proj", self.width, self.inner, 1, (self.held_inner,))


class StoredExperts(ABC):
    def __init__(self, shard: ExpertShard, method: LinearMethod) -> None:
        self.shard, self.method = shard, method

    @abstractmethod
    def projections(self, expert: int) -> list[Projection]:
        """Those whose outputs together are the gate's and the up matrix's, and then the down matrix."""

    @abstractmethod
    def tensors(self) -> TensorSpecs: ...

    @abstractmethod
    def readers(self, read: ReadTensor) -> Iterator[ReadTensor]:
        """For each of the rank's experts, what gives the tensors of its projections."""


def stored_experts(shard: ExpertShard, method: LinearMethod) -> StoredExperts:
    """Told from the layer's own tensors. A plan and dummy weights go by the index, or else take them to be fused."""
    separate = SeparateExperts(shard, method)
    first = separate.projections(0)[0]
    if method.stored is not None:
        is_separate = any(name in method.stored for name in method.tensors(first))
        return separate if is_separate else FusedExperts(shard, method)
    fused = FusedExperts(shard, method)
    return separate if method.is_packed(first) and not fused.method.is_packed(fused.projections(0)[0]) else fused


class SeparateExperts(StoredExperts):
    """`N.gate_proj`, `N.up_proj` and `N.down_proj`."""

    def projections(self, expert: int) -> list[Projection]:
        shard, name = self.shard, f"{self.shard.name}.{expert}"
        sizes = shard.inner, shard.width, 0, (shard.held_inner,)
        return [Projection(f"{name}.gate_proj", *sizes), Projection(f"{name}.up_proj", *sizes), shard.down(name)]

    def tensors(self) -> TensorSpecs:
        specs: TensorSpecs = {}
        for expert in range(self.shard.count):
            for projection in self.projections(expert):
                own = self.method.tensors(projection)
                if self.method.adds_bias(projection):
                    own[f"{projection.name}.bias"] = TensorSpec((projection.outputs,))
                if expert not in self.shard.held:
                    own = {name: dataclasses.replace(spec, is_read=False) for name, spec in own.items()}
                specs |= own
        return specs

    def readers(self, read: ReadTensor) -> Iterator[ReadTensor]:
        return (read for _ in self.shard.held)


class FusedExperts(StoredExperts):
    """`gate_up_proj` and `down_proj`, each [experts, outputs, inputs] or, as Qwen3-VL is published, the transpose.

    The two matrices cannot both be square, so their shapes always tell which.
    """

    def __init__(self, shard: ExpertShard, method: LinearMethod) -> None:
        inner = shard.held_inner
        halves = inner, range(shard.inner + inner.start, shard.inner + inner.stop)
        gate_up = Projection(f"{shard.name}.gate_up_proj", 2 * shard.inner, shard.width, 0, halves)
        self._projections = [gate_up, shard.down(shard.name)]
        stored = method.stored or {}
        self._transposed = all(
            each.name in stored and stored[each.name].shape[1:] == (each.inputs, each.outputs)
            for each in self._projections
        )
        one_expert = {
            f"{each.name}.weight{suffix}": self._of_one_expert(stored[each.name + suffix])
            for each in self._projections
            for suffix in _FUSED_SUFFIXES
            if each.name + suffix in stored
        }
        super().__init__(shard, method.with_stored(one_expert) if stored else method)

    def projections(self, expert: int) -> list[Projection]:
        return self._projections

    def tensors(self) -> TensorSpecs:
        specs = [item for each in self._projections for item in self.method.tensors(each).items()]
        return {_fused_name(name): self._of_all_experts(spec) for name, spec in specs}

    def readers(self, read: ReadTensor) -> Iterator[ReadTensor]:
        read_once = cache(read)

        def reader(index: int) -> ReadTensor:
            def read_part(name: str) -> Tensor:
                part = read_once(_fused_name(name))[index]
                return part.t().contiguous() if self._transposed else part

            return read_part

        return map(reader, range(len(self.shard.held)))

    def _of_one_expert(self, stored: StoredTensor) -> StoredTensor:
        return dataclasses.replace(stored, shape=stored.shape[:0:-1] if self._transposed else stored.shape[1:])

    def _of_all_experts(self, spec: TensorSpec) -> TensorSpec:
        shape = self.shard.count, *(spec.shape[::-1] if self._transposed else spec.shape)
        if len(self.shard.held) < self.shard.count:
            return dataclasses.replace(spec, shape=shape, dim=0, shards=(self.shard.held,), stacked=True)
        return dataclasses.replace(spec, shape=shape, dim=1 + (spec.dim ^ self._transposed), stacked=True)


def _fused_name(name: str) -> str:
    return name.replace("_proj.weight", "_proj")
