"""Builds the prompts of an embedding or a reranking model as Qwen's own scripts do, and shortens their text to fit."""

import asyncio
import dataclasses
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.processor_files import given_template
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import PromptTooLargeError, RequestError, StartupError
from vl_engine.inputs.media.options import FrameMetadata
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.prompts.builder import PromptBuilder, cache_salt_of
from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart, Conversation, Role
from vl_engine.inputs.prompts.pooling_inputs import EmbeddingInput, Item
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.inputs.prompts.truncation import Truncation
from vl_engine.models import pooling as recipe
from vl_engine.pooling_params import PoolingParams
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.fields import as_text
from vl_engine.protocol.request import Media, Prompt

# vLLM gives a scoring template the roles query and document, with their media as placeholders in a string.
_AS_VLLM_GIVES_THEM = """
{%- set flat = namespace(messages=[]) %}
{%- for message in messages %}
  {%- set text %}
    {%- for part in ([{'type': 'text', 'text': message.content}] if message.content is string else message.content) %}
      {{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
    {%- endfor %}
  {%- endset %}
  {%- set flat.messages = flat.messages + [{'role': message.role, 'content': text}] %}
{%- endfor %}
{%- set messages = flat.messages %}
{%- set instruction = messages[0].content -%}
"""
_SCORE_TEMPLATE = (
    f"<|im_start|>system\n{recipe.JUDGE_PROMPT}<|im_end|>\n<|im_start|>user\n"
    "<Instruct>: {{ instruction }}<Query>:{{ messages[1].content }}\n<Document>:{{ messages[2].content }}<|im_end|>\n"
    "{{ '<|im_start|>assistant\\n' }}"
)
_TURN_START, _ANSWER_START = "<|im_start|>", "<|im_start|>assistant\n"
_FITTING_ROUNDS = 8  # text that is cut may be tokenised into a token or two more


@dataclass(frozen=True)
class CacheScope:
    """Whose prompts they are. Different scopes share no cache entry."""

    tenant: str = ""
    cache_salt: str | None = None
    end_user: str = ""
    adapter: Adapter | None = None

    @property
    def salt(self) -> bytes:
        return cache_salt_of(self.tenant, self.cache_salt, self.end_user)

    @property
    def media_salt(self) -> bytes:
        return self.salt + self.adapter.vision_digest if self.adapter else self.salt


class LoadedMedia(NamedTuple):
    """An input's media, which are fetched and hashed once however many prompts they enter."""

    files: list[list[Media]]  # the pages of each
    fetch_s: float = 0.0
    file_bytes: int = 0

    def followed_by(self, other: Self) -> "LoadedMedia":
        seconds = max(self.fetch_s, other.fetch_s)
        return LoadedMedia(self.files + other.files, seconds, self.file_bytes + other.file_bytes)

    async def load(self, refs: Sequence[MediaRef], context: int) -> tuple[list[list[Media]], float, int]:
        return self


class PoolingPromptBuilder(PromptBuilder):
    def __init__(self, settings: EngineSettings, checkpoint: Checkpoint, tokenizer: Tokenizer, **options: Any) -> None:
        assert checkpoint.config.pooling
        if checkpoint.config.pooling.task == "score":
            settings = settings.replace(chat_template=_AS_VLLM_GIVES_THEM + _score_template(settings.chat_template))
        super().__init__(settings, checkpoint, tokenizer, **options)
        self._pooled_id = tokenizer.special_ids[recipe.POOLED_TOKEN]

    async def load(self, given: EmbeddingInput, scope: CacheScope, sharers: int = 1) -> LoadedMedia:
        """Videos are scaled to their share of a context that so many inputs have together."""
        if not given.media:
            return LoadedMedia([])
        self.media.check_counts(given.media, given.param if isinstance(given, Item) else "messages")
        refs = list(map(_sampled_as_qwen_does, given.media))
        return LoadedMedia(*await self.media.load(refs, scope.media_salt, self.max_model_len // sharers))

    async def embedding_prompt(
        self, given: EmbeddingInput, media: LoadedMedia, params: PoolingParams, scope: CacheScope, param: str
    ) -> Prompt:
        instruction = (given.instruction if isinstance(given, Item) else None) or params.instruction
        if isinstance(given, Item) and not given.media and _is_bare(given, params):
            given = RawPrompt(given.text)
        is_token_ids = isinstance(given, RawPrompt) and not isinstance(given.content, str)
        closing = [] if is_token_ids or params.add_special_tokens is False else [self._pooled_id]
        if isinstance(given, RawPrompt):
            if instruction:
                message = f"{param} gets no chat template, so the instruction would not reach the model. Leave it out."
                raise RequestError(message, "instruction")
            prompt = await self._raw(given, media, params, scope, len(closing), param)
        else:
            conversation = _embedding_conversation(given, instruction)
            if params.add_generation_prompt is False:
                conversation = replace(conversation, add_generation_prompt=False)
            prompt = await self._fitted(conversation, media, params, scope, len(closing), param)
        return replace(prompt, token_ids=prompt.token_ids + closing)

    async def pair_prompt(
        self, query: Item, document: Item, media: LoadedMedia, params: PoolingParams, scope: CacheScope
    ) -> Prompt:
        instruction = as_text(query.instruction or params.instruction or recipe.SCORE_INSTRUCTION, "instruction")
        messages = [ChatMessage(role="system", content=instruction)]
        for role, item in ("query", query), ("document", document):
            messages.append(ChatMessage(role=cast(Role, role), content=item.parts))
        conversation = Conversation(messages, [*query.media, *document.media])
        return await self._fitted(conversation, media, params, scope, 0, document.param)

    async def shortened(self, item: Item, tokens: int | None, params: PoolingParams) -> Item:
        """With at most so many tokens of text."""
        if not tokens or len(item.text.encode()) <= tokens:
            return item
        parts, _ = await asyncio.to_thread(self._cut, item.parts, tokens, params.truncation_side == "left")
        return replace(item, parts=parts)

    async def _raw(
        self, given: RawPrompt, media: LoadedMedia, params: PoolingParams, scope: CacheScope, closing: int, param: str
    ) -> Prompt:
        """A caller's own prompt has no closing tokens that are known to be such, so it is cut as vLLM cuts it."""
        truncation = None
        if params.truncate_prompt_tokens:
            truncation = Truncation(max(self._room(params, closing), 1), params.truncation_side == "left")
        try:
            return await self._prompt(given, media, scope, truncation)
        except PromptTooLargeError as error:
            raise _too_long(error, param) from None
        except RequestError as error:
            raise (RequestError(f"{param}: {error}", param) if error.param == "prompt" else error) from None

    async def _fitted(
        self,
        source: Conversation,
        media: LoadedMedia,
        params: PoolingParams,
        scope: CacheScope,
        closing: int,
        param: str,
    ) -> Prompt:
        """Cuts the longest texts first, and never the instruction, the media or the template's own tokens."""
        room, keeps_end = self._room(params, closing), params.truncation_side == "left"

        async def within_room(conversation: Conversation) -> Prompt | None:
            try:
                prompt = await self._prompt(conversation, media, scope)
            except PromptTooLargeError as error:
                if params.truncate_prompt_tokens:
                    return None
                raise _too_long(error, param) from None
            return prompt if len(prompt.token_ids) <= room else None

        if whole := await within_room(source):
            return whole
        if frame := await within_room(self._with_texts(source, lambda parts: self._cut(parts, 0, keeps_end)[0])):
            for excess in range(_FITTING_ROUNDS):
                tokens = max(room - len(frame.token_ids) - excess, 0)
                if prompt := await within_room(await asyncio.to_thread(self._cut_evenly, source, tokens, keeps_end)):
                    return prompt
            return frame
        uncut = "an image or a video" if source.media else "the instruction"
        advice = "Lower max_pixels, choose fewer pages" if source.media else "Shorten it"
        message = f"{param} has over {room + closing} tokens even without its text, and {uncut} is never cut."
        raise RequestError(f"{message} {advice}, or allow more tokens.", param)

    async def _prompt(
        self, source: Conversation | RawPrompt, media: LoadedMedia, scope: CacheScope, cut: Truncation | None = None
    ) -> Prompt:
        prompt = await self._build(source, scope.media_salt, cut, media)
        return replace(prompt, salt=scope.salt, adapter=scope.adapter)

    def _room(self, params: PoolingParams, closing: int) -> int:
        """The most tokens that a prompt may have before its closing ones."""
        asked = params.truncate_prompt_tokens or -1
        return min(self.max_model_len - 1, asked - closing if asked > 0 else self.max_model_len)

    def _cut_evenly(self, source: Conversation, tokens: int, keeps_end: bool) -> Conversation:
        """Each message keeps the same number of tokens, or all of its own, so that together they have `tokens`."""
        sizes = sorted(self._cut(_parts(each), tokens, keeps_end)[1] for each in source.messages if _is_content(each))
        share = max((tokens - sum(sizes[:whole])) // (len(sizes) - whole) for whole in range(len(sizes)))
        return self._with_texts(source, lambda parts: self._cut(parts, share, keeps_end)[0])

    def _with_texts(self, source: Conversation, cut: Callable[[list[ContentPart]], list[ContentPart]]) -> Conversation:
        messages = [{**each, "content": cut(_parts(each))} if _is_content(each) else each for each in source.messages]
        return replace(source, messages=cast(list[ChatMessage], messages))

    def _cut(self, parts: list[ContentPart], tokens: int, keeps_end: bool) -> tuple[list[ContentPart], int]:
        """The parts with their first or last `tokens` of text, and how many those are."""
        kept, left, order = [], tokens, -1 if keeps_end else 1
        for part in parts[::order]:
            if part["type"] == "text":
                ids = Truncation(left, keeps_end).encode(part["text"], self._tokenizer.encode_plain) if left else []
                left -= len(ids)
                if not left:  # a cut may fall inside a character
                    text = b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="ignore")
                    part = ContentPart(type="text", text=text)
            kept.append(part)
        return kept[::order], tokens - left


def _score_template(setting: str | None) -> str:
    source = given_template(setting) if setting else _SCORE_TEMPLATE
    if setting and not ("query" in source and "document" in source):
        raise StartupError(
            "A reranker's chat_template must read the roles query and document. Leave it out for Qwen's."
        )
    return source


def _is_bare(item: Item, params: PoolingParams) -> bool:
    """vLLM applies no template to a text, so its users send whole prompts, which must not get a second one."""
    if params.apply_chat_template is not None:
        return not params.apply_chat_template
    text = item.text if item.is_string else ""
    return text.startswith(_TURN_START) and text.removesuffix(recipe.POOLED_TOKEN).endswith(_ANSWER_START)


def _embedding_conversation(given: Item | Conversation, instruction: str | None) -> Conversation:
    if isinstance(given, Item):
        given = Conversation(
            [ChatMessage(role="user", content=given.parts if given.media else given.text)], given.media
        )
    if given.messages[0]["role"] == "system":
        if instruction:
            raise RequestError("Give either instruction or a system message.", "instruction")
        return given
    text = as_text(instruction or "", "instruction").strip() or recipe.EMBED_INSTRUCTION
    text += "" if unicodedata.category(text[-1]).startswith("P") else "."
    return replace(given, messages=[ChatMessage(role="system", content=text), *given.messages])


def _sampled_as_qwen_does(ref: MediaRef) -> MediaRef:
    """A plain list of frames is thinned to max_frames, and has a rate, a budget of pixels and a rounding of its own."""
    options = ref.options
    if not ref.is_frame_list or options.do_sample_frames or options.metadata != FrameMetadata():
        return ref
    count = min(len(ref.source), options.max_frames or len(ref.source))
    frames = [ref.source[index] for index in np.linspace(0, len(ref.source) - 1, count, dtype=int)]
    rate = options.sample_fps or (recipe.LISTED_FPS if options.fps == recipe.VIDEO_FPS else options.fps)
    pixels = options.total_pixels or recipe.LISTED_PIXELS
    options = dataclasses.replace(options, sample_fps=rate, total_pixels=pixels, as_qwen_vl_utils=True)
    return replace(ref, source=frames, options=options)


def _is_content(message: ChatMessage) -> bool:
    return message["role"] != "system"


def _parts(message: ChatMessage) -> list[ContentPart]:
    content = message["content"]
    return [ContentPart(type="text", text=content)] if isinstance(content, str) else content


def _too_long(error: PromptTooLargeError, param: str) -> PromptTooLargeError:
    advice = " With truncate_prompt_tokens at -1, its text is cut to fit." if "context length" in str(error) else ""
    return PromptTooLargeError(f"{param}: {str(error).replace(', answer included', '')}{advice}", param)
