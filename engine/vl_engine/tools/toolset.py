"""The tools that a request offers, read from OpenAI's fields."""

import json
from dataclasses import dataclass
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.protocol.fields import as_json, as_list, as_object, as_text


@dataclass(frozen=True)
class ToolSet:
    """The tools offered to the model, and how it may use them."""

    definitions: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, as the template shows them to the model
    required: bool = False  # the answer must consist of calls
    named: str | None = None  # the answer must be one call of this function
    parallel: bool = True  # an answer may hold several calls
    format: str = "hermes"  # the one of `FORMATS` in which the model writes its calls

    @property
    def has_strict(self) -> bool:
        return any(tool["function"].get("strict") is True for tool in self.definitions)


def read_tools(
    tools: Any, tool_choice: Any = None, parallel_tool_calls: bool | None = True, format: str = "hermes"
) -> ToolSet:
    """Checks OpenAI's three fields. With a `tool_choice` of "none" the model is offered no tool."""
    if tool_choice == "none":
        return ToolSet()
    definitions, names = [], set()
    for index, raw in enumerate(as_list([] if tools is None else tools, "tools")):
        param = f"tools[{index}]"
        tool = as_object(raw, param)
        if tool.get("type", "function") != "function":
            raise RequestError(f"{param}.type must be function.", f"{param}.type")
        function = as_object(tool.get("function"), f"{param}.function")
        name = as_text(function.get("name"), f"{param}.function.name")
        if not name or name in names:
            raise RequestError(f"{param} needs a name that no other tool has.", f"{param}.function.name")
        names.add(name)
        as_object(function.get("parameters", {}), f"{param}.function.parameters")
        definitions.append(json.loads(as_json(tool | {"function": function}, param)))

    if isinstance(tool_choice, dict) and tool_choice.get("type") == "allowed_tools":
        tool_choice, names = _allowed_tools(tool_choice.get("allowed_tools"), names)
        definitions = [tool for tool in definitions if tool["function"]["name"] in names]
    parallel = parallel_tool_calls is not False
    if tool_choice in (None, "auto"):
        return ToolSet(tuple(definitions), parallel=parallel, format=format)
    named = None
    if tool_choice != "required":
        chosen = tool_choice.get("function") if isinstance(tool_choice, dict) else None
        if not isinstance(chosen, dict):
            raise RequestError('tool_choice must be "auto", "none", "required" or a named function.', "tool_choice")
        named = next((name for name in names if name == chosen.get("name")), "")
    if not names or named == "":
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return ToolSet(tuple(definitions), required=True, named=named, parallel=parallel, format=format)


def _allowed_tools(raw: Any, names: set[str]) -> tuple[str, set[str]]:
    """The mode of a `tool_choice` that narrows the tools down, and the names that it leaves."""
    param = "tool_choice"
    allowed = as_object(raw, param)
    functions = [
        as_object(as_object(tool, param).get("function"), param) for tool in as_list(allowed.get("tools"), param)
    ]
    kept = {as_text(function.get("name"), param) for function in functions}
    if allowed.get("mode") not in ("auto", "required") or not kept <= names:
        raise RequestError('tool_choice must have the mode "auto" or "required", and allow functions in tools.', param)
    return allowed["mode"], kept
