"""Finds the chat template, and renders it in a sandbox with the settings that transformers gives Jinja."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.processor_files import given_template
from vl_engine.checkpoints.tokenizer import Tokenizer, unshield
from vl_engine.errors import RequestError, StartupError
from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart, Conversation, Role
from vl_engine.inputs.prompts.effort import EFFORT_BUDGETS, nearest_effort
from vl_engine.inputs.prompts.inline_tools import inline_tools
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.tools.formats import FORMATS, format_of

_END = "\udffe"  # marks where the final message's text ends; no accepted input holds a lone surrogate
_SYSTEM = "\udffd"  # marks a system message that passes through the template as a user's
_ABSENT = "\udffc"  # the text of a user's message that is there only because the template demands one


class ChatTemplate:
    """The checkpoint's Jinja template, or the one that the chat_template setting names."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        override: str | None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` is the setting default_chat_template_kwargs."""
        self._tokenizer = tokenizer
        config = checkpoint.read_json("tokenizer_config.json")
        tokens = {name: config.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = self._to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        environment.globals |= {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items() if t}
        self._reserved = {"messages", "tools", "add_generation_prompt", "chat_template", *tokens, *environment.globals}

        self.source = source = given_template(override) if override else checkpoint.chat_template
        try:
            self._template = environment.from_string(source) if source else None
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source or ""))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        self.tool_format = format_of(source if source and "tools" in self._variables else "")
        self._defaults = defaults or {}
        # What it cannot take is found by trying it.
        self._needs_parts = False
        self._needs_parts = self._shows_last("user") is False  # it reads text only from a list of parts
        later_system = self._shows_last("system", "user", "system")  # Qwen3-VL Instruct's drops it; Qwen3.5's fails
        works = self._try(["user"]) is not None
        self._drops_later_system = works and not later_system
        self._checks_system = works and later_system is None
        self._needs_user = works and self._try(["system"]) is None
        levels = list(EFFORT_BUDGETS)[1:] if "reasoning_effort" in self._variables else []
        self._efforts = [level for level in levels if self._try(["user"], reasoning_effort=level) is not None]

    def variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A request's chat_template_kwargs over the server's. An effort also turns thinking on or off."""
        variables: dict[str, Any] = {}
        for layer in (self._defaults, given):
            effort = layer.get("reasoning_effort")
            if effort not in (None, *EFFORT_BUDGETS):
                message = f"reasoning_effort must be one of {', '.join(EFFORT_BUDGETS)}."
                raise RequestError(message, "chat_template_kwargs")
            variables |= {**({"enable_thinking": effort != "none"} if effort else {}), **layer}
        if variables.get("reasoning_effort") == "none":
            del variables["reasoning_effort"]
        return variables

    def thinking_budget(self, conversation: Conversation) -> int | None:
        """For what the template does not do itself: some open the reasoning in any case, and most know no efforts."""
        variables = conversation.template_kwargs
        if variables.get("enable_thinking") is False:
            return 0
        return None if self._efforts else EFFORT_BUDGETS.get(variables.get("reasoning_effort", ""))

    def render(self, conversation: Conversation) -> str:
        """The prompt's text. Special tokens in the request's own strings are shielded: see `Tokenizer.shield`."""
        messages, tools, variables = conversation.messages, conversation.tools.definitions, conversation.template_kwargs
        continue_final_message = conversation.continue_final_message
        add_generation_prompt = conversation.add_generation_prompt and not continue_final_message
        if self._template is None:
            raise RequestError("This model has no chat template. Start the server with chat_template.", "messages")
        if taken := sorted(self._reserved.intersection(variables)):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")
        refuse_unread(variables, self._variables, "chat_template_kwargs")
        if self._efforts and (effort := variables.get("reasoning_effort")):
            variables = {**variables, "reasoning_effort": nearest_effort(effort, self._efforts)}
        if "tools" not in self._variables:
            messages, tools = inline_tools(messages, tools), ()
        try:
            messages = list(map(self._with_arguments, messages))
            values = self._shielded({**variables, "messages": messages, "tools": tools or None})
            if continue_final_message:
                _mark_end(values["messages"][-1])
            values["messages"], disguised = self._accepted(values["messages"])
            text = self._template.render(values, add_generation_prompt=add_generation_prompt)
        except RequestError:
            raise
        except Exception as error:  # a template may raise anything
            reason = unshield(str(error))[:200]
            raise RequestError(f"The chat template cannot render these messages: {reason}", "messages") from None
        if text.count(f"user\n{_SYSTEM}") != disguised:
            raise RequestError("The chat template takes a system message only as the first.", "messages")
        text = text.replace(f"user\n{_SYSTEM}", "system\n")
        text = text.replace(f"<|im_start|>user\n{_ABSENT}<|im_end|>\n", "").replace(_ABSENT, "")
        if continue_final_message and _END not in text:
            raise RequestError("The chat template does not keep the final message.", "continue_final_message")
        return text.partition(_END)[0]

    def _with_arguments(self, message: ChatMessage) -> ChatMessage:
        if "tool_calls" not in message:
            return message
        message, convert = message.copy(), FORMATS[self.tool_format].earlier_arguments
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": convert(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message

    def _accepted(self, messages: list[ChatMessage]) -> tuple[list[ChatMessage], int]:
        """The messages in a form that the template takes, and how many system messages pass as a user's in it."""
        first = messages[0]
        refused = self._checks_system and not isinstance(first["content"], str)  # it has an image
        kept = int(first["role"] == "system" and not refused)
        disguised, rest = 0, messages[kept:]
        if self._drops_later_system:
            disguised, rest = sum(message["role"] == "system" for message in rest), list(map(_system_as_user, rest))
        if self._needs_user and (not any(map(_is_question, rest)) or rest[0]["role"] == "tool"):
            rest.insert(0, ChatMessage(role="user", content=_ABSENT))
        messages = messages[:kept] + rest
        return list(map(_with_parts, messages)) if self._needs_parts else messages, disguised

    def _shows_last(self, *roles: Role) -> bool | None:
        """Whether it keeps the text of a message with the last of these roles. None if it raises an error."""
        text = self._try([*roles, "user"])
        return None if text is None else f"message {len(roles) - 1}" in text

    def _try(self, roles: list[Role], **variables: Any) -> str | None:
        messages = [ChatMessage(role=role, content=f"message {index}") for index, role in enumerate(roles)]
        shown = list(map(_with_parts, messages)) if self._needs_parts else messages
        try:
            return self._template.render(messages=shown, **variables) if self._template else None
        except Exception:  # a template may raise anything
            return None

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.shield(value)
        if isinstance(value, Mapping):
            return {self._shielded(key): self._shielded(item) for key, item in value.items()}
        return [self._shielded(item) for item in value] if isinstance(value, list | tuple) else value

    def _to_json(self, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own filter would escape HTML."""
        text = json.dumps(value, ensure_ascii=False, **options)
        if ensure_ascii:
            text = self._tokenizer.shield(json.dumps(json.loads(unshield(text)), **options))
        return text


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _mark_end(message: ChatMessage) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END
    else:
        message["content"].append({"type": "text", "text": _END})


def _with_parts(message: ChatMessage) -> ChatMessage:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _is_question(message: ChatMessage) -> bool:
    """Qwen's templates take a user's message that begins with this tag for a tool's result."""
    content = message["content"]
    text = content if isinstance(content, str) else content[0].get("text", "")
    return message["role"] == "user" and not unshield(text).lstrip().startswith("<tool_response>")


def _system_as_user(message: ChatMessage) -> ChatMessage:
    if message["role"] != "system":
        return message
    content = message["content"]
    marked = _SYSTEM + content if isinstance(content, str) else [ContentPart(type="text", text=_SYSTEM), *content]
    return {"role": "user", "content": marked}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
