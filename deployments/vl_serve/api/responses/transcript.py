"""Reads a request's input items and tools into the form of a chat, and names a chat's errors as the client would."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.protocol.fields import as_list, as_object, as_text

_PART_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "input_image": "image_url",
    "input_file": "file",
    "input_video": "video_url",
}
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_MESSAGE = re.compile(r"messages\[(\d+)\](\.content)?")


class Transcript:
    """A chat's messages, each with the field of the request that it came from."""

    def __init__(self, instructions: str | None, items: str | list[dict[str, Any]] | None, most_items: int) -> None:
        self.messages: list[dict[str, Any]] = []
        self._origins: list[tuple[str, str]] = []  # of each message, and of its content
        self._reasoning = ""  # of the items just read; it belongs to the assistant's next words or calls
        if instructions:
            self._add({"role": "system", "content": instructions}, "instructions", "instructions")
        if isinstance(items, str):
            self._add({"role": "user", "content": items}, "input", "input")
        elif len(items or ()) > most_items:
            raise RequestError(f"input may hold at most {most_items} items (max_messages).", "input")
        else:
            for index, item in enumerate(items or ()):
                self._add_item(as_object(item, f"input[{index}]"), f"input[{index}]")
        if not self.messages:
            raise RequestError("input must hold at least one message.", "input")

    def field_name(self, param: str) -> str:
        """The request's own name for a field of the chat."""
        if found := _MESSAGE.match(param):
            return self._origins[int(found[1])][bool(found[2])] + param[found.end() :]
        return {"messages": "input", "response_format": "text.format"}.get(param, param.replace("].function", "]"))

    @contextlib.contextmanager
    def naming_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if error.param and (name := self.field_name(error.param)) != error.param:
                error.args = (re.sub(rf"(?<!\w){re.escape(error.param)}", name, str(error), count=1),)
                error.param = name
            raise

    def _add(self, message: dict[str, Any], origin: str, content_origin: str) -> None:
        self.messages.append(message)
        self._origins.append((origin, content_origin))

    def _add_item(self, item: dict[str, Any], param: str) -> None:
        last = self.messages[-1] if self.messages else {}
        match item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                content = _content(item.get("content"), f"{param}.content")
                if item.get("role") == "assistant" and last.get("tool_calls"):  # one answer's text after its calls
                    refuse_unread(item, ["content"], param)
                    last["content"] = [*_as_parts(last.get("content", [])), *_as_parts(content)]
                else:
                    refuse_unread(item, ["content", "images"], param)
                    message = {"role": item.get("role"), "content": content, "images": item.get("images")}
                    self._add(message, param, f"{param}.content")
            case "function_call":
                refuse_unread(item, ["arguments"], param, "Put a call's arguments in arguments.")
                function = {key: as_text(item.get(key), f"{param}.{key}") for key in ("name", "arguments")}
                call = {"id": as_text(item.get("call_id", ""), f"{param}.call_id"), "function": function}
                if last.get("role") != "assistant":
                    self._add(last := {"role": "assistant"}, param, param)
                last.setdefault("tool_calls", []).append(call)
            case "function_call_output":
                refuse_unread(item, ["output"], param, "Put a call's result in output.")
                call_id = as_text(item.get("call_id", ""), f"{param}.call_id")
                output = _content(item.get("output"), f"{param}.output")
                self._add({"role": "tool", "tool_call_id": call_id, "content": output}, param, f"{param}.output")
            case "reasoning":
                refuse_unread(item, ["content"], param, "Put the reasoning in the parts of content.")
                self._reasoning += _reasoning_text(item, param)
                return
            case "item_reference":
                advice = "Send the item itself; in most clients, set store to false."
                raise RequestError(f"{param} refers to a stored item, and this server stores nothing. {advice}", param)
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
                raise RequestError(f"{param}.type must be {kinds}.", f"{param}.type")
        reasoning, self._reasoning, last = self._reasoning, "", self.messages[-1]
        if reasoning and last.get("role") == "assistant":
            last["reasoning"] = last.get("reasoning", "") + reasoning


def chat_tools(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    return [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]


def chat_tool_choice(choice: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _chat_tool(choice, "tool_choice")
    tools = [_chat_tool(tool, "tool_choice") for tool in as_list(choice.get("tools"), "tool_choice.tools")]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _chat_tool(raw: Any, param: str) -> dict[str, Any]:
    tool = as_object(raw, param)
    if tool.get("type") != "function":
        raise RequestError(f"{param}.type must be function: this server runs no tool itself.", f"{param}.type")
    if "function" in tool:
        raise RequestError(f"{param} is in a chat's form. Here name and parameters stand beside type.", param)
    refuse_unread(tool, _FUNCTION_KEYS, param, "Put a function's schema in parameters.")
    return {"type": "function", "function": {key: tool[key] for key in _FUNCTION_KEYS if key in tool}}


def _reasoning_text(item: dict[str, Any], param: str) -> str:
    """Summaries and encrypted content come from other servers' models, and are not this one's to continue."""
    parts = enumerate(as_list(item.get("content", []), f"{param}.content"))
    names = [(f"{param}.content[{index}]", part) for index, part in parts]
    return "".join(as_text(as_object(part, name).get("text"), f"{name}.text") for name, part in names)


def _content(content: Any, param: str) -> Any:
    """Whatever is neither a list nor a part of this API is left for the chat's reader to judge."""
    if not isinstance(content, list):
        return content
    return [_part(part, f"{param}[{index}]") if isinstance(part, dict) else part for index, part in enumerate(content)]


def _part(part: dict[str, Any], param: str) -> dict[str, Any]:
    kind = str(part.get("type"))
    if part.get("file_id") is not None:
        message = f"{param}.file_id is not supported: this server stores no files. Send the file as a data URL."
        raise RequestError(message, f"{param}.file_id")
    if kind == "input_audio":
        raise RequestError(f"{param}.type must be input_text, input_image, input_file or input_video.", f"{param}.type")
    return part | {"type": _PART_TYPES[kind]} if kind in _PART_TYPES else part


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]
