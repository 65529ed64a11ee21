"""Learns how one answer sets out a page: which tag, bar or line break it writes where, between the page's words.

A transcription is a series of moves, each of which copies the page's next piece, leaves it out, or writes a piece of
markup. The next move is predicted from the last few and from what lies ahead on the page, by counts that are blended
from the shortest context to the longest. Nothing is shared between answers, since markup is part of their text.
"""

from collections.abc import Hashable

from vl_engine.protocol.text_layer import BLOCK_END, HYPHEN, SPACE, WIDE_GAP, WRAP

COPY, SKIP = "<copy piece>", "<skip piece>"  # any other move is the markup itself, which has no space in a tag

History = tuple[str, ...]
Ahead = tuple[str, str]  # the page's next separator, if one comes next, and the kind of the piece after it

_LONGEST = 10  # moves
_ORDERS = (2, 3, 4, 6, _LONGEST)  # four count the locations of an element of DocTags
_SHORTER_WEIGHT = 2.0  # a shorter context's estimate counts as this many moves, for each different move in a longer one
_PRIOR_WEIGHT = 3.0  # and as at least this many in running text
_MOST_CONTEXTS = 4096  # about 2 MiB
# The first guess at the move after a copied piece, by the page's next separator.
_AFTER_COPY = {
    "": (COPY, 0.95),
    HYPHEN: (COPY, 0.8),
    SPACE: (" ", 0.95),
    WRAP: (" ", 0.9),
    WIDE_GAP: (" ", 0.6),
    BLOCK_END: (" ", 0.3),
}
_AFTER_SPACE, _AFTER_MARKUP = (COPY, 0.9), (COPY, 0.4)


class MarkupModel:
    def __init__(self) -> None:
        self._counts: dict[Hashable, dict[str, int]] = {}

    def observe(self, history: History, ahead: Ahead, move: str) -> None:
        for context in _contexts(history, ahead):
            if context in self._counts or len(self._counts) < _MOST_CONTEXTS:
                counts = self._counts.setdefault(context, {})
                counts[move] = counts.get(move, 0) + 1

    def predict(self, history: History, ahead: Ahead) -> tuple[str, float]:
        """The likeliest move, and its chance."""
        last = history[-1]
        move, chance = _AFTER_COPY[ahead[0]] if last == COPY else _AFTER_SPACE if last == " " else _AFTER_MARKUP
        chances, least_weight = {move: chance}, _PRIOR_WEIGHT if last in (COPY, " ") else 0.0
        for context in _contexts(history, ahead):
            if counts := self._counts.get(context):
                weight = max(_SHORTER_WEIGHT * len(counts), least_weight)
                total = sum(counts.values()) + weight
                chances.setdefault(max(counts, key=counts.__getitem__), 0.0)
                chances = {move: (counts.get(move, 0) + weight * chance) / total for move, chance in chances.items()}
        move = max(chances, key=chances.__getitem__)
        return move, chances[move]


def after(history: History, move: str) -> History:
    """A run of copied words is one move, and so is a tag, so that what came before stays in view. Numbers are alike."""
    if move == ">" and "<" in history and COPY not in (tag := history[-1 - history[::-1].index("<") :]):
        return *history[: -len(tag)], "".join(tag) + move
    if move == COPY and history[-2:] == (COPY, " "):
        return history[:-1]
    if move == COPY == history[-1]:
        return history
    return *history[-2 * _LONGEST :], "0" if move.isdigit() else move


def _contexts(history: History, ahead: Ahead) -> list[Hashable]:
    last = history[-1]
    shortest = (last, ahead[0]) if last == COPY else last
    return [shortest, (last, *ahead), *((history[-order:], ahead[0]) for order in _ORDERS), (history[-3:], *ahead)]
