"""Reads calls in the JSON form of Qwen2.5 and Qwen3, which vLLM calls hermes."""

import json
import re
from typing import Any

from vl_engine.tools.json_repair import JsonRepairer, repair_json
from vl_engine.tools.parser import CLOSE, ToolCallParser
from vl_engine.tools.toolset import ToolSet

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.){0,256}+")\s*,\s*"arguments"\s*:\s*(?=\{)')
_BEFORE_OBJECT = re.compile(r"\s*+(?:\[\s*+|```(?:json)?\s*+)?(?=\{)")  # a list of calls, or a code fence
_TAG = re.compile("</?tool_call>")  # either ends a block
_CALL_END = "}],` \t\r\n"  # the characters that may lie between a call's arguments and that
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "id", "type")
_CALL_FIELDS = re.compile(r'(?:"(?:id|type)"\s*+:\s*+"[^"]*+"[\s,}]*+)*+')  # after the arguments


class HermesParser(ToolCallParser):
    def __init__(self, tools: ToolSet) -> None:
        super().__init__(tools)
        self._repairer = JsonRepairer()  # of the object being read, or of its arguments
        self._object: list[str] = []  # its repaired text, until it is known to be a call
        self._read = 0  # how much of `_text` that stands for
        self._strings_hold_tags = True  # until that has been assumed in vain: each time costs a second reading

    def _end_block(self, cut_short: bool) -> None:
        while self._state == self._in_object:
            self._give_up_object()
            self._run()
        if self._state == self._in_arguments:
            self._delta(None, self._repairer.rest)
        elif self._state == self._in_block:
            self._content(self._opening + self._text)
        elif self._state == self._in_tail and not CLOSE.startswith(words := self._after_end_of_call()):
            self._content_after_call(words)  # models sometimes go on without the closing tag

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


def _block_end(tag: re.Match[str]) -> int:
    return tag.end() if tag[0] == CLOSE else tag.start()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
