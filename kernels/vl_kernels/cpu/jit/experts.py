"""The steps around the products of a mixture of experts. A token's result does not depend on the other tokens."""

import math

from vl_kernels.cpu.host import BLOCK_ROWS, LANES
from vl_kernels.cpu.jit.functions import divide_up, exponential
from vl_kernels.cpu.jit.vectors import Floats, Ints, Longs, fma, load_first, max_of, scratch, splat, store_first


def route(
    task: int,
    experts: Ints,
    weights: Floats,
    logits: Floats,
    stride: int,
    tokens: int,
    share: int,
    count: int,
    chosen: int,
    first_held: int,
    held: int,
) -> None:
    """`share` tokens. Each logit is inserted into the token's list of the largest so far, behind any equal one."""
    largest = scratch(chosen)
    for token in range(task * share, min((task + 1) * share, tokens)):
        own = experts + token * chosen
        for place in range(chosen):
            largest[place], own[place] = -math.inf, place
        for expert in range(count):
            logit, place = logits[token * stride + expert], chosen
            while place and logit > largest[place - 1]:
                place -= 1
                if place + 1 < chosen:
                    largest[place + 1], own[place + 1] = largest[place], own[place]
            if place < chosen:
                largest[place], own[place] = logit, expert
        total, peak = 0.0, largest[0]
        for place in range(chosen):
            largest[place] = max_of(exponential(splat(largest[place] - peak, LANES)))
            total += largest[place]
        for place in range(chosen):
            weights[token * chosen + place] = largest[place] / total
            own[place] = own[place] - first_held if 0 <= own[place] - first_held < held else -1


def sort_pairs(
    task: int,
    places: Longs,
    sources: Longs,
    blocks: Longs,
    ends: Longs,
    experts: Ints,
    pairs: int,
    chosen: int,
    count: int,
) -> None:
    """A counting sort by expert, which gives each pair its row and each row its token.

    `ends` comes as count + 1 zeros. Its last entry gets the number of blocks: (expert, first row, rows).
    """
    for pair in range(pairs):
        if experts[pair] >= 0:
            ends[experts[pair]] += 1
    row = 0
    for expert in range(count):
        rows, ends[expert] = ends[expert], row
        parts = divide_up(rows, BLOCK_ROWS)
        for part in range(parts):
            block, top = blocks + 3 * ends[count], rows * part // parts
            block[0], block[1], block[2] = expert, row + top, rows * (part + 1) // parts - top
            ends[count] += 1
        row += rows
    for pair in range(pairs):
        places[pair] = -1
        if experts[pair] >= 0:
            places[pair] = ends[experts[pair]]
            sources[places[pair]] = pair // chosen
            ends[experts[pair]] += 1


def weighted_sum(
    task: int, out: Floats, rows: Floats, stride: int, places: Longs, weights: Floats, chosen: int, width: int
) -> None:
    """One token, whose experts are taken in the order of its choice."""
    for at in range(0, width, LANES):
        total = splat(0, LANES)
        for pair in range(task * chosen, (task + 1) * chosen):
            if places[pair] >= 0:
                total = fma(load_first(rows + (places[pair] * stride + at), width - at, LANES), weights[pair], total)
        store_first(out + (task * width + at), width - at, total)
