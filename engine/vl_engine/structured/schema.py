"""Reads and rewrites JSON schemas before they are compiled."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any
from urllib.parse import unquote

# The keywords that hold schemas of other values than the one at hand.
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties")
# Those that hold more schemas of the same value.
_ALTERNATIVES = ("anyOf", "oneOf")
_COMBINED = ("allOf", *_ALTERNATIVES)
_OF_THE_ROOT = ("$defs", "definitions", "$id", "$schema")
_ON_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")

_MAX_EXPANSION = 2**20  # characters
_CHARACTERS_A_NAME = 10  # beside its own, in a list of properties; also what looking at a part counts as


class ExpansionError(Exception):
    """Rewriting a schema would write or read too much."""


class ExpansionBudget:
    """What rewriting may add to the schemas of one request. Many objects may each take the names of one large part."""

    def __init__(self) -> None:
        self.patterns: dict[str, str] = {}  # those rewritten so far, each of which takes its time once
        self._left = _MAX_EXPANSION

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise ExpansionError


def closed(schema: Mapping[str, Any], budget: ExpansionBudget) -> dict[str, Any]:
    """A copy in which an object that lists its properties allows no others, unless it says that it does."""
    return _SchemaCloser(schema, budget).result()


def standalone(root: Mapping[str, Any], node: Mapping[str, Any], budget: ExpansionBudget) -> dict[str, Any]:
    """A schema within `root`, together with all that it refers to."""
    names: dict[str, str] = {}  # in $defs, by reference
    definitions: dict[str, Any] = {}

    def copy(inner: Any) -> Any:
        if not isinstance(inner, Mapping):
            return inner
        budget.spend(_CHARACTERS_A_NAME)
        own = with_inner_schemas({key: inner[key] for key in inner if key not in _OF_THE_ROOT}, copy, copy)
        if (target := target_of(root, inner)) is not None:
            if inner["$ref"] not in names:
                name = names[inner["$ref"]] = f"part-{len(names)}"
                definitions[name] = copy(target)
            own["$ref"] = f"#/$defs/{names[inner['$ref']]}"
        return own

    return copy(node) | {"$defs": definitions}


def with_required_tags(root: Mapping[str, Any], budget: ExpansionBudget) -> dict[str, Any]:
    """A copy in which each alternative of a `oneOf` requires the property that its `discriminator` names.

    pydantic leaves one that has a default out of `required`, and yet refuses a value without it.
    """
    names: dict[tuple[str, ...], str] = {}  # in $defs, by reference and tags
    definitions: dict[str, Any] = {}

    def copy(node: Any, tags: tuple[str, ...] = ()) -> Any:
        if not isinstance(node, Mapping):
            return node
        own = with_inner_schemas({key: node[key] for key in node if key != "oneOf"}, copy, copy)
        if "oneOf" in node:
            if isinstance(tag := mapping(node, "discriminator").get("propertyName"), str) and tag not in tags:
                tags = (*tags, tag)
            return own | {"oneOf": [copy(each, tags) for each in listed(node, "oneOf")]}
        is_reference = isinstance(target := target_of(root, node), Mapping)
        if not (missing := [tag for tag in tags if tag not in required(target if is_reference else node)]):
            return own
        if not is_reference:
            return own | {"required": [*required(node), *missing]}
        # llguidance takes no keyword beside a reference that is recursive, so the target is copied.
        if (key := (node["$ref"], *tags)) not in names:
            name = names[key] = f"tagged-part-{len(names)}"
            definitions[name] = copy(_as_part(target, budget), tags)
        return own | {"$ref": f"#/$defs/{names[key]}"}

    schema = copy(root)
    return schema | {"$defs": {**mapping(schema, "$defs"), **definitions}} if definitions else schema


def _as_part(target: Mapping[str, Any], budget: ExpansionBudget) -> dict[str, Any]:
    """A reference's target, to be defined once more."""
    part = {key: value for key, value in target.items() if key not in _OF_THE_ROOT}
    budget.spend(len(json.dumps(part, ensure_ascii=False)))
    return part


def most_optional_properties(schema: Any) -> int:
    """The longest run of optional properties in any of the schema's objects."""
    most, waiting = 0, [schema]
    while waiting:
        if isinstance(node := waiting.pop(), Mapping):
            needed = set(required(node))
            runs = groupby(mapping(node, "properties"), key=needed.__contains__)
            most = max([most, *(len(list(run)) for is_required, run in runs if not is_required)])
            waiting += (inner for keyword in _NAMED for inner in mapping(node, keyword).values())
            waiting += (inner for keyword in (*_INNER, *_COMBINED) for inner in listed(node, keyword))
    return most


class _SchemaCloser:
    """An object may be put together from parts, by `allOf` or by keywords beside a `$ref` or an `anyOf`.

    Closing each part would forbid the others' properties. So the parts stay open, and the whole allows the names of
    them all. A part that is a `$ref` then points at an open copy of its target.
    """

    def __init__(self, root: Mapping[str, Any], budget: ExpansionBudget) -> None:
        self._root, self._budget = root, budget
        self._open_names: dict[str, str] = {}  # in $defs, by reference
        self._open_copies: dict[str, Any] = {}

    def result(self) -> dict[str, Any]:
        schema = self._closed(self._root)
        if self._open_copies:
            schema["$defs"] = {**mapping(schema, "$defs"), **self._open_copies}
        return schema

    def _closed(self, node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        lists = "properties" in node or "patternProperties" in node
        parts = lists + ("$ref" in node) + len(listed(node, "allOf")) + sum(key in node for key in _ALTERNATIVES)
        if parts <= 1:
            copy = with_inner_schemas(node, self._closed, self._closed)
            if lists and not any(keyword in node for keyword in _ON_OTHER_KEYS):
                unlisted = {name: True for name in required(node) if name not in mapping(node, "properties")}
                if unlisted and "patternProperties" not in node:
                    copy["properties"] = {**mapping(copy, "properties"), **unlisted}
                copy["additionalProperties"] = False
            return copy
        copy, every = self._open(node), list(self._parts(node))
        says_more = any(keyword in part for part in every for keyword in (*_ON_OTHER_KEYS, "patternProperties"))
        if not says_more and any("properties" in part for part in every):
            names = {name: True for part in every for name in (*mapping(part, "properties"), *required(part))}
            copy["allOf"] = [*listed(copy, "allOf"), {"properties": names, "additionalProperties": False}]
        return copy

    def _open(self, node: Any) -> Any:
        """The object itself stays open, and the objects inside it are closed."""
        if not isinstance(node, Mapping):
            return node
        copy = with_inner_schemas(node, self._closed, self._open)
        if isinstance(target := target_of(self._root, node), Mapping):
            reference = node["$ref"]
            if reference not in self._open_names:
                name = self._open_names[reference] = f"open-part-{len(self._open_names)}"
                self._open_copies[name] = self._open(_as_part(target, self._budget))
            copy["$ref"] = f"#/$defs/{self._open_names[reference]}"
        return copy

    def _parts(self, node: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        """The node and all the schemas that describe the same value, each once."""
        seen, waiting = set(), [node]
        while waiting:
            self._budget.spend(_CHARACTERS_A_NAME)
            if isinstance(part := waiting.pop(), Mapping) and id(part) not in seen:
                seen.add(id(part))
                names = *mapping(part, "properties"), *listed(part, "required"), part.get("$ref", "")
                self._budget.spend(sum(len(str(name)) + _CHARACTERS_A_NAME for name in names))
                yield part
                waiting += reversed([target_of(self._root, part), *(p for key in _COMBINED for p in listed(part, key))])


def with_inner_schemas(
    node: Mapping[str, Any], inner: Callable[[Any], Any], part: Callable[[Any], Any]
) -> dict[str, Any]:
    """A copy in which `inner` has rewritten the schemas of other values, and `part` the others of the same value."""
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _NAMED and isinstance(value, Mapping):
            copy[keyword] = {name: inner(each) for name, each in value.items()}
        elif keyword in _INNER or keyword in _COMBINED:
            rewrite = part if keyword in _COMBINED else inner
            copy[keyword] = list(map(rewrite, value)) if isinstance(value, list | tuple) else rewrite(value)
    return copy


def target_of(root: Mapping[str, Any], node: Mapping[str, Any]) -> Any:
    """What the node's `$ref` points at, if that is a JSON pointer within the schema."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def mapping(node: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    return value if isinstance(value := node.get(keyword), Mapping) else {}


def listed(node: Mapping[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return list(value) if isinstance(value, list | tuple) else [value]


def required(node: Mapping[str, Any]) -> list[str]:
    return [name for name in listed(node, "required") if isinstance(name, str)]
