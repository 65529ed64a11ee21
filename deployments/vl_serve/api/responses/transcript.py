"""Reads a request's input items into the form of a chat."""

from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.history import most_messages
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.protocol.fields import as_list, as_object, as_text
from vl_serve.api.responses.request import ResponsesRequest
from vl_serve.api.responses.tools import CUSTOM_PARAMETER, ToolName, Tools
from vl_serve.api.transcript import Transcript

_PART_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "input_image": "image_url",
    "input_file": "file",
    "input_video": "video_url",
}


class ResponsesTranscript(Transcript):
    def __init__(self, fields: ResponsesRequest, max_messages: int) -> None:
        super().__init__(fields)
        self._reasoning = ""  # of the items just read; it belongs to the assistant's next words or calls
        if fields.instructions:
            self._add({"role": "system", "content": fields.instructions}, "instructions", "instructions")
        if isinstance(items := [] if fields.input is None else fields.input, str):
            self._add({"role": "user", "content": items}, "input", "input")
        elif len(items) > (most := most_messages(max_messages, fields.auto_truncation)):
            raise RequestError(f"input may hold at most {most} items (max_messages).", "input")
        else:
            for index, item in enumerate(items):
                self._add_item(as_object(item, f"input[{index}]"), f"input[{index}]")
        if not self.messages:
            raise RequestError("input must hold at least one message.", "input")
        tools = Tools(fields.tools or [], max_messages)
        self.tool_names = tools.names
        self.origins |= {"messages": "input", "response_format": "text.format", **tools.origins}
        self.options |= {"tools": tools.functions, "tool_choice": tools.choice(fields.tool_choice)}
        self.options["auto_truncation"] = fields.auto_truncation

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
            case "function_call" | "custom_tool_call" as kind:
                key = "arguments" if kind == "function_call" else "input"
                refuse_unread(item, [key], param, f"Put a call's arguments in {key}.")
                name, text = ToolName.of(item, param), as_text(item.get(key), f"{param}.{key}")
                function = {"name": name.joined, "arguments": {CUSTOM_PARAMETER: text} if key == "input" else text}
                call = {"id": as_text(item.get("call_id", ""), f"{param}.call_id"), "function": function}
                if last.get("role") != "assistant":
                    self._add(last := {"role": "assistant"}, param, param)
                last.setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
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
                kinds = "message, reasoning, function_call or custom_tool_call, or the output of either call"
                raise RequestError(f"{param}.type must be {kinds}.", f"{param}.type")
        reasoning, self._reasoning, last = self._reasoning, "", self.messages[-1]
        if reasoning and last.get("role") == "assistant":
            last["reasoning"] = last.get("reasoning", "") + reasoning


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
