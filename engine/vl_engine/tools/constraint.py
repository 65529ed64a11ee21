"""The grammar that makes a model call a tool, and holds the arguments to the tool's schema."""

from typing import Any

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.sampling_params import StructuredOutputsParams
from vl_engine.structured.grammar import LarkGrammar, check_size, enforceable, json_rule, refusing
from vl_engine.structured.schema import ExpansionBudget
from vl_engine.tools.formats import FORMATS
from vl_engine.tools.toolset import ToolSet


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
    if not functions or (free_text and not tools.has_strict):
        return answer
    if answer and not answer.json_object and answer.json is None:
        raise RequestError("With tools, the only structured output is JSON.", "structured_outputs")
    names = [each["name"] for each in functions]
    schemas = [_arguments_of(each, enforced=not free_text or each.get("strict") is True) for each in functions]
    check_size(
        [*(StructuredOutputsParams(json=each) for each in schemas), StructuredOutputsParams(choice=names)],
        settings,
        "tools",
    )
    config, budget, sources = settings.structured_outputs_config, ExpansionBudget(), []
    more = r' ("\n" "<tool_call>" call)*' if tools.parallel and not tools.named else ""
    rules = [f'start: "<tool_call>" call{more}']
    if free_text:
        rules = [f"start: TEXT | opening call{more}", 'opening[lazy]: TEXT "<tool_call>"', "TEXT: /(?s:.*)/"]
    elif answer and not tools.required:
        check_size([answer], settings)
        rules += ["  | answer", f"answer: {json_rule(answer, config, budget)}"]
        sources.append((range(len(rules), len(rules) + 1), "response_format", "response_format"))
    rules.append(rf'call: "\n" ({" | ".join(f"tool_{i}" for i in range(len(functions)))}) "\n</tool_call>"')
    format = FORMATS[tools.format]
    rules += format.shared_rules()
    for index, (name, schema) in enumerate(zip(names, schemas, strict=True)):
        subject, first = f"The schema of the tool {name!r}", len(rules) + 1
        with refusing("tools", subject):
            rules += format.call_rules(f"tool_{index}", name, enforceable(schema, True, budget), config, budget)
        sources.append((range(first, len(rules) + 1), subject, "tools"))
    return LarkGrammar(grammar="\n".join(rules), param="tools", sources=tuple(sources))


def _arguments_of(function: dict[str, Any], enforced: bool) -> dict[str, Any]:
    """A function takes no argument that it does not list."""
    parameters = (function.get("parameters") or {"properties": {}}) if enforced else {}
    return {"type": "object"} | parameters
