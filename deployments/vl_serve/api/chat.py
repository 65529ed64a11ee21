"""`/v1/chat/completions`: parses a request for the front end, and formats its events."""

import asyncio
import dataclasses
import secrets
from collections.abc import Mapping, Set
from json.encoder import encode_basestring_ascii
from typing import Annotated, Any

from pydantic import Field

from vl_engine.errors import RequestError
from vl_engine.frontend.events import OutputEvent
from vl_engine.inputs.prompts.effort import Effort
from vl_engine.outputs import Region
from vl_engine.tools.parser import ToolCallDelta
from vl_serve.api import shapes
from vl_serve.api.fields import (
    Absent,
    Empty,
    Ignored,
    Objects,
    Off,
    only,
)
from vl_serve.api.formatter import ChoicesFormatter, Formatter
from vl_serve.api.requests import MESSAGES_HELP, ConversationRequest, attribute_grammar_errors_to
from vl_serve.api.service import RequestContext, Service

_EXAMPLE = [{"role": "user", "content": "Hello"}]


class ChatRequest(ConversationRequest):
    messages: Objects = Field(description=MESSAGES_HELP, examples=[_EXAMPLE])
    logprobs: bool | None = None
    reasoning_effort: Effort | None = None

    echo: Off = None
    modalities: Annotated[Any, *only(["text"])] = None
    verbosity: Ignored = None
    functions: Empty = None
    function_call: Annotated[Any, *only("none")] = None
    audio: Absent = None
    moderation: Absent = None
    web_search_options: Absent = None
    documents: Absent = None

    @classmethod
    def _check_unknown(cls, unknown: Mapping[str, Any], known: Set[str]) -> None:
        """Gateways send the Responses API's `text.verbosity` here too. Any other `text` is content or a format."""
        if isinstance(text := unknown.get("text"), dict) and text.keys() == {"verbosity"}:
            unknown = {name: value for name, value in unknown.items() if name != "text"}
        super()._check_unknown(unknown, known)

    def _thinking(self) -> dict[str, bool | Effort | None]:
        return super()._thinking() | {"reasoning_effort": self.reasoning_effort}


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await ChatRequest.read(body)
    model = service.model_name(fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    field, constraint = fields.constraint() or ("tools", None)
    params = await fields.sampling_params(None, (fields.top_logprobs or 0) if fields.logprobs else None, constraint)
    with attribute_grammar_errors_to(field):
        read_chat = service.frontend.builder.read_chat
        conversation = await asyncio.to_thread(read_chat, fields.messages, **fields.chat_arguments())
        generation = await service.prepare(context, conversation, params, with_regions=fields.with_regions)
    return ChatFormatter(generation, fields, context, model, service.tokenizer)


class ChatFormatter(ChoicesFormatter):
    OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def _whole_choice(self, choice: OutputEvent) -> shapes.ChatChoice:
        message: shapes.AssistantMessage = {"role": "assistant", "content": choice.content}
        if choice.tool_calls:
            message["content"] = choice.content or None
            deltas = map(_tool_call_delta, choice.tool_calls)
            message["tool_calls"] = [{"id": d["id"], "type": "function", "function": d["function"]} for d in deltas]
        if choice.reasoning is not None and self._include_reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        logprobs = None if choice.logprobs is None else self._chat_logprobs(choice)
        shaped: shapes.ChatChoice = {**self._base_choice(choice), "message": message, "logprobs": logprobs}
        if choice.finish and choice.finish.regions is not None:
            shaped["regions"] = list(map(region_object, choice.finish.regions))
        return shaped

    def _chunk_choice(self, event: OutputEvent) -> shapes.ChatChunkChoice:
        delta: shapes.Delta = {"role": "assistant"} if event.first else {}
        if event.reasoning and self._include_reasoning:
            delta["reasoning"] = delta["reasoning_content"] = event.reasoning
        # Some clients take any content, even empty, for the end of the reasoning.
        if event.content or not event.reasoning_tokens or event.finish:
            delta["content"] = event.content
        if event.tool_calls:
            delta["tool_calls"] = list(map(_tool_call_delta, event.tool_calls))
        shaped: shapes.ChatChunkChoice = {**self._base_choice(event), "delta": delta}
        if event.logprobs is not None:
            shaped["logprobs"] = self._chat_logprobs(event)
        if event.finish and event.finish.regions is not None:
            shaped["regions"] = list(map(region_object, event.finish.regions))
        return shaped

    def _plain_chunk(self, event: OutputEvent) -> str:
        delta = f'"content":{encode_basestring_ascii(event.content)}' if event.content else ""
        if event.reasoning and self._include_reasoning:
            text = encode_basestring_ascii(event.reasoning)
            delta = f'"reasoning":{text},"reasoning_content":{text}{delta and ","}{delta}'
        return delta and f'"delta":{{{delta}}}'

    def _opening_fields(self, event: OutputEvent) -> dict[str, Any]:
        return {"media": [dataclasses.asdict(item) for item in event.prefill.media], **self._prompt_fields(event)}

    def _chat_logprobs(self, event: OutputEvent) -> shapes.ChatLogprobs:
        return {"content": self._logprobs.chat(zip(event.token_ids, event.logprobs or (), strict=True))}


def _tool_call_delta(call: ToolCallDelta) -> shapes.ToolCallDeltaObject:
    delta: shapes.ToolCallDeltaObject = {"index": call.index, "function": {"arguments": call.arguments}}
    if call.name is not None:
        delta.update({"id": f"call_{secrets.token_hex(12)}", "type": "function"})
        delta["function"]["name"] = call.name
    return delta


def region_object(region: Region) -> shapes.RegionObject:
    shaped: shapes.RegionObject = {
        "kind": region.kind,
        "label": region.label,
        "coordinates": list(region.coordinates),
        "media_index": region.media_index,
        "page": region.page,
    }
    if region.time is not None:
        shaped["time"] = region.time
    return shaped
