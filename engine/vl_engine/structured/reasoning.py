"""What a thinking model may write before its answer: anything, until it closes its reasoning or its budget does."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.protocol.reasoning import CLOSE, SEPARATOR

_CLOSE = CLOSE.encode()


class ReasoningState(NamedTuple):
    """How far a sequence has come. It never changes, so to take drafts back is to keep an earlier one."""

    tokens: int = 0
    tail: bytes = b""  # the last bytes, which may begin the closing tag
    closed: bool = False
    forced: tuple[int, ...] = ()  # the tokens that must come next

    @property
    def answering(self) -> bool:
        """The next token is the answer's, and the request's constraints apply to it."""
        return self.closed and not self.forced


class ReasoningRules:
    """The rules of one request. `constrained`: a grammar or a token filter waits for the answer.

    Such an answer cannot be skipped by an end token, and begins after the blank line that the model was trained on.
    """

    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int], budget: int | None, constrained: bool) -> None:
        self._token_bytes, self._budget, self._constrained = tokenizer.token_bytes, budget, constrained
        self._banned = tuple(eos_ids) if constrained else ()
        self._separator = tuple(tokenizer.encode(SEPARATOR))
        self._tag_end = (*tokenizer.encode(CLOSE[-1]), *self._separator)
        self._closing = (*tokenizer.encode("\n"), *tokenizer.encode(CLOSE), *self._separator)
        self.start = ReasoningState(forced=self._closing if budget == 0 else ())

    def after(self, state: ReasoningState, token_id: int) -> ReasoningState:
        """The state that follows one that is not `answering`."""
        if state.forced:
            return ReasoningState(closed=True, forced=state.forced[1:])
        tail, tokens = state.tail + self._token_bytes(token_id), state.tokens + 1
        if _CLOSE in tail:
            return ReasoningState(closed=True, forced=self._separator if self._constrained else ())
        spent = tokens == self._budget
        # Where the tag is several tokens, its last could otherwise bring the start of the answer along unchecked.
        if (spent or self._constrained) and tail.endswith(_CLOSE[:-1]):
            return ReasoningState(forced=self._tag_end)
        return ReasoningState(tokens, tail[-len(_CLOSE) :], forced=self._closing if spent else ())

    def fill(self, state: ReasoningState, row: np.ndarray) -> None:
        """As `Matcher.fill`, for a state that is not `answering`."""
        row[:] = 0 if state.forced else -1
        for token_id in state.forced[:1] or self._banned:
            row.view(np.uint8)[token_id // 8] ^= 1 << token_id % 8
