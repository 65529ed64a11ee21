"""The requests that a server has open, so that one that is stopping can end them with an error."""

import asyncio
import contextlib
from collections.abc import Iterator

from vl_serve.api.errors import ApiError


class OpenRequests:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._ended = False

    def __len__(self) -> int:
        return len(self._tasks)

    @contextlib.contextmanager
    def track(self) -> Iterator[None]:
        """The block raises a 503 if `end_all` is called before it has ended."""
        task = asyncio.current_task()
        assert task is not None
        if self._ended:
            raise _shutting_down()
        self._tasks.add(task)
        try:
            yield
        except asyncio.CancelledError:
            if self._ended and not task.uncancel():
                raise _shutting_down() from None
            raise
        finally:
            self._tasks.discard(task)

    def end_all(self) -> None:
        if not self._ended:
            self._ended = True
            for task in self._tasks:
                task.cancel()


def _shutting_down() -> ApiError:
    return ApiError(503, "The server shut down before this request was finished.", code="shutting_down")
