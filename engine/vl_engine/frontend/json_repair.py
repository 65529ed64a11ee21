"""Reads one JSON object as a model streams it, and corrects the mistakes whose meaning is plain.

Those are raw control characters and stray backslashes in a string, Python's quotes and constants, a trailing comma,
and brackets left open at a tag. Valid JSON passes unchanged.
"""

import json
import re

_CLOSING = {"{": "}", "[": "]"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# `unsettled` is the end of the text so far, if its meaning depends on what follows.
_OUTSIDE = re.compile(r"""(?P<unsettled>(?:,\s*+|\w++)\Z)|(?P<comma>,(?=\s*+[}\]]))|\w++|\s++|.""", re.DOTALL)
_INSIDE = re.compile(
    r"""(?P<unsettled>\\(?:u[0-9a-fA-F]{0,3})?\Z)
    | (?P<valid>[^"'\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})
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

    def push(self, text: str) -> str:
        text, position, pieces = self.rest + text, 0, []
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
            elif token.lastgroup != "comma":
                pieces.append(self._inside(token[0]) if self._quote else self._outside(token[0]))
        self.rest = text[position:]
        return "".join(pieces)

    def _inside(self, token: str) -> str:
        if token == self._quote:
            self._quote = ""
            return '"'
        return json.dumps(token[-1])[1:-1]

    def _outside(self, token: str) -> str:
        if token in ("'", '"'):
            self._quote = token
            return '"'
        if token in _CLOSING:
            self._open.append(token)
        elif token == "]" and self._open[-1] == "[":
            self._open.pop()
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
