"""Tells a field that holds something for the model, in a place where it is not read, from a client's own notes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import OPTION_NAMES
from vl_engine.inputs.media.sources import is_decoded

LONGEST_NAME = 80  # characters that are looked at, and quoted

# These are matched against a name in lower case and without its separators: `imageUrls` is "imageurls".
_MEDIA = "image|img|picture|photo|screenshot|frame|video|audio|media|pdf|file|document|doc|attachment|url|base64|b64"
_TEXT = "text|content|prompt|input|output|result|query|question|message|part|context|history|caption|system|instruction"
_CONTENT_NAME = re.compile(
    rf"((user|chat|tool|function|inline)?({_MEDIA}|{_TEXT})s?({_MEDIA}|{_TEXT}|data|path|uri|bytes|list|pil|embed)?"
    r"|(inline|multimodal)?data|fileid|refusal"
    r"|(tool|function)(call|invocation|response)|arg|argument|parameter|inputschema)s?\d*"
)
_REASONING_NAMES = ("reasoning", "reasoningcontent", "thinking")  # as objects, these are other servers' options
_OPTION_NAMES = {name.replace("_", "") for name in (*OPTION_NAMES, "page", "page_range", "page_numbers", "detail")}
_PART_TYPE = re.compile(r"(input_)?(text|image|video|audio|file|document)(_url)?")
_DATA_URL = re.compile(r"\s*data:[^\s,]*base64,", re.IGNORECASE)


def is_empty(value: Any) -> bool:
    """Clients and tables fill the fields that they do not use with such values."""
    return isinstance(value, str | list | tuple | dict) and not value


def advice_for(name: Any, value: Any) -> str | None:
    """Where to put a field that is not read. None if to ignore it loses nothing."""
    if is_empty(value) or isinstance(value, bool):
        return None
    plain = re.sub("[^a-z0-9]", "", str(name)[:LONGEST_NAME].lower())
    if plain in _OPTION_NAMES:
        return "Put it in the part that has the image, video or file, or in mm_processor_kwargs."
    first = value[0] if isinstance(value, list | tuple) else value
    if _CONTENT_NAME.fullmatch(plain) or (plain in _REASONING_NAMES and isinstance(value, str)) or _is_content(first):
        return "Put text, images, videos and files in the parts of a message's content."
    return None


def refuse_unread(fields: Mapping[str, Any], read: Collection[str], param: str, advice: str | None = None) -> None:
    """Refuses content in any of an object's fields but those that are `read`."""
    for name, value in fields.items():
        if name not in read and (usual_advice := advice_for(name, value)):
            field = f"{param}.{str(name)[:LONGEST_NAME]}"
            raise RequestError(f"{field} would not reach the model. {advice or usual_advice}", field)


def _is_content(value: Any) -> bool:
    """Whether it is a file, a picture or a content part, under whatever name."""
    if isinstance(value, Mapping):
        return isinstance(kind := value.get("type"), str) and len(value) > 1 and bool(_PART_TYPE.fullmatch(kind))
    if isinstance(value, str):
        return bool(_DATA_URL.match(value[:1024]))
    return isinstance(value, bytes) or (is_decoded(value) and getattr(value, "ndim", 2) > 1)
