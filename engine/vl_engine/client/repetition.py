"""Finds the token at which an answer has fallen into a loop."""

from array import array

import numpy as np

from vl_engine.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    """Its state depends only on the tokens pushed, so replaying them resumes it exactly.

    Each size of pattern is checked only at the first length at which it could have repeated often enough, which is at
    most twice in the length of such a loop. Most tokens therefore cost one append and one look-up.
    """

    def __init__(self, params: RepetitionDetectionParams, min_tokens: int = 0) -> None:
        self._params, self._min_tokens = params, min_tokens
        self._tokens = array("i")
        self._due: dict[int, list[int]] = {}  # by the answer's length: the sizes of pattern to check then
        self._schedule_first_check(max(params.min_pattern_size, 1))

    def push(self, token_id: int) -> bool:
        """Whether the answer now ends in a loop."""
        self._tokens.append(token_id)
        length, looping = len(self._tokens), False
        for size in self._due.get(length, ()):  # the list may grow meanwhile
            if size == self._largest < self._params.max_pattern_size:
                self._schedule_first_check(size + 1)
            missing = self._missing(size)
            looping |= not missing
            self._due.setdefault(length + max(missing, 1), []).append(size)
        self._due.pop(length, None)
        return looping

    def _schedule_first_check(self, size: int) -> None:
        """Sizes join one by one, so that a short answer pays for none of the large ones."""
        self._largest = size
        self._due.setdefault(max(self._loop_length(size), self._min_tokens), []).append(size)

    def _loop_length(self, size: int) -> int:
        return max(size * self._params.min_count, self._params.min_loop_tokens)

    def _missing(self, size: int) -> int:
        """How many more tokens must repeat the last `size` to make a loop."""
        needed = self._loop_length(size) - size  # tokens in a row, each equal to the one `size` before it
        if self._tokens[-1] != self._tokens[-1 - size]:
            return needed
        tail = np.frombuffer(self._tokens, np.intc)[-needed - size :]
        differing = np.flatnonzero(tail[size:] != tail[:-size])
        return int(differing[-1]) + 1 if len(differing) else 0
