"""What the parsers of all formats share: they part `<tool_call>` blocks from the rest of an answer as it streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from vl_engine.tools.toolset import ToolSet

OPEN, CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of a tool call."""

    index: int  # among the choice's calls
    name: str | None  # on a call's first delta only
    arguments: str  # JSON, whatever the model wrote


Segment = str | ToolCallDelta  # a string is content


class ToolCallParser(ABC):
    """An incremental parser. However the text is cut into pieces, it gives the same content and calls.

    A block that is not a call of an offered tool stays in the content. Whitespace next to a call is dropped.
    """

    def __init__(self, tools: ToolSet) -> None:
        self.calls = 0
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools.definitions}
        self._single = not tools.parallel
        self._state: Callable[[], bool] = self._in_content  # consumes some text, and says whether to go on
        self._text = ""  # not consumed yet
        self._opening = ""  # of the block being read; it is content if that is no call
        self._space = ""  # held back, in case a call follows it
        self._after_call = False
        self._muted = False  # in a call after the first, where only one is allowed
        self._segments: list[Segment] = []

    def push(self, text: str) -> list[Segment]:
        self._text += text
        self._run()
        segments, self._segments = self._segments, []
        return segments

    def flush(self, cut_short: bool = False) -> list[Segment]:
        """What was held back, once the answer has ended. `cut_short`: the model did not end it."""
        self._end_block(cut_short)
        if self._state == self._in_content:
            self._content(self._text)
        if self._space:
            self._segments.append(self._space)
        segments, self._segments, self._text, self._space = self._segments, [], "", ""
        return segments

    @abstractmethod
    def _in_block(self) -> bool:
        """The state after an opening tag."""

    @abstractmethod
    def _end_block(self, cut_short: bool) -> None:
        """The answer has ended, perhaps within a block."""

    def _run(self) -> None:
        while self._state():
            pass

    def _in_content(self) -> bool:
        before, found, self._text = self._text.partition(OPEN)
        if found:
            self._opening, self._state = OPEN, self._in_block
        elif (start := before.rfind("<")) >= 0 and OPEN.startswith(before[start:]):
            before, self._text = before[:start], before[start:]
        self._content(before)
        return bool(found)

    def _is_offered(self, name: Any) -> bool:
        return isinstance(name, str) and name in self._functions

    def _begin(self, name: str, arguments: str) -> None:
        self._space, self._after_call = "", True
        self._muted = self._single and self.calls > 0
        self.calls += not self._muted
        self._delta(name, arguments)

    def _delta(self, name: str | None, arguments: str) -> None:
        if (name or arguments) and not self._muted:
            self._segments.append(ToolCallDelta(self.calls - 1, name, arguments))

    def _content(self, text: str) -> None:
        text = self._space + (text.lstrip() if self._after_call else text)
        words = text.rstrip()
        self._space = text[len(words) :]
        if words:
            self._after_call = False
            self._segments.append(words)


def merge_deltas(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """Joins consecutive deltas, leaving one for each call."""
    calls = (list(run) for _, run in groupby(deltas, key=lambda delta: delta.index))
    return [ToolCallDelta(run[0].index, run[0].name, "".join(delta.arguments for delta in run)) for run in calls]
