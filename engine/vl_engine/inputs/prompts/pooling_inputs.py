"""Reads what is to be embedded or scored, in the forms of OpenAI, vLLM, Qwen, Jina and Cohere. It fetches nothing."""

import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import OPTION_NAMES, PromptOptions
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.media.sources import is_decoded
from vl_engine.inputs.prompts.conversation import ContentPart, Conversation
from vl_engine.inputs.prompts.messages import read_parts, with_base64_scheme
from vl_engine.inputs.prompts.raw import RawPrompt
from vl_engine.inputs.prompts.unread import refuse_unread
from vl_engine.protocol.fields import as_object, as_text

_MEDIA_KEYS = ("video", "image", "file")  # in the order of Qwen's scripts, which put the text last
_LONGEST_URL = 4096
_ITEM_KEYS = ("content", "text", "instruction", "page", *_MEDIA_KEYS, *OPTION_NAMES)


@dataclass(frozen=True, eq=False)
class Item:
    """Text, images, pages and videos that get one vector together, or that are one query or one document."""

    parts: list[ContentPart]
    media: list[MediaRef]  # in order
    param: str
    instruction: str | None = None
    is_string: bool = False  # it was given as one, which is how vLLM's users send a whole prompt

    @property
    def text(self) -> str:
        return "".join(part.get("text", "") for part in self.parts)


EmbeddingInput = Item | Conversation | RawPrompt


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Integral)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def listed(given: Any, param: str) -> list[tuple[Any, str]]:
    """One input or a list of them, each with the name of its field."""
    if not isinstance(given, list | tuple) or is_token_ids(given) or is_conversation(given):
        return [(given, param)]
    if not given:
        raise RequestError(f"{param} must not be empty.", param)
    return [(each, f"{param}[{index}]") for index, each in enumerate(given)]


def read_item(raw: Any, options: PromptOptions, param: str, most_parts: int) -> Item:
    """A string, a picture, a content part, a list of parts, or an object with `content` or with `text`, `image`,
    `video` and `file`. Beside those four, options such as `pages` and `fps` apply to its media.
    """
    if isinstance(raw, str):
        return Item([ContentPart(type="text", text=as_text(raw, param))], [], param, is_string=True)
    if is_decoded(raw):
        raw = {"image": raw}
    elif isinstance(raw, list | tuple) or (isinstance(raw, Mapping) and "type" in raw):
        raw = {"content": raw}
    elif not isinstance(raw, Mapping):
        raise RequestError(f"{param} must be a string, or an object with text, image, video, file or content.", param)
    fields = as_object(raw, param)
    refuse_unread(fields, _ITEM_KEYS, param, "Use text, image, video, file or content.")
    if not (raw_parts := _raw_parts(fields, param)):
        raise RequestError(f"{param} needs text, image, video, file or content.", param)
    if len(raw_parts) > most_parts:
        raise RequestError(f"{param} may hold at most {most_parts} texts, images, videos and files.", param)
    media: list[MediaRef] = []
    parts: list[ContentPart] = []
    for each, name in raw_parts:
        parts += read_parts(each, options, media, name)
        if "content" not in fields and media and not isinstance(each, str):  # the caller wrote no part around it
            media[-1] = replace(media[-1], param=name)
    options.check_videos(sum(ref.kind == "video" for ref in media))
    instruction = as_text(fields["instruction"], f"{param}.instruction") if "instruction" in fields else None
    return Item(parts, media, param, instruction)


def _raw_parts(fields: dict[str, Any], param: str) -> list[tuple[Any, str]]:
    options = {name: value for name, value in fields.items() if name in OPTION_NAMES or name == "page"}
    if "content" in fields:
        if beside := fields.keys() & {"text", *_MEDIA_KEYS, *options}:
            raise RequestError(f"{param} has content, so {min(beside)} belongs in one of its parts.", param)
        return _each(fields["content"], f"{param}.content")
    parts = []
    for key in (key for key in _MEDIA_KEYS if key in fields):
        value, name = fields[key], f"{param}.{key}"
        for source, own in [(value, name)] if key == "video" and _is_frames(value) else _each(value, name):
            parts.append(({"type": key, key: with_base64_scheme(source), **options}, own))
    texts = _each(fields["text"], f"{param}.text") if "text" in fields else []
    return parts + [(as_text(text, name), name) for text, name in texts]


def _each(value: Any, param: str) -> list[tuple[Any, str]]:
    if not isinstance(value, list | tuple):
        return [(value, param)]
    return [(each, f"{param}[{index}]") for index, each in enumerate(value)]


def _is_frames(value: Any) -> bool:
    """A list under `video` holds one video's frames, unless it holds lists or what are named as videos."""
    if not isinstance(value, list | tuple) or not value or isinstance(first := value[0], list):
        return False
    # A data URL has its type before the comma, and another URL its suffix before the query.
    name = first[:_LONGEST_URL].partition("?")[0] if isinstance(first, str) else ""
    return not (mimetypes.guess_type(name)[0] or "").startswith("video/")
