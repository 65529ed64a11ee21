"""Builds an engine's `Request` from messages or a raw prompt, and refuses what cannot work before it is queued."""

import asyncio
import dataclasses
import hashlib
import json
import operator
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from numbers import Integral
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import PromptTooLargeError, RequestError
from vl_engine.inputs.grammar_checker import GrammarChecker
from vl_engine.inputs.media.loader import MediaLoader, MediaSource, MemoizedLoader
from vl_engine.inputs.prompts.branches import BranchFinder
from vl_engine.inputs.prompts.conversation import AutoTruncation, Conversation
from vl_engine.inputs.prompts.history import build_newest, most_messages
from vl_engine.inputs.prompts.messages import read_messages
from vl_engine.inputs.prompts.raw import RawPrompt, read_media_data, repeat_for_pages
from vl_engine.inputs.prompts.template import ChatTemplate
from vl_engine.inputs.prompts.truncation import Truncation
from vl_engine.models.family import placeholder_mismatch
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.context import room_for_answer, too_long
from vl_engine.protocol.fields import as_json, as_list, as_object, as_text
from vl_engine.protocol.request import Choice, Media, Prompt, Request
from vl_engine.sampling_params import SamplingParams, fit_to_room, overlay_defaults, resolve
from vl_engine.tools.constraint import tool_constraint
from vl_engine.tools.toolset import ToolSet, read_tools

_SLICE_CHARACTERS = 2**15  # a long text's tokens are counted a slice at a time
_CUT_TOKENS = 16  # more than the tokens that a cut between two slices adds


class PromptBuilder:
    """Reads a caller's input into a typed one, builds its `Prompt`, and makes the `Request`.

    Its coroutines do their work in threads, and decode no image file. `trusted` lets a prompt name any file or address.
    `fitted_context` gives the context that the engines took, once one has reported.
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
        self._fitted_context = fitted_context
        self._settings, self._config, self._tokenizer = settings, checkpoint.config, tokenizer
        defaults = checkpoint.sampling_defaults if settings.generation_config == "auto" else {}
        self.sampling_defaults = overlay_defaults(defaults, settings.override_generation_config)
        self.template = ChatTemplate(
            checkpoint, tokenizer, settings.chat_template, settings.default_chat_template_kwargs
        )
        self._branches = BranchFinder(tokenizer) if checkpoint.config.recurrent_layers else None
        self.media = MediaLoader(settings, checkpoint, trusted)
        self._grammars = GrammarChecker(settings)
        self._seeds = random.Random(settings.seed)
        self._family, self._placeholders = checkpoint.family, checkpoint.family.placeholders

    @property
    def max_model_len(self) -> int:
        return self._settings.max_model_len or self._fitted_context() or self._config.max_positions

    def read_chat(
        self,
        messages: Any,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Any = None,
        mm_processor_kwargs: Any = None,
        media_io_kwargs: Any = None,
        cache_salt: str | None = None,
        regions_media_index: Any = None,
        end_user: str = "",
        auto_truncation: AutoTruncation | None = None,
    ) -> Conversation:
        """Checks and types OpenAI's or Qwen's messages, and the options beside them. It fetches nothing."""
        limit = self._settings.max_messages
        options = self.media.defaults.for_request(mm_processor_kwargs, media_io_kwargs)
        conversation = read_messages(messages, options, most_messages(limit, auto_truncation))
        if tools is not None and tool_choice != "none" and len(as_list(tools, "tools")) > limit:
            raise RequestError(f"tools may hold at most {limit} tools (max_messages).", "tools")
        template_kwargs = as_object(chat_template_kwargs or {}, "chat_template_kwargs")
        as_json(template_kwargs, "chat_template_kwargs")
        tool_set = read_tools(tools, tool_choice, parallel_tool_calls, self.template.tool_format)
        if not self._family.tool_format:
            _refuse_tools(self._family.title, conversation, tool_set)
        return dataclasses.replace(
            conversation,
            tools=tool_set,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_kwargs=self.template.variables(template_kwargs),
            cache_salt=cache_salt,
            regions_media_index=regions_media_index,
            end_user=end_user,
            auto_truncation=auto_truncation,
        )

    def read_prompt(
        self,
        prompt: str | Sequence[int],
        *,
        multi_modal_data: Any = None,
        mm_processor_kwargs: Any = None,
        media_io_kwargs: Any = None,
        cache_salt: str | None = None,
        regions_media_index: Any = None,
    ) -> RawPrompt:
        """Types a raw prompt that has media in vLLM's form beside it. It fetches nothing."""
        media = read_media_data(multi_modal_data, self.media.defaults.for_request(mm_processor_kwargs, media_io_kwargs))
        return RawPrompt(prompt, media, cache_salt, regions_media_index)

    async def build(
        self,
        source: Conversation | RawPrompt,
        tenant: str = "",
        truncation: Truncation | None = None,
        adapter: Adapter | None = None,
    ) -> Prompt:
        """Tokenises, and fetches and measures the media.

        Different tenants or salts share no cache entry, and different end users only the pages of `opening`.
        """
        salt = cache_salt_of(tenant, source.cache_salt, source.end_user)
        media_salt = salt + adapter.vision_digest if adapter else salt
        build = partial(self._build, salt=media_salt, truncation=truncation)
        if isinstance(source, Conversation) and source.auto_truncation:
            room = source.auto_truncation.answer_tokens
            room = room and min(room, self.sampling_defaults.get("max_new_tokens", room))
            build = partial(build, memo=MemoizedLoader(self.media, media_salt))
            prompt = await build_newest(source, build, self.max_model_len, room)
        else:
            prompt = await build(source)
        prompt = dataclasses.replace(prompt, salt=salt, adapter=adapter)
        if self._branches:
            branch_points = self._branches.find(prompt.token_ids)
            prompt = dataclasses.replace(prompt, needs_checkpoint=True, branch_points=branch_points)
        if isinstance(source, Conversation) and source.end_user:
            shared = await asyncio.to_thread(self._shared_tokens, source, prompt)
            return dataclasses.replace(
                prompt, shared_tokens=shared, shared_salt=cache_salt_of(tenant, source.cache_salt)
            )
        return prompt

    def _shared_tokens(self, conversation: Conversation, prompt: Prompt) -> int:
        """How far the prompt is the same whatever its user wrote or sent."""
        try:
            text = self.template.render(conversation.opening())
        except RequestError:
            return 0
        own = prompt.token_ids[: prompt.spans[0].start] if prompt.spans else prompt.token_ids
        opening = Truncation(len(own), keeps_end=False).encode(text, self._tokenizer.encode)
        return sum(takewhile(bool, map(operator.eq, own, opening)))

    async def _build(
        self,
        source: Conversation | RawPrompt,
        salt: bytes,
        truncation: Truncation | None,
        memo: MediaSource | None = None,
    ) -> Prompt:
        """`salt` enters the media's keys."""
        if isinstance(source, Conversation):
            if len(source.messages) > (most := self._settings.max_messages):
                raise PromptTooLargeError(f"messages may hold at most {most} messages (max_messages).", "messages")
            self.media.check_counts(source.media, "messages")
            token_ids = await asyncio.to_thread(self._chat_token_ids, source, truncation)
            return await self._with_media(token_ids, source, salt, "messages", truncation, memo)
        self.media.check_counts(source.media, "multi_modal_data")
        token_ids = await asyncio.to_thread(self._raw_token_ids, source, truncation)
        return await self._with_media(token_ids, source, salt, "prompt", truncation)

    async def chat(self, messages: Any, **options: Any) -> Prompt:
        """`read_chat` and `build` in one, for a caller that wants only the prompt."""
        return await self.build(await asyncio.to_thread(self.read_chat, messages, **options))

    async def tokenize(self, text: str) -> list[int]:
        return await asyncio.to_thread(lambda: self._encode(as_text(text, "prompt"), "prompt"))

    async def check(
        self,
        params: SamplingParams,
        tools: ToolSet | None = None,
        tenant: str = "",
        cache_salt: str | None = None,
        end_user: str = "",
    ) -> SamplingParams:
        """Refuses sampling options that are past a limit, and a schema or a grammar that does not compile.

        In the result, one grammar stands for the constraint and the tools. End users share it only if it holds
        nothing but the tools and plain JSON.
        """
        self.check_limits(params)
        constraint = params.structured_outputs
        salt = cache_salt_of(tenant, cache_salt, end_user if constraint and not constraint.json_object else "")
        if tools and tools.definitions:
            constraint = await asyncio.to_thread(tool_constraint, tools, constraint, self._settings)
        if constraint is None:
            return params
        return dataclasses.replace(params, structured_outputs=await self._grammars.check(constraint, salt))

    def check_limits(self, params: SamplingParams) -> None:
        settings = self._settings
        if params.n > settings.max_n:
            raise RequestError(f"n must be at most {settings.max_n} (max_n).", "n")
        if len(params.stop_strings) > settings.max_stop_strings:
            raise RequestError(f"stop may hold at most {settings.max_stop_strings} strings (max_stop_strings).", "stop")
        if any(len(as_text(stop, "stop")) > settings.max_stop_length for stop in params.stop_strings):
            raise RequestError(
                f"A stop string may have at most {settings.max_stop_length} characters (max_stop_length).", "stop"
            )
        for name in ("stop_token_ids", "allowed_token_ids"):
            if len(getattr(params, name) or ()) > self._config.vocab_size:
                raise RequestError(f"{name} may hold at most {self._config.vocab_size} ids.", name)

    def draw_choices(self, params: SamplingParams) -> tuple[Choice, ...]:
        """The `n` choices. Their seeds follow from the request's seed or, without one, from the engine's."""
        self.check_limits(params)
        seeds = self._seeds if params.seed is None else random.Random(str(params.seed))  # an int would lose its sign
        return tuple(Choice(index, seeds.getrandbits(63)) for index in range(params.n))

    def request(self, id: str, prompt: Prompt, params: SamplingParams) -> Request:
        """A request with no tools, reasoning or tenant. `Frontend.prepare` makes those that have them."""
        choices, [fitted] = self.draw_choices(params), self.fit_params([prompt], params)
        return Request(id, prompt, fitted, choices, bad_word_ids=self.bad_word_ids(params))

    def fit_params(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[SamplingParams]:
        """Fills in the sampling defaults and each prompt's max_tokens. The options' lists are read once, and shared."""
        most = self.sampling_defaults.get("max_new_tokens", self.max_model_len)
        rooms = [min(most, room_for_answer(self.max_model_len, len(prompt.token_ids))) for prompt in prompts]
        params = resolve(params, self.sampling_defaults, self._config.vocab_size, max(rooms))
        return [fit_to_room(params, room) for room in rooms]

    def bad_word_ids(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens after a space than at the start of a line, so both spellings are banned."""
        words = params.bad_words or ()
        bare = [as_text(word, "bad_words").lstrip(" ") for word in words]
        spellings = {*words, *(space + word for word in bare if word for space in ("", " "))}
        return tuple(sorted(filter(None, {tuple(self._tokenizer.encode(spelling)) for spelling in spellings})))

    def _chat_token_ids(self, conversation: Conversation, truncation: Truncation | None) -> list[int]:
        token_ids = self._encode(self.template.render(conversation), "messages", truncation)
        # Special tokens in users' text stay text, so each placeholder is one that the template wrote for a part.
        if self._kinds(token_ids) != [ref.kind for ref in conversation.media]:
            if truncation and len(token_ids) == truncation.tokens:
                raise truncation.cuts_media()
            raise RequestError(
                "The chat template does not place each image and video once, in order. Some templates leave out those "
                "in a system or an assistant's message: move them to a user's.",
                "messages",
            )
        return token_ids

    def _raw_token_ids(self, prompt: RawPrompt, truncation: Truncation | None) -> list[int]:
        if isinstance(prompt.content, str):
            token_ids = self._encode(as_text(prompt.content, "prompt"), "prompt", truncation)
        else:
            token_ids = self._ids(prompt.content, truncation)
        kinds = self._kinds(token_ids)
        for kind in ("image", "video"):
            placeholders, given = kinds.count(kind), sum(ref.kind == kind for ref in prompt.media)
            if placeholders < given or (placeholders and not given):
                if truncation and given and len(token_ids) == truncation.tokens:
                    raise truncation.cuts_media()
                raise placeholder_mismatch(kind, placeholders, given)
        return token_ids

    async def _with_media(
        self,
        token_ids: list[int],
        source: Conversation | RawPrompt,
        salt: bytes,
        param: str,
        truncation: Truncation | None,
        memo: MediaSource | None = None,
    ) -> Prompt:
        self._check_length(len(token_ids), param)
        if not source.media:
            return Prompt(token_ids, (), salt)
        refs, context = source.media, self.max_model_len
        files, fetch_s, file_bytes = await (memo.load(refs, context) if memo else self.media.load(refs, salt, context))
        media = [item for pages in files for item in pages]
        if [item.kind for item in media] != [ref.kind for ref in source.media]:
            token_ids = await asyncio.to_thread(self._with_pages, token_ids, source, files, truncation)
        text_tokens = 0 if truncation else len(token_ids) - len(self._kinds(token_ids))
        has_pages = any(item.document_key for item in media)
        self._check_length(text_tokens, param, sum(item.grid.tokens for item in media), has_pages)
        expanded, spans = self._family.expand_placeholders(token_ids, media, self._tokenizer)
        if truncation:
            return truncation.cut_prompt(
                Prompt(expanded, spans, salt, fetch_s, file_bytes), self._family.leading_markers
            )
        self._check_length(text_tokens, param, len(expanded) - text_tokens, has_pages)
        return Prompt(expanded, spans, salt, fetch_s, file_bytes)

    def _with_pages(
        self,
        token_ids: list[int],
        source: Conversation | RawPrompt,
        files: list[list[Media]],
        truncation: Truncation | None,
    ) -> list[int]:
        """The prompt with a placeholder for each page, now that the files have been opened."""
        if isinstance(source, Conversation):  # its template may number the pictures
            # An animation was given as an image, and is a video.
            refs = [dataclasses.replace(ref, kind=file[0].kind) for ref, file in zip(source.media, files, strict=True)]
            opened = dataclasses.replace(source, media=refs).with_pages(list(map(len, files)))
            return self._chat_token_ids(opened, truncation)
        counts = [len(pages) for ref, pages in zip(source.media, files, strict=True) if ref.kind == "image"]
        markers = self._tokenizer.encode("".join(self._family.media_markers))
        return repeat_for_pages(token_ids, counts, self._config.image_token_id, *markers)

    def _kinds(self, token_ids: list[int]) -> list[str]:
        return [self._placeholders[token] for token in token_ids if token in self._placeholders]

    def _encode(self, text: str, param: str, truncation: Truncation | None = None) -> list[int]:
        """A text that cannot fit is refused after about one context's worth of it has been tokenised."""
        if truncation:
            return truncation.encode(text, self._tokenizer.encode)
        if len(text) > max(6 * self.max_model_len, _SLICE_CHARACTERS):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                count += len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS])) - _CUT_TOKENS
                if count > self.max_model_len:
                    raise too_long(self.max_model_len, f"over {count} tokens", param)
        token_ids = self._tokenizer.encode(text)
        if len(token_ids) > self.max_model_len:
            raise too_long(self.max_model_len, f"{len(token_ids)} tokens", param)
        return token_ids

    def _ids(self, prompt: Any, truncation: Truncation | None) -> list[int]:
        prompt = as_list(prompt.tolist() if hasattr(prompt, "tolist") else prompt, "prompt")
        prompt = truncation.cut(prompt) if truncation else prompt
        self._check_length(len(prompt), "prompt")
        size = self._config.vocab_size
        whole = all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, prompt)))
        if not whole or min(prompt) < 0 or max(prompt) >= size:
            raise RequestError(f"Each token id in prompt must be a whole number from 0 to {size - 1}.", "prompt")
        return list(map(int, prompt))

    def _check_length(self, tokens: int, param: str, media_tokens: int = 0, has_pages: bool = False) -> None:
        if not tokens + media_tokens:
            raise RequestError(f"{param} must not be empty.", param)
        if not media_tokens:
            room_for_answer(self.max_model_len, tokens, param)
        elif tokens + media_tokens >= self.max_model_len:
            advice = f"Lower max_pixels{' or fps' if self._family.takes_video else ''}, or send fewer images."
            if has_pages:
                advice = "Lower max_pixels or dpi, or choose fewer pages."
            size = f"{tokens + media_tokens} tokens, {media_tokens} of them for media"
            raise too_long(self.max_model_len, size, param, advice)


def _refuse_tools(family: str, conversation: Conversation, tools: ToolSet) -> None:
    if tools.definitions or any(each["role"] == "tool" or "tool_calls" in each for each in conversation.messages):
        message = f"{family} models were not trained to call tools. For JSON that fits a schema, use response_format."
        raise RequestError(message, "tools" if tools.definitions else "messages")


def cache_salt_of(tenant: str, cache_salt: str | None, end_user: str = "") -> bytes:
    salt = "" if cache_salt is None else as_text(cache_salt, "cache_salt")
    scope = [tenant, salt, end_user]
    return hashlib.sha256(json.dumps(scope).encode()).digest() if any(scope) else b""
