"""Rewrites the keywords that llguidance lacks, where they constrain nothing or have an exact equivalent."""

from collections.abc import Callable, Mapping
from typing import Any

from vl_engine.structured.patterns import OTHER_FORMATS, STANDARD_FORMATS, supported_regex
from vl_engine.structured.schema import (
    ExpansionBudget,
    listed,
    mapping,
    required,
    with_inner_schemas,
    with_required_tags,
)
from vl_engine.structured.variants import TYPES, SchemaReader

Node = dict[str, Any]

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = frozenset({"title", "description", "$comment", "default", "examples"})
_JSON_TYPES = sorted(TYPES - {"integer", "fraction"} | {"number"})
_REMOVE = "Remove it, and check that in the answer."
# The keywords that cannot be enforced, each with what a caller can do about it.
_UNSUPPORTED = {
    "uniqueItems": "Remove it, and drop repeated items from the answer.",
    "oneOf": "Two of its alternatives may fit one value. Write anyOf, or give each a required property with a const.",
    "propertyNames": "List the names in properties, or describe them in patternProperties.",
    "unevaluatedProperties": "List the properties in one object, with additionalProperties.",
    **dict.fromkeys(("if", "dependentRequired", "dependentSchemas", "dependencies"), "Write each case in anyOf."),
    **dict.fromkeys(("not", "contains", "unevaluatedItems"), _REMOVE),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), "Use $ref."),
}


def _is_open(schema: Any) -> bool:
    return schema is True or (isinstance(schema, Mapping) and schema.keys() <= _ANNOTATIONS)


def _is_at_most(value: Any, most: int) -> bool:
    return isinstance(value, int) and value <= most


def _lacks(kind: str, node: Node) -> bool:
    return "type" in node and kind not in listed(node, "type")


# Whether a keyword constrains nothing, from its value and its schema.
_IS_IDLE: dict[str, Callable[[Any, Node], bool]] = {
    "uniqueItems": lambda value, node: not value or _is_at_most(node.get("maxItems"), 1) or _lacks("array", node),
    "propertyNames": lambda _, node: _lacks("object", node),
    "minProperties": lambda value, node: _is_at_most(value, len(set(required(node)))),
    "contains": lambda _, node: node.get("minContains") == 0 and "maxContains" not in node,
    "if": lambda _, node: _is_open(node.get("then", True)) and _is_open(node.get("else", True)),
    "discriminator": lambda *_: True,  # once its tag is required; llguidance takes it beside no recursive reference
    "not": lambda value, _: value is False,
    "unevaluatedProperties": lambda value, node: _is_open(value) or "additionalProperties" in node,
    "unevaluatedItems": lambda value, node: _is_open(value) or isinstance(node.get("items"), Mapping | bool),
    **dict.fromkeys(("minContains", "maxContains"), lambda _, node: "contains" not in node),
    **dict.fromkeys(("then", "else"), lambda _, node: "if" not in node),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), lambda value, _: not value),
}


def supported(schema: Mapping[str, Any], budget: ExpansionBudget) -> Node:
    """A copy that llguidance can enforce. A ValueError names what has no equivalent, and what to write instead."""
    schema = with_required_tags(schema, budget)
    reader = SchemaReader(schema, budget)

    def rewrite(original: Any) -> Any:
        if not isinstance(original, Mapping):
            return original
        node = dict(original)
        for keyword, is_idle in _IS_IDLE.items():
            if keyword in node and is_idle(node[keyword], node):
                del node[keyword]
        if "unevaluatedProperties" in node and not any(keyword in node for keyword in _COMBINATORS):
            node["additionalProperties"] = node.pop("unevaluatedProperties")
        if "oneOf" in node and reader.are_exclusive(listed(node, "oneOf")):
            _add(node, "anyOf", node.pop("oneOf"))
        if node.get("nullable") is True and "type" in node and _lacks("null", node):  # as OpenAPI 3.0 writes it
            node["type"] = [*listed(node, "type"), "null"]
        _rewrite_format(node)
        _rewrite_not(node)
        _rewrite_names(node, reader)
        if left := next((keyword for keyword in node if keyword in _UNSUPPORTED), None):
            raise ValueError(f"it has {left}. {_UNSUPPORTED[left]}")
        if isinstance(node.get("pattern"), str):
            node["pattern"] = supported_regex(node["pattern"], budget)
        if patterns := mapping(node, "patternProperties"):
            node["patternProperties"] = {supported_regex(key, budget): inner for key, inner in patterns.items()}
        return with_inner_schemas(node, rewrite, rewrite)

    return rewrite(schema)


def _add(node: Node, keyword: str, value: Any) -> None:
    """Beside any that the schema has already."""
    if keyword in node:
        node["allOf"] = [*listed(node, "allOf"), {keyword: value}]
    else:
        node[keyword] = value


def _rewrite_format(node: Node) -> None:
    """JSON Schema makes a format that is not known an annotation, such as `password` or `file-path`."""
    if isinstance(name := node.get("format"), str) and name not in STANDARD_FORMATS:
        del node["format"]
        if name in OTHER_FORMATS:
            _add(node, "pattern", f"^(?:{OTHER_FORMATS[name]})$")


def _rewrite_not(node: Node) -> None:
    """Zod writes `{"not": {}}` for a value that is absent."""
    if _is_open(node.get("not")):
        node["allOf"] = [*listed(node, "allOf"), False]
    elif mapping(node, "not").keys() == {"type"} and all(name in _JSON_TYPES for name in listed(node["not"], "type")):
        _add(node, "type", [name for name in _JSON_TYPES if name not in listed(node["not"], "type")])
    else:
        return
    del node["not"]


def _rewrite_names(node: Node, reader: SchemaReader) -> None:
    """`propertyNames`, as libraries write it for a record whose keys are any strings, an enum's, or of one pattern."""
    if "propertyNames" not in node:
        return
    variants = [variant for variant in reader.variants(node["propertyNames"]) if "string" in variant.types]
    other_values, patterns = node.get("additionalProperties", True), []
    names = [name for variant in variants for name in variant.values or () if isinstance(name, str)]
    for variant in variants:
        if any(variant.each(keyword) for keyword in (*_UNSUPPORTED, "$id")):
            return
        formats = [(STANDARD_FORMATS | OTHER_FORMATS).get(str(name)) for name in variant.each("format")]
        own = [*variant.each("pattern"), *(f"^(?:{regex})$" for regex in formats if regex)]
        least, most = (list(filter(lambda n: isinstance(n, int), variant.each(k))) for k in ("minLength", "maxLength"))
        if any(least) or most:
            own.append(rf"^[\s\S]{{{max(least, default=0)},{min(most, default='')}}}$")
        if variant.values is None and not own:
            del node["propertyNames"]
            return
        if len(own) > (1 if variant.values is None else 0):
            return
        patterns += own
    if "patternProperties" in node or (patterns and (names or "properties" in node)):
        return
    del node["propertyNames"]
    if patterns:
        node["patternProperties"] = {"|".join(map(str, patterns)): other_values}
    else:
        given = mapping(node, "properties")
        node["properties"] = {name: given.get(name, other_values) for name in names}
    node["additionalProperties"] = False
