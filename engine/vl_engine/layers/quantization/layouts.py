"""The tensors in which each format stores a matrix, and how they are read.

The codes are sharded as they are read. Scales and zero points are a few percent of them, and are read whole.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vl_engine.errors import StartupError
from vl_engine.layers.quantization.method import ReadTensor
from vl_engine.layers.quantization.schemes import Scheme
from vl_engine.layers.quantization.shards import MatrixShard, Projection, cut_groups, take
from vl_engine.layers.tensors import StoredTensor, TensorSpec, TensorSpecs
from vl_kernels.quantized import FP8, FP8_MAX, QuantizedMatrix, unpack_nibbles


class StoredLayout(ABC):
    """One projection's tensors in one scheme. `stored` is None for a plan and for dummy weights."""

    codes_name: str
    scales_name: str
    group_index_name: str | None = None
    allows_short_group = False
    may_add_bias = False  # to a module that has none

    def __init__(self, scheme: Scheme, projection: Projection, stored: Mapping[str, StoredTensor] | None) -> None:
        self.scheme, self.projection, self._stored = scheme, projection, stored
        self.outputs, self.inputs, self.bits = projection.outputs, projection.inputs, scheme.format.bits
        self.groups, self.per_word = scheme.format.groups(self.inputs), 32 // self.bits

    @abstractmethod
    def specs(self) -> TensorSpecs:
        """By the last part of each name."""

    @abstractmethod
    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, scales and zero points, as in `QuantizedMatrix`. Words may leave extra rows or columns at the end.

        `read` takes the last part of a name. The codes are only this rank's if their spec has shards.
        """

    def tensors(self) -> TensorSpecs:
        specs = self.specs()
        if self.group_index_name and (self.stored(self.group_index_name) or self._needs_group_index):
            specs[self.group_index_name] = TensorSpec((self.inputs,), dtype=torch.int64)
        return {f"{self.projection.name}.{name}": spec for name, spec in specs.items()}

    def stored(self, name: str) -> StoredTensor | None:
        return None if self._stored is None else self._stored.get(f"{self.projection.name}.{name}")

    def is_present(self) -> bool:
        """Whether the checkpoint stores the module in this layout, if perhaps damaged or in another scheme."""
        return any(map(self.stored, self.specs()))

    def fits(self) -> bool:
        found = [(self.stored(name), spec) for name, spec in self.specs().items()]
        return all(each and each.shape == spec.shape and spec.accepts(each.dtype) for each, spec in found)

    @property
    def groups_divide(self) -> bool:
        return self.allows_short_group or self.inputs % (self.scheme.format.group_size or 1) == 0

    def check_groups(self) -> None:
        if not self.groups_divide:
            raise StartupError(
                f"config.json gives the tensor {self.projection.name}.{self.scales_name} groups of "
                f"{self.scheme.format.group_size}, which do not divide the {self.inputs} inputs of its matrix."
            )

    def read(self, read: ReadTensor) -> MatrixShard:
        projection = self.projection
        codes, scales, zeros = self.read_parts(lambda name: read(f"{projection.name}.{name}"))
        whole = range(self.outputs), range(self.inputs)
        for dim in 0, 1:
            if dim != projection.shard_dim:
                codes = take(codes, dim, (whole[dim],))
            elif not self.specs()[self.codes_name].shards:
                codes = take(codes, dim, projection.shards)
        outputs = (whole[0],) if projection.shard_dim else projection.shards
        scales, zeros = take(scales, 0, outputs), take(zeros, 0, outputs)
        return cut_groups(self.scheme.format, projection, codes, scales, zeros, self._group_index(read))

    def codes_spec(self, dtype: torch.dtype, per_word: tuple[int, int], transposed: bool = False) -> TensorSpec:
        """A word holds `per_word` outputs and inputs. If the rank's shard would cut a word, all are read."""
        shape = -(-self.outputs // per_word[0]), -(-self.inputs // per_word[1])
        dim, shards = self.projection.shard_dim, self.projection.shards
        unit = per_word[dim]
        words = tuple(range(shard.start // unit, shard.stop // unit) for shard in shards)
        if any(shard.start % unit or shard.stop % unit for shard in shards):
            words = ()
        return TensorSpec(shape[::-1] if transposed else shape, dim ^ transposed, words, dtype)

    def scales_spec(self, *shape: int) -> TensorSpec:
        """Tools differ in whether they keep a dimension of 1."""
        found = self.stored(self.scales_name)
        if found and [n for n in found.shape if n != 1] == [n for n in shape if n != 1]:
            shape = found.shape
        spread = 0.6 * FP8_MAX if self.scheme.format.kind == "fp8" else 0.4 * 2**self.bits  # of random codes
        return TensorSpec(shape, dtype=torch.float32, dummy_value=1 / (spread * math.sqrt(self.inputs)))

    def unpack(self, words: Tensor) -> Tensor:
        """int32 [rows, words] -> uint8 [rows, their codes], lowest bits first."""
        as_bytes = words.flatten().view(torch.uint8).view(len(words), -1)
        return unpack_nibbles(as_bytes) if self.bits == 4 else as_bytes

    @property
    def _needs_group_index(self) -> bool:
        return self.scheme.act_order and self._stored is not None

    def _group_index(self, read: ReadTensor) -> np.ndarray | None:
        """Each input's group, unless the groups simply follow each other."""
        in_order = np.arange(self.inputs) // (self.scheme.format.group_size or self.inputs)
        if self._stored is None:
            scattered = self.scheme.act_order and self.groups > 1
            return np.random.default_rng(0).permutation(in_order) if scattered else None
        if not (self.group_index_name and self.stored(self.group_index_name)):
            return None
        name = f"{self.projection.name}.{self.group_index_name}"
        index = read(name).cpu().numpy()
        if index.min() < 0 or index.max() >= self.groups:
            raise StartupError(f"The tensor {name} names groups outside the {self.groups} that its matrix has.")
        return None if np.array_equal(index, in_order) else index


class AwqLayout(StoredLayout):
    """A word holds eight outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    codes_name, scales_name = "qweight", "scales"

    def specs(self) -> TensorSpecs:
        return {
            "qweight": self.codes_spec(torch.int32, (8, 1), transposed=True),
            "qzeros": TensorSpec((self.groups, -(-self.outputs // 8)), dtype=torch.int32),
            "scales": self.scales_spec(self.groups, self.outputs),
        }

    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        def by_output(words: Tensor) -> Tensor:
            return self.unpack(words).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

        return by_output(read("qweight")), read("scales").view(self.groups, -1).t(), by_output(read("qzeros"))


class GptqLayout(StoredLayout):
    """A word of codes holds neighbouring inputs, and a word of zero points neighbouring outputs, each less one."""

    codes_name, scales_name, group_index_name = "qweight", "scales", "g_idx"
    allows_short_group = may_add_bias = True
    zero_offset = 1

    def specs(self) -> TensorSpecs:
        return {
            "qweight": self.codes_spec(torch.int32, (1, self.per_word), transposed=True),
            "qzeros": TensorSpec((self.groups, -(-self.outputs // self.per_word)), dtype=torch.int32),
            "scales": self.scales_spec(self.groups, self.outputs),
        }

    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        zeros = self.unpack(read("qzeros")).add(self.zero_offset).bitwise_and(2**self.bits - 1)
        return self.unpack(read("qweight").t()), read("scales").view(self.groups, -1).t(), zeros.t()


class GptqV2Layout(GptqLayout):
    zero_offset = 0


class ByteLayout(StoredLayout):
    """compressed-tensors' `weight` in int8 or FP8. A scale belongs to a block of outputs and inputs."""

    codes_name, scales_name, group_index_name = "weight", "weight_scale", "weight_g_idx"

    def __init__(self, scheme: Scheme, projection: Projection, stored: Mapping[str, StoredTensor] | None) -> None:
        super().__init__(scheme, projection, stored)
        self._block_outputs = scheme.scale_outputs or self.outputs
        self._blocks = -(-self.outputs // self._block_outputs)
        self.allows_short_group = self._block_outputs > 1
        self._is_fp8 = scheme.format.kind == "fp8"
        self._has_zeros = not self._is_fp8 and (not scheme.symmetric or bool(self.stored("weight_zero_point")))

    def specs(self) -> TensorSpecs:
        scales = self.scales_spec(self._blocks, self.groups)
        specs = {"weight": self.codes_spec(FP8 if self._is_fp8 else torch.int8, (1, 1)), self.scales_name: scales}
        return specs | ({"weight_zero_point": TensorSpec(scales.shape, dtype=torch.int8)} if self._has_zeros else {})

    def is_present(self) -> bool:
        weight = self.stored("weight")
        return bool(weight and weight.dtype.itemsize == 1)

    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        def unsigned(name: str) -> Tensor:
            return read(name).view(torch.uint8) if self._is_fp8 else read(name).view(torch.uint8).bitwise_xor(128)

        scales = self._by_output(read(self.scales_name))
        zeros = self._by_output(unsigned("weight_zero_point")) if self._has_zeros else self._middle(scales)
        return unsigned("weight"), scales, zeros

    def _by_output(self, blocks: Tensor) -> Tensor:
        return blocks.view(self._blocks, 1, self.groups).expand(-1, self._block_outputs, -1).flatten(0, 1)

    def _middle(self, scales: Tensor) -> Tensor:
        return scales.new_full(scales.shape, 0 if self._is_fp8 else 2 ** (self.bits - 1), dtype=torch.uint8)


class BlockFp8Layout(ByteLayout):
    scales_name = "weight_scale_inv"  # it multiplies, whatever its name says


class PackedLayout(ByteLayout):
    """compressed-tensors' `pack-quantized`. A word of codes holds inputs, and a word of zero points outputs."""

    codes_name = "weight_packed"

    def specs(self) -> TensorSpecs:
        specs = {
            "weight_packed": self.codes_spec(torch.int32, (1, self.per_word)),
            "weight_scale": self.scales_spec(self._blocks, self.groups),
        }
        zeros = TensorSpec((-(-self.outputs // self.per_word), self.groups), dtype=torch.int32)
        return specs | ({"weight_zero_point": zeros} if self._has_zeros else {})

    def is_present(self) -> bool:
        return bool(self.stored("weight_packed") or (self.stored("weight_scale") and not self.stored("weight")))

    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        scales = self._by_output(read("weight_scale"))
        zeros = self.unpack(read("weight_zero_point").t()).t() if self._has_zeros else self._middle(scales)
        return self.unpack(read("weight_packed")), scales, zeros


class RoundedAtLoad(StoredLayout):
    """An unquantised `weight`, which becomes FP8. A scale depends on its whole row, however the ranks cut that."""

    codes_name = scales_name = "weight"

    def specs(self) -> TensorSpecs:
        shards = () if self.projection.shard_dim else self.projection.shards
        return {"weight": TensorSpec((self.outputs, self.inputs), 0, shards)}

    def read_parts(self, read: ReadTensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix = QuantizedMatrix.fp8_of(read("weight"))
        return matrix.codes, matrix.scales, matrix.zeros

    def read(self, read: ReadTensor) -> MatrixShard:
        projection = self.projection
        codes, scales, zeros = self.read_parts(lambda name: read(f"{projection.name}.{name}"))
        codes = take(codes, 1, projection.shards) if projection.shard_dim else codes
        return cut_groups(self.scheme.format, projection, codes, scales, zeros, None)
