"""What the ledger knows of a record, be it a line's or a page's."""

import enum
from typing import Any, NamedTuple

# As it is stored. An error without `made_with` is no fault of the input's, and the next run tries again.
Record = dict[str, Any]
WHOLE = 0  # in place of a page's number: a line, or a whole document


class State(enum.IntEnum):
    """A record never takes the place of one in a higher state."""

    FAILED = 0
    INCOMPLETE = 1
    ANSWERED = 2


class Outcome(NamedTuple):
    """What any record says."""

    name: str  # of its input
    page: int
    page_count: int | None
    text: str | None
    finish_reason: str | None
    error: str | None

    @property
    def state(self) -> State:
        return State.ANSWERED if self.error is None else State.INCOMPLETE if self.finish_reason else State.FAILED
