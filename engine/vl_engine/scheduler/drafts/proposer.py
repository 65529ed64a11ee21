"""What the engine's loop asks of a source of drafts.

A step checks a draft's tokens all at once, and keeps those that it would have sampled anyway. So a proposer decides
only how fast an answer comes, and never what it is.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from vl_engine.protocol.stats import growth
from vl_engine.scheduler.sequence import Sequence


class StepCost(NamedTuple):
    """The measured seconds of a step that only decodes."""

    step_s: float
    token_s: float  # for each sequence, and for each token of a draft
    wait_s: float  # more if it has drafts: it cannot be launched until the host has read the step before
    growth_s: float = 0.0  # as in `Rates`
    growth_rate: float = 0.0

    def seconds(self, tokens: int) -> float:
        """Without the wait."""
        return self.step_s + tokens * self.token_s + self.growth_s * growth(max(tokens, 1), self.growth_rate)


class Proposer(Protocol):
    def propose(self, running: list[Sequence], cost: StepCost) -> Mapping[Sequence, list[int]]:
        """Drafts for the next step, for any of the sequences that are decoding. The host knows all their tokens."""

    def worth_waiting(self, running: list[Sequence], cost: StepCost) -> bool:
        """Whether drafts are likely to pay for the wait, while each sequence's last token is still on the device."""

    def end(self, sequence: Sequence, trusted: bool) -> None: ...
