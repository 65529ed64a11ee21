"""Reads one JSON object as a model streams it, and corrects the mistakes whose meaning is plain.

Those are raw control characters, stray quotes and backslashes in a string, Python's quotes and constants, comments, a
trailing comma, and strings and brackets left open. Valid JSON passes unchanged.
"""

import json
import re

_CLOSING = {"{": "}", "[": "]"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# `unsettled` is the end of the text so far, if its meaning depends on what follows.
_OUTSIDE = re.compile(
    r"""(?P<unsettled>(?:,\s*+|\w++|/|//[^\n<]*+)\Z)
    | (?P<dropped>,(?=\s*+[}\]])|//[^\n<]*+(?=\n))
    | \w++ | \s++ | .""",
    re.VERBOSE | re.DOTALL,
)
_INSIDE = re.compile(
    r"""(?P<unsettled>(?:\\(?:u[0-9a-fA-F]{0,3})?|["']\s*+|\}++(?:\n[</\w]{0,11})?)\Z)
    | (?P<unclosed>\}++\n(?=</tool_call>))
    | (?P<valid>[^"'}\\\x00-\x1f]++|\}++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})
    | (?P<closing>["'](?=\s*+[,:}\]]|\s++[</]))
    | \\'
    | .""",
    re.VERBOSE | re.DOTALL,
)


class JsonRepairer:
    """Its input begins with the opening brace. However that is cut into pieces, the output is the same."""

    def __init__(self) -> None:
        self.ended = False  # the object has, or a tag has begun outside its strings
        self.rest = ""  # of the input, which is not in the output: held back or, once `ended`, after the object
        self._open: list[str] = []  # the brackets
        self._quote = ""  # that began the current string
        self._last = ""  # the latest token outside strings that is not whitespace

    def push(self, text: str) -> str:
        text, position, pieces = self.rest + text, 0, list[str]()
        while not self.ended and (token := (_INSIDE if self._quote else _OUTSIDE).match(text, position)):
            if token.lastgroup == "unsettled":
                break
            if not self._quote and token[0] == "<":
                pieces += (_CLOSING[bracket] for bracket in reversed(self._open))
                self.ended = True
                break
            position = token.end()
            if token.lastgroup == "valid":
                pieces.append(token[0])
            elif token.lastgroup != "dropped":
                pieces.append(self._inside(token) if self._quote else self._outside(token[0]))
        self.rest = text[position:]
        return "".join(pieces)

    def _inside(self, token: re.Match[str]) -> str:
        if token.lastgroup == "unclosed" or (token.lastgroup == "closing" and token[0] == self._quote):
            self._quote = ""
            return '"'
        return json.dumps(token[0][-1])[1:-1]

    def _outside(self, token: str) -> str:
        last, self._last = self._last, token.strip() or self._last
        if token in ("'", '"') and last in ("{", "[", ",", ":"):
            self._quote = token
            return '"'
        if token in _CLOSING:
            self._open.append(token)
        elif token == "]" and "[" in self._open:
            while self._open.pop() == "{":
                token = "}" + token
        elif token == "}":
            while self._open.pop() == "[":
                token = "]" + token
            self.ended = not self._open
        return _CONSTANTS.get(token, token)


def repair_json(text: str) -> str:
    """For a whole text. One that is not an object is left as it is."""
    if not text.lstrip().startswith("{"):
        return text
    repairer = JsonRepairer()
    return repairer.push(text) + repairer.rest
