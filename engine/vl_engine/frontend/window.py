"""Runs any number of requests, a bounded number at a time."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, Self

from vl_engine.config.settings import EngineSettings

BYTES_AT_ONCE = 512 * 2**20  # of the media of an engine's requests that run or wait for a batch slot


class Window:
    """The open requests, bounded in number and in the bytes that they hold.

    On an event loop, use `start` inside `async with`: leaving waits for the open requests, and the first that raises
    cancels the rest. A caller that blocks does its own waiting, and uses `add`, `remove` and `is_full`.
    """

    def __init__(self, size: int, most_bytes: float = math.inf) -> None:
        self._size, self._free_bytes = size, most_bytes
        self.open: dict[Any, int] = {}  # the bytes of each future
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    @classmethod
    def for_engine(cls, settings: EngineSettings, most_bytes: int = BYTES_AT_ONCE) -> Self:
        """Enough to keep an engine full: half of the requests wait, ready to take a freed batch slot."""
        return cls(2 * settings.max_num_seqs, most_bytes)

    @property
    def is_full(self) -> bool:
        return len(self.open) >= self._size or self._free_bytes <= 0

    def add(self, future: Any, size: int = 0) -> None:
        self.open[future] = size
        self._free_bytes -= size

    def remove(self, future: Any) -> None:
        self._free_bytes += self.open.pop(future)

    def cancel(self) -> None:
        for future in self.open:
            future.cancel()

    async def start(self, request: Coroutine[Any, Any, None], size: int = 0) -> None:
        """Returns once there is room for another. `size` is the bytes that the request holds."""
        self.add(task := asyncio.create_task(request), size)
        task.add_done_callback(self._ended.put_nowait)
        while self.is_full or not self._ended.empty():
            await self._wait_for_one()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            while self.open and not error:
                await self._wait_for_one()
        finally:
            self.cancel()
            await asyncio.gather(*self.open, return_exceptions=True)

    async def _wait_for_one(self) -> None:
        self.remove(task := await self._ended.get())
        task.result()
