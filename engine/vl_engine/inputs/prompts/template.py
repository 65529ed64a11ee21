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
from vl_engine.inputs.prompts.tools import inline_tools
from vl_engine.inputs.prompts.unread import refuse_unread

_END = "\udffe"  # marks where the final message's text ends; no accepted input holds a lone surrogate
_SYSTEM = "\udffd"  # marks a system message that passes through the template as a user's


class ChatTemplate:
    """The checkpoint's Jinja template, or the one that the chat_template setting names."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, override: str | None) -> None:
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

        source = given_template(override) if override else checkpoint.chat_template
        try:
            self._template = environment.from_string(source) if source else None
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source or ""))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        self._needs_parts = self._drops_last(["user"], as_parts=False)  # it reads text only from a list of parts
        # As Qwen3-VL Instruct's does.
        self._drops_later_system = self._drops_last(["system", "user", "system"], self._needs_parts)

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
        if "tools" not in self._variables:
            messages, tools = inline_tools(messages, tools), ()
        try:
            values = self._shielded({**variables, "messages": messages, "tools": tools or None})
            if continue_final_message:
                _mark_end(values["messages"][-1])
            if self._drops_later_system:
                values["messages"][1:] = map(_system_as_user, values["messages"][1:])
            if self._needs_parts:
                values["messages"] = list(map(_with_parts, values["messages"]))
            text = self._template.render(values, add_generation_prompt=add_generation_prompt)
        except RequestError:
            raise
        except Exception as error:  # a template may raise anything
            reason = unshield(str(error))[:200]
            raise RequestError(f"The chat template cannot render these messages: {reason}", "messages") from None
        if self._drops_later_system:
            if text.count(f"user\n{_SYSTEM}") != sum(message["role"] == "system" for message in messages[1:]):
                raise RequestError("The chat template takes a system message only as the first.", "messages")
            text = text.replace(f"user\n{_SYSTEM}", "system\n")
        if continue_final_message and _END not in text:
            raise RequestError("The chat template does not keep the final message.", "continue_final_message")
        return text.partition(_END)[0]

    def _drops_last(self, roles: list[Role], as_parts: bool) -> bool:
        """Whether it leaves out the text of a message with the last of these roles, without a word."""
        messages = [ChatMessage(role=role, content="a") for role in (*roles, "user")]
        messages[-2]["content"] = _END
        shown = list(map(_with_parts, messages)) if as_parts else messages
        try:
            return self._template is not None and _END not in self._template.render(messages=shown)
        except Exception:  # then it refuses such a request too
            return False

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


def _system_as_user(message: ChatMessage) -> ChatMessage:
    if message["role"] != "system":
        return message
    content = message["content"]
    marked = _SYSTEM + content if isinstance(content, str) else [ContentPart(type="text", text=_SYSTEM), *content]
    return {"role": "user", "content": marked}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
