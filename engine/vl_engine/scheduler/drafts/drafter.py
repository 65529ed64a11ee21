"""Writes one sequence's draft, from what its grammar forces and what its sources guess."""

import time
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import NamedTuple

from vl_engine.errors import RequestError
from vl_engine.scheduler.drafts.matching import pack_tokens
from vl_engine.scheduler.drafts.sources import Guess, Source
from vl_engine.scheduler.sequence import Sequence
from vl_engine.structured.constraint import Constraint

_NO_GUESS = -1, 0.0
# The CPU time that walking a sequence's grammar may take: at first, and more for each token. Every stream waits for it.
_GRAMMAR_S, _GRAMMAR_TOKEN_S = 0.02, 0.001


class Draft(NamedTuple):
    token_ids: list[int]
    chances: list[float]  # that each is accepted, which needs those before it to be


class Drafter:
    def __init__(self, sequence: Sequence, sources: list[Source], eos_ids: Set[int]) -> None:
        self._sequence, self._sources, self._eos_ids = sequence, sources, eos_ids
        # The placeholders of images and videos say nothing, and are most of many prompts.
        starts = 0, *(span.end for span in sequence.spans)
        ends = *(span.start for span in sequence.spans), sequence.prompt_len
        self._tokens = "".join(pack_tokens(sequence.tokens[start:end]) for start, end in zip(starts, ends, strict=True))
        self._seen, self._past_end = sequence.prompt_len, False
        self._grammar_s = 0.0

    def draft(self, most: int, least_chance: float) -> Draft:
        sequence, draft = self._sequence, Draft([], [])
        self._catch_up()
        # Under ignore_eos a model goes on past its end, mostly in a loop. Drafts there would only flatter a load test.
        if self._past_end:
            return draft
        most = min(most, sequence.max_len - len(sequence.tokens) - 1)
        if sequence.matcher is None:
            self._write(draft, most, least_chance, None)
        elif self._grammar_s < _GRAMMAR_S + _GRAMMAR_TOKEN_S * (self._seen - sequence.prompt_len):
            started = time.thread_time()
            with suppress(RequestError):  # it only ends the draft, since the answer may take another way
                self._write(draft, most, least_chance, sequence.matcher.fork())
            self._grammar_s += time.thread_time() - started
        return draft

    def _catch_up(self) -> None:
        if new_ids := self._sequence.tokens[self._seen :]:
            self._seen += len(new_ids)
            self._past_end |= not self._eos_ids.isdisjoint(new_ids)
            self._tokens += (new := pack_tokens(new_ids))
            for source in () if self._past_end else self._sources:
                source.follow(self._tokens, new)

    def _write(self, draft: Draft, most: int, least_chance: float, fork: Constraint | None) -> None:
        guesses = _likeliest([source.guesses(least_chance) for source in self._sources])
        forced: list[int] = []
        chance, strayed = 1.0, False
        while len(draft.token_ids) < most:
            forced = forced or (fork.forced() if fork else [])
            if strayed and not forced:  # the grammar has left the match
                tokens, strayed = self._tokens + pack_tokens(draft.token_ids), False
                guesses = _likeliest([source.guesses_after(tokens) for source in self._sources])
            token, factor = next(guesses, _NO_GUESS)
            if forced:
                strayed |= token != forced[0]
                token = forced.pop(0)
            elif (chance := chance * factor) <= least_chance or (fork and not fork.allows(token)):
                return
            if token in self._sequence.end_ids:  # no row is needed after it
                return
            if fork:
                fork.accept(token)
            draft.token_ids.append(token)
            draft.chances.append(chance)


def _likeliest(sources: list[Iterator[Guess]]) -> Iterator[Guess]:
    """The likeliest token at each position, among the sources whose guesses have all been taken so far."""
    while offers := [(guess, source) for source in sources if (guess := next(source, None))]:
        token, chance = max((guess for guess, _ in offers), key=lambda guess: guess[1])
        yield token, chance
        sources = [source for guess, source in offers if guess[0] == token]
