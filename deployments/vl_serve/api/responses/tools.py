"""Reads this API's tools into a chat's functions, which are all that the models were trained to call.

A tool in a namespace gets a joined name. A custom tool, whose input is free text, gets one parameter that holds it.
"""

import json
from typing import Any, NamedTuple

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.protocol.fields import as_list, as_object, as_text

CUSTOM_PARAMETER = "input"
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False

    @classmethod
    def of(cls, item: dict[str, Any], param: str) -> "ToolName":
        """The one that a call or a `tool_choice` names."""
        return cls(as_text(item.get("name"), f"{param}.name"), as_text(item.get("namespace", ""), f"{param}.namespace"))

    @property
    def joined(self) -> str:
        """As the model knows it."""
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Tools:
    def __init__(self, tools: list[dict[str, Any]], most: int) -> None:
        self.functions: list[dict[str, Any]] = []  # a chat's tools
        self.names: dict[str, ToolName] = {}  # by the joined one
        self.origins: dict[str, str] = {}  # as `Transcript.origins`
        self._most = most
        for index, raw in enumerate(tools):
            tool = as_object(raw, param := f"tools[{index}]")
            if tool.get("type") == "namespace":
                self._add_namespace(tool, param)
            elif not is_offline_search(tool):
                self._add(tool, param)

    def choice(self, choice: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
        """A chat's `tool_choice`."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return self._chosen(choice)
        listed = (as_object(tool, "tool_choice") for tool in as_list(choice.get("tools"), "tool_choice.tools"))
        allowed = [function for tool in listed for function in self._allowed(tool)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}

    def _allowed(self, tool: dict[str, Any]) -> list[dict[str, Any]]:
        if tool.get("type") != "namespace":
            return [self._chosen(tool)]
        return [{"function": {"name": key}} for key, name in self.names.items() if name.namespace == tool.get("name")]

    def _chosen(self, tool: dict[str, Any]) -> dict[str, Any]:
        _check_type(tool, "tool_choice")
        return {"function": {"name": ToolName.of(tool, "tool_choice").joined}}

    def _add_namespace(self, namespace: dict[str, Any], param: str) -> None:
        """Its description goes before that of its first tool."""
        name, about = (as_text(namespace.get(key, ""), f"{param}.{key}") for key in ("name", "description"))
        for index, raw in enumerate(as_list(namespace.get("tools"), f"{param}.tools")):
            function = self._add(as_object(raw, inner := f"{param}.tools[{index}]"), inner, name)
            if about and not index:
                heading = f"About the tools named {ToolName('*', name).joined}: {about}"
                function["description"] = f"{heading}\n\n{function.get('description', '')}".rstrip()

    def _add(self, tool: dict[str, Any], param: str, namespace: str = "") -> dict[str, Any]:
        if len(self.functions) == self._most:
            raise RequestError(f"tools may hold at most {self._most} tools (max_messages).", "tools")
        _check_type(tool, param)
        refuse_unread(
            tool, (*_FUNCTION_KEYS, "format", "output_schema"), param, "Put a function's schema in parameters."
        )
        name = ToolName(as_text(tool.get("name"), f"{param}.name"), namespace, tool["type"] == "custom")
        function = _custom_function(tool, param) if name.custom else {k: tool[k] for k in _FUNCTION_KEYS if k in tool}
        function["name"], own = name.joined, f"tools[{len(self.functions)}]"
        self.origins |= {own: param, f"{own}.function": param}
        self.names[name.joined] = name
        self.functions.append({"type": "function", "function": function})
        return function


def is_offline_search(tool: dict[str, Any]) -> bool:
    """Codex offers every model a search of OpenAI's cached pages unless it is told not to, and works without one."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def custom_input(arguments: str) -> str:
    """The text in the arguments of a custom tool's call. If they have no one text, it is they themselves."""
    try:
        [text] = json.loads(arguments).values()
    except (ValueError, AttributeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments


def _check_type(tool: dict[str, Any], param: str) -> None:
    if tool.get("type") not in ("function", "custom"):
        message = f"{param}.type must be function, custom or namespace: this server runs no tool itself."
        raise RequestError(message, f"{param}.type")
    if "function" in tool:
        raise RequestError(f"{param} is in a chat's form. Here name and parameters stand beside type.", param)


def _custom_function(tool: dict[str, Any], param: str) -> dict[str, Any]:
    """A regex is enforced. A Lark grammar is only shown, since the input is a string within another grammar."""
    format = as_object(tool.get("format", {}), f"{param}.format")
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    function: dict[str, Any] = {key: tool[key] for key in ("name", "description") if key in tool}
    function["parameters"] = {"type": "object", "properties": {CUSTOM_PARAMETER: text}, "required": [CUSTOM_PARAMETER]}
    if format.get("type") == "grammar":
        definition = as_text(format.get("definition"), f"{param}.format.definition")
        if format.get("syntax") == "regex":
            text["pattern"], function["strict"] = f"^(?:{definition})$", True
        else:
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
    return function
