"""How output events become a response: the interface, and the parts that chat and completions share."""

import dataclasses
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.generation import Generation
from vl_serve.api import shapes
from vl_serve.api.encoding import json_pieces, server_sent_event, to_json
from vl_serve.api.errors import ApiError
from vl_serve.api.logprobs import LogprobEncoder
from vl_serve.api.requests import GenerationRequest, StreamOptions
from vl_serve.api.service import RequestContext

_DONE = "data: [DONE]\n\n"


class Formatter(ABC):
    """Puts one generation's events into one API's shapes. It does no I/O, and holds none of the request's media.

    It yields pieces of text, each of which takes little time to make. Use up one iterator before asking for the next.
    """

    def __init__(
        self, generation: Generation, fields: GenerationRequest, context: RequestContext, tokenizer: Tokenizer
    ) -> None:
        self.generation, self.ignored_fields = generation, fields.ignored_fields
        self.streamed = bool(fields.stream)  # the client asked for server-sent events
        self._logprobs = LogprobEncoder(tokenizer, bool(fields.return_tokens_as_token_ids))
        self._record, self._return_timings = context.record, fields.return_timings
        self._include_reasoning = fields.shows_reasoning
        if not all(request.reasoning for request in generation.requests):
            self.ignored_fields += fields.asking_to_think()

    @abstractmethod
    def answer(self, choices: Sequence[OutputEvent]) -> Iterator[str]:
        """The JSON of the response to a request that is not streamed."""

    @abstractmethod
    def stream(self, events: Sequence[OutputEvent]) -> Iterator[str]:
        """The server-sent events for these events. There may be none."""

    @abstractmethod
    def stream_end(self) -> Iterator[str]:
        """What follows the last event."""

    @abstractmethod
    def stream_error(self, error: ApiError) -> Iterator[str]:
        """What ends a stream that fails after it has begun."""

    def whole(self, choices: Sequence[OutputEvent]) -> dict[str, Any]:
        """`answer` as an object, for a caller that serves no connections meanwhile."""
        return json.loads("".join(self.answer(choices)))

    def _closing_fields(self, event: OutputEvent) -> dict[str, Any]:
        """Further fields of a whole response, and of a stream's last chunk that has a choice."""
        if not self._return_timings or not event.finish:
            return {}
        timings = {"fetch": self._record.seconds.get("fetch", 0.0), **dataclasses.asdict(event.prefill.timings)}
        timings["queue"] += self._record.seconds.get("route", 0.0)
        timings["generation"] = event.finish.timings.generation
        return {"timings": {stage: round(seconds, 6) for stage, seconds in timings.items()}}


class ChoicesFormatter(Formatter):
    """For the APIs that answer with `choices` and `usage`. A subclass gives the shape of one choice."""

    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self,
        generation: Generation,
        fields: GenerationRequest,
        context: RequestContext,
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(generation, fields, context, tokenizer)
        self._params = generation.requests[0].params
        self._return_token_ids, self._prompt_alternatives = fields.return_token_ids, fields.prompt_logprobs
        options = fields.stream_options or StreamOptions()
        self._include_usage = options.include_usage
        self._continuous_usage = options.include_usage and options.continuous_usage_stats
        self._text_only = not (self._continuous_usage or self._return_token_ids) and self._params.logprobs is None
        self._envelope = {"id": context.id, "created": int(time.time()), "model": model, "object": self.CHUNK_OBJECT}
        self._chunk_head = f'data: {to_json(self._envelope)[:-1]},"choices":[{{"index":'
        self._begun = False
        self._streamed_tokens = 0  # counted only for continuous usage

    def answer(self, choices: Sequence[OutputEvent]) -> Iterator[str]:
        shaped = map(self._whole_choice, choices)
        answer = {**self._envelope, "object": self.OBJECT, "choices": shaped, "usage": self._usage()}
        return json_pieces(answer | self._opening_fields(choices[0]) | self._closing_fields(choices[0]))

    def stream(self, events: Sequence[OutputEvent]) -> Iterator[str]:
        for event in events:
            if event.first or event.finish or event.tool_calls or not self._text_only:
                yield from self._chunk(event, last=event is events[-1] and not self.generation.unfinished)
            elif member := self._plain_chunk(event):  # nearly every token comes this way, which encodes no dict
                yield f'{self._chunk_head}{event.index},{member},"finish_reason":null}}]}}\n\n'

    def stream_end(self) -> Iterator[str]:
        if self._include_usage:
            yield from server_sent_event({**self._envelope, "choices": [], "usage": self._usage()})
        yield _DONE

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from server_sent_event(error.body())
        yield _DONE

    @abstractmethod
    def _whole_choice(self, choice: OutputEvent) -> shapes.BaseChoice: ...

    @abstractmethod
    def _chunk_choice(self, event: OutputEvent) -> shapes.BaseChoice: ...

    @abstractmethod
    def _plain_chunk(self, event: OutputEvent) -> str:
        """The JSON member that holds the text of a choice's chunk that has nothing else. Empty if there is no text."""

    def _opening_fields(self, event: OutputEvent) -> dict[str, Any]:
        """Further fields of a whole response, and of a stream's first chunk."""
        return {}

    def _prompt_fields(self, event: OutputEvent) -> Any:
        """`shapes.PromptFields`, as far as they were asked for."""
        fields: dict[str, Any] = {}
        if self._return_token_ids:
            fields["prompt_token_ids"] = self._prompt_ids(event)
        if self._prompt_alternatives is not None:
            entries = zip(self._prompt_ids(event), event.prefill.prompt_logprobs or (), strict=True)
            fields["prompt_logprobs"] = self._logprobs.prompt(entries, self._prompt_alternatives)
        return fields

    def _prompt_ids(self, event: OutputEvent) -> list[int]:
        return self.generation.requests[event.index // self._params.n].prompt.token_ids

    def _chunk(self, event: OutputEvent, last: bool) -> Iterator[str]:
        chunk: dict[str, Any] = {**self._envelope, "choices": iter([self._chunk_choice(event)])}
        if not self._begun:
            chunk |= self._opening_fields(event)
            self._begun = True
        if last:
            chunk |= self._closing_fields(event)
        if self._continuous_usage:
            self._streamed_tokens += len(event.token_ids)
            chunk["usage"] = self._usage(self._streamed_tokens)
        return server_sent_event(chunk)

    def _base_choice(self, event: OutputEvent) -> shapes.BaseChoice:
        choice: shapes.BaseChoice = {"index": event.index, "finish_reason": None}
        if finish := event.finish:
            called = finish.reason == "stop" and finish.called_tools
            choice["finish_reason"] = "tool_calls" if called else finish.reason
            choice["stop_reason"] = finish.stop_reason
        if self._return_token_ids:
            choice["token_ids"] = event.token_ids
        return choice

    def _usage(self, so_far: int | None = None) -> shapes.Usage:
        usage = self.generation.usage
        completion_tokens = usage.completion_tokens if so_far is None else so_far
        shaped: shapes.Usage = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": usage.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if so_far is None:
            shaped["completion_tokens_details"] = {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_drafts,
                "rejected_prediction_tokens": usage.rejected_drafts,
            }
        return shaped
