"""Writes tools and their calls into the messages' text, in Qwen2.5's words, for a chat template that drops them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart

# The words that Qwen2.5 was trained on.
_DEFAULT_SYSTEM = "You are a helpful assistant."
_TOOLS_SECTION = (
    "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n%s\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


def inline_tools(messages: list[ChatMessage], tools: Sequence[dict[str, Any]]) -> list[ChatMessage]:
    """Writes the tools, the calls and their results into the messages' own text, for a template that drops them."""
    inlined: list[ChatMessage] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            wrapped = (("\n<tool_response>\n", result["content"], "\n</tool_response>") for result in run)
            _, *pieces = (piece for result in wrapped for piece in result)
            inlined.append({"role": "user", "content": _joined("<tool_response>\n", *pieces)})
        else:
            inlined += map(_with_calls_inlined, run)
    if tools:
        if inlined[0]["role"] != "system":
            inlined.insert(0, {"role": "system", "content": _DEFAULT_SYSTEM})
        section = _TOOLS_SECTION % "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        inlined[0] = {**inlined[0], "content": _joined(inlined[0]["content"], section)}
    return inlined


def _with_calls_inlined(message: ChatMessage) -> ChatMessage:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    if not calls:
        return message
    text = "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)
    inlined: ChatMessage = {
        "role": "assistant",
        "content": _joined(message["content"], text if message["content"] else text[1:]),
    }
    if "reasoning_content" in message:
        inlined["reasoning_content"] = message["reasoning_content"]
    return inlined


def _joined(*contents: Any) -> str | list[ContentPart]:
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    parts: list[ContentPart] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
