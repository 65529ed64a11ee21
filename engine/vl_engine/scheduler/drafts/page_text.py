"""Keeps an answer's place in the text of a prompt's pages.

It compares letters and digits alone, since a transcription has its own spaces, quotation marks and markup.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from vl_engine.protocol.text_layer import BLOCK_END, SEPARATORS
from vl_engine.scheduler.drafts.matching import longest_match, match_at

# All in letters.
_COMPARED = 32  # of the answer's last
_ALIGNED = 12  # a shorter match may be chance
_NEARBY = 48  # after the place where the answer and the page last agreed
_NEARBY_WORTH, _UNREAD_WORTH, _WORD_START_WORTH, _BLOCK_START_WORTH = 6, 3, 3, 3

_CANDIDATES = 16  # the places of a word that are weighed


class PageCursor:
    """`position` is where the answer is expected to go on in `text`, and `run` the letters that agree before it."""

    def __init__(self, text: str) -> None:
        self.text, self.position, self.run = text, 0, 0
        characters = np.frombuffer(text.encode("utf-32-le"), "<U1")
        self._positions = np.flatnonzero(np.strings.isalnum(characters))  # of each letter in `text`
        self._letters = characters[self._positions].tobytes().decode("utf-32-le") + " "  # a match may end the page
        self._read = bytearray(len(text))  # 1 at the last character of each piece that the answer has copied
        self._anchor = 0  # the position at which the two last agreed
        self._tail = ""  # the answer's last letters

    def advance(self, position: int, piece: str) -> None:
        """The answer has copied `piece`, which lies at `position`."""
        self.position = position + len(piece)
        if piece.isalnum():
            self._tail = (self._tail + piece)[-_COMPARED:]
            self.run += len(piece)
        if self.run >= _ALIGNED:
            self._anchor, self._read[self.position - 1] = self.position, 1

    def stray(self, word: str) -> None:
        """The answer has written a word that does not come next."""
        self._tail = (self._tail + word)[-_COMPARED:]
        self.position, self.run = self._anchor, 0

    def seek(self, word: str, starts_block: bool) -> None:
        """Moves to the likeliest place of the word with which the answer has just strayed."""
        word, anchor = word[-_COMPARED:], int(self._positions.searchsorted(self._anchor))
        ends = list(itertools.islice(self._ends(word, anchor), _CANDIDATES))
        if len(ends) == _CANDIDATES and (match := longest_match(self._letters, self._tail, len(word), _COMPARED)):
            ends.append(match.position)
        best = 0
        for end in ends:
            length = match_at(self._letters, end, self._tail, _COMPARED).length
            first, last = self._positions.item(end - len(word)), self._positions.item(end - 1)
            before = self.text[first - 1] if first else BLOCK_END
            is_nearby = 0 <= end - len(word) - anchor < _NEARBY
            score = length + _NEARBY_WORTH * is_nearby + _UNREAD_WORTH * (not self._read[last])
            score += _WORD_START_WORTH * (before in SEPARATORS) + _BLOCK_START_WORTH * (
                starts_block and before == BLOCK_END
            )
            if score > best:
                best, self.position, self.run = score, last + 1, length + _NEARBY_WORTH * is_nearby

    def _ends(self, word: str, anchor: int) -> Iterator[int]:
        """In `_letters`, from the anchor on, and then from the start."""
        for start, stop in ((anchor, len(self._letters)), (0, anchor + len(word) - 1)):
            while (start := self._letters.find(word, start, stop)) >= 0:
                yield (start := start + len(word))
