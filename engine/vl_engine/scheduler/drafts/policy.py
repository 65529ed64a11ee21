"""Chooses the draft tokens that give a step the most expected tokens a second."""

from collections.abc import Sequence

from vl_engine.scheduler.drafts.proposer import StepCost

_LEAST_GAIN = 1.02  # a smaller one is within the error of the costs and the chances


def break_even(sequences: int, cost: StepCost) -> float:
    """The chance above which a first draft token pays. It nears 1 as the load fills the device."""
    plain_s = cost.seconds(sequences)
    return sequences * (cost.seconds(sequences + 1) - plain_s) / plain_s


def draft_lengths(chances: Sequence[Sequence[float]], cost: StepCost, most: int) -> list[int]:
    """How much of each decoding sequence's draft to check, given the falling chances of its tokens.

    Of all the tokens, up to `most`, it takes as many of the likeliest as give the highest rate. A token may cost less
    than the one before it, so the first that does not pay is not the end.
    """
    sequences, lengths = len(chances), [0] * len(chances)
    ranked = sorted((-chance, depth, index) for index, own in enumerate(chances) for depth, chance in enumerate(own))
    tokens, best, best_rate = float(sequences), 0, _LEAST_GAIN * sequences / cost.seconds(sequences)
    for count, (negated, _, _) in enumerate(ranked[:most], 1):
        tokens -= negated
        if (rate := tokens / (cost.seconds(sequences + count) + cost.wait_s)) > best_rate:
            best, best_rate = count, rate
    for _, _, index in ranked[:best]:
        lengths[index] += 1
    return lengths
