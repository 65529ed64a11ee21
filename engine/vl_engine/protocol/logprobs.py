"""Logprobs as they travel: packed, since an answer may have millions, and as objects they would stall the collector."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_HEAD = struct.Struct("=fi")  # a token's logprob and its rank
_ALTERNATIVE = struct.Struct("=if")  # a token id and its logprob


class Logprobs(NamedTuple):
    """The distribution at one position: by default the model's own, before penalties, bias and temperature."""

    chosen: float
    rank: int  # of the chosen token, from 1
    packed_top: bytes

    @classmethod
    def of(cls, chosen: float, rank: int, top: Iterable[tuple[int, float]]) -> Self:
        return cls(chosen, rank, b"".join(_ALTERNATIVE.pack(*pair) for pair in top))

    @property
    def top(self) -> list[tuple[int, float]]:
        """Token id and logprob: best first, or in the order of `logprob_token_ids`."""
        return list(_ALTERNATIVE.iter_unpack(self.packed_top))


@dataclass(frozen=True)
class PromptLogprobs:
    """One entry for each token of a prompt. That of the first is None, since nothing precedes it."""

    alternatives: int  # in each record
    records: bytes = field(repr=False)  # from the second token on: its logprob, its rank and the alternatives

    def __iter__(self) -> Iterator[Logprobs | None]:
        yield None
        size = _HEAD.size + self.alternatives * _ALTERNATIVE.size
        for start in range(0, len(self.records), size):
            chosen, rank = _HEAD.unpack_from(self.records, start)
            yield Logprobs(chosen, rank, self.records[start + _HEAD.size : start + size])
