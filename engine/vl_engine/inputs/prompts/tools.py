"""Tools in Qwen's format: how they are offered to the model, and the grammar that makes it call one."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart, ToolSet
from vl_engine.protocol.fields import as_json, as_list, as_object, as_text
from vl_engine.sampling_params import StructuredOutputsParams
from vl_engine.structured.grammar import LarkGrammar, check_size, json_rule, literal
from vl_engine.structured.schema import ExpansionBudget

# The words that Qwen2.5 was trained on.
_DEFAULT_SYSTEM = "You are a helpful assistant."
_TOOLS_SECTION = (
    "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n%s\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


def read_tools(tools: Any, tool_choice: Any = None, parallel_tool_calls: bool | None = True) -> ToolSet:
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
        return ToolSet(tuple(definitions), parallel=parallel)
    named = None
    if tool_choice != "required":
        chosen = tool_choice.get("function") if isinstance(tool_choice, dict) else None
        if not isinstance(chosen, dict):
            raise RequestError('tool_choice must be "auto", "none", "required" or a named function.', "tool_choice")
        named = next((name for name in names if name == chosen.get("name")), "")
    if not names or named == "":
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return ToolSet(tuple(definitions), required=True, named=named, parallel=parallel)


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


def tool_constraint(
    tools: ToolSet, answer: StructuredOutputsParams | None = None, settings: InputSettings | None = None
) -> StructuredOutputsParams | None:
    """Combines a request's tools with its own constraint, `answer`. Calls then have arguments that fit their schemas.

    If a call is required, only calls are allowed. If it is optional, calls or the JSON `answer` are. With neither, a
    `strict` tool's calls are still held to its schema, and text may come before them or in their place.
    """
    settings = settings or InputSettings()
    functions = [tool["function"] for tool in tools.definitions if tools.named in (None, tool["function"]["name"])]
    free_text = not tools.required and not answer
    if not functions or (free_text and not any(function.get("strict") is True for function in functions)):
        return answer
    if answer and not answer.json_object and answer.json is None:
        raise RequestError("With tools, the only structured output is JSON.", "structured_outputs")
    arguments = [_arguments_of(each, enforced=not free_text or each.get("strict") is True) for each in functions]
    check_size([*arguments, StructuredOutputsParams(choice=[each["name"] for each in functions])], settings, "tools")
    config, budget, sources = settings.structured_outputs_config, ExpansionBudget(), []
    more = r' ("\n" "<tool_call>" call)*' if tools.parallel and not tools.named else ""
    rules = [f'start: "<tool_call>" call{more}']
    if free_text:
        rules = [f"start: TEXT | opening call{more}", 'opening[lazy]: TEXT "<tool_call>"', "TEXT: /(?s:.*)/"]
    elif answer and not tools.required:
        check_size([answer], settings)
        rules += ["  | answer", f"answer: {json_rule(answer, config, budget)}"]
        sources.append((len(rules), "response_format", "response_format"))
    rules.append(rf'call: "\n" ({" | ".join(f"tool_{i}" for i in range(len(functions)))}) "}}\n</tool_call>"')
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        subject = f"The schema of the tool {function['name']!r}"
        rules.append(f"tool_{index}: {literal(opening)} arguments_{index}")
        try:
            rules.append(f"arguments_{index}: {json_rule(arguments[index], config, budget, subject)}")
        except RequestError as error:
            raise RequestError(str(error), "tools") from None
        sources.append((len(rules), subject, "tools"))
    return LarkGrammar(grammar="\n".join(rules), param="tools", sources=tuple(sources))


def _arguments_of(function: dict[str, Any], enforced: bool) -> StructuredOutputsParams:
    """A function takes no argument that it does not list."""
    parameters = (function.get("parameters") or {"properties": {}}) if enforced else {}
    return StructuredOutputsParams(json={"type": "object"} | parameters, disable_additional_properties=True)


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
