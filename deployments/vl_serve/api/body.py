"""Parses a request's bytes into a JSON object, within the limits on its size, depth and number of values."""

import asyncio
import json
import math
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.protocol.fields import well_formed
from vl_serve.api.errors import ApiError
from vl_serve.settings import ServiceSettings

_INLINE_BYTES = 2**16  # a smaller body takes less time to parse than to hand to a thread

JsonPath = tuple[str | int, ...]


def too_large(settings: ServiceSettings) -> ApiError:
    return ApiError(413, f"The request is larger than max_body_bytes ({settings.max_body_bytes}).")


def field_name(path: JsonPath) -> str:
    """A path as a client would write it: `messages[0].content`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path).removeprefix(".")


def count_values(body: bytes | bytearray) -> int:
    """An upper bound, which takes no parsing."""
    return sum(map(body.count, b",[{"))


async def read_object(body: bytes | bytearray, settings: ServiceSettings) -> dict[str, Any]:
    if len(body) < _INLINE_BYTES:
        return parse_object(body, settings)
    return await asyncio.to_thread(parse_object, body, settings)


def parse_object(body: bytes | bytearray, settings: ServiceSettings) -> dict[str, Any]:
    if len(body) > settings.max_body_bytes:
        raise too_large(settings)
    # Three bytes of JSON can become seventy of Python, so values are counted before any is made.
    if len(body) > settings.max_json_items and count_values(body) > settings.max_json_items:
        raise RequestError(f"The request holds more values than max_json_items ({settings.max_json_items}).")
    try:
        value = json.loads(body)
        if not isinstance(value, dict):
            raise RequestError("The request must be a JSON object.")
        _check(value, (), settings.max_json_depth)
    except RecursionError:
        raise _too_deep((), settings.max_json_depth) from None
    except json.JSONDecodeError as error:
        raise RequestError(f"The request is not valid JSON: {error}.") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"The request is not valid UTF-8, at byte {error.start}.") from None
    except RequestError:
        raise
    except ValueError:
        raise RequestError("The request holds a number with too many digits.") from None
    return value


def _check(container: Any, path: JsonPath, max_depth: int) -> None:
    """Python's parser accepts what later code cannot handle. This mends lone surrogates, and refuses NaN and depth."""
    if len(path) >= max_depth:
        raise _too_deep(path[:1], max_depth)
    if isinstance(container, dict) and not all(map(str.isascii, container)):
        mended = {well_formed(key): value for key, value in container.items()}
        container.clear()
        container.update(mended)
    for step, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            _check(value, (*path, step), max_depth)
        elif isinstance(value, str) and not value.isascii():
            container[step] = well_formed(value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise _invalid((*path, step), "must be a finite number")


def _too_deep(path: JsonPath, max_depth: int) -> RequestError:
    return _invalid(path, f"nests deeper than max_json_depth ({max_depth})")


def _invalid(path: JsonPath, problem: str) -> RequestError:
    return RequestError(f"{field_name(path) or 'The request'} {problem}.", field_name(path) or None)
