"""The sizes that the kernels take from this processor. They follow torch's choice, which ATEN_CPU_CAPABILITY lowers."""

import platform
from typing import NamedTuple

import torch


class InstructionSet(NamedTuple):
    lanes: int  # floats in a register
    vectors: int  # registers in a row of a tile. TILE_ROWS of those, one more and a factor must fit in the registers
    block_rows: int  # a product keeps so many rows of so many inputs in the second-level cache
    block_inputs: int


INSTRUCTION_SETS = {
    "AVX512": InstructionSet(16, 4, 144, 768),
    "AVX2": InstructionSet(8, 2, 96, 512),
    "NEON": InstructionSet(4, 4, 96, 512),
}
NAME = "NEON" if platform.machine() in ("aarch64", "arm64") else torch.backends.cpu.get_cpu_capability()

# The modules must import on any other processor too, where the kernels are unavailable.
LANES, VECTORS, BLOCK_ROWS, BLOCK_INPUTS = INSTRUCTION_SETS.get(NAME, INSTRUCTION_SETS["AVX2"])
PANEL = LANES * VECTORS  # floats in a row of a tile
TILE_ROWS = 6
LONGEST_RUN = 128  # inputs whose quantised weights are summed before their scale is applied. Blocks are its multiples

SPAN = 256  # keys of a paged context that attention takes at once
