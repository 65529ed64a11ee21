"""The output that a request's consumer has not read yet."""

import asyncio

from vl_engine.protocol.request import Update


class UnreadUpdates:
    """Holds one merged update for each choice, so a slow reader costs no more than its text. For one event loop."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._updates: dict[int, Update] = {}  # by choice
        self._changed = asyncio.Event()

    def add(self, item: Update | Exception) -> None:
        """Only the first failure counts."""
        if isinstance(item, Exception):
            self.failure = self.failure or item
        elif (earlier := self._updates.setdefault(item.index, item)) is not item:
            earlier.extend(item)
        self._changed.set()

    def take(self) -> list[Update]:
        updates, self._updates = self._updates, {}
        return list(updates.values())

    async def read(self) -> list[Update]:
        """Waits for output and returns all of it. A failure is raised once the output before it has been read."""
        while not self._updates:
            if self.failure:
                raise self.failure
            self._changed.clear()
            await self._changed.wait()
        return self.take()
