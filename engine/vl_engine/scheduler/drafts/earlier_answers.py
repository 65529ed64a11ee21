"""The answers that an engine has finished lately, for later ones to draft from. Its memory is bounded."""

from collections import OrderedDict

import numpy as np

from vl_engine.scheduler.drafts.matching import Match, match_at

MAX_TOKENS = 2**19  # of all the answers together: 2 MiB
_SLOT_BITS = 20  # 8 MiB
_ORDERS = (2, 4, 8)  # the lengths of the n-grams that are indexed
_MULTIPLIER = 0x9E3779B97F4A7C15
_WORD = 2**64 - 1


class AnswerIndex:
    """A hash table leads from an n-gram to its latest place. An entry may be stale, so it is checked.

    An answer is found only in its own scope, which stands for the API key and the cache salt.
    """

    def __init__(self, max_answers: int, max_tokens: int = MAX_TOKENS) -> None:
        self.tokens = 0
        self._max_answers, self._max_tokens = max_answers, max_tokens
        self._answers: OrderedDict[int, tuple[bytes, str]] = OrderedDict()  # by number, oldest first: scope and text
        self._added = 0
        self._places = np.zeros(2**_SLOT_BITS, np.int64)  # an answer's number * max_tokens + a position in it

    def add(self, scope: bytes, text: str) -> None:
        text = text[: self._max_tokens]
        self._added += 1
        self._answers[self._added] = scope, text
        self.tokens += len(text)
        while self.tokens > self._max_tokens or len(self._answers) > self._max_answers:
            self.tokens -= len(self._answers.popitem(last=False)[1][1])
        token_ids = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        places = self._added * self._max_tokens + np.arange(len(text))
        hashes = np.full(len(text), _seed(scope), np.uint64)
        for order in range(1, min(_ORDERS[-1] + 1, len(text))):  # it leaves the hashes of positions `order` and on
            hashes = (hashes[1:] + token_ids[:-order]) * np.uint64(_MULTIPLIER)
            if order in _ORDERS:
                self._places[hashes >> np.uint64(64 - _SLOT_BITS)] = places[order:]

    def find(self, scope: bytes, tokens: str, shortest: int, longest: int) -> Match | None:
        best, hashed = None, _seed(scope)
        for order, token in enumerate(tokens[: -_ORDERS[-1] - 1 : -1], 1):
            hashed = (hashed + ord(token)) * _MULTIPLIER & _WORD
            if order in _ORDERS:
                number, position = divmod(self._places.item(hashed >> 64 - _SLOT_BITS), self._max_tokens)
                owner, text = self._answers.get(number, (None, ""))
                if owner != scope or not text.endswith(tokens[-order:], 0, position):
                    continue
                best = text, position
        match = best and match_at(*best, tokens, longest)
        return match if match and match.length >= shortest else None


def _seed(scope: bytes) -> int:
    return int.from_bytes(scope[:8])
