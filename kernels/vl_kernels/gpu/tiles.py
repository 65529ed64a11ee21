"""Tile sizes for each GPU generation, and the map from a flat grid of tiles onto ragged sequences."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from vl_kernels.device import generation


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}-w{self.warps}-s{self.stages}"


@dataclass(frozen=True)
class Tiles:
    """A short list for each attention kernel, which the self-test times. Without a self-test the first is used."""

    prefill: tuple[Tile, ...]
    decode: tuple[Tile, ...]
    image: tuple[Tile, ...]
    wide: Tile  # for the decodes of a draft, or of a shared prefix


# A load through the page table is two dependent loads, which share the pipeline's stages between them.
HOPPER = Tiles(
    prefill=(Tile(128, 64, 8, 5), Tile(128, 128, 8, 5)),
    decode=(Tile(16, 64, 4, 5), Tile(16, 16, 2, 5)),
    image=(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    wide=Tile(128, 64, 8, 5),
)
# Within the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
AMPERE = Tiles(
    prefill=(Tile(128, 32, 8, 5), Tile(64, 64, 8, 5)),
    decode=(Tile(16, 64, 4, 5), Tile(16, 16, 2, 5)),
    image=(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    wide=Tile(128, 32, 8, 5),
)
# sm_120 would spill with 32 keys.
_FEW_KEYS = Tile(128, 16, 8, 5)
SM_120 = replace(AMPERE, prefill=(_FEW_KEYS, *AMPERE.prefill[1:]), wide=_FEW_KEYS)
# It has Hopper's shared memory. No tile of 64 queries or more has under 64 keys: see `narrow_dots_race`.
DATA_CENTRE_BLACKWELL = replace(HOPPER, prefill=(Tile(128, 64, 8, 5), Tile(64, 64, 8, 5)), image=AMPERE.image)
# For the decoder's heads of 256, whose sums take twice the registers and whose keys twice the shared memory.
_LARGE_HEAD_DECODE = (Tile(16, 64, 4, 3), Tile(16, 16, 2, 5))
LARGE_HEAD = {HOPPER: Tile(64, 64, 8, 5), AMPERE: Tile(64, 16, 8, 5), DATA_CENTRE_BLACKWELL: Tile(64, 64, 8, 5)}
# Widening an 8-bit cache takes registers too, which the other tiles would spill.
INT8 = {
    HOPPER: replace(HOPPER, prefill=(Tile(128, 64, 8, 5),)),
    AMPERE: replace(AMPERE, prefill=(Tile(64, 16, 4, 5),), wide=_FEW_KEYS),
    DATA_CENTRE_BLACKWELL: replace(DATA_CENTRE_BLACKWELL, prefill=(Tile(128, 64, 8, 5),)),
}
# Exact float32 products do not run on tensor cores, and hold their operands in registers.
_SMALL = Tile(32, 16, 4, 1)
FLOAT32 = Tiles(prefill=(_SMALL,), decode=(Tile(16, 16, 4, 1),), image=(_SMALL,), wide=_SMALL)


def tiles_for(device: torch.device, dtype: torch.dtype, int8_kv_cache: bool = False, head_dim: int = 128) -> Tiles:
    """`head_dim` is the decoder's."""
    if device.type == "cpu":  # the interpreter, which is quickest with few, large tiles
        return HOPPER
    if dtype == torch.float32:
        return FLOAT32
    tiles = DATA_CENTRE_BLACKWELL if narrow_dots_race(device) else HOPPER if generation(device) == 9 else AMPERE
    if head_dim > 128:
        return replace(tiles, prefill=(LARGE_HEAD[tiles],), decode=_LARGE_HEAD_DECODE, wide=LARGE_HEAD[tiles])
    if int8_kv_cache:
        return INT8[tiles]
    return SM_120 if generation(device) == 12 else tiles


def narrow_dots_race(device: torch.device) -> bool:
    """On data-centre Blackwell, a dot in a loop races if it has up to 32 columns, 64 rows or more, and 4 or 8 warps.

    See triton-lang/triton#9871 and #10590.
    """
    return device.type != "cpu" and generation(device) in (10, 11)


def ceil_div(count: int, size: int) -> int:
    """Several times cheaper on the host than `triton.cdiv`, which a launch would pay for."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest one that is at least `count`."""
    return 1 << (count - 1).bit_length()


def dot_width(size: int) -> int:
    """The side of a tile that holds `size` columns of a dot. Never 32: see `narrow_dots_race`."""
    return 16 if size <= 16 else max(power_of_two(size), 64)


def ragged_grid(rows: int, sequences: int, tile_rows: int) -> int:
    """Enough tiles for `locate_tile`, however the rows are divided among the sequences."""
    return rows // tile_rows + sequences


@triton.jit
def locate_tile(tile, starts, sequences, ROWS_PER_TOKEN: tl.constexpr, TILE_ROWS: tl.constexpr):
    """The sequence that a tile belongs to, and the tile's first row within it.

    Sequence i owns the tiles from (rows before it) // TILE_ROWS + i on. That leaves it at most one spare tile, whose
    first row is past its end, and needs no table from the host.
    """
    origin = tl.load(starts)
    low = tile * 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        owns_or_precedes = (tl.load(starts + middle) - origin) * ROWS_PER_TOKEN // TILE_ROWS + middle <= tile
        low = tl.where(owns_or_precedes, middle, low)
        high = tl.where(owns_or_precedes, high, middle)
    first_tile = (tl.load(starts + low) - origin) * ROWS_PER_TOKEN // TILE_ROWS + low
    return low, (tile - first_tile).to(tl.int32) * TILE_ROWS
