"""Where one sequence's guesses come from: its own tokens, earlier answers, and the request's prediction."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Protocol

from vl_engine.config.speculative import MAX_DRAFT_TOKENS, SpeculativeConfig
from vl_engine.scheduler.drafts.acceptance import Acceptance
from vl_engine.scheduler.drafts.earlier_answers import AnswerIndex
from vl_engine.scheduler.drafts.matching import Match, longest_match

_ALIGNED = 5  # tokens: a shorter match in a prediction may be chance
_LONGEST_IN_PREDICTION = 32
_NEARBY, _NEARBY_WORTH = 16, 2  # a match that close to where the two last agreed counts as so much longer


Guess = tuple[int, float]  # a next token, with the chance that it is right if those before it are


class Source(Protocol):
    def follow(self, tokens: str, new: str) -> None:
        """The sequence's `tokens` now end with `new`."""

    def guesses(self, least_chance: float) -> Iterator[Guess]:
        """It may stop once all of them together are less likely than `least_chance`."""

    def guesses_after(self, tokens: str) -> Iterator[Guess]:
        """For the sequence's tokens and then some that a grammar forces."""


class MatchingSource(ABC):
    """A `Source` that follows a match for as long as the answer does, and searches only when they part."""

    def __init__(self, acceptance: Acceptance, spec_factor: float | None = None) -> None:
        self.acceptance, self._spec_factor = acceptance, spec_factor
        self.match: Match | None = None

    @abstractmethod
    def find(self, tokens: str) -> Match | None:
        """The best match for a sequence with these tokens."""

    def follow(self, tokens: str, new: str) -> None:
        self.match = (self.match and self._extended(self.match, new)) or self.find(tokens)

    def guesses(self, least_chance: float) -> Iterator[Guess]:
        return self._guesses(self.match)

    def guesses_after(self, tokens: str) -> Iterator[Guess]:
        return self._guesses(self.find(tokens))

    def _guesses(self, match: Match | None) -> Iterator[Guess]:
        if match is None:
            return
        most = int(self._spec_factor * match.length) if self._spec_factor else MAX_DRAFT_TOKENS
        for length, token in zip(range(match.length, match.length + most), self._continuation(match), strict=False):
            yield ord(token), self.acceptance.chance(length)

    def _continuation(self, match: Match) -> Iterable[str]:
        return match.text[match.position : match.position + MAX_DRAFT_TOKENS]

    def _extended(self, match: Match, new: str) -> Match | None:
        text, position, length = match
        for token in new:
            hit = text[position] == token
            self.acceptance.observe(length, hit)
            position, length = position + 1, length + 1
            if not hit or position == len(text):
                return None
        return Match(text, position, length)


class OwnTokens(MatchingSource):
    """The prompt and the answer so far."""

    def __init__(self, acceptance: Acceptance, config: SpeculativeConfig) -> None:
        super().__init__(acceptance, config.suffix_decoding_max_spec_factor)
        self._lengths = config.prompt_lookup_min, config.longest_match

    def find(self, tokens: str) -> Match | None:
        return longest_match(tokens, tokens, *self._lengths)

    def follow(self, tokens: str, new: str) -> None:
        if self.match:
            self.match = Match(tokens, self.match.position, self.match.length)
        super().follow(tokens, new)

    def _continuation(self, match: Match) -> Iterable[str]:
        """A match near the end runs on into its own guesses."""
        return itertools.cycle(super()._continuation(match))


class EarlierAnswer(MatchingSource):
    def __init__(self, acceptance: Acceptance, config: SpeculativeConfig, answers: AnswerIndex, scope: bytes) -> None:
        super().__init__(acceptance, config.suffix_decoding_max_spec_factor)
        self._answers, self._scope = answers, scope
        self._lengths = config.prompt_lookup_min, config.longest_match

    def find(self, tokens: str) -> Match | None:
        return self._answers.find(self._scope, tokens, *self._lengths)


class PredictedText(MatchingSource):
    """After a difference it takes the longest match, and among equals the first from where the two last agreed."""

    def __init__(self, acceptance: Acceptance, text: str) -> None:
        super().__init__(acceptance)
        self._text, self._reached = text, 0

    def find(self, tokens: str) -> Match | None:
        if match := longest_match(self._text, tokens, 1, _LONGEST_IN_PREDICTION):
            start = self._text.find(tokens[-match.length :], max(self._reached - match.length, 0), len(self._text) - 1)
            if start >= 0:
                nearby = self._reached and start - self._reached < _NEARBY
                return Match(self._text, start + match.length, match.length + (_NEARBY_WORTH if nearby else 0))
        return match

    def _extended(self, match: Match, new: str) -> Match | None:
        agreed = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, new, self._continuation(match))))
        if match.length + agreed >= _ALIGNED:
            self._reached = match.position + agreed
        return super()._extended(match, new)
