"""Finds where later requests will depart from a prompt. A model with recurrent state saves a checkpoint at each."""

from collections.abc import Iterator
from contextlib import suppress

from vl_engine.checkpoints.tokenizer import Tokenizer

_TURN = "<|im_start|>"


class BranchFinder:
    """It reads ChatML's turns from the token ids, so it serves raw prompts too. Without turns it finds nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._turn = tokenizer.special_ids.get(_TURN, -1)
        self._system, self._assistant, self._result = (
            tokenizer.encode(f"{_TURN}{role}") for role in ("system", "assistant\n", "user\n<tool_response")
        )
        self._whole_result = tokenizer.encode(f"{_TURN}user\n<tool_response>")  # where the tag is one token

    def find(self, token_ids: list[int]) -> tuple[int, ...]:
        """How many tokens each of three later requests would share, in order.

        Another conversation shares the system prompt and the tools. The next step may not send the last answer back
        as it was written. And at a user's next question, templates drop the reasoning since the previous one. A later
        system message counts as a question, since it passes through the template as one.
        """

        def is_at(start: int, header: list[int]) -> bool:
            return token_ids[start : start + len(header)] == header

        starts = list(self._turn_starts(token_ids))
        opening = next((start for start in starts if not is_at(start, self._system)), 0)
        answers: list[int] = []  # since the last question
        for start in starts:
            if is_at(start, self._assistant):
                answers.append(start + len(self._assistant))
            elif not (is_at(start, self._result) or is_at(start, self._whole_result)):
                answers.clear()
        return tuple(sorted({opening, *answers[:1], *answers[-1:]} - {0}))

    def _turn_starts(self, token_ids: list[int]) -> Iterator[int]:
        start = -1
        with suppress(ValueError):
            while True:
                yield (start := token_ids.index(self._turn, start + 1))
