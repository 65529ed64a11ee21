"""An adapter's factors, as one rank's linear layer takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from vl_engine.layers.quantization.shards import Projection
from vl_engine.layers.tensors import TensorSpec


@dataclass(frozen=True)
class LowRank:
    """Adds scale * b @ a to a matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class LoraLayout(NamedTuple):
    """A linear layer's projections on one rank, padded as its product is."""

    projections: list[Projection]
    inputs: int
    widths: list[int]

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.widths)]

    def values(self, rank: int) -> int:
        """In both factors."""
        return rank * (len(self.widths) * self.inputs + sum(self.widths))

    def split(self, flat: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """[..., values] -> the factors as a `LoraStack` has them."""
        a, b = flat.split([rank * len(self.widths) * self.inputs, rank * sum(self.widths)], dim=-1)
        return a.unflatten(-1, (-1, self.inputs)), b.unflatten(-1, (rank, -1))

    def rank_in(self, updates: Mapping[str, LowRank]) -> int:
        """The highest of those that change this layer."""
        return max((len(update.a) for update in self._own(updates) if update), default=0)

    def write(self, updates: Mapping[str, LowRank], a: Tensor, b: Tensor) -> None:
        """Fills zeroed factors. B is sharded where the layer shards its outputs, and A where it shards its inputs."""
        parts = a.chunk(len(self.widths)), b.split(self.widths, dim=1)
        for projection, update, own_a, own_b in zip(self.projections, self._own(updates), *parts, strict=True):
            if update:
                factors = [update.b, update.a]
                side = projection.shard_dim
                factors[side] = TensorSpec(tuple(factors[side].shape), side, projection.shards).shard(factors[side])
                (outputs, rank), inputs = factors[0].shape, factors[1].shape[1]
                own_a[:rank, :inputs], own_b[:rank, :outputs] = factors[1], factors[0].T.float() * update.scale

    def _own(self, updates: Mapping[str, LowRank]) -> list[LowRank | None]:
        return [updates.get(f"{projection.name}.weight") for projection in self.projections]
