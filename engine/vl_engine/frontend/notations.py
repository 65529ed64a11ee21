"""Reads the places that an answer names, in the model's own units, from every notation that the families write.

JSON is read by its structure, and leniently: it may be cut short, hold comments, or have Python's quotes.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vl_engine.outputs import RegionKind

_SIZES: dict[RegionKind, int] = {"point": 2, "box": 4, "quad": 8}  # in numbers
_KINDS = {size: kind for kind, size in _SIZES.items()}
_SHAPE_KEYS: dict[str, RegionKind] = {"bbox_2d": "box", "bbox": "box", "point_2d": "point", "point": "point"}
_ACTION_KEYS = ("coordinate", "coordinate2", "start_coordinate", "end_coordinate")  # only beside an "action"
_LABEL_KEYS = ("label", "text_content", "text", "name", "category")

_NUMBER = re.compile(r"(?<![A-Za-z\d])-?\d+(?:\.\d+)?", re.ASCII)
_INNERMOST = re.compile(r"[\[(]([^\[\]()]*+)[\])]")
_ATTRIBUTE = re.compile(r"""(?<![\w-])([\w-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)')""")
_MARKUP = r"""
      <(?:\|object_ref_start\||ref)>(?P<reference>(?:(?!<\||</?ref>).)*+)<(?:\|object_ref_end\||/ref)>
    | <\|?(?P<marker>box|quad)(?:_start\|)?>(?P<marked>[^<]*+)<[|/](?P=marker)(?:_end\|)?>
    | <!--\s*+(?P<placeholder>Image|Table)\s*+(?P<corners>\([^()<]*+\))\s*+-->
    | (?P<page_break><page_break>)
    | (?:<(?P<element>\w++)>\s*+)??(?P<locations>(?:<loc_\d++>){4})
    | <(?P<tag>\w++)(?P<attributes>(?:\s++[\w:-]++(?:\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|\w++))?+)++)\s*+/?>
      (?=(?P<caption>[^<]*+))
"""
_IN_PROSE = re.compile(_MARKUP + r"""| (?P<bracket>\{(?=\s*+(?:["'\#]|/[/*])))""", re.VERBOSE | re.DOTALL)
_IN_JSON = re.compile(
    _MARKUP
    + r"""
    | (?P<bracket>[{}\[\]()])
    | (?<=[\s{\[(,:])(?P<string>"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')
      (?:\s*+(?P<key>:)|(?=[ \t]*+(?:[,}\])\r\n/\#]|\Z)))
    | (?<!\w)(?P<number>-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)
    """,
    re.VERBOSE | re.DOTALL,
)
_MAX_INHERITING_DEPTH = 16  # of an object whose img_idx and time hold for all that is in it
_MAX_STRING_DEPTH = 2  # of notations in JSON's strings, as in a call whose arguments are one


@dataclass(frozen=True)
class Mention:
    """A place, with what the answer says of the picture that it is in."""

    kind: RegionKind
    label: str | None
    numbers: tuple[float, ...]
    image: int | None = None  # among the prompt's images, from 0
    time: float | None = None  # the second of a video
    is_action: bool = False  # on the screen as it is now
    page_breaks: int = 0  # before it


@dataclass
class _Container:
    """An object or a list that is being read."""

    start: int
    value: dict[str, Any] | list[Any]
    found: int  # how many mentions came before it
    key: str | None = None  # that waits for its value
    inner: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # objects that are values of this one

    def add(self, value: Any) -> None:
        if isinstance(self.value, list):
            self.value.append(value)
        elif self.key is not None:
            self.value[self.key], self.key = value, None
        elif isinstance(value, list) and (last := next(reversed(self.value), None)) in _SHAPE_KEYS:
            self.value[last] = [self.value[last], value]  # a list of shapes that lacks its own brackets


class AnswerReader:
    """`mentions` are in the answer's order. An answer that was cut short still gives its whole ones."""

    def __init__(self, text: str, depth: int = 0) -> None:
        self.page_breaks, self._depth = 0, depth
        self._found: list[tuple[int, Mention]] = []  # each with its position
        self._stack: list[_Container] = []
        self._reference: str | None = None
        end = 0
        while match := (_IN_JSON if self._stack else _IN_PROSE).search(text, end):
            if text[end : match.start()].strip(" \n,:;"):  # a reference labels only the boxes that follow it directly
                self._reference = None
            end = match.end()
            if match.lastgroup in ("bracket", "string", "key", "number"):
                self._read_json(match)
            else:
                self._add(match.start(), self._read_markup(match))
        if self._stack and isinstance(last := self._stack[-1].value, list):  # more numbers might have followed
            last[:] = (item for item in last if isinstance(item, list))
        while self._stack:
            self._close()
        self.mentions = [mention for _, mention in sorted(self._found, key=lambda found: found[0])]

    def _add(self, position: int, mentions: Iterable[Mention]) -> None:
        self._found += ((position, replace(each, page_breaks=self.page_breaks)) for each in mentions)

    def _read_markup(self, match: re.Match[str]) -> Iterator[Mention]:
        if match["reference"] is not None:
            self._reference = match["reference"].strip()
        elif match["marker"]:
            yield from _shapes(_groups(match["marked"]), "box" if match["marker"] == "box" else "quad", self._reference)
        elif match["placeholder"]:
            yield from _shapes(_groups(match["corners"]), "box", match["placeholder"].lower())
        elif match["page_break"]:
            self.page_breaks += 1
        elif match["locations"]:
            yield from _shapes(_groups(match["locations"]), "box", match["element"])
        else:
            yield from _in_element(match["tag"], match["attributes"], match["caption"])

    def _read_json(self, match: re.Match[str]) -> None:
        if bracket := match["bracket"]:
            if bracket in "{[(":
                self._stack.append(_Container(match.start(), {} if bracket == "{" else [], len(self._found)))
            elif bracket == "}":
                while isinstance(self._close(), list):
                    pass
            elif isinstance(self._stack[-1].value, list):
                self._close()
        elif match["key"]:
            key, fields = _unquoted(match["string"]), self._stack[-1].value
            if isinstance(fields, dict) and key in fields and any(shape in fields for shape in _SHAPE_KEYS):
                self._close()  # a repeated key begins the next object
                self._stack.append(_Container(match.start(), {}, len(self._found)))
            self._stack[-1].key = key
        elif match["number"]:
            self._stack[-1].add(float(match["number"]))
        else:
            self._stack[-1].add(text := _unquoted(match["string"]))
            if self._depth < _MAX_STRING_DEPTH and ("<" in text or "{" in text):
                self._add(match.start(), AnswerReader(text, self._depth + 1).mentions)

    def _close(self) -> dict[str, Any] | list[Any]:
        container = self._stack.pop()
        if self._stack:
            self._stack[-1].add(container.value)
        if isinstance(fields := container.value, dict):
            for start, inner in container.inner:
                self._add(start, _in_object(inner, fields))
            if len(self._stack) < _MAX_INHERITING_DEPTH:
                inside = self._found[container.found :]
                self._found[container.found :] = [(start, _located(each, fields)) for start, each in inside]
            if self._stack and isinstance(self._stack[-1].value, dict):  # whose label may be still to come
                self._stack[-1].inner.append((container.start, fields))
            else:
                self._add(container.start, _in_object(fields, {}))
        return container.value


def _in_object(fields: dict[str, Any], outer: dict[str, Any]) -> Iterator[Mention]:
    """`outer` has this object as a value, and lends it its label."""
    labels = (each[key] for each in (fields, outer) for key in _LABEL_KEYS if key in each)
    label = next((each for each in labels if isinstance(each, str)), None)
    action = fields.get("action")
    for key, value in fields.items():
        if key in _SHAPE_KEYS:
            shapes = list(_shapes(_groups(value), _SHAPE_KEYS[key], label))
            if isinstance(own := fields.get("label"), list) and list(map(type, own)) == [str] * len(shapes):
                shapes = [replace(shape, label=name) for shape, name in zip(shapes, own, strict=True)]
            yield from (_located(shape, fields) for shape in shapes)
        elif key in _ACTION_KEYS and isinstance(action, str):
            yield from (replace(shape, is_action=True) for shape in _shapes(_groups(value), "point", action))


def _located(mention: Mention, fields: dict[str, Any]) -> Mention:
    """With the image and the time that an object around it gives, unless it has its own."""
    index, time = fields.get("img_idx"), fields.get("time")
    if mention.image is None and isinstance(index, float) and index.is_integer():
        mention = replace(mention, image=int(index))
    if mention.time is None and not mention.is_action and isinstance(time, float) and 0 <= time < float("inf"):
        mention = replace(mention, time=time)
    return mention


def _in_element(tag: str, written: str, caption: str) -> Iterator[Mention]:
    attributes = {name: html.unescape(double or single) for name, double, single in _ATTRIBUTE.findall(written)}
    if tag in ("point", "points"):
        label = attributes.get("alt") or caption.strip() or None
        for name, x in attributes.items():
            if name.startswith("x") and (y := attributes.get("y" + name[1:])):
                yield from _shapes([_numbers(f"{x} {y}")], "point", label)
        return
    label = attributes.get("class") or tag
    yield from _shapes(_groups(attributes.get("data-bbox", "")), "box", label)
    corners = _numbers(attributes.get("data-polygon", ""))
    if len(corners) == _SIZES["quad"]:
        yield Mention("quad", label, tuple(corners))
    elif len(corners) > _SIZES["box"] and "data-bbox" not in attributes:
        xs, ys = corners[::2], corners[1::2]
        yield Mention("box", label, (min(xs), min(ys), max(xs), max(ys)))


def _shapes(groups: list[list[float]], expected: RegionKind, label: str | None) -> Iterator[Mention]:
    """A group of numbers is a shape, unless the groups are the corners of the expected kind."""
    size = _SIZES["quad" if expected == "box" and len(groups) == 4 else expected]
    if all(len(group) == 2 for group in groups):
        numbers = [number for group in groups for number in group]
        if len(numbers) % size == 0:
            groups = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return (Mention(_KINDS[len(group)], label, tuple(group)) for group in groups if len(group) in _KINDS)


def _groups(value: Any) -> list[list[float]]:
    """The numbers of each innermost list, in a JSON value or in text."""
    groups, waiting = list[list[float]](), [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            groups += map(_numbers, _INNERMOST.findall(item) or [item])
        elif isinstance(item, list) and any(isinstance(inner, list) for inner in item):
            waiting += reversed(item)
        elif isinstance(item, list):
            numbers = (_numbers(inner) if isinstance(inner, str) else [inner] for inner in item)
            groups.append([number for each in numbers for number in each if isinstance(number, float)])
    return [group for group in groups if group]


def _numbers(text: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(text)]


def _unquoted(literal: str) -> str:
    try:
        return json.loads(literal, strict=False).encode(errors="replace").decode()  # an escape may be half a character
    except ValueError:
        return literal[1:-1]
