"""`/v1/completions`: parses a request for the front end, and formats its events."""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Annotated, Any

from pydantic import Field

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.errors import RequestError
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.generation import Generation
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.protocol.logprobs import Logprobs
from vl_serve.api import shapes, unknown_fields
from vl_serve.api.fields import (
    Integer,
    Object,
    RequestFields,
    Strings,
    TokenIds,
    only,
)
from vl_serve.api.formatter import ChoicesFormatter, Formatter
from vl_serve.api.requests import GenerationRequest, attribute_grammar_errors_to
from vl_serve.api.service import RequestContext, Service

_DEFAULT_MAX_TOKENS = 16


class MultiModalData(RequestFields):
    """URLs or data URLs, in the order of their placeholders."""

    image: str | Strings = Field(default_factory=list)
    video: str | Strings = Field(default_factory=list)


class CompletionRequest(GenerationRequest):
    FOREIGN_OPTIONS = unknown_fields.FOREIGN_OPTIONS | dict.fromkeys(unknown_fields.MEDIA_FIELDS, "multi_modal_data")

    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(examples=["Hello"])
    logprobs: Integer | None = None
    echo: bool | None = None
    multi_modal_data: MultiModalData | None = Field(None, description="For the prompt's placeholders, expanded or not.")
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None
    suffix: Annotated[Any, *only("")] = None

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    def _sampling_values(self) -> dict[str, Any]:
        """No template can turn thinking off here, so a budget does."""
        off = any(value is False for value in self._thinking().values())
        return ({"thinking_token_budget": 0} if off else {}) | super()._sampling_values()


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await CompletionRequest.read(body)
    model = service.model_name(fields.model)
    if not fields.prompt:
        raise RequestError("prompt must not be empty.", "prompt")
    # OpenAI's way to score a text. The engine ends a prefill with a token, which the formatter then leaves out.
    only_prompt = fields.max_tokens == 0 and bool(fields.echo) and fields.max_completion_tokens is None
    if only_prompt:
        fields.max_tokens = 1
    field, constraint = fields.constraint() or ("", None)
    params = await fields.sampling_params(_DEFAULT_MAX_TOKENS, fields.logprobs, constraint)
    if fields.echo and params.logprobs is not None:
        params.prompt_logprobs = max(params.logprobs, fields.prompt_logprobs or 0)
    service.frontend.builder.check_limits(params)  # an `n` that is too large by itself is named as such
    if len(fields.prompts) * params.n > (limit := service.settings.service.max_prompts):
        raise RequestError(f"The number of prompts times n must be at most max_prompts ({limit}).", "prompt")
    with attribute_grammar_errors_to(field):
        inputs = await _inputs(service, fields)
        generation = await service.prepare(context, inputs, params)
    kept = [request.prompt.token_ids for request in generation.requests] if params.truncate_prompt_tokens else None
    echoed = await asyncio.to_thread(_as_texts, kept or fields.prompts, service.tokenizer) if fields.echo else []
    return CompletionFormatter(generation, fields, context, model, service.tokenizer, echoed, only_prompt)


async def _inputs(service: Service, fields: CompletionRequest) -> list[RawPrompt]:
    media: Sequence[MediaRef] = ()
    if fields.multi_modal_data:
        if len(fields.prompts) > 1:
            raise RequestError("multi_modal_data goes with one prompt. Send a request for each.", "multi_modal_data")
        options = fields.model_dump(include={"multi_modal_data", "mm_processor_kwargs", "media_io_kwargs"})
        media = (await asyncio.to_thread(service.frontend.builder.read_prompt, "", **options)).media
    return [RawPrompt(prompt, media, fields.cache_salt, end_user=fields.end_user) for prompt in fields.prompts]


def _as_texts(prompts: Sequence[str | Sequence[int]], tokenizer: Tokenizer) -> list[str]:
    return [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in prompts]


class CompletionFormatter(ChoicesFormatter):
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        generation: Generation,
        fields: CompletionRequest,
        context: RequestContext,
        model: str,
        tokenizer: Tokenizer,
        echoed: list[str],  # the text of each prompt, if the answers begin with it
        only_prompt: bool,
    ) -> None:
        super().__init__(generation, fields, context, model, tokenizer)
        self._echoed, self._only_prompt = echoed, only_prompt
        self._offsets: dict[int, int] = {}  # by choice: the characters before its next token

    def _whole_choice(self, choice: OutputEvent) -> shapes.TextChoice:
        shaped = self._chunk_choice(choice)
        shaped.setdefault("logprobs", None)
        return shaped

    def _chunk_choice(self, event: OutputEvent) -> shapes.TextChoice:
        if self._only_prompt:
            event = _without_answer(event)
        shaped: shapes.TextChoice = {**self._base_choice(event), "text": self._echo(event) + event.content}
        if event.logprobs is not None:
            shaped["logprobs"] = self._text_logprobs(event)
        if event.first:
            shaped.update(self._prompt_fields(event))
        return shaped

    def _plain_chunk(self, event: OutputEvent) -> str:
        return event.content and f'"text":{encode_basestring_ascii(event.content)}'

    def _echo(self, event: OutputEvent) -> str:
        return self._echoed[event.index // self._params.n] if self._echoed and event.first else ""

    def _text_logprobs(self, event: OutputEvent) -> shapes.TextLogprobs:
        return {
            "tokens": self._logprobs.tokens(self._entries(event)),
            "token_logprobs": self._logprobs.token_logprobs(self._entries(event)),
            "top_logprobs": self._logprobs.top_logprobs(self._entries(event), self._params.alternatives or 0),
            "text_offset": self._logprobs.text_offsets(self._entries(event), self._offsets, event.index),
        }

    def _entries(self, event: OutputEvent) -> Iterator[tuple[int, Logprobs | None]]:
        if self._echoed and event.first:
            yield from zip(self._prompt_ids(event), event.prefill.prompt_logprobs or (), strict=True)
        yield from zip(event.token_ids, event.logprobs or (), strict=True)

    def _usage(self, so_far: int | None = None) -> shapes.Usage:
        return super()._usage(0 if self._only_prompt else so_far)


def _without_answer(event: OutputEvent) -> OutputEvent:
    finish = event.finish and dataclasses.replace(event.finish, reason="length", stop_reason=None)
    return dataclasses.replace(event, token_ids=[], logprobs=event.logprobs and [], text="", content="", finish=finish)
