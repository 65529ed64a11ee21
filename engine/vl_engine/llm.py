"""`LLM`, the engine's offline Python interface, with vLLM's arguments and results."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self

from vl_engine.client.engine import EngineClient
from vl_engine.config.declaration import suggestion
from vl_engine.engine_args import engine_settings
from vl_engine.errors import EngineDeadError, EngineError, RequestError
from vl_engine.frontend import pooling_calls
from vl_engine.frontend.blocking import PREPARED_AT_ONCE, BackgroundLoop, in_window
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.generation import Frontend, Generation
from vl_engine.frontend.pooling import Pooling, PoolingCall, PoolingFrontend, pooling_frontend
from vl_engine.frontend.window import Window
from vl_engine.inputs.media.sources import is_decoded
from vl_engine.inputs.prompts.conversation import Conversation
from vl_engine.inputs.prompts.pooling_builder import CacheScope
from vl_engine.inputs.prompts.pooling_inputs import EmbeddingInput, Item
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.lora_request import LoRARequest, OpenAdapters
from vl_engine.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ToolCall,
)
from vl_engine.pooling_params import PoolingParams
from vl_engine.protocol.logprobs import Logprobs
from vl_engine.protocol.request import Prompt, SchedulingClass
from vl_engine.sampling_params import SamplingParams, default_values

# Keywords of vLLM's `generate` and `chat`: the values that ask for nothing, and what to do about any other.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "prompt_adapter_request": ((), "Put the prompt in the text."),
    "guided_options_request": ((), "Set structured_outputs in the SamplingParams."),
    "tokenization_kwargs": (({},), "Set truncate_prompt_tokens in the SamplingParams, or pass prompt_token_ids."),
    "chat_template": ((), "Give it to LLM(...)."),
    "chat_template_content_format": (("auto", "openai"), "The template always gets a message's parts in their order."),
}
_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "cache_salt",
    "regions_media_index",
)
_MEDIA_BYTES_AT_ONCE = 2**31  # of the prompts that are running or waiting for a batch slot

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_ReadInput = Callable[[Any], Any]  # checks and types what a caller gave, and opens no file


class _Input(NamedTuple):
    """One prompt or conversation of a call."""

    given: Any
    params: Any  # SamplingParams or PoolingParams
    scheduling: SchedulingClass
    lora_request: LoRARequest | None


class _Prepared(NamedTuple):
    generation: Generation
    text: str | None = None  # for `RequestOutput.prompt`
    pooling: Pooling | None = None


_Prepare = Callable[[_Input, _ReadInput], Coroutine[Any, Any, _Prepared]]


class LLM:
    """Offline inference. It takes every engine setting as a keyword, and its prompts may name any file or URL.

    The model runs in a process of its own, which ends at `close()`, at the end of a `with` block, or with the script.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        self.settings = engine_settings({"model": model, **settings})
        engine = self._engine = EngineClient(self.settings.for_single_owner())
        self._loop = BackgroundLoop()
        self._close = weakref.finalize(self, _shut_down, self._loop, engine)
        self._ids = itertools.count()
        try:
            decided = self.settings.replace(max_model_len=engine.info.max_model_len)
            self._frontend = Frontend(decided, engine.checkpoint, engine.tokenizer, trusted=True)
            self._pooling = pooling_frontend(self._frontend, decided, engine.checkpoint, engine.tokenizer)
            self._adapters = OpenAdapters(engine.checkpoint, engine.settings)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        """From our `EngineArgs`, or vLLM's."""
        return cls(**dataclasses.asdict(engine_args))

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        return_exceptions: bool = False,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Continues one prompt, or a list or an iterator of them, and returns the results in order.

        A prompt is a string, a list of token ids, or a dict with "prompt" or "prompt_token_ids" and optionally
        "multi_modal_data", "mm_processor_kwargs", "media_io_kwargs", "cache_salt" and "regions_media_index". The
        keyword `mm_processor_kwargs` serves the prompts that have none. vLLM's further keywords, such as
        `chat_template`, may be None. With `return_exceptions`, a prompt that fails has its error in place of a result.
        """
        _check_keywords(unsupported)
        is_token_ids = isinstance(prompts, Collection) and isinstance(next(iter(prompts), None), Integral)
        given = [prompts] if isinstance(prompts, str | Mapping) or is_token_ids else prompts

        def read(prompt: Any) -> list[RawPrompt]:
            fields = {"mm_processor_kwargs": mm_processor_kwargs, **_prompt_fields(prompt)}
            text, token_ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
            return [self._frontend.builder.read_prompt(text if token_ids is None else token_ids, **fields)]

        return self._run(
            given, read, _inputs(given, sampling_params, priority, lora_request), use_tqdm, return_exceptions
        )

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        regions_media_index: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        return_exceptions: bool = False,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list or an iterator of them, in OpenAI's or Qwen's message format.

        With `return_exceptions`, a conversation that fails has its error in place of a result.
        """
        _check_keywords(unsupported)
        if not isinstance(messages, list | tuple | Iterator):
            raise RequestError("messages must be a list of messages, or a list of such lists.", "messages")
        several = isinstance(messages, Iterator) or not messages or any(isinstance(m, list | tuple) for m in messages)

        def read(conversation: Any) -> Conversation:
            return self._frontend.builder.read_chat(
                conversation,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                media_io_kwargs=media_io_kwargs,
                cache_salt=cache_salt,
                regions_media_index=regions_media_index,
            )

        given = messages if several else [messages]
        return self._run(
            given, read, _inputs(given, sampling_params, priority, lora_request), use_tqdm, return_exceptions
        )

    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        instruction: str | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        return_exceptions: bool = False,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for one input, or for each of a list or an iterator of them, in order.

        An input is a string, a picture, a dict with any of "text", "image", "video" and "file", a conversation, or
        a prompt as `generate` takes it.
        """
        frontend, given = self._pooling_frontend(), pooling_calls.each_input(prompts)
        params = pooling_calls.with_keywords(pooling_params, tokenization_kwargs, instruction=instruction)

        def read(prompt: Any) -> EmbeddingInput:
            if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
                return frontend.read_input(prompt, "prompt")
            fields = _prompt_fields(prompt)
            text, token_ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
            raw = frontend.builder.read_prompt(text if token_ids is None else token_ids, **fields)
            return raw if raw.media or token_ids is not None else frontend.read_item(text, "prompt")

        async def prepare(input: _Input, read: _ReadInput) -> _Prepared:
            pooling = await frontend.embed(self._pooling_call(input), [read(input.given)], input.params, "prompt")
            return _Prepared(pooling.generation, pooling=pooling)

        inputs = _inputs(given, params, None, lora_request, PoolingParams)
        found = self._run(given, read, inputs, use_tqdm, return_exceptions, prepare)
        return [each[0] if isinstance(each, list) else each for each in found]

    def score(
        self,
        queries: Any,
        documents: Any,
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        instruction: str | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """A score for each document, in order: for one query, or for a list with a query for each.

        Each is a string, a picture, or a dict with any of "text", "image", "video" and "file", or with "content".
        """
        frontend, parts = self._pooling_frontend(chat_template), pooling_calls.in_parts(queries, documents)
        if isinstance(pooling_params, list | tuple) or isinstance(lora_request, list | tuple):
            raise RequestError("score takes one pooling_params and one lora_request for all its pairs.")
        params = pooling_calls.with_keywords(pooling_params, tokenization_kwargs, instruction=instruction)

        def read(pairs: pooling_calls.Pairs) -> list[list[Item]]:
            return [[frontend.read_item(*each) for each in side] for side in pairs]

        async def prepare(input: _Input, read: _ReadInput) -> _Prepared:
            asked, given = read(input.given)
            pooling = await frontend.score(self._pooling_call(input), asked, given, input.params)
            return _Prepared(pooling.generation, pooling=pooling)

        inputs = _inputs(parts, params, None, lora_request, PoolingParams)
        return [each for part in self._run(parts, read, inputs, use_tqdm, False, prepare) for each in part]

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without SamplingParams uses."""
        return SamplingParams(**default_values(self._frontend.builder.sampling_defaults))

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model, for scripts that write their own prompts."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._engine.checkpoint.tokenizer_folder)

    def close(self) -> None:
        self._close()
        if hasattr(self, "_adapters"):
            self._adapters.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        given: Iterable[Any],
        read: _ReadInput,
        inputs: Iterator[_Input],
        use_tqdm: bool | Callable[..., Any],
        return_exceptions: bool,
        prepare_input: _Prepare | None = None,  # by default, for a generation
    ) -> list[Any]:
        """Takes an input only when the window has room for it. An error, or Ctrl-C, aborts all that are open.

        The inputs are drawn on the caller's thread, since an iterator may be tied to it, as a database's cursor is.
        """
        from tqdm.auto import tqdm

        if not self._close.alive:
            raise EngineDeadError("This LLM has been closed.")
        self._adapters.forget_refusals()
        count = len(given) if isinstance(given, Sized) else None
        if count and count > PREPARED_AT_ONCE and not return_exceptions:
            _check_forms(given, read)

        def prepare(input: _Input) -> Future[_Prepared]:
            step = self._loop.start((prepare_input or self._prepare)(input, read))
            if count is None and _holds_pixels(input.given):
                # Once resumed, a generator may close its image, seek to the next page or refill its array.
                with suppress(CancelledError):
                    step.exception()
            return step

        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        steps = in_window(
            inputs,
            prepare,
            lambda prepared: self._loop.start(self._answer(prepared)),
            lambda prepared: sum(_media_bytes(each.prompt) for each in prepared.generation.requests),
            Window.for_engine(self.settings, _MEDIA_BYTES_AT_ONCE),
        )
        results: dict[int, Any] = {}
        tokens, are_numbered = 0, count != 1 and not _are_pairs(given)  # a pair's error names its document
        with make_bar(total=count, desc="Processed prompts", dynamic_ncols=True) as bar, closing(steps):
            for position, step in steps:
                result = results[position] = _outcome(step, f"Prompt {position}: " if are_numbered else "")
                if isinstance(result, Exception) and not return_exceptions:
                    raise result
                if isinstance(result, RequestOutput):
                    tokens += sum(len(output.token_ids) for output in result.outputs)
                    rate = tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{rate:.0f} output tokens/s", refresh=False)
                bar.update()
        return [results[position] for position in range(len(results))]

    async def _prepare(self, input: _Input, read: _ReadInput) -> _Prepared:
        id, source, stream = str(next(self._ids)), read(input.given), self._engine.generate
        # It blocks the loop while it reads a new adapter: an await would change the order in which seeds are drawn.
        adapter = None if input.lora_request is None else self._adapters.get(input.lora_request)
        generation = await self._frontend.prepare(
            id, source, input.params, stream, adapter=adapter, with_regions=True, scheduling=input.scheduling
        )
        if isinstance(source, Conversation):
            return _Prepared(generation, self._rendered(generation.requests[0].prompt))
        text = input.given.get("prompt") if isinstance(input.given, Mapping) else input.given
        return _Prepared(generation, text if isinstance(text, str) else None)

    def _pooling_frontend(self, chat_template: str | None = None) -> PoolingFrontend:
        frontend, engine = self._pooling, self._engine
        if chat_template:
            settings = self.settings.replace(chat_template=chat_template)
            frontend = pooling_frontend(self._frontend, settings, engine.checkpoint, engine.tokenizer)
        if frontend is None:
            raise RequestError("This model generates text. Use Qwen3-VL-Embedding or Qwen3-VL-Reranker.", "model")
        return frontend

    def _pooling_call(self, input: _Input) -> PoolingCall:
        adapter = None if input.lora_request is None else self._adapters.get(input.lora_request)
        salt = input.given.get("cache_salt") if isinstance(input.given, Mapping) else None
        return PoolingCall(str(next(self._ids)), self._engine.generate, CacheScope(cache_salt=salt, adapter=adapter))

    async def _answer(self, prepared: _Prepared) -> RequestOutput | list[PoolingRequestOutput[Any]]:
        generation = prepared.generation
        if prepared.pooling:
            return pooling_calls.results(prepared.pooling, await generation.collect())
        choices, [request] = await generation.collect(), generation.requests
        return RequestOutput(
            request_id=request.id,
            prompt=prepared.text,
            prompt_token_ids=request.prompt.token_ids,
            outputs=[self._completion_output(choice, request.params) for choice in choices],
            num_cached_tokens=generation.usage.cached_tokens,
            media=choices[0].prefill.media,
            fetch_s=request.prompt.fetch_s,
            prompt_logprobs=self._prompt_logprobs(request.prompt, choices[0]),
        )

    def _completion_output(self, choice: OutputEvent, params: SamplingParams) -> CompletionOutput:
        finish, logprobs = choice.finish, choice.logprobs
        assert finish
        alternatives = partial(self._alternatives, ranked=not params.logprob_token_ids)
        return CompletionOutput(
            index=choice.index,
            text=choice.text,
            token_ids=choice.token_ids,
            cumulative_logprob=None if logprobs is None else sum(entry.chosen for entry in logprobs),
            logprobs=None if logprobs is None else list(map(alternatives, choice.token_ids, logprobs)),
            finish_reason=finish.reason,
            stop_reason=finish.stop_reason,
            regions=finish.regions or [],
            tool_calls=[ToolCall(call.name or "", call.arguments) for call in choice.tool_calls],
            timings=finish.timings,
            reasoning=choice.reasoning,
            reasoning_tokens=choice.reasoning_tokens,
        )

    def _prompt_logprobs(self, prompt: Prompt, choice: OutputEvent) -> list[dict[int, Logprob] | None] | None:
        if (entries := choice.prefill.prompt_logprobs) is None:
            return None
        return [
            entry and self._alternatives(token, entry) for token, entry in zip(prompt.token_ids, entries, strict=True)
        ]

    def _alternatives(self, token_id: int, entry: Logprobs, ranked: bool = True) -> dict[int, Logprob]:
        top = ((other, logprob, rank if ranked else None) for rank, (other, logprob) in enumerate(entry.top, 1))
        others = (each for each in top if each[0] != token_id)
        return {
            token: Logprob(logprob, rank, self._engine.tokenizer.decode([token]))
            for token, logprob, rank in ((token_id, entry.chosen, entry.rank), *others)
        }

    def _rendered(self, prompt: Prompt) -> str:
        """The prompt as the template wrote it, with one placeholder for each image or tile."""
        token_ids = list(prompt.token_ids)
        for span in reversed(prompt.spans):
            del token_ids[span.start + 1 : span.end]
        return self._engine.tokenizer.decode(token_ids)


def _shut_down(loop: BackgroundLoop, engine: EngineClient) -> None:
    engine.close()
    loop.stop()


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _UNSUPPORTED:
            raise TypeError(
                f"Unexpected keyword argument {name!r}. {suggestion(name, [*_UNSUPPORTED, 'lora_request'])}".strip()
            )
        harmless, advice = _UNSUPPORTED[name]
        for item in value if isinstance(value, list | tuple) else [value]:  # a list has one for each prompt
            if item is not None and item not in harmless:
                raise RequestError(f"{name} is not supported. {advice}", name)


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    fields.pop("multi_modal_uuids", None)  # vLLM's cache keys; here media are known by their content
    for key in fields.keys() - _PROMPT_KEYS:
        advice = suggestion(str(key), _PROMPT_KEYS) or f"Its keys are {', '.join(_PROMPT_KEYS)}."
        raise RequestError(f"A prompt has no key {key!r}. {advice}", "prompt")
    return fields


def _inputs(
    given: Iterable[Any], params: Any, priority: Sequence[int] | None, adapters: Adapters, kind: type = SamplingParams
) -> Iterator[_Input]:
    """Pairs each prompt with its options. The length of an iterator can be checked only as it goes."""
    count = len(given) if isinstance(given, Sized) else None
    params = kind() if params is None else params
    lists: list[tuple[Sequence[Any], RequestError]] = []
    if is_list := not isinstance(params, kind):
        name = "sampling_params" if kind is SamplingParams else "pooling_params"
        error = RequestError(f"Give one {kind.__name__}, or a list with one for each prompt.", name)
        lists.append((_checked_list(params, kind, count, error), error))
    if priority is not None:
        error = RequestError("priority must be a list with a whole number for each prompt.", "priority")
        lists.append((_checked_list(priority, int, count, error), error))
    if isinstance(adapters, list | tuple):
        error = RequestError("Give one LoRARequest, or a list with one or None for each prompt.", "lora_request")
        lists.append((_checked_list(adapters, object, count, error), error))
    most_urgent, taken = min(priority or [0]), 0
    for taken, prompt in enumerate(given, 1):
        for values, error in lists:
            if taken > len(values):
                raise error
        own = params[taken - 1] if is_list else params
        scheduling = SchedulingClass(priority=priority[taken - 1] if priority else 0, tenant_priority=most_urgent)
        adapter: Any = adapters[taken - 1] if isinstance(adapters, list | tuple) else adapters
        yield _Input(prompt, own, scheduling, adapter)
    for values, error in lists:
        if taken < len(values):
            raise error


def _checked_list(values: Any, kind: type, count: int | None, error: RequestError) -> Sequence[Any]:
    if not isinstance(values, Sequence) or count not in (None, len(values)):
        raise error
    if not all(isinstance(value, kind) for value in values):
        raise error
    return values


def _check_forms(given: Iterable[Any], read: _ReadInput) -> None:
    """Finds a malformed input now, and not after hours. It opens no file."""
    for position, each in enumerate(given):
        try:
            read(each)
        except RequestError as error:
            raise RequestError(
                str(error) if _are_pairs(given) else f"Prompt {position}: {error}", error.param
            ) from None


def _are_pairs(given: Iterable[Any]) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], pooling_calls.Pairs)


def _holds_pixels(given: Any) -> bool:
    if isinstance(given, Mapping | list | tuple):
        return any(map(_holds_pixels, given.values() if isinstance(given, Mapping) else given))
    return is_decoded(given)


def _media_bytes(prompt: Prompt) -> int:
    """Its files, or else the pixels of the images and frames that were given decoded."""
    return prompt.file_bytes or sum(3 * math.prod(media.original_size) * media.decoded_frames for media in prompt.media)


def _outcome(step: Future[Any], lead: str) -> Any:
    """A prompt's own error is made anew, since the first one's traceback holds the prompt's media."""
    try:
        return step.result()
    except CancelledError:
        raise EngineDeadError("This LLM has been closed.") from None
    except EngineDeadError:
        raise
    except RequestError as error:
        return RequestError(f"{lead}{error}", error.param)
    except EngineError as error:
        return EngineError(f"{lead}{error}")
