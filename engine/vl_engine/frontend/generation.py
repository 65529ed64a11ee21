"""The one path from typed inputs to output events, which `LLM`, batch jobs and the HTTP service all take."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from functools import partial
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.client.reasoning import opens_reasoning, spells_out_reasoning
from vl_engine.client.unread import UnreadUpdates
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.frontend.events import OutputEvent, PrefillInfo, TokenUsage
from vl_engine.frontend.output_processor import OutputCollector, OutputProcessor
from vl_engine.frontend.regions import find_regions, region_media
from vl_engine.frontend.request_budget import RequestBudget
from vl_engine.frontend.window import Window
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.inputs.prompts.conversation import Conversation
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.inputs.prompts.truncation import Truncation
from vl_engine.models.family import ModelFamily
from vl_engine.outputs import MediaInfo, Region
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.fields import as_text
from vl_engine.protocol.request import Prompt, Report, Request, SchedulingClass, Update
from vl_engine.sampling_params import SamplingParams
from vl_engine.tools.toolset import ToolSet

# Runs a request: `Engine.generate`, or a fleet's `Backend.stream`. Closing the generator aborts the request.
StreamFunction = Callable[[Request], AsyncGenerator[list[Update], None]]

_PROMPTS_AT_ONCE = 128  # of one list, so that a long list does not fill the fleet's queue by itself
_TOKENS_A_TURN = 1024  # of a backlog, that are parsed before the event loop's other tasks run
_CHARACTERS_A_TOKEN = 8  # more than any ordinary text has


class Frontend:
    """Prepares generations. Its `builder` reads a caller's messages or prompt into the inputs that `prepare` takes.

    `trusted` lets a prompt name any file or address, and lifts the limits on a request's answers together.
    """

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        *,
        trusted: bool = False,
        fitted_context: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.builder = PromptBuilder(settings, checkpoint, tokenizer, trusted=trusted, fitted_context=fitted_context)
        self._family, self._tokenizer = checkpoint.family, tokenizer
        self._limits = None if trusted else settings
        self._repetition_detection = settings.repetition_detection
        self._enable_reasoning, self._logprobs_mode = settings.enable_reasoning, settings.logprobs_mode

    async def prepare(
        self,
        id: str,
        inputs: Conversation | Sequence[RawPrompt],
        params: SamplingParams,
        stream: StreamFunction,
        *,
        tenant: str = "",
        scheduling: SchedulingClass = SchedulingClass(),
        adapter: Adapter | None = None,
        with_regions: bool = False,
        while_building: AbstractContextManager[object] | None = None,
    ) -> "Generation":
        """Checks the options, fetches the media and builds the prompts, or raises RequestError. Nothing is run yet.

        The prompts of different tenants share no cache entry. `while_building` lets a caller time the prompts alone.
        """
        if pooling := self._family.config.pooling:
            routes = "/v1/embeddings or LLM.embed" if pooling.task == "embed" else "/v1/rerank or LLM.score"
            raise RequestError(f"This model is {pooling.role}, and generates no text. Use {routes}.", "model")
        sources: Sequence[Conversation | RawPrompt] = [inputs] if isinstance(inputs, Conversation) else inputs
        tools = inputs.tools if isinstance(inputs, Conversation) else ToolSet()
        self.builder.check_limits(params)  # first, so that what is too large by itself is named as such
        budget = RequestBudget(self._limits, params, len(sources))
        # Before the first await, so that a seeded engine's answers follow the order of the calls, not of the downloads.
        choices = [self.builder.draw_choices(params) for _ in sources]
        spelled_out = spells_out_reasoning(params.structured_outputs)
        scope = tenant, sources[0].cache_salt, sources[0].end_user
        params = await self.builder.check(self._with_defaults(params, inputs), tools, *scope)
        prediction_ids: tuple[int, ...] = ()
        if params.prediction:
            prediction_ids = await asyncio.to_thread(self._prediction_ids, params.prediction, budget)
            params = dataclasses.replace(params, prediction=None)

        truncation = Truncation.of(params, self.builder.max_model_len)
        prompts = []
        with while_building or nullcontext():
            for source in sources:
                prompts.append(await self.builder.build(source, tenant, truncation, adapter))
                budget.add_prompt(prompts[-1])

        def read_options() -> tuple[list[SamplingParams], tuple[tuple[int, ...], ...]]:
            return budget.fit_answers(self.builder.fit_params(prompts, params)), self.builder.bad_word_ids(params)

        has_lists = params.logit_bias or params.stop_token_ids or params.allowed_token_ids or params.bad_words
        fitted, bad_word_ids = await asyncio.to_thread(read_options) if has_lists else read_options()
        requests, processors = [], []
        for position, prompt in enumerate(prompts):
            reasoning = self._reasons(prompt, params, spelled_out)
            splits = reasoning and isinstance(inputs, Conversation)  # a raw prompt's text is simply continued
            request = Request(
                id if len(prompts) == 1 else f"{id}-{position}",
                prompt,
                fitted[position],
                choices[position],
                scheduling=scheduling,
                bad_word_ids=bad_word_ids,
                prediction_ids=prediction_ids,
                reasoning=reasoning,
                splits_reasoning=splits,
            )
            requests.append(request)
            indices = region_media(prompt, sources[position].regions_media_index)
            finder = partial(self._regions, prompt, indices, params.n) if with_regions else None
            processors += [OutputProcessor(tools, finder, splits) for _ in range(params.n)]
        return Generation(requests, processors, self._family, stream)

    def _with_defaults(self, params: SamplingParams, inputs: Conversation | Sequence[RawPrompt]) -> SamplingParams:
        defaults: dict[str, Any] = {}
        if params.repetition_detection is None and self._repetition_detection:
            defaults["repetition_detection"] = self._repetition_detection
        if params.logprobs is not None and params.logprobs_mode is None:
            defaults["logprobs_mode"] = self._logprobs_mode
        budget = self.builder.template.thinking_budget(inputs) if isinstance(inputs, Conversation) else None
        if params.thinking_token_budget is None and budget is not None:
            defaults["thinking_token_budget"] = budget
        return dataclasses.replace(params, **defaults) if defaults else params

    def _reasons(self, prompt: Prompt, params: SamplingParams, spelled_out: bool) -> bool:
        """`spelled_out`: the request's constraint describes the reasoning too, which is then text like any other."""
        opens = self._enable_reasoning and opens_reasoning(prompt.token_ids, self._tokenizer)
        if opens and spelled_out and params.thinking_token_budget is not None:
            message = (
                "A regex or a grammar that contains </think> decides the reasoning. "
                "Set no budget or effort, and do not turn enable_thinking off."
            )
            raise RequestError(message, "structured_outputs")
        return opens and not spelled_out

    def _prediction_ids(self, text: str, budget: RequestBudget) -> tuple[int, ...]:
        """A prediction is only a hint, so what no answer could reach is cut off and not refused."""
        most = budget.prediction_tokens(self.builder.max_model_len)
        return tuple(self._tokenizer.encode(as_text(text[: _CHARACTERS_A_TOKEN * most], "prediction"))[:most])

    def _regions(self, prompt: Prompt, indices: list[int], choices: int, token_ids: list[int]) -> list[Region]:
        """Reads the tokens, because skip_special_tokens or a stop string may have taken markers out of the text."""
        return find_regions(self._tokenizer.decode(token_ids, None), prompt, self._family, indices, choices)


class Generation:
    """A prepared request: one engine `Request` for each of its prompts. Run it once, by `events` or by `collect`."""

    def __init__(
        self, requests: list[Request], processors: list[OutputProcessor], family: ModelFamily, stream: StreamFunction
    ) -> None:
        self.requests = requests
        self.usage = TokenUsage(sum(len(request.prompt.token_ids) for request in requests))
        self.unfinished = len(processors)  # choices
        self._processors, self._family, self._stream = processors, family, stream
        self._n = requests[0].params.n
        self._prefills: list[PrefillInfo | None] = [None] * len(requests)
        self._scored = requests[0].params.prompt_logprobs is not None
        self._early = defaultdict[int, UnreadUpdates](UnreadUpdates)  # by prompt: what came before its logprobs

    async def events(self) -> AsyncGenerator[list[OutputEvent], None]:
        """Yields all the events that are ready, each time it is resumed. Closing it aborts the requests."""
        async with aclosing(run_together(self.requests, self._stream)) as updates:
            async for batch in updates:
                events, tokens = [], 0
                for update in self._after_prompt_logprobs(batch) if self._scored else batch:
                    if tokens >= _TOKENS_A_TURN:
                        tokens = 0
                        await asyncio.sleep(0)
                    events.append(self._process(update))
                    # At a choice's end, all its tokens may be read again for regions.
                    tokens += _TOKENS_A_TURN if update.finish_reason else len(update.token_ids)
                if events:
                    yield events

    async def collect(self) -> list[OutputEvent]:
        """Runs to the end, and returns one event for each choice with its whole answer."""
        collectors = [OutputCollector() for _ in self._processors]
        async with aclosing(self.events()) as batches:
            async for events in batches:
                for event in events:
                    collectors[event.index].add(event)
        return [collector.whole() for collector in collectors]

    def _after_prompt_logprobs(self, updates: list[Update]) -> Iterator[Update]:
        """Holds a prompt's other choices back until choice 0 has brought its logprobs, and that has been processed."""
        for update in updates:
            position = update.index // self._n
            if self._prefills[position] or update.prompt_logprobs:
                yield update
                yield from self._early[position].take()
            else:
                self._early[position].add(update)

    def _process(self, update: Update) -> OutputEvent:
        position = update.index // self._n
        if (prefill := self._prefills[position]) is None:  # the first choice to answer is the one that did the prefill
            prefill = self._prefill_info(self.requests[position].prompt, update)
            self._prefills[position] = prefill
            self.usage.cached_tokens += prefill.cached_tokens
        self.usage.completion_tokens += len(update.token_ids)
        self.usage.reasoning_tokens += update.reasoning_tokens
        self.usage.accepted_drafts += update.accepted_drafts
        self.usage.rejected_drafts += update.rejected_drafts
        if update.finish_reason:
            self.unfinished -= 1
        return self._processors[update.index].process(update, prefill)

    def _prefill_info(self, prompt: Prompt, update: Update) -> PrefillInfo:
        report = update.report or Report()
        cached = dict(enumerate(report.cached_media))
        media = [
            MediaInfo(
                kind=item.kind,
                original_size=item.original_size,
                resized_size=self._family.resized_size(item),
                frames=item.grid.t * self._family.config.vision.temporal_patch_size if item.kind == "video" else 1,
                tokens=item.grid.tokens,
                cached=cached.get(index, False),
                page=item.page,
                page_count=item.page_count,
            )
            for index, item in enumerate(prompt.media)
        ]
        return PrefillInfo(report.cached_tokens, media, report.timings, update.prompt_logprobs, update.pooled)


def run_together(requests: Sequence[Request], stream: StreamFunction) -> AsyncGenerator[list[Update], None]:
    """The updates of all the requests, with the choices numbered across them. The first error ends them all."""
    return stream(requests[0]) if len(requests) == 1 else _merged_updates(requests, stream)


async def _merged_updates(requests: Sequence[Request], stream: StreamFunction) -> AsyncGenerator[list[Update], None]:
    unread, n = UnreadUpdates(), requests[0].params.n

    async def forward(request: Request, offset: int) -> None:
        async with aclosing(stream(request)) as batches:
            async for updates in batches:
                for update in updates:
                    unread.add(dataclasses.replace(update, index=offset + update.index))

    async def run_all() -> None:
        try:
            async with Window(_PROMPTS_AT_ONCE) as window:
                for position, request in enumerate(requests):
                    await window.start(forward(request, position * n))
        except Exception as error:
            unread.add(error)

    running, unfinished = asyncio.create_task(run_all()), len(requests) * n
    try:
        while unfinished:
            updates = await unread.read()
            unfinished -= sum(update.finish_reason is not None for update in updates)
            yield updates
        await running
    finally:
        running.cancel()
        await asyncio.wait([running])
