"""Learns how often a match's next token is right, by the length of the match.

Every token of an answer is compared with each source's guess, whether or not the guess went into a step. So the
figures cost no device time, and stay up to date while no draft is worth checking.
"""

# By the length of a match: 1, 2, 3, 4 to 7, 8 to 15, and more.
TEXT_PRIORS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.93)
PREDICTION_PRIORS = (0.4, 0.55, 0.7, 0.85, 0.93, 0.97)
WITHIN_BLOCK_PRIORS = (0.3, 0.5, 0.7, 0.85, 0.95, 0.98)  # of a text layer's next word
BETWEEN_BLOCKS_PRIORS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)

_BUCKETS = (0, 0, 1, 2, *[3] * 4, *[4] * 8)
_ENGINE_PACE = 0.005
_ENGINE_WEIGHT = 6.0  # in a sequence's estimate, the engine's counts as this many of its own guesses
_DECAY = 0.97
_CONVINCING, _CREDIT_AFTER_A_MISS = 5, 0.8  # the first is the length of a match


class Acceptance:
    """One sequence's record with one source. It starts from `engine_rates`, and corrects those in place."""

    def __init__(self, engine_rates: list[float]) -> None:
        self._engine_rates = engine_rates
        self._hits, self._trials = [0.0] * len(engine_rates), [0.0] * len(engine_rates)

    def chance(self, length: int) -> float:
        bucket = _bucket(length)
        expected = _ENGINE_WEIGHT * self._engine_rates[bucket]
        return (self._hits[bucket] + expected) / (self._trials[bucket] + _ENGINE_WEIGHT)

    def observe(self, length: int, hit: bool) -> None:
        bucket = _bucket(length)
        self._hits[bucket] = _DECAY * self._hits[bucket] + hit
        self._trials[bucket] = _DECAY * self._trials[bucket] + 1
        self._engine_rates[bucket] += _ENGINE_PACE * (hit - self._engine_rates[bucket])


class PredictionAcceptance(Acceptance):
    """A prediction may be wrong as a whole. So misses after short matches also lower the chances of longer ones."""

    def __init__(self, engine_rates: list[float]) -> None:
        super().__init__(engine_rates)
        self._credit = 1.0

    def chance(self, length: int) -> float:
        return self._credit * super().chance(length)

    def observe(self, length: int, hit: bool) -> None:
        super().observe(length, hit)
        if not hit and length < _CONVINCING:
            self._credit *= _CREDIT_AFTER_A_MISS
        elif hit and length >= _CONVINCING:
            self._credit = 1.0


def _bucket(length: int) -> int:
    return _BUCKETS[length] if length < len(_BUCKETS) else -1
