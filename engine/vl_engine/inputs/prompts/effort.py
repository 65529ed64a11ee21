"""What a `reasoning_effort` comes to: a level that the chat template knows, or else a thinking budget."""

from collections.abc import Sequence
from typing import Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# From the least to the most. -1 sets no limit.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": -1, "xhigh": -1, "max": -1}


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """The least of `known` that is not below it, or else the most."""
    levels = list(EFFORT_BUDGETS)
    return next((level for level in levels[levels.index(effort) :] if level in known), known[-1])
