"""The shapes of responses. They type the code that builds them, and the OpenAPI document is generated from them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

# The OpenAPI document's name for a class, where it differs. Generated clients depend on these names.
SCHEMA_NAMES = {
    "AssistantMessage": "Message",
    "DetokenizeResponse": "Text",
    "HealthResponse": "Health",
    "MediaObject": "Media",
    "ModelCard": "Model",
    "RegionObject": "Region",
    "TimingsObject": "Timings",
    "TokenizeResponse": "Tokens",
    "ToolCallDeltaObject": "ToolCallDelta",
    "ToolCallObject": "ToolCall",
}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: ErrorDetail


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    """The prediction's tokens are draft tokens of any source. Only accepted ones are among the completion's."""

    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]  # not in continuous usage


class MediaObject(TypedDict):
    """An image or a video of the prompt. Sizes are width and height."""

    kind: Literal["image", "video"]
    original_size: list[int]
    resized_size: list[int]
    frames: int
    tokens: int
    cached: bool
    page: int | None  # of a PDF or a TIFF, counted from 1
    page_count: int | None  # in that file


class RegionObject(TypedDict):
    """A place that the answer names, in pixels of the upright original of `media[media_index]`."""

    kind: Literal["box", "point", "quad"]
    label: str | None
    coordinates: list[float]  # empty if the picture is not known, and the prompt's differ in size
    media_index: int | None  # null if there are several pictures, and nothing says which
    page: int | None
    time: NotRequired[float]  # the second of a video, if the answer gives it


class TimingsObject(TypedDict):
    """Where the time went, in seconds."""

    fetch: float
    queue: float
    preprocess: float
    encoder: float
    prefill: float
    generation: float


class TopLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]  # null for the first token of an echoed prompt
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class PromptFields(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, RankedLogprob] | None]  # by token id; null for the first token


class Function(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallObject(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class ToolCallDeltaObject(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: Function


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]  # of a thinking model
    reasoning_content: NotRequired[str]  # the same, by its older name
    tool_calls: NotRequired[list[ToolCallObject]]


class Delta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[ToolCallDeltaObject]


class BaseChoice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "repetition"] | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]


class ChatChoice(BaseChoice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    regions: NotRequired[list[RegionObject]]


class ChatChunkChoice(BaseChoice):
    delta: Delta
    logprobs: NotRequired[ChatLogprobs]
    regions: NotRequired[list[RegionObject]]


class TextChoice(BaseChoice, PromptFields):
    text: str
    logprobs: NotRequired[TextLogprobs | None]


class BaseResponse(TypedDict):
    id: str
    created: int
    model: str
    timings: NotRequired[TimingsObject]


class ChatCompletion(BaseResponse, PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    media: list[MediaObject]


class ChatCompletionChunk(BaseResponse, PromptFields):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage]
    media: NotRequired[list[MediaObject]]


class Completion(BaseResponse):
    """A whole completion, or a chunk of one."""

    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: NotRequired[Usage]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None  # of an adapter: the base model's name
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class TokenizeResponse(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: NotRequired[list[str]]


class PreviewResponse(TypedDict):
    url: str | None  # a JPEG as a data URL; None if it is too large to draw, or is a damaged first page of several
    kind: Literal["image", "document", "animation", "video"]  # an animation is a video, unless video is off
    page_count: int  # of an animation: its frames
    seconds: float | None  # of a video


class DetokenizeResponse(TypedDict):
    prompt: str


class HealthResponse(TypedDict):
    status: str
    replicas: int
