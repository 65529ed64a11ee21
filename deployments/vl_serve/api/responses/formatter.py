"""Puts output events into a response's items, and into the events that stream them."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.generation import Generation
from vl_engine.tools.parser import ToolCallDelta
from vl_serve.api.chat import region_object
from vl_serve.api.encoding import json_pieces, server_sent_event
from vl_serve.api.errors import ApiError
from vl_serve.api.formatter import Formatter
from vl_serve.api.responses import shapes
from vl_serve.api.responses.items import OutputCall, OutputItem, OutputMessage, OutputReasoning, TokenLogprobs
from vl_serve.api.responses.request import ResponsesRequest
from vl_serve.api.responses.tools import ToolName
from vl_serve.api.service import RequestContext

_Events = Iterator[tuple[str, dict[str, Any]]]  # each a type and its fields, to be encoded before the next is made


class ResponsesFormatter(Formatter):
    """One item is open at a time: the last. A whole answer takes the same steps as a stream, and drops its events."""

    def __init__(
        self,
        generation: Generation,
        fields: ResponsesRequest,
        context: RequestContext,
        model: str,
        tokenizer: Tokenizer,
        tool_names: Mapping[str, ToolName],  # by the names that the model knows
    ) -> None:
        super().__init__(generation, fields, context, tokenizer)
        params = generation.requests[0].params
        text = fields.text.model_dump(by_alias=True, exclude_none=True) if fields.text else {}
        self._response: dict[str, Any] = {
            "id": context.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": fields.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": params.logprobs or 0,
            "text": {"format": {"type": "text"}} | text,
            "reasoning": {"effort": fields.reasoning.effort if fields.reasoning else None, "summary": None},
            "tools": fields.tools or [],
            "tool_choice": fields.tool_choice or "auto",
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "truncation": fields.truncation or "disabled",
            "metadata": fields.metadata or {},
            "previous_response_id": None,
            "store": False,
            "background": False,
        }
        self._items: list[OutputItem] = []
        self._unsent: TokenLogprobs = []  # of tokens that have added no text yet
        self._numbers, self._tool_names = itertools.count(), tool_names

    def answer(self, choices: Sequence[OutputEvent]) -> Iterator[str]:
        for _ in self._advance(choices[0]):
            pass
        return json_pieces(self._snapshot())

    def stream(self, events: Sequence[OutputEvent]) -> Iterator[str]:
        for event in events:
            for kind, fields in self._advance(event):
                yield from self._encode(kind, fields)

    def stream_end(self) -> Iterator[str]:
        return self._encode(f"response.{self._response['status']}", {"response": self._snapshot()})

    def stream_error(self, error: ApiError) -> Iterator[str]:
        # The published type has these fields at its top, and the `openai` package raises only for those in `error`.
        body = error.body()
        yield from self._encode("error", {"code": error.code, "message": str(error), "param": error.param, **body})
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}, "usage": self._usage()}
        if item := self._open_item():
            item.status = "incomplete"
        yield from self.stream_end()

    def _encode(self, kind: str, fields: dict[str, Any]) -> Iterator[str]:
        return server_sent_event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _snapshot(self) -> dict[str, Any]:
        return {**self._response, "output": (item.shaped() for item in self._items)}

    def _advance(self, event: OutputEvent) -> _Events:
        if event.first:
            self._response["media"] = [dataclasses.asdict(item) for item in event.prefill.media]
            yield "response.created", {"response": self._snapshot()}
            yield "response.in_progress", {"response": self._snapshot()}
        if event.logprobs:
            self._unsent += list(zip(event.token_ids, event.logprobs, strict=True))[event.reasoning_tokens :]
        if event.reasoning and self._include_reasoning:
            yield from self._add_reasoning(event.reasoning)
        # In the model's text, the rest of an open call comes before any content, and new calls come after it.
        for call in (call for call in event.tool_calls if call.name is None):
            yield from self._add_arguments(call)
        if event.content or self._ends_without_answer(event):
            yield from self._add_text(event.content)
        for call in (call for call in event.tool_calls if call.name is not None):
            yield from self._open(OutputCall(self._tool_names[call.name or ""]))
            yield from self._add_arguments(call)
        if finish := event.finish:
            cut_short = finish.reason != "stop"
            status: shapes.ItemStatus = "incomplete" if cut_short else "completed"
            yield from self._close(status)
            self._response |= {"status": status, "usage": self._usage(), **self._closing_fields(event)}
            if cut_short:
                # Clients refuse a reason that OpenAI does not list, so a loop is named beside the nearest one.
                loop = {"stop_reason": finish.stop_reason} if finish.reason == "repetition" else {}
                self._response["incomplete_details"] = {"reason": "max_output_tokens", **loop}
            else:
                self._response["completed_at"] = int(time.time())
            if finish.regions is not None:
                self._response["regions"] = list(map(region_object, finish.regions))

    def _ends_without_answer(self, event: OutputEvent) -> bool:
        """Such a response gets an empty message, unless it is cut short in reasoning that it shows."""
        if not event.finish or event.tool_calls:
            return False
        return not self._items or (isinstance(self._items[-1], OutputReasoning) and event.finish.reason == "stop")

    def _add_reasoning(self, text: str) -> _Events:
        if not self._items:
            yield from self._open(item := OutputReasoning())
            yield "response.content_part.added", {**self._place(), "content_index": 0, "part": item.part()}
        self._items[-1].pieces.append(text)
        yield "response.reasoning_text.delta", {**self._place(), "content_index": 0, "delta": text}

    def _add_text(self, text: str) -> _Events:
        logprobs, self._unsent = self._unsent, []
        if not isinstance(message := self._open_item(), OutputMessage):
            yield from self._open(message := OutputMessage(self._logprobs))
            yield "response.content_part.added", {**self._place(), "content_index": 0, "part": message.part()}
        message.pieces.append(text)
        message.logprobs += logprobs
        if text:
            delta = {"content_index": 0, "delta": text, "logprobs": self._logprobs.chat(logprobs) if logprobs else []}
            yield "response.output_text.delta", self._place() | delta

    def _add_arguments(self, call: ToolCallDelta) -> _Events:
        (item := self._items[-1]).pieces.append(call.arguments)
        if call.arguments and isinstance(item, OutputCall) and not item.tool.custom:
            yield "response.function_call_arguments.delta", {**self._place(), "delta": call.arguments}

    def _open(self, item: OutputItem) -> _Events:
        yield from self._close("completed")
        self._items.append(item)
        yield "response.output_item.added", {"output_index": len(self._items) - 1, "item": item.shaped()}

    def _close(self, status: shapes.ItemStatus) -> _Events:
        if (item := self._open_item()) is None:
            return
        item.status, whole = status, "".join(item.pieces)
        if isinstance(item, OutputMessage):
            item.logprobs += self._unsent
            self._unsent, place = [], {**self._place(), "content_index": 0}
            yield "response.output_text.done", {**place, "text": whole, "logprobs": self._logprobs.chat(item.logprobs)}
            yield "response.content_part.done", {**place, "part": item.part()}
        elif isinstance(item, OutputReasoning):
            place = {**self._place(), "content_index": 0}
            yield "response.reasoning_text.done", {**place, "text": whole}
            yield "response.content_part.done", {**place, "part": item.part()}
        elif item.tool.custom:
            yield "response.custom_tool_call_input.delta", {**self._place(), "delta": (text := item.input())}
            yield "response.custom_tool_call_input.done", {**self._place(), "input": text}
        else:
            yield "response.function_call_arguments.done", {**self._place(), "name": item.tool.name, "arguments": whole}
        yield "response.output_item.done", {"output_index": len(self._items) - 1, "item": item.shaped()}

    def _open_item(self) -> OutputItem | None:
        return self._items[-1] if self._items and self._items[-1].status == "in_progress" else None

    def _place(self) -> dict[str, Any]:
        return {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}

    def _usage(self) -> shapes.ResponseUsage:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
