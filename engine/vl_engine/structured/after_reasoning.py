"""Holds a sequence's constraints back while a thinking model reasons, and ends the reasoning at its budget."""

from collections.abc import Sequence

import numpy as np

from vl_engine.structured.constraint import Constraint
from vl_engine.structured.reasoning import ReasoningRules, ReasoningState


class AfterReasoning:
    """A `Constraint`. The one for the answer sees only the answer's tokens."""

    def __init__(self, rules: ReasoningRules, state: ReasoningState, answer: Constraint | None) -> None:
        self.rules, self._state, self.answer = rules, state, answer

    def fill(self, row: np.ndarray) -> None:
        if not self._state.answering:
            self.rules.fill(self._state, row)
        elif self.answer:
            self.answer.fill(row)
        else:
            row[:] = -1

    def accept(self, token_id: int) -> None:
        if not self._state.answering:
            self._state = self.rules.after(self._state, token_id)
        elif self.answer:
            self.answer.accept(token_id)

    def fork(self) -> "AfterReasoning":
        return AfterReasoning(self.rules, self._state, self.answer.fork() if self.answer else None)

    def allows(self, token_id: int) -> bool:
        return not (self._state.answering and self.answer) or self.answer.allows(token_id)

    def forced(self) -> list[int]:
        return self.answer.forced() if self._state.answering and self.answer else list(self._state.forced)


def resume(rules: ReasoningRules, output_ids: Sequence[int]) -> tuple[ReasoningState, Sequence[int]]:
    """The state after these tokens, and those of them that are the answer's."""
    state = rules.start
    for index, token_id in enumerate(output_ids):
        if state.answering:
            return state, output_ids[index:]
        state = rules.after(state, token_id)
    return state, ()
