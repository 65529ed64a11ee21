"""Retrying a download through an outage, with exponential back-off."""

import logging
import random
import time

logger = logging.getLogger(__name__)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 30.0


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


class Backoff:
    """The pauses between the attempts at one download. `retry_s` counts from the first failure in a row."""

    def __init__(self, subject: str, retry_s: float) -> None:
        self._subject, self._retry_s = subject, retry_s
        self.reset()

    def reset(self) -> None:
        """Call it when an attempt has made progress."""
        self._deadline: float | None = None
        self._pause_s = FIRST_PAUSE_S

    def next_pause_s(self, error: BaseException) -> float | None:
        """How long to wait before the next attempt, or None if the time is up."""
        now, first = time.monotonic(), self._deadline is None
        if self._deadline is None:
            self._deadline = now + self._retry_s
        if now >= self._deadline:
            return None
        # With jitter, replicas that failed together do not come back together.
        pause_s = min(self._pause_s * random.uniform(0.5, 1.0), self._deadline - now)
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
        if not first:  # one dropped connection is no news
            cause = str(error).partition("\n")[0] or type(error).__name__
            logger.warning("Could not download %s (%s). Trying again in %.1f s.", self._subject, cause, pause_s)
        return pause_s
