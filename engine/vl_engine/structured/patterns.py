"""A string schema's `pattern` and `format`, as regexes that llguidance takes."""

import re

from vl_engine.structured.lookahead import without_lookaheads
from vl_engine.structured.schema import ExpansionBudget

ANY_TEXT = "(?s:.*)"

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = frozenset({"(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"})
_ESCAPE = re.compile(r"\\.|\[", re.DOTALL)
_RESPELLED = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\A": "^", r"\Z": "$", r"\z": "$"}
_IN_CLASS = {r"\d": "0-9", r"\D": "[^0-9]", "[": r"\["}

_HEX = "[0-9a-fA-F]"
_DATE = (
    "(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX = "[a-zA-Z0-9!#$%'*+/=?^_`{|}~&-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_URI_TEXT = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_URI_REFERENCE = f"{_URI_TEXT}(?:#{_URI_TEXT})?"


def _groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))])

# llguidance knows these in JSON. The regexes are for strings that stand bare, as in a tool call in XML.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:[0-9]+W|{_HOURS}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_HOURS})?)",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_MAILBOX}(?:\.{_MAILBOX})*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_REFERENCE}",
}
OTHER_FORMATS = {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **dict.fromkeys(("url", "iri"), STANDARD_FORMATS["uri"]),
    **dict.fromkeys(("base64", "byte"), "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"),
    "guid": STANDARD_FORMATS["uuid"],
    "idn-email": STANDARD_FORMATS["email"],
    "idn-hostname": STANDARD_FORMATS["hostname"],
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "json-pointer": "(?:/(?:[^/~]|~[01])*)*",
}


def supported_regex(pattern: str, budget: ExpansionBudget) -> str:
    """The same pattern with ASCII's digits alone and without lookaheads, or ValueError. It may match a part."""
    tokens = _TOKEN.findall(pattern)
    if "]" not in tokens:  # JavaScript's class of all characters, unless it begins Python's [^]abc]
        tokens = [r"[\s\S]" if token == "[^]" else token for token in tokens]
    if _LOOKAROUNDS.isdisjoint(tokens):
        return "".join(map(_respelled, tokens))
    return f"^{_rewritten(''.join(tokens), budget)}$"


def whole_regex(pattern: str, budget: ExpansionBudget) -> str:
    """A regex without anchors, for the whole strings in which a `supported_regex` is found."""
    branches, depth = [list[str]()], 0
    for token in _TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for tokens in branches:
        tokens[:] = tokens[1:] if tokens[:1] == ["^"] else [ANY_TEXT, *tokens]
        tokens[:] = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, ANY_TEXT]
        if "^" in tokens or "$" in tokens:
            return _rewritten(pattern, budget)
    return "|".join(map("".join, branches))


def _rewritten(pattern: str, budget: ExpansionBudget) -> str:
    try:
        if pattern not in budget.patterns:
            budget.patterns[pattern] = without_lookaheads(pattern, budget.spend)
    except ValueError as error:
        raise ValueError(f"in the pattern {pattern[:80]}, {error}") from None
    budget.spend(len(budget.patterns[pattern]))
    return budget.patterns[pattern]


def _respelled(token: str) -> str:
    if token.startswith("[") and "[:" not in token:  # not one of Rust's named classes
        return "[" + _ESCAPE.sub(lambda escape: _IN_CLASS.get(escape[0], escape[0]), token[1:])
    return _RESPELLED.get(token, token)
