"""The shapes of this API's responses, from which the OpenAPI document is generated."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from vl_serve.api.errors import ApiError
from vl_serve.api.shapes import MediaObject, RegionObject, TimingsObject

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(TypedDict):
    input_tokens: int  # without those that were read from the cache
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageEnd(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageObject(MessageEnd):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    usage: MessageUsage
    media: list[MediaObject]
    regions: NotRequired[list[RegionObject]]
    timings: NotRequired[TimingsObject]


class MessageErrorDetail(TypedDict):
    type: str
    message: str


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail


class MessageEvent(TypedDict):
    """One of Anthropic's streaming events. Its `type` says which of the other fields it has."""

    type: str
    message: NotRequired[MessageObject]
    index: NotRequired[int]
    content_block: NotRequired[TextBlock | ThinkingBlock | ToolUseBlock]
    delta: NotRequired[dict[str, str | None]]
    usage: NotRequired[MessageUsage]
    regions: NotRequired[list[RegionObject]]
    timings: NotRequired[TimingsObject]
    error: NotRequired[MessageErrorDetail]


class MessageTokenCount(TypedDict):
    input_tokens: int


_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}  # where they are not OpenAI's


def error_body(error: ApiError) -> MessageError:
    kind = _ERROR_TYPES.get(error.status, error.body()["error"]["type"])
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
