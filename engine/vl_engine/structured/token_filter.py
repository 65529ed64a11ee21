"""`allowed_token_ids`, `bad_words` and `no_repeat_ngram_size`, which reach the sampler as a grammar does: as a mask."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.structured.constraint import Constraint, has_token


class TokenRules:
    """What one request forbids. Its choices share it."""

    def __init__(
        self,
        vocab_size: int,
        allowed_ids: Sequence[int] | None,
        bad_words: Sequence[Sequence[int]],
        ngram_size: int = 0,
    ) -> None:
        self.param = "bad_words" if bad_words else "no_repeat_ngram_size" if ngram_size else "allowed_token_ids"
        self.ngram_size = ngram_size
        self.endings: dict[tuple[int, ...], list[int]] = {}  # by a word's opening: the tokens that would complete it
        self.opening_lengths: dict[int, set[int]] = {}  # by the opening's last token
        allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
        allowed[slice(vocab_size) if allowed_ids is None else list(allowed_ids)] = True
        for *opening, last in bad_words:
            if opening:
                self.endings.setdefault(tuple(opening), []).append(last)
                self.opening_lengths.setdefault(opening[-1], set()).add(len(opening))
            else:
                allowed[last] = False
        self.mask = np.packbits(allowed, bitorder="little").view(np.int32)  # of the tokens that are ever allowed


class TokenFilter:
    """The state of one sequence under its request's rules, and within its grammar if it has one: a `Constraint`."""

    def __init__(self, rules: TokenRules, output_ids: Iterable[int], grammar: Constraint | None = None) -> None:
        self.grammar = grammar
        self._rules = rules
        self._answer = array("i", output_ids)

    def fill(self, row: np.ndarray) -> None:
        if self.grammar:
            self.grammar.fill(row)
            row &= self._rules.mask
        else:
            row[:] = self._rules.mask
        if banned := [*self._word_endings(), *self._ngram_endings()]:
            ids = np.array(banned)
            np.bitwise_and.at(row, ids >> 5, (~(1 << (ids & 31))).astype(np.int32))
        if not row.any():
            message = f"{self._rules.param} and the request's other constraints leave no token to write next."
            raise RequestError(message, self._rules.param)

    def accept(self, token_id: int) -> None:
        self._answer.append(token_id)
        if self.grammar:
            self.grammar.accept(token_id)

    def fork(self) -> "TokenFilter":
        return TokenFilter(self._rules, self._answer, self.grammar.fork() if self.grammar else None)

    def allows(self, token_id: int) -> bool:
        return has_token(self._rules.mask, token_id) and (not self.grammar or self.grammar.allows(token_id))

    def forced(self) -> list[int]:
        return self.grammar.forced() if self.grammar else []

    def _word_endings(self) -> Iterator[int]:
        for length in self._rules.opening_lengths.get(self._answer[-1], ()) if self._answer else ():
            yield from self._rules.endings.get(tuple(self._answer[-length:]), ())

    def _ngram_endings(self) -> Iterator[int]:
        """What followed the latest tokens wherever they came before. A search of bytes takes microseconds."""
        answer, size = self._answer, self._rules.ngram_size
        if not 0 < size <= len(answer):
            return
        earlier, opening, start = answer[:-1].tobytes(), answer[len(answer) - size + 1 :].tobytes(), -1
        while (start := earlier.find(opening, start + 1)) >= 0:
            if not start % answer.itemsize:
                yield answer[start // answer.itemsize + size - 1]
