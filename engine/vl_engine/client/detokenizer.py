"""Turns one answer's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_left

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.client.reasoning import ReasoningParser
from vl_engine.protocol.reasoning import CLOSE
from vl_engine.sampling_params import SamplingParams


class Detokenizer:
    """An incremental detokeniser. Its state depends only on the tokens pushed, so replaying them resumes it exactly."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, reasoning: bool = False, splits_reasoning: bool = False
    ) -> None:
        """The last two are the `Request`'s."""
        self.stopped_by: str | None = None
        self._pieces = tokenizer.pieces[params.skip_special_tokens]
        self._stops = sorted(params.stop_strings)
        self._first_characters = {stop[0] for stop in self._stops}
        self._keeps_stop = params.include_stop_str_in_output
        self._min_tokens_left = params.min_tokens  # until these have come, stop strings are ignored
        self._partial = b""  # the first bytes of a character
        self._held = ""  # the first characters of a stop string
        self._parser = ReasoningParser() if reasoning else None
        self._splits_reasoning = splits_reasoning
        self._special_close = tokenizer.special_ids.get(CLOSE)  # skip_special_tokens would hide it from the parser
        self._reasoning = ""  # not taken yet

    @property
    def in_reasoning(self) -> bool:
        """The next token is reasoning, or closes it."""
        return self._parser is not None and self._parser.open

    def push(self, token_id: int) -> str:
        piece = CLOSE if token_id == self._special_close and self.in_reasoning else self._pieces[token_id]
        if self._partial or isinstance(piece, bytes):
            data = self._partial + (piece if isinstance(piece, bytes) else piece.encode())
            piece, used = codecs.utf_8_decode(data, "replace", False)
            self._partial = data[used:]
        if self._parser:
            piece = self._without_reasoning(self._parser, piece)
        return self._match_stops(piece) if self._stops else piece

    def take_reasoning(self) -> str:
        """What the tokens since the last call have added to the reasoning."""
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def flush(self) -> str:
        """What was held back, once the answer has ended."""
        text = "" if self.stopped_by else self._held + self._partial.decode(errors="replace")
        self._held, self._partial = "", b""
        if self._parser and self._parser.open and self._splits_reasoning:
            self._reasoning += self._parser.flush() + text
            return ""
        return text

    def _without_reasoning(self, parser: ReasoningParser, piece: str) -> str:
        was_open = parser.open
        reasoning, answer = parser.push(piece)
        if not self._splits_reasoning:
            return piece
        self._reasoning += reasoning
        if was_open and not parser.open and CLOSE in self._stops:  # the caller wants the reasoning alone
            self.stopped_by = CLOSE
        return answer

    def _match_stops(self, piece: str) -> str:
        self._min_tokens_left -= 1
        if self.stopped_by:
            return ""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        if self._min_tokens_left < 0:
            # Of the stop strings that end in this piece, the first to end wins, and then the longest.
            found = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, self.stopped_by = min(matches)
                return text[: end if self._keeps_stop else start]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
