"""Lets the code that builds a prompt give up its body's turn at parsing, before it waits for another host."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple


class ParsingTurn(NamedTuple):
    tenant: str
    give_up: Callable[[], Awaitable[None]]


# That of the body which this task is reading. A batch job's requests have none.
parsing_turn: ContextVar[ParsingTurn | None] = ContextVar("parsing_turn", default=None)
