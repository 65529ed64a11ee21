"""Finds loops: the token at which an answer falls into one, and the one in which a finished answer ends."""

import re
from array import array

import numpy as np

from vl_engine.sampling_params import RepetitionDetectionParams

_SYMBOL = re.compile(r"([0-9]{1,9})|[^0-9]")  # a number, or any other character
_LONGEST_PATTERN, _LEAST_REPEATS, _SHORTEST_LOOP = 8192, 4, 256  # symbols, times, symbols


def loop_start(text: str) -> int | None:
    """Where the loop begins in which an answer ends that ran into its limit, or None if it ends in none.

    A loop is a pattern that repeats, in which each number stays or moves by a fixed step. A true table may look the
    same until it ends, so this is no reason to stop an answer early.
    """
    symbols = list(_SYMBOL.finditer(text))[:-1]  # the last may be cut short
    shapes = np.array([-1 if each[1] else ord(each[0]) for each in symbols])
    numbers = np.array([int(each[1] or 0) for each in symbols])
    for size in range(1, min(len(symbols) // _LEAST_REPEATS, _LONGEST_PATTERN) + 1):
        if not np.array_equal(shapes[-size:], shapes[-2 * size : -size]):
            continue
        steps = numbers[size:] - numbers[:-size]
        breaks = shapes[size:] != shapes[:-size]
        breaks[:-size] |= steps[size:] != steps[:-size]
        start = int(np.flatnonzero(breaks)[-1]) + 1 if breaks.any() else 0
        if len(symbols) - start >= max(_LEAST_REPEATS * size, _SHORTEST_LOOP):
            return symbols[start].start()
    return None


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
