"""Separates Qwen's `<tool_call>` blocks from the rest of an answer, as it streams."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from vl_engine.frontend.events import ToolCallDelta
from vl_engine.frontend.json_repair import JsonRepairer, repair_json
from vl_engine.inputs.prompts.conversation import ToolSet

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.){0,256}+")\s*,\s*"arguments"\s*:\s*(?=\{)')
_BEFORE_OBJECT = re.compile(r"\s*+(?:\[\s*+|```(?:json)?\s*+)?(?=\{)")  # a list of calls, or a code fence
_TAG = re.compile("</?tool_call>")  # either ends a block
_CALL_END = "}],` \t\r\n"  # the characters that may lie between a call's arguments and that
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "id", "type")
_CALL_FIELDS = re.compile(r'(?:"(?:id|type)"\s*+:\s*+"[^"]*+"[\s,}]*+)*+')  # after the arguments


Segment = str | ToolCallDelta  # a string is content


class ToolCallParser:
    """An incremental parser. However the text is cut into pieces, it gives the same content and calls.

    A block that is not a call of an offered tool stays in the content. Whitespace next to a call is dropped.
    """

    def __init__(self, tools: ToolSet) -> None:
        self.calls = 0
        self._names = {tool["function"]["name"] for tool in tools.definitions}
        self._single = not tools.parallel
        self._state: Callable[[], bool] = self._in_content  # consumes some text, and says whether to go on
        self._text = ""  # not consumed yet
        self._space = ""  # held back, in case a call follows it
        self._after_call = False
        self._muted = False  # in a call after the first, where only one is allowed
        self._opening = ""  # what came before the object being read, which is content if that is no call
        self._repairer = JsonRepairer()  # of that object, or of its arguments
        self._object: list[str] = []  # its repaired text, until it is known to be a call
        self._read = 0  # how much of `_text` that stands for
        self._strings_hold_tags = True  # until that has been assumed in vain: each time costs a second reading
        self._segments: list[Segment] = []

    def push(self, text: str) -> list[Segment]:
        self._text += text
        while self._state():
            pass
        segments, self._segments = self._segments, []
        return segments

    def flush(self) -> list[Segment]:
        if self._state == self._in_object:
            self._give_up_object()
            return self.push("") + self.flush()
        if self._state == self._in_arguments:
            self._delta(None, self._repairer.rest)
        elif self._state == self._in_block:
            self._content(self._opening + self._text)
        elif self._state == self._in_content:
            self._content(self._text)
        elif not _CLOSE.startswith(words := self._after_end_of_call()):
            self._content_after_call(words)  # models sometimes go on without the closing tag
        if self._space:
            self._segments.append(self._space)
        self._text = self._space = ""
        return self.push("")

    def _in_content(self) -> bool:
        before, found, self._text = self._text.partition(_OPEN)
        if found:
            self._opening, self._state = _OPEN, self._in_block
        elif (start := before.rfind("<")) >= 0 and _OPEN.startswith(before[start:]):
            before, self._text = before[:start], before[start:]
        self._content(before)
        return bool(found)

    def _in_block(self) -> bool:
        """Up to the block's first object. If it does not begin with one, it is content up to the next tag."""
        if before := _BEFORE_OBJECT.match(self._text):
            self._opening, self._text = self._opening + before[0], self._text[before.end() :]
            self._repairer, self._object, self._read, self._state = JsonRepairer(), [], 0, self._in_object
            return True
        if tag := _TAG.search(self._text):
            self._content(self._opening + self._text[: _block_end(tag)])
            self._text, self._state = self._text[_block_end(tag) :], self._in_content
        return bool(tag)

    def _in_object(self) -> bool:
        """Until its arguments can be streamed or, its keys being in another order, say, until it ends."""
        head = _HEAD.match(self._text)
        if head and self._is_offered(name := _parsed(head[1])):
            self._begin(name, "")
            self._text, self._repairer, self._state = self._text[head.end() :], JsonRepairer(), self._in_arguments
            return True
        tag = None if self._strings_hold_tags else _TAG.search(self._text)
        end = tag.start() + 1 if tag else len(self._text)
        self._object.append(self._repairer.push(self._text[self._read : end]))
        self._read = end
        if self._repairer.ended and self._begin_whole(_parsed("".join(self._object))):
            self._text, self._state = self._text[end - len(self._repairer.rest) :], self._in_tail
        elif self._repairer.ended or tag:
            self._give_up_object()
        return self._state != self._in_object

    def _give_up_object(self) -> None:
        """It is no call. A tag in it may have ended its block after all, so the text is read again, as content."""
        if _TAG.search(self._text, 0, self._read - len(self._repairer.rest)):
            self._strings_hold_tags = False
        self._content(self._opening)
        self._state = self._in_content

    def _in_arguments(self) -> bool:
        """Streams up to the brace that closes the arguments, or to a tag outside their strings."""
        self._delta(None, self._repairer.push(self._text))
        self._text = ""
        if self._repairer.ended:
            self._text, self._state = self._repairer.rest, self._in_tail
        return self._repairer.ended

    def _in_tail(self) -> bool:
        """After a call: the end of its block, or another call in it."""
        if (words := self._after_end_of_call()).startswith("{"):
            self._opening, self._text, self._state = "", words, self._in_block
        elif tag := _TAG.search(words):
            self._content_after_call(words[: tag.start()].rstrip())
            self._text, self._state = words[_block_end(tag) :], self._in_content
        return self._state != self._in_tail

    def _content_after_call(self, words: str) -> None:
        """Whatever else follows a call in its block is content."""
        self._content(_CALL_FIELDS.sub("", words, count=1))

    def _after_end_of_call(self) -> str:
        return self._text.lstrip(_CALL_END)

    def _begin_whole(self, call: Any) -> bool:
        """Returns whether it is a call."""
        if isinstance(call, dict) and isinstance(call.get("function"), dict):  # in OpenAI's form
            call = call["function"]
        if not (isinstance(call, dict) and self._is_offered(call.get("name"))):
            return False
        arguments: Any = {key: value for key, value in call.items() if key not in _CALL_KEYS}
        if len(arguments) == 1 and (key := next(iter(arguments))) in _ARGUMENT_KEYS:
            arguments = arguments[key] or {}
        elif "arguments" in arguments or "parameters" in arguments:  # beside keys that may or may not belong to them
            return False
        if isinstance(arguments, str) and not arguments.lstrip().startswith("{") and key in ("args", "input"):
            arguments = {key: arguments}
        text = repair_json(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._begin(call["name"], text.encode(errors="backslashreplace").decode())
        return True

    def _is_offered(self, name: Any) -> bool:
        return isinstance(name, str) and name in self._names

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


def _block_end(tag: re.Match[str]) -> int:
    return tag.end() if tag[0] == _CLOSE else tag.start()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
