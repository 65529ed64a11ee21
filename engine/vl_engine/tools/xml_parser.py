"""Reads calls in the XML form of Qwen3.5, and writes their arguments as JSON.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

A string stands bare, with nothing escaped, so only the tool's schema tells "1" from 1.
"""

import json
import re
from contextlib import suppress

from vl_engine.protocol.fields import as_json
from vl_engine.structured.schema import ExpansionBudget, ExpansionError
from vl_engine.structured.variants import SchemaReader, Variant
from vl_engine.tools.json_repair import repair_json
from vl_engine.tools.parser import CLOSE, ToolCallParser
from vl_engine.tools.toolset import ToolSet

FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them

_NAME = re.compile(r"([^<>\n]{0,256})(>?)")
_NEXT = rf"\s{{0,16}}(?={PARAMETER}|{FUNCTION_END}|{CLOSE})"
# A closing tag belongs to the value unless the call goes on after it. Models sometimes leave it out.
_VALUE_END = re.compile(
    rf"\n{PARAMETER_END}{_NEXT}|{PARAMETER_END}\n{_NEXT}|\n(?={PARAMETER}|{FUNCTION_END}\s{{0,16}}{CLOSE})"
)
_INLINE_VALUE_END = re.compile(rf"{_VALUE_END.pattern}|{PARAMETER_END}{_NEXT}")  # for one on its opening tag's line
_LAST_VALUE_END = re.compile(rf"\n?{PARAMETER_END}\s*(?:</?\w*)?\Z|\n{FUNCTION_END}\s*\Z")
_UNSETTLED = re.compile(r"\n?<|\n\Z")
_LONGEST_END = 48  # characters, with what follows it
_LONGEST_CONSTANT = len("false")
_ANY_VALUE = [Variant([])]


class XmlParser(ToolCallParser):
    """A value that can only be free text is streamed, and any other is sent once it has ended."""

    def __init__(self, tools: ToolSet) -> None:
        super().__init__(tools)
        self._budget = ExpansionBudget()  # for reading the schemas
        self._schemas: dict[tuple[str, str], list[Variant]] = {}  # by function and parameter
        self._function, self._separator = "", ""
        self._variants = _ANY_VALUE  # of the value being read
        self._value_end = _VALUE_END
        self._value: list[str] | None = []  # what has been read of it; None once that is being streamed

    def _in_block(self) -> bool:
        name = self._name_in(FUNCTION)
        if name is None:
            return False
        if self._is_offered(name[0]):
            self._function, self._separator, self._text, self._state = name[0], "", name[1], self._in_function
            self._begin(self._function, "{")
        else:
            self._content(self._opening)
            self._state = self._in_content
        return True

    def _in_function(self) -> bool:
        """Between parameters. Anything else than one ends the call."""
        name = self._name_in(PARAMETER)
        if name is None:
            return False
        if name[0]:
            self._delta(None, f"{self._separator}{_quoted(name[0])}: ")
            self._variants, self._separator, self._value = self._variants_of(name[0]), ", ", []
            self._text, self._state = name[1], self._before_value
        else:
            self._delta(None, "}")
            self._state = self._in_tail
        return True

    def _before_value(self) -> bool:
        if not self._text:
            return False
        self._value_end = _VALUE_END if self._text[0] == "\n" else _INLINE_VALUE_END
        self._text, self._state = self._text.removeprefix("\n"), self._in_value
        return True

    def _in_value(self) -> bool:
        if end := self._value_end.search(self._text):
            self._end_value(end)
            return True
        unsettled = _UNSETTLED.search(self._text, max(len(self._text) - _LONGEST_END, 0))
        settled = unsettled.start() if unsettled else len(self._text)
        self._add_to_value(self._text[:settled])
        self._text = self._text[settled:]
        return False

    def _in_tail(self) -> bool:
        """After a call: its closing tags, or another call in the same block."""
        self._text = self._text.lstrip()
        if self._text.startswith(FUNCTION_END):
            self._text = self._text.removeprefix(FUNCTION_END)
        elif self._text.startswith(FUNCTION):
            self._opening, self._state = "", self._in_block
        elif self._text.startswith(CLOSE) or not any(t.startswith(self._text) for t in (FUNCTION_END, FUNCTION, CLOSE)):
            self._text, self._state = self._text.removeprefix(CLOSE), self._in_content
        else:
            return False
        return True

    def _end_block(self, cut_short: bool) -> None:
        """Arguments that may lack something are left open, so that no client takes them for whole."""
        if self._state == self._in_value and (end := _LAST_VALUE_END.search(self._text)):
            self._end_value(end)
        if self._state == self._in_value:
            self._add_to_value(self._text, as_text=True)
        elif self._state == self._in_function and (not cut_short or self._text.lstrip().startswith("</")):
            self._delta(None, "}")
        elif self._state == self._in_block:
            self._content(self._opening + self._text)

    def _name_in(self, tag: str) -> tuple[str, str] | None:
        """The name in the tag that comes next, and the text after it. Empty if none does; None if it is too soon."""
        text = self._text.lstrip()
        if not text.startswith(tag):
            return None if tag.startswith(text) else ("", text)
        name = _NAME.match(text, len(tag))
        if name and name[2]:
            return name[1].strip(), text[name.end() :]
        return None if name and name.end() == len(text) else ("", text)

    def _variants_of(self, key: str) -> list[Variant]:
        if (self._function, key) not in self._schemas:
            variants, schema = [], self._functions[self._function].get("parameters") or {}
            reader = SchemaReader(schema, self._budget)
            with suppress(ExpansionError, RecursionError):  # only a schema that is enforced has been checked
                objects = reader.variants(schema)
                listing = [each for each in objects if key in each.names] or objects
                variants = [variant for each in listing for variant in reader.variants(each.property(key))]
            self._schemas[self._function, key] = variants or _ANY_VALUE
        return self._schemas[self._function, key]

    def _add_to_value(self, text: str, as_text: bool = False) -> None:
        if self._value is not None:
            self._value += filter(None, [text])
            if not (as_text or self._is_text(self._value)):
                return
            text, self._value = "".join(self._value), None
            self._delta(None, '"')
        self._delta(None, _quoted(text)[1:-1])

    def _is_text(self, pieces: list[str]) -> bool:
        """Whether a value that begins so can only be this very string."""
        if any(variant.values is not None for variant in self._variants):  # it may be one of those, in quotes or spaces
            return False
        others = {kind for variant in self._variants for kind in variant.types} ^ {"string"}
        return not others or (others <= {"null", "boolean"} and sum(map(len, pieces)) > _LONGEST_CONSTANT)

    def _end_value(self, end: re.Match[str]) -> None:
        text, self._text, self._state = self._text[: end.start()], self._text[end.end() :], self._in_function
        if self._value is None:
            self._delta(None, _quoted(text)[1:])
        else:
            self._delta(None, _typed("".join(self._value) + text, self._variants))


def _typed(text: str, variants: list[Variant]) -> str:
    """A value's JSON. It is a string unless it reads as another type that its schema allows."""
    may_be_text = any(variant.admits(text) for variant in variants)
    if may_be_text and (text != text.strip() or any(text in (variant.values or ()) for variant in variants)):
        return _quoted(text)
    written = CONSTANTS.get(text.strip(), text.strip())
    if not may_be_text and written.startswith(("{", "[")):
        written = repair_json('{"":' + written + "}")[4:-1]
    try:
        value = json.loads(written)
        as_json(value, "arguments")
    except (ValueError, RecursionError):
        return _quoted(text)
    if any(variant.admits(value) for variant in variants):
        return _quoted(text) if may_be_text and isinstance(value, str) else written
    return _quoted(text) if any("string" in variant.types for variant in variants) else written


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
