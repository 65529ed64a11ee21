"""The one path from inputs to vectors and scores, which `LLM`, batch jobs and the HTTP service all take."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.generation import Frontend, Generation, StreamFunction
from vl_engine.frontend.output_processor import OutputProcessor
from vl_engine.frontend.request_budget import RequestBudget
from vl_engine.frontend.window import Window
from vl_engine.inputs.prompts.conversation import ToolSet
from vl_engine.inputs.prompts.messages import PARTS_PER_MESSAGE
from vl_engine.inputs.prompts.pooling_builder import CacheScope, LoadedMedia, PoolingPromptBuilder
from vl_engine.inputs.prompts.pooling_inputs import EmbeddingInput, Item, is_conversation, is_token_ids, read_item
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.pooling_params import PoolingParams
from vl_engine.protocol.request import Choice, Prompt, Request, SchedulingClass
from vl_engine.sampling_params import NEUTRAL, SamplingParams, fit_to_room

T = TypeVar("T")

_BUILT_AT_ONCE = 16  # of one request's inputs
_NO_TOKENS = fit_to_room(SamplingParams(**NEUTRAL), 0)
# The options that pooler_config may set.
_DEFAULTS = ("dimensions", "use_activation", "apply_chat_template", "add_generation_prompt", "add_special_tokens")


@dataclass(frozen=True)
class PoolingCall:
    """Who asks, and where the requests run."""

    id: str
    stream: StreamFunction
    scope: CacheScope = dataclasses.field(default_factory=CacheScope)
    scheduling: SchedulingClass = dataclasses.field(default_factory=SchedulingClass)
    while_building: AbstractContextManager[object] = dataclasses.field(default_factory=nullcontext)


@dataclass(frozen=True)
class Pooling:
    """A prepared request. Run its `generation`, and give the events to `values`."""

    generation: Generation
    params: PoolingParams
    is_reranker: bool
    pairs: Sequence[tuple[int, int]] | None = None  # the two prompts of each score, which are one for a reranker

    def values(self, events: Sequence[OutputEvent]) -> np.ndarray:
        """float32 [inputs, dimensions] of vectors, or [pairs] of scores."""
        pooled = np.stack([np.frombuffer(event.prefill.pooled or b"", np.float32) for event in events])
        if self.is_reranker:
            logits = pooled[:, 0]
            return logits if self.params.use_activation is False else np.exp(-np.logaddexp(0, -logits))
        vectors = pooled[:, : self.params.dimensions]
        if self.pairs or self.params.use_activation is not False:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        if self.pairs is None:
            return vectors
        queries, documents = map(list, zip(*self.pairs, strict=True))
        return (vectors[queries] * vectors[documents]).sum(1)


class PoolingFrontend:
    """Prepares embeddings and scores. `options` are those of `PromptBuilder`."""

    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint, tokenizer: Tokenizer, **options: Any) -> None:
        assert checkpoint.config.pooling
        self.builder = PoolingPromptBuilder(settings, checkpoint, tokenizer, **options)
        self.is_reranker, self.width = checkpoint.config.pooling.task == "score", checkpoint.config.width
        self._settings, self._family = settings, checkpoint.family
        self._limits = None if options.get("trusted") else settings
        if settings.pooler_config.get("dimensions", 0) > self.width:
            raise StartupError(f"In pooler_config, dimensions must be at most {self.width}, the model's width.")

    def read_item(self, raw: Any, param: str, mm_processor_kwargs: Any = None, media_io_kwargs: Any = None) -> Item:
        """A query or a document: see `pooling_inputs.read_item`."""
        options = self.builder.media.defaults
        if mm_processor_kwargs or media_io_kwargs:
            options = options.for_request(mm_processor_kwargs, media_io_kwargs)
        return read_item(raw, options, param, self._settings.max_messages * PARTS_PER_MESSAGE)

    def read_input(self, raw: Any, param: str, **template_options: Any) -> EmbeddingInput:
        """An item, token ids, or messages. `template_options` are those of `PromptBuilder.read_chat`."""
        if is_token_ids(raw):
            return RawPrompt(raw)
        if is_conversation(raw):
            return self.builder.read_chat(raw, **template_options)
        media_options = map(template_options.get, ("mm_processor_kwargs", "media_io_kwargs"))
        return self.read_item(raw, param, *media_options)

    async def embed(
        self, call: PoolingCall, inputs: Sequence[EmbeddingInput], params: PoolingParams, param: str = "input"
    ) -> Pooling:
        """Fetches the media and builds the prompts, or raises RequestError. Nothing is run yet."""
        if self.is_reranker:
            raise RequestError("This model is a reranker: it scores a query's documents, and has no vectors.", "model")
        params = self._with_defaults(params)
        prompts = await self._embedding_prompts(call, [(each, params) for each in inputs], param)
        return Pooling(self._generation(call, prompts), params, is_reranker=False)

    async def score(
        self, call: PoolingCall, queries: Sequence[Item], documents: Sequence[Item], params: PoolingParams
    ) -> Pooling:
        """One query for all the documents, or one for each. An embedding model's score is the cosine."""
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"Give one query, or one for each of the {len(documents)} documents.", "queries")
        params, builder, count = self._with_defaults(params), self.builder, len(queries)
        queries = [await builder.shortened(each, params.max_tokens_per_query, params) for each in queries]
        documents = [await builder.shortened(each, params.max_tokens_per_doc, params) for each in documents]
        if not self.is_reranker:
            of_documents = dataclasses.replace(params, instruction=None)
            inputs = [(each, params) for each in queries] + [(each, of_documents) for each in documents]
            prompts = await self._embedding_prompts(call, inputs, "documents")
            pairs = [(index % count, count + index) for index in range(len(documents))]
            return Pooling(self._generation(call, prompts), params, is_reranker=False, pairs=pairs)

        async def build(index: int, of_query: LoadedMedia) -> Prompt:
            if index >= count:  # the query's files are held once
                of_query = of_query._replace(file_bytes=0)
            media = of_query.followed_by(await builder.load(documents[index], call.scope, sharers=2))
            return await builder.pair_prompt(queries[index % count], documents[index], media, params, call.scope)

        with call.while_building:
            loaded = await _together([partial(builder.load, each, call.scope, sharers=2) for each in queries])
            prompts = await self._prompts([partial(build, i, loaded[i % count]) for i in range(len(documents))])
        pairs = [(index, index) for index in range(len(documents))]
        return Pooling(self._generation(call, prompts), params, is_reranker=True, pairs=pairs)

    async def _embedding_prompts(
        self, call: PoolingCall, inputs: Sequence[tuple[EmbeddingInput, PoolingParams]], param: str
    ) -> list[Prompt]:
        async def build(index: int, given: EmbeddingInput, params: PoolingParams) -> Prompt:
            name = given.param if isinstance(given, Item) else param if len(inputs) == 1 else f"{param}[{index}]"
            media = await self.builder.load(given, call.scope)
            return await self.builder.embedding_prompt(given, media, params, call.scope, name)

        with call.while_building:
            return await self._prompts([partial(build, index, *each) for index, each in enumerate(inputs)])

    async def _prompts(self, builds: Sequence[Callable[[], Awaitable[Prompt]]]) -> list[Prompt]:
        budget = RequestBudget(self._limits, _NO_TOKENS, len(builds))

        async def counted(build: Callable[[], Awaitable[Prompt]]) -> Prompt:
            budget.add_prompt(prompt := await build())
            return prompt

        return await _together([partial(counted, build) for build in builds])

    def _with_defaults(self, params: PoolingParams) -> PoolingParams:
        if params.dimensions and (self.is_reranker or params.dimensions > self.width):
            most = "left out for a reranker" if self.is_reranker else f"at most {self.width}, the model's width"
            raise RequestError(f"dimensions must be {most}.", "dimensions")
        given = self._settings.pooler_config
        given = {"use_activation": given.get("normalize"), **given}
        return dataclasses.replace(params, **{key: given.get(key) for key in _DEFAULTS if getattr(params, key) is None})

    def _generation(self, call: PoolingCall, prompts: Sequence[Prompt]) -> Generation:
        ids = [call.id] if len(prompts) == 1 else [f"{call.id}-{position}" for position in range(len(prompts))]
        requests = [
            Request(id, prompt, _NO_TOKENS, (Choice(0, 0),), scheduling=call.scheduling)
            for id, prompt in zip(ids, prompts, strict=True)
        ]
        return Generation(requests, [OutputProcessor(ToolSet(), None) for _ in requests], self._family, call.stream)


def pooling_frontend(
    beside: Frontend, settings: EngineSettings, checkpoint: Checkpoint, tokenizer: Tokenizer
) -> PoolingFrontend | None:
    """None for a model that generates. It has the trust and the context of `beside`."""
    if not checkpoint.config.pooling:
        return None
    options = {"trusted": beside.builder.media.trusted, "fitted_context": lambda: beside.builder.max_model_len}
    return PoolingFrontend(settings, checkpoint, tokenizer, **options)


async def _together(calls: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Their results, in order. The first to fail cancels the rest."""
    results: dict[int, T] = {}

    async def run(index: int) -> None:
        results[index] = await calls[index]()

    async with Window(_BUILT_AT_ONCE) as window:
        for index in range(len(calls)):
            await window.start(run(index))
    return [results[index] for index in range(len(calls))]
