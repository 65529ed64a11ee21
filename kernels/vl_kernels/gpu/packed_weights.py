"""A quantised matrix as a GPU holds it, and the device functions that multiply by it and unpack it."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.device import generation, has_fp8
from vl_kernels.quantized import QuantizedMatrix, pack_nibbles
from vl_kernels.shapes import TILE_INPUTS, TILE_OUTPUTS

_ONE_GROUP = 2**30  # as a group size
_INPUTS = tl.constexpr(TILE_INPUTS)
_WORDS = tl.constexpr(TILE_INPUTS // 8)


class ProductTile(NamedTuple):
    """What one program of a product computes, over TILE_INPUTS inputs at a time."""

    tokens: int
    outputs: int
    warps: int
    stages: int


_HOPPER = ProductTile(16, 64, 4, 4), ProductTile(64, 64, 4, 4), ProductTile(128, 128, 8, 3)
# Within the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
_AMPERE = ProductTile(16, 64, 4, 4), ProductTile(64, 64, 4, 3), ProductTile(128, 64, 8, 2)
# With 4 or 8 warps, a looped dot of up to 32 columns races there (triton #9871, #10590).
_DATA_CENTRE_BLACKWELL = ProductTile(16, 64, 2, 4), *_HOPPER[1:]
# Exact float32 products do not run on tensor cores, and hold their operands in registers.
_FLOAT32 = (ProductTile(16, 64, 4, 1),)


def product_tiles(device: torch.device, dtype: torch.dtype) -> tuple[ProductTile, ...]:
    """From the fewest tokens to the most."""
    if device.type == "cpu":  # the interpreter
        return _HOPPER
    if dtype == torch.float32:
        return _FLOAT32
    return {9: _HOPPER, 10: _DATA_CENTRE_BLACKWELL, 11: _DATA_CENTRE_BLACKWELL}.get(generation(device), _AMPERE)


def tile_for(tokens: float, x: Tensor) -> ProductTile:
    """The smallest that has room for so many tokens, or else the largest."""
    tiles = product_tiles(x.device, x.dtype)
    return next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])


@dataclass(frozen=True)
class PackedWeights:
    """Padded to multiples of TILE_OUTPUTS and TILE_INPUTS.

    `codes` in 8 bits is uint8 [outputs, inputs]. In 4 bits it is int32 [inputs / 128, outputs, 16], so that a tile is
    one run of memory. Nibble p of half-word j is the tile's input 32 p + j. A shift then gives 32 neighbouring inputs,
    two to a register, with no shuffle between threads.

    `groups` is int32 [groups, outputs]: a float32 scale, whose lowest 4 or 8 bits hold the zero point instead. A scale
    that was stored in 16 bits has zeros there. One load then gives both.
    """

    codes: Tensor
    groups: Tensor
    format: tuple[str, int, int]  # the kernels' KIND, GROUP and SHARED: so many inputs of a tile have one scale

    @classmethod
    def of(cls, matrix: QuantizedMatrix) -> Self:
        weight_format, matrix = matrix.format, matrix.padded(TILE_OUTPUTS, TILE_INPUTS)
        codes = _pack_words(matrix.codes) if weight_format.bits == 4 else matrix.codes.contiguous()
        groups = matrix.scales.t().contiguous().view(torch.int32)
        if weight_format.kind != "fp8":
            levels = 2**weight_format.bits
            groups = groups.add(levels // 2).bitwise_and_(-levels).add_(matrix.zeros.t())
        group_size = weight_format.group_size or _ONE_GROUP
        kind = "fp8 as bits" if weight_format.kind == "fp8" and not has_fp8(groups.device) else weight_format.kind
        return cls(codes, groups, (kind, group_size, math.gcd(group_size, TILE_INPUTS)))


def _pack_words(codes: Tensor) -> Tensor:
    planes = codes.unflatten(1, (-1, 4, TILE_INPUTS // 4)).transpose(0, 1).unbind(2)
    halves = torch.stack([pack_nibbles(*planes[:2]), pack_nibbles(*planes[2:])], dim=-1)
    return halves.flatten(2).contiguous().view(torch.int32)


@triton.jit
def packed_product(
    rows, live, codes, groups, output, inputs, padded_outputs, first_tile, end_tile,
    KIND: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """float32 [outputs, tokens], over a run of the tiles of inputs. `rows` points to each token's, [1, tokens].

    The weights are the left operand, which tensor cores take from registers. The loop has one dot, since two that
    share an accumulator are miscompiled for Blackwell (triton #10821).
    """
    DTYPE: tl.constexpr = rows.dtype.element_ty
    acc = tl.zeros((output.shape[0], rows.shape[1]), tl.float32)
    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):  # given here, they apply to the scales' load too
        group = load_groups(groups, tile, output, padded_outputs, GROUP, SHARED)
        column = tile * _INPUTS + tl.arange(0, _INPUTS)[:, None]
        x = tl.load(rows + column, live & (column < inputs), other=0.0)
        weights, scales = unpack_tile(codes, group, tile, output, inputs, padded_outputs, DTYPE, KIND)
        if SHARED == _INPUTS:  # the scale multiplies the tile's sums, so no weight is rounded
            acc += tl.dot(weights, x, input_precision="ieee") * scales
        else:
            acc = tl.dot((weights.to(tl.float32) * scales).to(DTYPE), x, acc, input_precision="ieee")
    return acc


@triton.jit
def load_groups(groups, tile, output, padded_outputs, GROUP: tl.constexpr, SHARED: tl.constexpr):
    """[outputs, TILE_INPUTS / SHARED]"""
    if SHARED == _INPUTS:
        group = tl.load(groups + tile * _INPUTS // GROUP * padded_outputs + output)[:, None]
    else:
        index = (tile * _INPUTS + tl.arange(0, _INPUTS // SHARED) * SHARED) // GROUP
        group = tl.load(groups + index[None, :] * padded_outputs + output[:, None])
    return group


@triton.jit
def unpack_tile(codes, group, tile, output, inputs, padded_outputs, DTYPE: tl.constexpr, KIND: tl.constexpr):
    """The codes less their zero points, exactly, as [outputs, TILE_INPUTS], and float32 scales that broadcast to them.

    Converting an integer is slower than memory supplies them. So a code is put in the lowest bits of a number whose
    last place is 1, as is the zero point, and the two are subtracted.
    """
    OUTPUTS: tl.constexpr = output.shape[0]
    PARTS: tl.constexpr = group.shape[1]
    if PARTS > 1:
        group = group[:, :, None].broadcast_to(OUTPUTS, PARTS, _INPUTS // PARTS).reshape(OUTPUTS, _INPUTS)
    if KIND == "int4":
        HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
        BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400  # 128 and 1024
        words = tl.load(codes + (tile * padded_outputs + output[:, None]) * _WORDS + tl.arange(0, _WORDS))
        planes = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)).permute(0, 2, 3, 1)
        pairs = planes & 0x000F000F | BASE * 0x10001
        code = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).reshape(OUTPUTS, _INPUTS)
        centred = code.to(HALF, bitcast=True) - (group & 15 | BASE).to(tl.uint16).to(HALF, bitcast=True)
        scales = (group & -16).to(tl.float32, bitcast=True)
    else:
        input_tiles = (inputs + (_INPUTS - 1)) // _INPUTS
        stored = tl.load(codes + (output[:, None] * input_tiles + tile) * _INPUTS + tl.arange(0, _INPUTS))
        if KIND == "int8":
            code = (stored.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
            centred = code - (group & 255 | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True)
            scales = (group & -256).to(tl.float32, bitcast=True)
        elif KIND == "fp8":
            centred = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
            scales = group.to(tl.float32, bitcast=True)
        else:  # the bits of a 256th of the number, once the copy of its sign is cleared
            wide = stored.to(tl.int8, bitcast=True).to(tl.int16)
            centred = (wide << 7 & -0x4001).to(tl.float16, bitcast=True)
            scales = group.to(tl.float32, bitcast=True) * 256
    return centred.to(DTYPE), scales
