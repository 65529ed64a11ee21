"""Reads Anthropic's messages, blocks and tools into the form of a chat."""

import json
from collections.abc import Iterator
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.messages import PARTS_PER_MESSAGE
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.protocol.fields import as_list, as_object, as_text
from vl_serve.api.messages.request import MessagesRequest
from vl_serve.api.transcript import Transcript

_Part = tuple[dict[str, Any], str]  # of a chat's message, with the field that it came from
_Tool = tuple[dict[str, Any], str]  # a chat's function, likewise

# Claude Code's note to Anthropic's billing. It changes with each request, so no prefix would ever be found cached.
_BILLING_NOTE = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BLOCKS = "text, image, document, search_result, thinking, tool_use or tool_result"


class MessagesTranscript(Transcript):
    def __init__(self, fields: MessagesRequest, max_messages: int) -> None:
        super().__init__(fields)
        self._blocks_left = max_messages * PARTS_PER_MESSAGE
        if not 0 < len(fields.messages) <= max_messages:
            raise RequestError(f"messages must hold from 1 to {max_messages} messages (max_messages).", "messages")
        self.origins |= {"stop": "stop_sequences", "response_format": "output_config.format"}
        self._tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools or ())]
        self._removed: set[str] = set()  # the names of tools that are no longer offered
        self._positions = {function["name"]: index for index, (function, _) in enumerate(self._tools)}
        self._read_turn("system", fields.system or "", "system")
        for index, raw in enumerate(fields.messages):
            message = as_object(raw, param := f"messages[{index}]")
            if message.get("role") not in ("user", "assistant", "system"):
                raise RequestError(f"{param}.role must be user, assistant or system.", f"{param}.role")
            refuse_unread(message, ["content"], param)
            self._read_turn(message["role"], message.get("content"), f"{param}.content")
        last = self.messages[-1] if self.messages else {}
        if last.get("role") == "assistant" and not last["tool_calls"]:  # the start of the answer
            self.options.setdefault("continue_final_message", True)
        self.options["tools"] = self._offered_tools()
        self.options |= _tool_choice(fields.tool_choice or {"type": "auto"})

    def _read_turn(self, role: str, content: Any, param: str) -> None:
        """Each tool's result becomes a message of its own, before the rest of the user's."""
        parts: list[_Part] = []
        calls, thoughts, unseen = [], [], 0  # the last counts blocks that are no part of this message
        for block, name in self._blocks(content, param):
            match block.get("type"), role:
                case "thinking", "assistant":
                    thoughts.append(as_text(block.get("thinking"), f"{name}.thinking"))
                case "redacted_thinking", "assistant":
                    pass  # another model's, and encrypted
                case "tool_use", "assistant":
                    calls.append(_call(block, name))
                case "tool_result", "user":
                    self._read_result(block, name)
                    unseen += 1
                case "tool_addition" | "tool_removal", "system" | "user":
                    self._change_tools(block, name)
                    unseen += 1
                case "text", "system" if str(block.get("text")).startswith(_BILLING_NOTE):
                    pass
                case _:
                    parts += self._parts(block, name)
        if role == "assistant":
            self._add_parts({"role": role, "reasoning": "\n\n".join(thoughts), "tool_calls": calls}, parts, param)
        elif parts or (role == "user" and not unseen):
            self._add_parts({"role": role}, parts, param)

    def _read_result(self, block: dict[str, Any], param: str) -> None:
        refuse_unread(block, ["content"], param, "Put a tool's result in content.")
        parts = self._inner_parts(block.get("content", ""), f"{param}.content")
        if block.get("is_error") is True:
            parts = _text("Error:", param) + parts
        call_id = as_text(block.get("tool_use_id"), f"{param}.tool_use_id")
        self._add_parts({"role": "tool", "tool_call_id": call_id}, parts, param)

    def _add_parts(self, message: dict[str, Any], parts: list[_Part], param: str) -> None:
        """Clients write blocks of text as separate paragraphs, and a chat's parts are joined as they are."""
        content: list[dict[str, Any]] = []
        for part, origin in parts:
            if "text" in part and content and not content[-1].get("text", "\n").endswith("\n"):
                part = {"text": "\n" + part["text"]}
            name = f"messages[{len(self.messages)}].content[{len(content)}]"
            self.origins |= dict.fromkeys((name, f"{name}.url"), origin)
            content.append(part)
        self._add(message | {"content": content}, param, param)

    def _blocks(self, content: Any, param: str) -> Iterator[tuple[dict[str, Any], str]]:
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        elif not isinstance(content, list):
            raise RequestError(f"{param} must be a string or a list of blocks.", param)
        self._blocks_left -= len(content)
        if self._blocks_left < 0:
            raise RequestError("messages holds too many blocks (max_messages).", "messages")
        for index, block in enumerate(content):
            yield as_object(block, name := f"{param}[{index}]"), name

    def _inner_parts(self, content: Any, param: str) -> list[_Part]:
        return [part for block, name in self._blocks(content, param) for part in self._parts(block, name)]

    def _parts(self, block: dict[str, Any], param: str) -> list[_Part]:
        match block.get("type"):
            case "text":
                refuse_unread(block, ["text", "citations"], param)
                return _text(block.get("text"), f"{param}.text")
            case "tool_reference":
                return _text(block.get("tool_name"), f"{param}.tool_name")
            case "search_result":
                heading = [part for key in ("title", "source") for part in _text(block.get(key, ""), f"{param}.{key}")]
                return heading + self._inner_parts(block.get("content"), f"{param}.content")
            case "image" | "document":
                refuse_unread(block, ["source", "context", "citations"], param)
                heading = [part for key in ("title", "context") for part in _text(block.get(key, ""), f"{param}.{key}")]
                return heading + self._source(block.get("source"), block["type"], f"{param}.source")
        raise RequestError(f"{param}.type must be one that this role sends: {_BLOCKS}.", f"{param}.type")

    def _source(self, raw: Any, kind: str, param: str) -> list[_Part]:
        source = as_object(raw, param)
        match source.get("type"), kind:
            case "base64", _:
                url = "data:;base64," + as_text(source.get("data"), f"{param}.data")
            case "url", _:
                url = as_text(source.get("url"), f"{param}.url")
            case "text", "document":
                return _text(source.get("data"), f"{param}.data")
            case "content", "document":
                return self._inner_parts(source.get("content"), f"{param}.content")
            case _:
                raise RequestError(f"{param}.type must be base64 or url: this server stores no files.", f"{param}.type")
        return [({"type": "image" if kind == "image" else "file", "url": url}, param)]

    def _change_tools(self, block: dict[str, Any], param: str) -> None:
        """A template has one list of tools, so the model sees those that are offered at the conversation's end."""
        change, adds = as_object(block.get("tool"), param := f"{param}.tool"), block["type"] == "tool_addition"
        if adds and change.get("type") == "tool_definition":
            tool = _tool(change.get("definition"), f"{param}.definition")
            position = self._positions.setdefault(name := tool[0]["name"], len(self._tools))
            self._tools[position : position + 1] = [tool]
        elif change.get("type") != "tool_reference":
            raise RequestError(f"{param}.type must be tool_reference, or tool_definition to add one.", f"{param}.type")
        elif (name := as_text(change.get("name"), f"{param}.name")) not in self._positions:
            raise RequestError(f"{param}.name must name a tool in tools, or one added earlier.", f"{param}.name")
        if adds:
            self._removed.discard(name)
        else:
            self._removed.add(name)

    def _offered_tools(self) -> list[dict[str, Any]]:
        offered = [(function, param) for function, param in self._tools if function["name"] not in self._removed]
        for index, (_, param) in enumerate(offered):
            own = f"tools[{index}]"
            self.origins |= {
                own: param,
                f"{own}.function": param,
                f"{own}.function.parameters": f"{param}.input_schema",
            }
        return [{"type": "function", "function": function} for function, _ in offered]


def _tool(raw: Any, param: str) -> _Tool:
    tool = as_object(raw, param)
    if tool.get("type", "custom") != "custom" or "input_schema" not in tool:
        message = f"{param} needs an input_schema: this server runs no tool itself, and knows none of Anthropic's."
        raise RequestError(message, f"{param}.input_schema")
    function: dict[str, Any] = {"name": as_text(tool.get("name"), f"{param}.name")}
    if "description" in tool:
        function["description"] = tool["description"]
    if examples := as_list(tool.get("input_examples", []), f"{param}.input_examples"):
        shown = json.dumps(examples, ensure_ascii=False)
        function["description"] = f"{function.get('description', '')}\n\nExamples of arguments: {shown}".lstrip()
    function |= {"parameters": tool["input_schema"]} | ({"strict": True} if tool.get("strict") is True else {})
    return function, param


def _text(text: Any, param: str) -> list[_Part]:
    return [({"text": text}, param)] if as_text(text, param) else []


def _call(block: dict[str, Any], param: str) -> dict[str, Any]:
    refuse_unread(block, ["input"], param, "Put a call's arguments in input.")
    function = {"name": as_text(block.get("name"), f"{param}.name"), "arguments": block.get("input")}
    return {"id": as_text(block.get("id"), f"{param}.id"), "function": function}


def _tool_choice(choice: dict[str, Any]) -> dict[str, Any]:
    kind = str(choice.get("type"))
    chosen = {"function": {"name": choice.get("name")}} if kind == "tool" else _TOOL_CHOICES.get(kind)
    if not chosen:
        raise RequestError("tool_choice.type must be auto, any, tool or none.", "tool_choice.type")
    return {"tool_choice": chosen, "parallel_tool_calls": choice.get("disable_parallel_tool_use") is not True}
