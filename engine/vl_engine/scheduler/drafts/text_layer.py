"""Guesses from the text layers of a prompt's PDF pages, for an answer that transcribes or quotes them.

It works on text, and tokenises only its guess: a word has other tokens after a tag than after a space.
"""

import codecs
import re
from collections import deque
from collections.abc import Iterator

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.protocol.text_layer import BLOCK_END, SEPARATORS
from vl_engine.scheduler.drafts.acceptance import Acceptance
from vl_engine.scheduler.drafts.markup import COPY, SKIP, Ahead, History, MarkupModel, after
from vl_engine.scheduler.drafts.page_text import PageCursor
from vl_engine.scheduler.drafts.sources import Guess

_PIECE = re.compile(r"</?\w+>|[^\W_]+|.", re.DOTALL)  # a tag, a run of letters and digits, or any other character
_PAGE_PIECE = re.compile(rf"([{SEPARATORS}]*)([^\W_]{{1,32}}|.|\Z)", re.DOTALL)
_LETTERS_A_TOKEN = 3  # turns a run of letters into the length of a match
_WITHIN_PIECE = 0.98  # the chance of a word's next token, once its first is right
_LONGEST_TAG = 12  # pieces
_MOST_SKIPPED = 3  # punctuation marks
_MOST_FOLLOWED = 256  # tokens, when many have come since the last draft
_MOST_MOVES = 96  # in one guess
_LOST, _LOST_SEARCH_EVERY = 48, 8  # after so many words that do not follow the page, it looks for few of them


class TextLayer:
    """A `Source`. `within` and `between` are the records of its next word inside a block, and at a block's start."""

    def __init__(
        self, text: str, tokenizer: Tokenizer, vocab_size: int, within: Acceptance, between: Acceptance
    ) -> None:
        self._cursor, self._markup, self._tokenizer = PageCursor(text), MarkupModel(), tokenizer
        self._vocab_size, self._within, self._between = vocab_size, within, between
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._history: History = ("\n",)
        self._tag_left = 0  # the pieces that may still belong to an open tag
        self._strayed = 0  # words since the answer last followed the page

    def follow(self, tokens: str, new: str) -> None:
        for token in new[-_MOST_FOLLOWED:]:
            for piece in _PIECE.findall(self._decoder.decode(self._tokenizer.token_bytes(ord(token)))):
                self._follow_piece(piece)

    def guesses(self, least_chance: float) -> Iterator[Guess]:
        if self._strayed > _LOST:
            return
        text, starts = b"", deque[tuple[int, float]]()  # each piece's first byte, and its chance
        for piece, chance in self._next_pieces(least_chance):
            starts.append((len(text), chance))
            text += piece.encode()
        begun = self._decoder.getstate()[0]  # the bytes of a character that the answer is in the middle of
        if not text or not text.startswith(begun):
            return
        end = 0
        for token in self._tokenizer.encode(text.decode()):
            if token >= self._vocab_size:  # a tokenizer may have more tokens than its model has embeddings
                return
            start, end = end, end + len(self._tokenizer.token_bytes(token))
            chance = 1.0 if starts and starts[0][0] < end else _WITHIN_PIECE
            while starts and starts[0][0] < end:
                chance *= starts.popleft()[1]
            if start >= len(begun):
                yield token, chance

    def guesses_after(self, tokens: str) -> Iterator[Guess]:
        return iter(())

    def _next_pieces(self, least_chance: float) -> Iterator[tuple[str, float]]:
        """Each with the chance that it is right if those before it are. The last is past `least_chance`."""
        history, position, run = self._history, self._cursor.position, self._cursor.run
        total = unspent = 1.0
        for _ in range(_MOST_MOVES):
            ahead, piece, end = self._ahead(position)
            move, chance = self._markup.predict(history, ahead)
            if move in (COPY, SKIP):
                if not piece:
                    return
                if piece.isalnum() or move == COPY:
                    chance *= self._record(ahead).chance(_match_length(run))
                position, run = end, run + len(piece) * piece.isalnum()
            history, total, unspent = after(history, move), total * chance, unspent * chance
            if move != SKIP:
                yield piece if move == COPY else move, unspent
                unspent = 1.0
            if total <= least_chance:
                return

    def _follow_piece(self, piece: str) -> None:
        cursor = self._cursor
        is_markup = piece.isspace() or self._tag_left > 0 or (self._history[-1] == "\\" and piece.isalpha())
        if not is_markup and self._copy(piece):
            return
        ahead = self._ahead(cursor.position)[0]
        if is_markup or not piece.isalnum():
            is_open = self._tag_left and piece not in ">\n" and not (piece == " " and self._history[-1] == "<")
            self._tag_left = self._tag_left - 1 if is_open else _LONGEST_TAG if piece == "<" else 0
            return self._move(ahead, piece)
        self._record(ahead).observe(_match_length(cursor.run), False)
        self._strayed += 1
        cursor.stray(piece)
        if self._strayed <= _LOST or not self._strayed % _LOST_SEARCH_EVERY:
            cursor.seek(piece, starts_block=self._history[-1] not in (COPY, " "))
        self._move(ahead, COPY)

    def _copy(self, piece: str) -> bool:
        """Follows `piece` if it comes next on the page, or for a word, after a few punctuation marks."""
        cursor, position, skipped = self._cursor, self._cursor.position, list[tuple[str, str]]()
        while True:
            ahead, next_piece, end = self._ahead(position)
            position = end - len(next_piece)
            if cursor.text.startswith(piece, position):
                break
            if not piece.isalnum() or next_piece.isalnum() or len(skipped) == _MOST_SKIPPED:
                return False
            position = end
            skipped.append(ahead)
        for each in skipped:
            self._move(each, SKIP)
        self._record(ahead).observe(_match_length(cursor.run), True)
        cursor.advance(position, piece)
        if _match_length(cursor.run) > 4:
            self._strayed = 0
        self._move(ahead, COPY)
        return True

    def _move(self, ahead: Ahead, move: str) -> None:
        if self._strayed <= _LOST:
            self._markup.observe(self._history, ahead, move)
        self._history = after(self._history, move)

    def _ahead(self, position: int) -> tuple[Ahead, str, int]:
        """What the markup depends on, the page's next piece, and where that ends."""
        match = _PAGE_PIECE.match(self._cursor.text, position)
        assert match
        separators, piece = match.groups()
        first = piece[:1]
        kind = "0" if first.isdigit() else "A" if first.isupper() else "a" if first.isalpha() else first
        return (separators[-1:], kind), piece, match.end()

    def _record(self, ahead: Ahead) -> Acceptance:
        return self._between if ahead[0] == BLOCK_END else self._within


def _match_length(letters: int) -> int:
    return 1 + letters // _LETTERS_A_TOKEN
