"""What a JSON schema says about one value, with its `$ref`, `allOf`, `anyOf` and `oneOf` written out."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from vl_engine.structured.schema import ExpansionBudget, listed, mapping, required, target_of

# A number is an integer or a fraction, so that no value has two types.
TYPES = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_TYPE_NAMES = {name: {name} for name in TYPES} | {"number": {"integer", "fraction"}}
_PYTHON_TYPES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_BOUNDS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, bound: not isinstance(value, int) or not bound or bound % 1 or not value % bound,
}
_STEP = 10  # what looking at a part counts as, in characters of the budget
_DEPTH = 3  # of the properties that are compared to tell two objects apart


def type_of(value: Any) -> str:
    return _PYTHON_TYPES.get(type(value)) or ("integer" if value % 1 == 0 else "fraction")


class Variant:
    """One of the forms that a value may take. It must fit each of `parts`, whose own combinators do not count."""

    def __init__(self, parts: Sequence[Mapping[str, Any]]) -> None:
        self.parts = parts

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def values(self) -> list[Any] | None:
        """Those that `enum` and `const` leave, if there is either."""
        lists = [[each] for each in self.each("const")] + [each for each in self.each("enum") if isinstance(each, list)]
        if not lists:
            return None
        others = [set(map(_key, values)) for values in lists[1:]]
        return [value for value in lists[0] if all(_key(value) in keys for keys in others)]

    @cached_property
    def types(self) -> frozenset[str]:
        types = TYPES if self.values is None else frozenset(map(type_of, self.values))
        for part in (part for part in self.parts if "type" in part):
            names = [*listed(part, "type"), *(["null"] if part.get("nullable") is True else [])]
            types &= {each for name in names for each in _TYPE_NAMES.get(str(name).lower(), TYPES)}
        return types

    @cached_property
    def required(self) -> set[str]:
        return {name for part in self.parts for name in required(part)}

    @cached_property
    def names(self) -> list[str]:
        """Of an object's properties, in order."""
        listing = [name for part in self.parts for name in mapping(part, "properties")]
        return list(dict.fromkeys([*listing, *sorted(self.required)]))

    def property(self, name: str | None) -> dict[str, Any]:
        """Its schema, without what `patternProperties` adds. None stands for any name that is not listed."""
        schemas = []
        for part in self.parts:
            if name in mapping(part, "properties"):
                schemas.append(part["properties"][name])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return {"allOf": schemas}

    def admits(self, value: Any) -> bool:
        """By its type, `enum` and a number's bounds. The inside of an array or an object is not looked at."""
        if type_of(value) not in self.types or (self.values is not None and _key(value) not in map(_key, self.values)):
            return False
        bounds = [(holds, bound) for keyword, holds in _BOUNDS.items() for bound in self.each(keyword)]
        return not _is_number(value) or all(holds(value, bound) for holds, bound in bounds if _is_number(bound))


class SchemaReader:
    """Reads the schemas within `root`. It raises ExpansionError or RecursionError for one that has no end."""

    def __init__(self, root: Mapping[str, Any], budget: ExpansionBudget) -> None:
        self._root, self._budget = root, budget

    def variants(self, node: Any) -> list[Variant]:
        """There is none if no value fits."""
        return [variant for variant in map(Variant, self._combinations(node)) if variant.types]

    def are_exclusive(self, schemas: Sequence[Any]) -> bool:
        """Whether it is certain that no value fits two of them."""
        variants = list(map(self.variants, schemas))
        pairs = ((one, other) for index, one in enumerate(variants) for other in variants[:index])
        return all(self._differ(*pair, _DEPTH) for pair in pairs)

    def _differ(self, ones: list[Variant], others: list[Variant], depth: int) -> bool:
        for one, other in product(ones, others):
            self._budget.spend(1 + len(one.values or ()) + len(other.values or ()))
            shared = one.types & other.types
            if one.values is not None and other.values is not None:
                shared = frozenset(kind for kind, _ in set(map(_key, one.values)) & set(map(_key, other.values)))
            if shared and not (shared == {"object"} and depth and self._objects_differ(one, other, depth - 1)):
                return False
        return True

    def _objects_differ(self, one: Variant, other: Variant, depth: int) -> bool:
        """A property that either requires has values in one that it cannot have in the other."""
        required = one.required | other.required
        return any(
            self._differ(self.variants(one.property(name)), self.variants(other.property(name)), depth)
            for name in (*one.names, *other.names)
            if name in required
        )

    def _combinations(self, node: Any) -> list[list[Mapping[str, Any]]]:
        if not isinstance(node, Mapping):
            return [] if node is False else [[]]
        factors = [self._combinations(each) for each in (target_of(self._root, node), *listed(node, "allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                factors.append([parts for each in listed(node, keyword) for parts in self._combinations(each)])
        combinations = []
        for chosen in product(*factors):
            combinations.append([node, *(part for parts in chosen for part in parts)])
            self._budget.spend(len(combinations[-1]))
        self._budget.spend(_STEP)
        return combinations


def _key(value: Any) -> tuple[str, Any]:
    """Equal for equal values. Arrays all count as equal, as do objects."""
    return type_of(value), None if isinstance(value, list | dict) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
