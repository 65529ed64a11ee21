"""LoRA for a batch of many adapters. Reading the factors bounds it for decodes, and arithmetic for prompts.

A row's result does not depend on the other rows of its batch.
"""

from typing import Any

from vl_kernels.cpu.host import LANES, PANEL
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.tiles import add_outer, zeros
from vl_kernels.cpu.jit.vectors import (
    Floats,
    Ints,
    Longs,
    fma,
    join,
    load,
    load_first,
    prefetch,
    repeat,
    scratch,
    splat,
    store,
    store_first,
    sum_of,
)

GROUP = 4  # tokens of one adapter that share each load of its factors
GROUP_LANES = GROUP * LANES
FETCH_AHEAD = 256  # floats


@inline
def _shrink(hidden: Floats, stride: int, rows: Any, a: Floats, rank: int, inputs: int) -> None:
    """hidden[row * stride + j] = rows[row] . a[j], two rows of `a` at a time. Zeros follow an odd rank."""
    spilled = scratch(2 * GROUP_LANES)
    for j in range(0, rank, 2):
        first = second = splat(0, GROUP_LANES)
        for at in range(0, inputs, LANES):
            own, left = a + (j * inputs + at), inputs - at
            prefetch(own + 2 * inputs)
            prefetch(own + 3 * inputs)
            values = join(
                join(load_first(rows[0] + at, left, LANES), load_first(rows[1] + at, left, LANES)),
                join(load_first(rows[2] + at, left, LANES), load_first(rows[3] + at, left, LANES)),
            )
            first = fma(values, repeat(load_first(own, left, LANES), GROUP), first)
            second = fma(values, repeat(load_first(own + inputs, left, LANES), GROUP), second)
        store(spilled, join(first, second))
        for index in range(2 * GROUP):
            hidden[index % GROUP * stride + j + index // GROUP] = sum_of(load(spilled + index * LANES, LANES))


def add_lora(
    task: int,
    y: Floats,
    x: Floats,
    a: Floats,
    b: Floats,
    ranks: Ints,
    starts: Longs,
    slots: Longs,
    order: Longs,
    tokens: int,
    inputs: int,
    outputs: int,
    parts: int,
    most_ranks: int,
    a_stride: int,
    b_stride: int,
) -> None:
    """One part for the group that begins at a sorted token, if one does: with each adapter, and at every GROUP."""
    first, part = task // parts, task % parts
    slot, last = slots[first], first
    if slot < 0 or not ranks[slot] or (first % GROUP and slots[first - 1] == slot):
        return
    while last + 1 < tokens and (last + 1) % GROUP and slots[last + 1] == slot:
        last += 1
    rows = (
        x + order[first] * inputs,
        x + order[min(first + 1, last)] * inputs,
        x + order[min(first + 2, last)] * inputs,
        x + order[last] * inputs,
    )
    hidden = scratch(GROUP * most_ranks)
    _shrink(hidden, most_ranks, rows, a + (slot * a_stride + part * most_ranks * inputs), ranks[slot], inputs)
    for at in range(starts[part], starts[part + 1], PANEL):
        sums, left = zeros(GROUP), starts[part + 1] - at
        for j in range(ranks[slot]):
            own = b + (slot * b_stride + j * outputs + at)
            for line in range(0, PANEL, 16):
                prefetch(own + (FETCH_AHEAD + line))
            sums = add_outer(sums, hidden + j, most_ranks, load_first(own, left, PANEL))
        for row in range(GROUP):
            if first + row <= last:
                target = y + (order[first + row] * outputs + at)
                store_first(target, left, load_first(target, left, PANEL) + sums[row])
