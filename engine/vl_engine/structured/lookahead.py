"""Rewrites a regex with lookaheads or inner anchors, which llguidance lacks, as one that matches the same strings.

It builds the pattern's automaton from its derivatives, and writes that out again.
"""

import re
import sys
from collections.abc import Callable, Iterable
from itertools import pairwise
from re import _parser  # type: ignore[attr-defined]  # Python has no public parser of regexes
from typing import Any

Ranges = tuple[tuple[int, int], ...]  # of code points, each without its end
Nodes = tuple[tuple[Any, ...], ...]
# What the rest of a string must be: True, False, ("match", nodes), ("not", term), ("any", terms) or ("all", terms).
Term = Any

_END = sys.maxunicode + 1
_SURROGATES = (0xD800, 0xE000)
_MOST_STATES, _LONGEST = 400, 2**15
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_CATEGORIES: dict[str, Ranges] = {  # as in JavaScript, whose regexes JSON Schema takes
    "DIGIT": ((48, 58),),
    "WORD": ((48, 58), (65, 91), (95, 96), (97, 123)),
    "SPACE": tuple((code, code + 1) for code in sorted(map(ord, _SPACES))),
}
_ANYTHING = ("repeat", 0, _parser.MAXREPEAT, (("characters", ((0, _END),)),))
_TOO_COMPLEX = "it is too complex with its lookaheads. Remove them, or lower its counts."


def without_lookaheads(pattern: str, spend: Callable[[int], None]) -> str:
    """A regex for the whole strings in which `pattern` is found, or ValueError. `spend` is told of each step."""
    sets: set[Ranges] = set()
    try:
        start = ("match", (_ANYTHING, *_nodes(_parser.parse(pattern), sets)))
        letters = _letters(sets)
        moves, final = _automaton(start, [ranges[0][0] for ranges in letters], spend)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{error}.") from None
    except RecursionError:
        raise ValueError(_TOO_COMPLEX) from None
    return _regex(moves, final, letters)


def _nodes(parsed: Any, sets: set[Ranges]) -> Nodes:
    """Adds each set of characters that it meets to `sets`."""
    nodes: list[tuple[Any, ...]] = []
    for operation, value in parsed:
        match operation.name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                sets.add(ranges := _ranges(operation.name, value))
                nodes.append(("characters", ranges))
            case "SUBPATTERN" if not (value[1] or value[2]):
                nodes += _nodes(value[3], sets)
            case "BRANCH":
                nodes.append(("branch", tuple(_nodes(each, sets) for each in value[1])))
            case "MAX_REPEAT" | "MIN_REPEAT":
                nodes.append(("repeat", value[0], value[1], _nodes(value[2], sets)))
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                nodes.append(("ahead", operation.name == "ASSERT", _nodes(value[1], sets)))
            case "AT" if "BOUNDARY" not in value.name:
                nodes.append(("start" if "BEGINNING" in value.name else "end",))
            case _:
                raise ValueError(r"it has a lookbehind, a backreference, a flag or \b. Write it without.")
    if parsed.state.flags != re.UNICODE and parsed.state.flags:
        raise ValueError("it has a flag beside its lookaheads. Write it without.")
    return tuple(nodes)


def _ranges(name: str, value: Any) -> Ranges:
    match name:
        case "LITERAL":
            return ((value, value + 1),)
        case "RANGE":
            return ((value[0], value[1] + 1),)
        case "NOT_LITERAL":
            return _others(_ranges("LITERAL", value))
        case "ANY":
            return _others(_ranges("LITERAL", ord("\n")))
        case "CATEGORY":
            ranges = _CATEGORIES[value.name.rpartition("_")[2]]
            return _others(ranges) if "NOT" in value.name else ranges
    listed = tuple(each for kind, item in value if kind.name != "NEGATE" for each in _ranges(kind.name, item))
    return _others(listed) if value[0][0].name == "NEGATE" else listed


def _others(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, reached = [], 0
    for start, end in (*sorted(ranges), (_END, _END)):
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, end)
    return tuple(gaps)


def _holds(ranges: Ranges, code: int) -> bool:
    return any(start <= code < end for start, end in ranges)


def _letters(sets: set[Ranges]) -> list[Ranges]:
    """The classes of characters that no set tells apart."""
    cuts = sorted({0, _END, *_SURROGATES, *(bound for ranges in sets for pair in ranges for bound in pair)})
    if len(cuts) > _MOST_STATES:
        raise ValueError(_TOO_COMPLEX)
    letters: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for start, end in pairwise(cuts):
        if not _holds((_SURROGATES,), start):
            letters.setdefault(tuple(_holds(ranges, start) for ranges in sets), []).append((start, end))
    return list(map(tuple, letters.values()))


def _joined(kind: str, terms: Iterable[Term]) -> Term:
    deciding, kept = kind == "any", set[Term]()
    for term in terms:
        if term is deciding:
            return deciding
        if not isinstance(term, bool):
            kept.update(term[1] if term[0] == kind else [term])
    return (kind, frozenset(kept)) if len(kept) > 1 else next(iter(kept), not deciding)


def _negated(term: Term) -> Term:
    return not term if isinstance(term, bool) else ("not", term)


def _after(term: Term, code: int | None, first: bool, spend: Callable[[int], None]) -> Term:
    """What must follow the character `code`. At the string's end, which is None, that is True or False."""
    if isinstance(term, bool):
        return term
    kind, inner = term
    if kind == "not":
        return _negated(_after(inner, code, first, spend))
    if kind != "match":
        return _joined(kind, (_after(each, code, first, spend) for each in inner))
    if not inner:
        return True
    spend(len(inner))
    rest = inner[1:]

    def after(nodes: Nodes) -> Term:
        return _after(("match", nodes), code, first, spend)

    match inner[0]:
        case ("characters", ranges):
            return code is not None and _holds(ranges, code) and ("match", rest)
        case ("start",):
            return first and after(rest)
        case ("end",):
            return code is None and after(rest)
        case ("branch", branches):
            return _joined("any", (after(branch + rest) for branch in branches))
        case ("ahead", wanted, body):
            return _joined("all", [after(body) if wanted else _negated(after(body)), after(rest)])
    _, least, most, body = inner[0]
    again = ("repeat", max(least - 1, 0), most if most == _parser.MAXREPEAT else most - 1, body)
    return _joined("any", [least == 0 and after(rest), most > 0 and after((*body, again, *rest))])


def _automaton(start: Term, codes: list[int], spend: Callable[[int], None]) -> tuple[list[list[int]], list[bool]]:
    """The smallest one: each state's next for each letter, and whether it may be the last. State 0 is the first."""
    terms, numbers, moves, final = [start], dict[Term, int](), [], []
    for state, term in enumerate(terms):
        following = [_after(term, code, state == 0, spend) for code in codes]
        for each in following:
            if numbers.setdefault(each, len(terms)) == len(terms):
                terms.append(each)
        if len(terms) > _MOST_STATES:
            raise ValueError(_TOO_COMPLEX)
        moves.append([numbers[each] for each in following])
        final.append(_after(term, None, state == 0, spend))
    groups, earlier = [0] * len(terms), None
    while groups != earlier:
        keys, earlier = dict[tuple[int, ...], int](), groups
        groups = [keys.setdefault((final[i], *(earlier[j] for j in row)), len(keys)) for i, row in enumerate(moves)]
    members = list(map(groups.index, range(max(groups) + 1)))
    return [[groups[each] for each in moves[state]] for state in members], [final[state] for state in members]


def _regex(moves: list[list[int]], final: list[bool], letters: list[Ranges]) -> str:
    """Removes the states one by one, and joins the paths through each."""
    begin, end = -1, -2
    paths: dict[int, dict[int, str]] = {begin: {0: ""}}
    for state, row in enumerate(moves):
        paths[state] = {
            target: _class(pair for ranges, each in zip(letters, row, strict=True) if each == target for pair in ranges)
            for target in row
        } | ({end: ""} if final[state] else {})
    for state in reversed(range(len(moves))):
        onward = paths.pop(state)
        loop = f"(?:{onward.pop(state)})*" if state in onward else ""
        for source in (each for each in paths.values() if state in each):
            before = source.pop(state) + loop
            for target, text in onward.items():
                source[target] = f"(?:{source[target]}|{before}{text})" if target in source else before + text
                if len(source[target]) > _LONGEST:
                    raise ValueError(_TOO_COMPLEX)
    if end not in paths[begin]:
        raise ValueError("no string matches it.")
    return paths[begin][end]


def _class(ranges: Iterable[tuple[int, int]]) -> str:
    def spelled(code: int) -> str:
        return chr(code) if chr(code).isascii() and chr(code).isalnum() else rf"\x{{{code:x}}}"

    merged = _others(_others(ranges))
    return "[" + "".join(spelled(a) if b == a + 1 else f"{spelled(a)}-{spelled(b - 1)}" for a, b in merged) + "]"
