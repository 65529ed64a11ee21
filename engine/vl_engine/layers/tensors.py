"""How a layer declares the checkpoint tensors that it needs, and where it gets them from."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of the checkpoint, and this rank's shard of it."""

    shape: tuple[int, ...]  # in the checkpoint
    dim: int = 0
    shards: tuple[range, ...] = ()  # the rank's indices along `dim`, joined in order; none means all of them
    dtype: torch.dtype | None = None  # None: it is cast to the model's
    dummy_value: float | None = None  # what dummy weights fill it with, if not with random values
    stacked: bool = False  # its first dimension counts matrices
    is_read: bool = True  # False: the checkpoint must have it, but all of it belongs to other ranks

    @property
    def local_shape(self) -> tuple[int, ...]:
        if not (length := sum(map(len, self.shards))):
            return self.shape
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def nbytes(self, model_dtype: torch.dtype) -> int:
        return math.prod(self.local_shape) * (self.dtype or model_dtype).itemsize

    def shard(self, whole: Tensor) -> Tensor:
        """The rank's part. Of a memory-mapped tensor, the rest is never read."""
        if self.local_shape == self.shape and not is_reordered(self.shards):
            return whole
        return torch.cat([whole.narrow(self.dim, shard.start, len(shard)) for shard in self.shards], self.dim)

    def accepts(self, stored: torch.dtype) -> bool:
        """Whether a tensor of this type may be cast. Quantised codes never are, to or from anything."""
        if self.dtype is None or self.dtype == torch.float32:
            return stored.is_floating_point and stored.itemsize > 1
        return stored == self.dtype or (stored, self.dtype) == (torch.int32, torch.int64)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a weight file's header gives it."""

    path: Path
    name: str  # in the file
    shape: tuple[int, ...]
    dtype: torch.dtype


TensorSpecs = dict[str, TensorSpec]  # by name, as in the published checkpoints


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, model_dtype: torch.dtype) -> Tensor:
        """The rank's shard of a declared tensor, on the device."""

    def keeping_files_open(self) -> AbstractContextManager[object]:
        """For a run of many small reads."""
        return nullcontext()


def is_reordered(shards: tuple[range, ...]) -> bool:
    return any(later.start < earlier.start for earlier, later in pairwise(shards))


def pad_to_multiple(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Appends zeros along `dim`."""
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor
