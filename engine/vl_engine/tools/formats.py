"""The ways in which models write their calls. A new one is one more `ToolFormat` in `FORMATS`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vl_engine.protocol.fields import as_json
from vl_engine.structured.grammar import json_syntax, literal
from vl_engine.structured.schema import ExpansionBudget
from vl_engine.tools import xml_grammar
from vl_engine.tools.hermes import HermesParser
from vl_engine.tools.json_repair import JsonRepairer
from vl_engine.tools.parser import ToolCallParser
from vl_engine.tools.toolset import ToolSet
from vl_engine.tools.xml_parser import FUNCTION, XmlParser


class ToolFormat(ABC):
    """What stands between `<tool_call>` and `</tool_call>`."""

    @abstractmethod
    def parser(self, tools: ToolSet) -> ToolCallParser:
        """For one answer."""

    @abstractmethod
    def call_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], config: Mapping[str, Any], budget: ExpansionBudget
    ) -> list[str]:
        """Lines of Lark that define `rule` as a call of one function, whose schema is `enforceable` already."""

    def shared_rules(self) -> list[str]:
        """Those that the rules of all the calls use."""
        return []

    def earlier_arguments(self, arguments: Any) -> Any:
        """The arguments of a call in the conversation, as the chat template takes them."""
        return arguments


class HermesFormat(ToolFormat):
    """JSON, as up to Qwen3-VL."""

    def parser(self, tools: ToolSet) -> ToolCallParser:
        return HermesParser(tools)

    def call_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], config: Mapping[str, Any], budget: ExpansionBudget
    ) -> list[str]:
        opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        return [f'{rule}: {literal(opening)} {rule}_json "}}"', f"{rule}_json: {json_syntax(schema, config)}"]


class XmlFormat(ToolFormat):
    """A tag for the function and for each parameter, from Qwen3.5 on."""

    def parser(self, tools: ToolSet) -> ToolCallParser:
        return XmlParser(tools)

    def call_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], config: Mapping[str, Any], budget: ExpansionBudget
    ) -> list[str]:
        return xml_grammar.call_rules(rule, name, schema, config, budget)

    def shared_rules(self) -> list[str]:
        return xml_grammar.shared_rules()

    def earlier_arguments(self, arguments: Any) -> Any:
        """Its templates take only an object. A call that was cut short is closed, and any other value gets a name."""
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
            for ending in ("\n<", '"\n<', '""\n<'):  # at a tag, the repairer closes the open brackets
                with suppress(ValueError, RecursionError):
                    as_json(parsed := json.loads(JsonRepairer().push(arguments + ending)), "arguments")
                    return parsed
        return arguments if isinstance(arguments, dict) else {"arguments": arguments} if arguments else {}


FORMATS: dict[str, ToolFormat] = {"hermes": HermesFormat(), "qwen3_xml": XmlFormat()}  # by vLLM's names


def format_of(template: str) -> str:
    """The one that a chat template teaches the model."""
    return "qwen3_xml" if FUNCTION in template else "hermes"
