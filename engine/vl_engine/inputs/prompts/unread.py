"""Tells a field that holds something for the model, in a place where it is not read, from a client's own notes."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import OPTION_NAMES
from vl_engine.inputs.media.sources import is_decoded, scheme_of

LONGEST_NAME = 80  # characters that are looked at, and quoted
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # of an assistant's message; the last is Ollama's
_DEPTH, _MOST_VALUES = 3, 64  # of one field, that are searched for a file

# These are matched against a name in lower case and without its separators: `imageUrls` is "imageurls".
_MEDIA = "image|img|picture|photo|screenshot|frame|video|audio|media|pdf|file|document|doc|attachment|url|base64|b64"
_TEXT = "text|content|prompt|input|output|result|query|question|message|part|context|history|caption|system|instruction"
_CONTENT_NAME = re.compile(
    rf"((user|chat|tool|function|inline)?({_MEDIA}|{_TEXT})s?({_MEDIA}|{_TEXT}|data|path|uri|bytes|list|pil|embed)?"
    r"|(inline|multimodal)?data|fileid|refusal"
    r"|(tool|function)(call|invocation|response)|arg|argument|parameter|inputschema)s?\d*"
)
_MEDIA_WORD = re.compile(
    r"\b(image|img|picture|photo|screenshot|scan|frame|video|audio|media|pdf|file|document|attachment|src)s?\b"
)
# An SDK's copy of an answer that is read anyway, and a front end's own pictures.
_NOT_CONTENT = re.compile("^parsed(arguments)?$|avatar|profile|icon|logo|thumbnail")
_OPTION_NAMES = {name.replace("_", "") for name in (*OPTION_NAMES, "page", "page_range", "page_numbers", "detail")}
_PART_TYPE = re.compile(r"(input_)?(text|image|video|audio|file|document)(_url)?|url|base64")
_DATA_URL = re.compile(r"\s*data:[^\s,]*base64,", re.IGNORECASE)


def is_empty(value: Any) -> bool:
    """Clients and tables fill the fields that they do not use with such values."""
    return isinstance(value, str | list | tuple | dict) and not value


def plain_name(name: Any) -> str:
    return re.sub("[^a-z0-9]", "", str(name)[:LONGEST_NAME].lower())


def advice_for(name: Any, value: Any) -> str | None:
    """Where to put a field that is not read. None if to ignore it loses nothing."""
    if is_empty(value) or isinstance(value, bool) or _NOT_CONTENT.search(plain := plain_name(name)):
        return None
    if plain in _OPTION_NAMES:
        return "Put it in the part that has the image, video or file, or in mm_processor_kwargs."
    is_reasoning = isinstance(value, str) and plain in map(plain_name, REASONING_KEYS)  # an object is an option
    if is_reasoning or _CONTENT_NAME.fullmatch(plain) or holds_content(name, value):
        return "Put text, images, videos and files in the parts of a message's content."
    return None


def holds_content(name: Any, value: Any) -> bool:
    """Whether it is a content part, or has a file within it: as data, or as a URL under a name such as `page_image`."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    kind = first.get("type", first.get("block_type")) if isinstance(first, Mapping) and len(first) > 1 else None
    if isinstance(kind, str) and _PART_TYPE.fullmatch(kind):
        return True
    return any(_is_file(*found) for found in islice(_values(name, value, False, _DEPTH), _MOST_VALUES))


def refuse_unread(fields: Mapping[str, Any], read: Collection[str], param: str, advice: str | None = None) -> None:
    """Refuses content in any of an object's fields but those that are `read`."""
    for name, value in fields.items():
        if name not in read and (usual_advice := advice_for(name, value)):
            field = f"{param}.{str(name)[:LONGEST_NAME]}"
            raise RequestError(f"{field} would not reach the model. {advice or usual_advice}", field)


def _values(name: Any, value: Any, named: bool, depth: int) -> Iterator[tuple[Any, bool]]:
    """It and the values within it, each with whether a name on the way to it speaks of media."""
    words = re.sub("[^a-zA-Z]|(?<=[a-z])(?=[A-Z])", " ", str(name)[:LONGEST_NAME]).lower()
    named = named or bool(_MEDIA_WORD.search(words))
    is_content = not _NOT_CONTENT.search(plain_name(name))
    yield value if is_content else None, named
    if depth and is_content and isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(key, inner, named, depth - 1)


def _is_file(value: Any, named: bool) -> bool:
    if isinstance(value, str):
        return bool(_DATA_URL.match(value[:1024])) or (named and bool(scheme_of(value)))
    return isinstance(value, bytes) or (is_decoded(value) and getattr(value, "ndim", 2) > 1)
