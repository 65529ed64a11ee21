"""Counts the bytes of a prompt's files as they are read: against max_media_bytes, and for whoever bounds them all."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from vl_engine.errors import PromptTooLargeError

_hold: ContextVar[Callable[[int], None]] = ContextVar("hold", default=lambda size: None)


@contextlib.contextmanager
def reporting_reads(hold: Callable[[int], None]) -> Iterator[None]:
    """The prompts that are built in the block call `hold` with the size of each piece of a file, before they keep it.

    It is called on any thread, and never after the block. What it raises ends the prompt's downloads, and is passed on.
    """
    lock, is_open = threading.Lock(), True

    def hold_while_open(size: int) -> None:
        with lock:
            if is_open:  # a thread may outlive the request that it reads for
                hold(size)

    token = _hold.set(hold_while_open)
    try:
        yield
    finally:
        _hold.reset(token)
        with lock:
            is_open = False


class ByteBudget:
    """The bytes that a prompt may still read. It is shared by the prompt's downloads and worker threads."""

    def __init__(self, limit: int) -> None:
        self._limit, self._hold = limit, _hold.get()
        self.spent = 0
        self._lock = threading.Lock()

    def check(self, size: int, param: str) -> None:
        if self.spent + size > self._limit:
            raise PromptTooLargeError(
                f"With {param}, the prompt's media exceed {self._limit} bytes (max_media_bytes). "
                "Send fewer or smaller files.",
                param,
            )

    def spend(self, size: int, param: str) -> None:
        with self._lock:
            self.check(size, param)
            self._hold(size)
            self.spent += size
