"""The grammar of a call in XML whose arguments fit a schema. Whatever it allows, `XmlParser` reads as it was meant."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from vl_engine.structured.grammar import json_syntax, literal, regex_terminal
from vl_engine.structured.patterns import ANY_TEXT, STANDARD_FORMATS, whole_regex
from vl_engine.structured.schema import ExpansionBudget, standalone
from vl_engine.structured.variants import SchemaReader, Variant
from vl_engine.tools.parser import CLOSE
from vl_engine.tools.xml_parser import CONSTANTS, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END

_END = literal(f"\n{PARAMETER_END}\n")
_ENDS_VALUE = rf"\n({PARAMETER_END}|{PARAMETER}|{FUNCTION_END})|{PARAMETER_END}\s*({PARAMETER}|{FUNCTION_END}|{CLOSE})"
_JSON_TYPES = {"integer": "integer", "fraction": "number", "array": "array", "object": "object"}
_OPENINGS = {"array": r"\[", "object": r"\{"}
_KEY = r"[^<>\s]{1,256}"


def shared_rules() -> list[str]:
    # Greedy lexing finds a string's end only because the string cannot hold it.
    return [f"BARE: {regex_terminal(ANY_TEXT)} & ~{regex_terminal(f'{ANY_TEXT}({_ENDS_VALUE}){ANY_TEXT}')}"]


def call_rules(
    rule: str, name: str, schema: Mapping[str, Any], config: Mapping[str, Any], budget: ExpansionBudget
) -> list[str]:
    """Parameters come in their schema's order. ValueError says what cannot be enforced."""
    writer = _RuleWriter(rule, schema, config, budget)
    bodies = [writer.parameters(each) for each in writer.reader.variants(schema) if "object" in each.types]
    if not (bodies := [f"({body})" for body in bodies if body is not None]):
        raise ValueError("no arguments fit it.")
    return [f"{rule}: {_tag(FUNCTION, name)} ({' | '.join(bodies)})", *writer.rules]


class _RuleWriter:
    def __init__(self, rule: str, root: Mapping[str, Any], config: Mapping[str, Any], budget: ExpansionBudget) -> None:
        self.reader, self.rules = SchemaReader(root, budget), list[str]()
        self._rule, self._root, self._config, self._budget = rule, root, config, budget

    def parameters(self, arguments: Variant) -> str | None:
        """With the tag that closes the function. None if a required one can have no value."""
        for keyword in ("patternProperties", "minProperties", "maxProperties", "enum", "const"):
            if arguments.each(keyword):
                raise ValueError(f"it has {keyword} at its top. List the parameters in properties.")
        items = []
        for key in arguments.names:
            if value := self._value(arguments.property(key)):
                items.append(f"({_tag(PARAMETER, key)} {value}){'' if key in arguments.required else '?'}")
            elif key in arguments.required:
                return None
        if value := self._value(arguments.property(None)):
            keys = _all([regex_terminal(_KEY), *(f"~{literal(key)}" for key in arguments.names)])
            tag = self._named(f'"{PARAMETER}" {keys} ">\\n"', terminal=True)
            items.append(f"({tag} {value})*")
        return " ".join([*items, literal(FUNCTION_END)])

    def _value(self, schema: dict[str, Any]) -> str:
        """With its closing tag. Empty if no value fits."""
        variants = self.reader.variants(schema)
        types = {kind for variant in variants for kind in variant.types}
        # Text that begins as an object or an array would be read as one.
        unlike_json = [f"~{regex_terminal(_OPENINGS[kind] + ANY_TEXT)}" for kind in _OPENINGS if kind in types]
        texts = [text for variant in variants if (text := self._text(variant, unlike_json))]
        for python, constant in CONSTANTS.items():
            if any(variant.admits(json.loads(constant)) for variant in variants):
                texts += [literal(python), literal(constant)]
        choices = [self._named(f"({' | '.join(texts)}) {_END}", terminal=True)] if texts else []
        if kinds := [name for kind, name in _JSON_TYPES.items() if kind in types]:
            own = standalone(self._root, {"allOf": [*schema["allOf"], {"type": kinds}]}, self._budget)
            choices.append(f"{self._named(json_syntax(own, self._config))} {_END}")
        return self._named(" | ".join(choices)) if choices else ""

    def _text(self, variant: Variant, unlike_json: list[str]) -> str:
        """The strings that fit, as a terminal. Empty if there is none."""
        if "string" not in variant.types:
            return ""
        regexes = [whole_regex(str(pattern), self._budget) for pattern in variant.each("pattern")]
        regexes += [STANDARD_FORMATS[name] for name in map(str, variant.each("format")) if name in STANDARD_FORMATS]
        regexes += [f"(?s:.{{{least},}})" for least in map(_count, variant.each("minLength"))]
        regexes += [f"(?s:.{{0,{most}}})" for most in map(_count, variant.each("maxLength"))]
        values = [literal(value) for value in variant.values or () if isinstance(value, str)]
        return _all(["BARE", *map(regex_terminal, regexes), *([f"({' | '.join(values)})"] if values else unlike_json)])

    def _named(self, body: str, terminal: bool = False) -> str:
        name = f"{self._rule.upper() if terminal else self._rule}_{len(self.rules)}"
        self._budget.spend(len(body))
        self.rules.append(f"{name}: {body}")
        return name


def _tag(opening: str, name: str) -> str:
    if name != name.strip() or not 0 < len(name) <= 256 or any(sign in name for sign in "<>\n"):
        raise ValueError(f"the name {name[:80]!r} cannot stand in an XML tag. Use letters, digits and underscores.")
    return literal(f"{opening}{name}>\n")


def _all(terminals: Iterable[str]) -> str:
    return f"({' & '.join(terminals)})"


def _count(value: Any) -> int:
    if not isinstance(value, int | float) or value % 1 or value < 0:
        raise ValueError("minLength and maxLength must be whole numbers.")
    return int(value)
