"""Puts output events into a message's blocks, and into the events that stream them."""

import dataclasses
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.events import FinishInfo, OutputEvent
from vl_engine.frontend.generation import Generation
from vl_engine.protocol.fields import as_json
from vl_serve.api.chat import region_object
from vl_serve.api.encoding import json_pieces, server_sent_event
from vl_serve.api.errors import ApiError
from vl_serve.api.formatter import Formatter
from vl_serve.api.messages import shapes
from vl_serve.api.messages.request import MessagesRequest
from vl_serve.api.service import RequestContext

_SIGNATURE = "unsigned"  # some clients send thinking back only if it has one, and nothing here checks it
_DELTAS = {  # by a block's type: that of its deltas, and their key
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesFormatter(Formatter):
    def __init__(
        self, generation: Generation, fields: MessagesRequest, context: RequestContext, model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(generation, fields, context, tokenizer)
        self._envelope = {"id": context.id, "type": "message", "role": "assistant", "model": model}
        self._index, self._open = -1, ""  # of the stream's latest block, and its type until it is closed

    def answer(self, choices: Sequence[OutputEvent]) -> Iterator[str]:
        [choice] = choices
        assert choice.finish
        blocks = []
        if choice.reasoning and self._include_reasoning:
            blocks.append({"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE})
        if choice.content or not choice.tool_calls:
            blocks.append({"type": "text", "text": choice.content})
        called = [_tool_use(call.name or "", _input(call.arguments)) for call in choice.tool_calls]
        message = self._message(choice) | {"content": [*blocks, *called], "usage": self._usage()}
        return json_pieces(message | _end(choice.finish) | self._closing_fields(choice))

    def stream(self, events: Sequence[OutputEvent]) -> Iterator[str]:
        for event in events:
            if event.first:
                yield from _encode("message_start", message=self._message(event))
            if event.reasoning and self._include_reasoning:
                if self._open != "thinking":
                    yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
                yield from self._delta(event.reasoning)
            # In the model's text, the rest of an open call comes before any content, and new calls come after it.
            for call in (call for call in event.tool_calls if call.name is None):
                yield from self._delta(call.arguments)
            if event.content or (event.finish and not event.finish.called_tools):
                if self._open != "text":
                    yield from self._start({"type": "text", "text": ""})
                yield from self._delta(event.content)
            for call in (call for call in event.tool_calls if call.name is not None):
                yield from self._start(_tool_use(call.name or "", {}))
                yield from self._delta(call.arguments)
            if event.finish:
                yield from self._stop()
                ending = {"delta": _end(event.finish), "usage": self._usage(), **self._closing_fields(event)}
                yield from _encode("message_delta", **ending)

    def stream_end(self) -> Iterator[str]:
        return _encode("message_stop")

    def stream_error(self, error: ApiError) -> Iterator[str]:
        return server_sent_event(shapes.error_body(error), "error")

    def _message(self, first: OutputEvent) -> dict[str, Any]:
        """As it stands before the first token."""
        begun: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage() | {"output_tokens": 0},
        }
        return {**self._envelope, **begun, "media": [dataclasses.asdict(item) for item in first.prefill.media]}

    def _closing_fields(self, event: OutputEvent) -> dict[str, Any]:
        regions = event.finish.regions if event.finish else None
        return super()._closing_fields(event) | ({} if regions is None else {"regions": [*map(region_object, regions)]})

    def _start(self, block: dict[str, Any]) -> Iterator[str]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield from _encode("content_block_start", index=self._index, content_block=block)

    def _delta(self, text: str) -> Iterator[str]:
        if text:
            kind, key = _DELTAS[self._open]
            yield from _encode("content_block_delta", index=self._index, delta={"type": kind, key: text})

    def _stop(self) -> Iterator[str]:
        if self._open == "thinking":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield from _encode("content_block_delta", index=self._index, delta=signature)
        if self._open:
            self._open = ""
            yield from _encode("content_block_stop", index=self._index)

    def _usage(self) -> shapes.MessageUsage:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _encode(kind: str, **fields: Any) -> Iterator[str]:
    return server_sent_event({"type": kind, **fields}, kind)


def _tool_use(name: str, input: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": input}


def _input(arguments: str) -> dict[str, Any]:
    """It must be an object. Arguments that are none, as when they were cut short, come under a key that says so."""
    try:
        as_json(parsed := json.loads(arguments), "input")
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": arguments}


def _end(finish: FinishInfo) -> dict[str, str | None]:
    if finish.reason != "stop":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if isinstance(finish.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_reason}
    return {"stop_reason": "tool_use" if finish.called_tools else "end_turn", "stop_sequence": None}
