"""Type checks of a request's JSON values. Each raises a RequestError that names the field `param`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vl_engine.errors import RequestError

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """With U+FFFD for each half of a character, which JavaScript leaves where it cuts a text inside an emoji."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def as_text(value: Any, param: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{param} must be a string.", param)
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} has half of a character (a lone surrogate) at index {error.start}. Was it cut in two?", param
        ) from None
    return value


def as_object(value: Any, param: str) -> dict[str, Any]:
    """A dict without the nulls that clients send for absent fields. The openai package's objects are accepted too."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise RequestError(f"{param} must be an object.", param)
    return {key: item for key, item in value.items() if item is not None}


def as_list(value: Any, param: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise RequestError(f"{param} must be a list.", param)
    return value


def as_json(value: Any, param: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, allow_nan=False), param)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{param} must be plain JSON, without NaN, infinity or deep nesting.", param) from None
