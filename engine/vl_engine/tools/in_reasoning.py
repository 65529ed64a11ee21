"""Finds the calls that a thinking model makes at the end of its reasoning, in place of an answer."""

import re

from vl_engine.tools.parser import CLOSE, OPEN

_SPACE = re.compile(r"\s*")


class TrailingCalls:
    """Holds a run of blocks back from the reasoning until words follow it, which shows that it was only a thought."""

    def __init__(self) -> None:
        self._held = ""
        self._closed = 0  # how much of that is whole blocks

    def push(self, reasoning: str) -> str:
        """The text that is reasoning for certain."""
        text, released = self._held + reasoning, 0
        while True:
            start = _after_space(text, self._closed)
            if OPEN.startswith(text[start : start + len(OPEN)]):
                body = _after_space(text, start + len(OPEN))
                if text[body : body + 1] in ("", "<", "{"):
                    if (end := text.find(CLOSE, start)) < 0:
                        break
                    self._closed = end + len(CLOSE)
                    continue
            end = text.find("<", start + 1)
            released = self._closed = start + len(text[start : end if end >= 0 else None].rstrip())
        self._held, self._closed = text[released:], self._closed - released
        return text[:released]

    def take(self) -> str:
        """What is held, which may be calls."""
        held, self._held, self._closed = self._held, "", 0
        return held


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
