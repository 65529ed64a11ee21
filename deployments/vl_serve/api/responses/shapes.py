"""The shapes of this API's responses, from which the OpenAPI document is generated."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from vl_serve.api.shapes import ErrorDetail, MediaObject, RegionObject, TimingsObject, TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class MessageItem(TypedDict):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    summary: list[Any]
    content: list[ReasoningText]


class CallItem(TypedDict):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: NotRequired[str]


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]
    stop_reason: NotRequired[Literal["repetition_detected"]]


class ResponseFailure(TypedDict):
    code: str
    message: str


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: ItemStatus | Literal["failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[MessageItem | FunctionCallItem | CustomCallItem | ReasoningItem]
    usage: ResponseUsage | None
    media: list[MediaObject]
    regions: NotRequired[list[RegionObject]]
    timings: NotRequired[TimingsObject]

    # The request's options, as they were applied.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    truncation: str
    metadata: dict[str, str]
    previous_response_id: None
    store: Literal[False]
    background: Literal[False]


class ResponseEvent(TypedDict):
    """One of OpenAI's streaming events. Its `type` says which of the other fields it has."""

    type: str
    sequence_number: int
    response: NotRequired[ResponseObject]
    output_index: NotRequired[int]
    item: NotRequired[MessageItem | FunctionCallItem | CustomCallItem | ReasoningItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputText | ReasoningText]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[list[TokenLogprob]]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]
    error: NotRequired[ErrorDetail]
    code: NotRequired[str | None]
    message: NotRequired[str]
    param: NotRequired[str | None]


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
