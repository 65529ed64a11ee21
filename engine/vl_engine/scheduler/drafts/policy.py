"""Chooses the draft tokens that give a step the most expected tokens a second."""

from collections.abc import Sequence

from vl_engine.scheduler.drafts.proposer import StepCost

_LEAST_GAIN = 1.02  # a smaller one is within the error of the costs and the chances


def break_even(sequences: int, cost: StepCost) -> float:
    """The chance above which a first draft token pays. It nears 1 as the load fills the device."""
    return sequences * cost.token_s / (cost.step_s + sequences * cost.token_s)


def draft_lengths(chances: Sequence[Sequence[float]], cost: StepCost, most: int) -> list[int]:
    """How much of each decoding sequence's draft to check, given the falling chances of its tokens.

    It takes the likeliest tokens of all, up to `most`, for as long as each raises the step's rate.
    """
    lengths = [0] * len(chances)
    plain_s = cost.step_s + len(chances) * cost.token_s
    tokens, seconds = float(len(chances)), plain_s + cost.wait_s
    ranked = sorted((-chance, depth, index) for index, own in enumerate(chances) for depth, chance in enumerate(own))
    for negated, _, index in ranked[:most]:
        if -negated * seconds <= tokens * cost.token_s:
            break
        lengths[index] += 1
        tokens, seconds = tokens - negated, seconds + cost.token_s
    return lengths if tokens * plain_s > _LEAST_GAIN * len(chances) * seconds else [0] * len(chances)
