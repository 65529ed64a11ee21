"""The memory of an ingress's uploads, from their first byte until their requests end. One that has no room waits."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vl_serve.fleet.fairness import has_room


@dataclass(eq=False)
class Upload:
    """One request's share of the room, in bytes."""

    tenant: str
    held: int = 0
    promised: int = 0  # for the part of its body that has not arrived
    files: int = 0  # the part of `held` that is known to be files


class UploadRoom:
    """Bytes count as they arrive while half of the room is free. After that an upload waits for room for all its rest.

    So a length that is declared and never sent keeps nobody out, and unfinished uploads cannot fill the room and wait
    for each other. That needs a `limit` of four times the largest body. `file_bytes` gives the size of all open
    requests' files, downloads included.
    """

    def __init__(self, limit: int, file_bytes: Callable[[], int]) -> None:
        self.limit, self._file_bytes = limit, file_bytes
        self._held: Counter[str] = Counter()  # by tenant, as are the next two
        self._promised: Counter[str] = Counter()
        self._queues: dict[str, dict[Upload, tuple[int, int, asyncio.Event]]] = defaultdict(dict)
        self._uploaded_files = 0

    @contextlib.contextmanager
    def open(self, tenant: str) -> Iterator[Upload]:
        upload = Upload(tenant)
        try:
            yield upload
        finally:
            self.keep_files(upload, 0)

    def waiting(self, tenant: str) -> tuple[int, int]:
        """How many uploads wait: the tenant's, and all."""
        return len(self._queues[tenant]), sum(map(len, self._queues.values()))

    def take(self, upload: Upload, size: int, rest: int) -> bool:
        """Counts the next `size` of at most `rest` bytes, unless they must wait."""
        if size > upload.promised and self._queues[upload.tenant]:
            return False
        if has_turn := size <= upload.promised or self._is_half_free(size) or self._promise(upload, rest):
            self.add(upload, size)
        return has_turn

    async def wait_and_take(self, upload: Upload, size: int, rest: int) -> None:
        """Each tenant's uploads go in order of arrival, and the tenant that holds the least goes first."""
        queue, turn = self._queues[upload.tenant], asyncio.Event()
        queue[upload] = size, rest, turn
        try:
            self._wake_waiters()
            await turn.wait()
        finally:
            queue.pop(upload, None)

    def add(self, upload: Upload, size: int) -> None:
        """Counts bytes whether or not they fit."""
        self._change(upload, size, -min(size, upload.promised))

    def fits(self, tenant: str, size: int) -> bool:
        own = self._held[tenant] + self._promised[tenant]
        return has_room(tenant, own + size, self._used() + self._promised.total() + size, self.limit)

    def finish(self, upload: Upload) -> None:
        """Says that the body has arrived. One of undeclared length was promised more than it took."""
        if upload.promised:
            self._change(upload, 0, -upload.promised)
            self._wake_waiters()

    def keep_files(self, upload: Upload, size: int) -> None:
        """Says that the body is gone, and that its request keeps `size` bytes of files."""
        size = min(size, upload.held)
        self._uploaded_files += size - upload.files
        upload.files = size
        self._change(upload, size - upload.held, -upload.promised)
        self._wake_waiters()

    def _used(self) -> int:
        return self._held.total() + max(self._file_bytes() - self._uploaded_files, 0)

    def _is_half_free(self, size: int) -> bool:
        return self._used() + size <= self.limit // 2

    def _promise(self, upload: Upload, rest: int) -> bool:
        if self._promised.total() + rest > self.limit // 2 or not self.fits(upload.tenant, rest):
            return False
        self._change(upload, 0, rest)
        return True

    def _change(self, upload: Upload, held: int, promised: int) -> None:
        upload.held += held
        upload.promised += promised
        self._held[upload.tenant] += held
        self._promised[upload.tenant] += promised

    def _wake_waiters(self) -> None:
        for tenant in sorted(self._queues, key=self._held.__getitem__):
            while queue := self._queues[tenant]:
                upload, (size, rest, turn) = next(iter(queue.items()))
                if not (self._promise(upload, rest) or self._is_half_free(size)):
                    break
                self.add(upload, size)
                del queue[upload]
                turn.set()
