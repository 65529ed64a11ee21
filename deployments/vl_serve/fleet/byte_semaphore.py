"""A semaphore that counts bytes, and that tenants share."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from vl_serve.fleet.fairness import has_room


class ByteSemaphore:
    """Each tenant's holders go in order of arrival, and the tenant that holds the least goes first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held: Counter[str] = Counter()  # by tenant
        self._queues: dict[str, dict[asyncio.Event, int]] = defaultdict(dict)  # by tenant: each turn, with its size

    @contextlib.asynccontextmanager
    async def hold(self, tenant: str, size: int) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._queues[tenant][turn] = size
        self._wake_waiters()
        try:
            await turn.wait()
            yield
        finally:
            if turn.is_set():
                self._held[tenant] -= size
            else:
                del self._queues[tenant][turn]
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        for tenant in sorted(self._queues, key=self._held.__getitem__):
            while queue := self._queues[tenant]:
                turn, size = next(iter(queue.items()))
                total = self._held.total()
                if total and not has_room(tenant, self._held[tenant] + size, total + size, self.limit):
                    break
                self._held[tenant] += queue.pop(turn)
                turn.set()
