"""Translates GBNF, the grammars of llama.cpp and xgrammar, into llguidance's dialect of Lark.

llguidance's lexer is greedy, so `root ::= word "s"` would never get past its word. Every rule that leads to no
recursion therefore becomes part of one regular expression, which has no such flaw. llguidance's own converter stops
short of the root, and refuses a rule that goes on in the next line.
"""

import json
import re
from collections.abc import Iterator

_START = re.compile(r"\ufeff?(?:\s|#.*+)*+[\w-]++\s*+::=")
_TOKEN = re.compile(
    r"""(?P<space>[\s\ufeff]++|\#[^\r\n]*+)
    | (?P<head>[\w-]++)\s*+::=
    | (?P<name>[\w-]++)
    | "(?P<string>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<repeat>[*+?]|\{\s*+\d*+\s*+(?:,\s*+\d*+\s*+)?\})
    | (?P<mark>[.()|])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = dict(zip("nrtabfv0e", "\n\r\t\a\b\f\v\0\x1b", strict=True))

_Token = tuple[str, str]  # its kind and its text


def is_gbnf(grammar: str) -> bool:
    return bool(_START.match(grammar))


def gbnf_as_lark(grammar: str) -> str:
    """Raises ValueError with the reason."""
    rules = _rules(grammar)
    uses = {name: {text for kind, text in body if kind == "name"} for name, body in rules.items()}
    if undefined := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule {min(undefined)!r}.")
    regular = _without_recursion(uses)
    names = {name: f"{'R' if name in regular else 'r'}{number}" for number, name in enumerate(rules)}
    lines = (f"{names[name]}: {' '.join(_expression(body, names))}" for name, body in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(grammar: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    position = 0
    while position < len(grammar):
        if not (token := _TOKEN.match(grammar, position)):
            line = grammar.count("\n", 0, position) + 1
            raise ValueError(f"line {line} is not GBNF from {grammar[position : position + 20]!r} on.")
        kind, position = str(token.lastgroup), token.end()
        if kind == "head":
            if token[kind] in rules:
                raise ValueError(f"it has two rules {token[kind]!r}.")
            body = rules[token[kind]] = []
        elif kind != "space":
            body.append((kind, token[kind]))
    for name, body in rules.items():
        if body.count(("mark", "(")) != body.count(("mark", ")")):
            raise ValueError(f"the parentheses in the rule {name!r} do not match.")
    return rules


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    users: dict[str, list[str]] = {name: [] for name in uses}
    for name, used in uses.items():
        for each in used:
            users[each].append(name)
    unsettled = {name: len(used) for name, used in uses.items()}
    found = [name for name, count in unsettled.items() if not count]
    for name in found:  # the list grows meanwhile
        for user in users[name]:
            unsettled[user] -= 1
            if not unsettled[user]:
                found.append(user)
    return set(found)


def _expression(body: list[_Token], names: dict[str, str]) -> Iterator[str]:
    previous = "("
    for kind, text in [*body, ("end", "")]:
        if previous in ("(", "|") and (kind == "end" or (kind == "mark" and text in "|)")):
            yield '""'  # an empty alternative
        previous = text if kind == "mark" else kind
        if kind == "name":
            yield names[text]
        elif kind == "string":
            characters = "".join(map(_character, _CHARACTER.findall(text)))
            yield json.dumps(characters, ensure_ascii=False).replace("\x7f", "\\u007f")
        elif kind == "set":
            yield _character_set(text)
        elif kind == "repeat":
            yield "".join(text.split()).replace("{,", "{0,")
        else:
            yield "/(?s:.)/" if text == "." else text


def _character_set(text: str) -> str:
    negation = "^" if text.startswith("^") else ""
    written, pieces = _CHARACTER.findall(text.removeprefix("^"))[::-1], []
    while written:
        piece = rf"\x{{{ord(_character(written.pop())):x}}}"
        if len(written) > 1 and written[-1] == "-":
            written.pop()
            piece += rf"-\x{{{ord(_character(written.pop())):x}}}"
        pieces.append(piece)
    return f"/[{negation}{''.join(pieces)}]/"


def _character(written: str) -> str:
    if len(written) == 1:
        return written
    if len(written) > 2 and (code := int(written[2:], 16)) < 0x110000 and not 0xD800 <= code < 0xE000:
        return chr(code)
    if len(written) == 2 and (written[1] in _ESCAPES or not written[1].isalnum()):
        return _ESCAPES.get(written[1], written[1])
    raise ValueError(f"GBNF has no escape {written}.")
