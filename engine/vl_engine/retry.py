"""Tries a call again through an outage, with exponential back-off."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

logger = logging.getLogger(__name__)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 30.0

_Result = TypeVar("_Result")


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


@dataclass(frozen=True)
class Retry:
    """An error that is not transient is raised at once, and a transient one `seconds` after the outage began.

    An attempt that increases `progress` before it fails has met a new outage: the time and the pauses start again.
    """

    action: str  # for the log: "Could not {action}"
    is_transient: Callable[[Exception], bool]
    seconds: float
    longest_pause_s: float = math.inf  # below LONGEST_PAUSE_S, for a call that someone is waiting for
    progress: Callable[[], int] = lambda: 0

    def call(self, attempt: Callable[[], _Result], sleep: Callable[[float], object] = time.sleep) -> _Result:
        backoff = _Backoff(self)
        while True:
            try:
                return attempt()
            except Exception as error:
                sleep(backoff.pause_after(error))

    async def call_async(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        backoff = _Backoff(self)
        while True:
            try:
                return await attempt()
            except Exception as error:
                await asyncio.sleep(backoff.pause_after(error))


class _Backoff:
    def __init__(self, retry: Retry) -> None:
        self._retry, self._pause_s = retry, FIRST_PAUSE_S
        self._deadline: float | None = None
        self._progress = 0

    def pause_after(self, error: Exception) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        if (progress := self._retry.progress()) > self._progress:
            self._progress, self._deadline, self._pause_s = progress, None, FIRST_PAUSE_S
        now, first = time.monotonic(), self._deadline is None
        if self._deadline is None:
            self._deadline = now + self._retry.seconds
        if now >= self._deadline or not self._retry.is_transient(error):
            raise error
        # With jitter, replicas that failed together do not come back together.
        pause_s = min(self._pause_s * random.uniform(0.5, 1.0), self._deadline - now)
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S, self._retry.longest_pause_s)
        if not first:  # one dropped connection is no news
            cause = str(error).partition("\n")[0] or type(error).__name__
            logger.warning("Could not %s (%s). Trying again in %.1f s.", self._retry.action, cause, pause_s)
        return pause_s
