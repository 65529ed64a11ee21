"""What limits a sequence's next token, as the sampler and the drafts see it: a grammar, or a filter around one."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np


class Constraint(Protocol):
    """Its state follows from the tokens that it has accepted. `fill` and `accept` may raise `RequestError`."""

    def fill(self, row: "np.ndarray", /) -> None:
        """Sets bit i % 32 of word i // 32 of the contiguous int32 `row` for each token i that may come next."""

    def accept(self, token_id: int, /) -> None: ...

    def fork(self) -> "Constraint":
        """One in the same state, to try a draft on. Nothing done to it affects this one."""

    def allows(self, token_id: int, /) -> bool:
        """False if `accept` would refuse the token. It is quicker than a mask, which may still exclude it.

        It serves drafts, as `forced` does. Rather than take long, this returns False, and that no tokens.
        """

    def forced(self) -> list[int]:
        """The tokens that must come next."""


def has_token(mask: "np.ndarray", token_id: int) -> bool:
    return bool(int(mask[token_id >> 5]) >> (token_id & 31) & 1)
