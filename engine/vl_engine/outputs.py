"""What `LLM` returns: vLLM's result shapes, with the media's sizes, the boxes and the timings added."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from vl_engine.protocol.request import Timings

RegionKind = Literal["box", "point", "quad"]


@dataclass(frozen=True)
class Region:
    """A place that an answer names, in pixels of the upright original image."""

    kind: RegionKind
    label: str | None
    # x, y of a point; of a box's top left and bottom right; of a quad's four corners. Empty if the picture is not
    # known, and the prompt's differ in size.
    coordinates: tuple[float, ...]
    media_index: int | None  # among the prompt's images and videos; None if there are several, and nothing says which
    page: int | None = None  # of a PDF or a TIFF, counted from 1
    time: float | None = None  # the second of a video, if the answer gives it


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, unless the model erred or was cut short


@dataclass(frozen=True)
class MediaInfo:
    """An image or a video of the prompt, as the model saw it."""

    kind: str  # "image" or "video"
    original_size: tuple[int, int]  # width and height, upright
    resized_size: tuple[int, int]
    frames: int
    tokens: int
    cached: bool  # it was neither decoded nor encoded for this request
    page: int | None = None  # of a PDF or a TIFF, counted from 1
    page_count: int | None = None  # in that file


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # None for an alternative that `logprob_token_ids` named
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, and then the likeliest
    finish_reason: str | None
    stop_reason: int | str | None
    regions: list[Region]  # the boxes, points and quads in the text, in pixels of the original image
    tool_calls: list[ToolCall]  # those in the text, if tools were offered
    timings: Timings
    reasoning: str | None = None  # of a Thinking model in a chat; `text` is then the answer alone
    reasoning_tokens: int = 0  # the first so many of `token_ids`

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result for one prompt or conversation."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int] = field(repr=False)
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    media: list[MediaInfo]
    fetch_s: float  # spent waiting for URLs
    finished: bool = True
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # as `logprobs`, and None for the first token


@dataclass
class EmbeddingOutput:
    embedding: list[float] = field(repr=False)

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


_Pooled = TypeVar("_Pooled", EmbeddingOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    """The result for one input of `LLM.embed`, or one pair of `LLM.score`."""

    request_id: str
    outputs: _Pooled
    prompt_token_ids: list[int] = field(repr=False)  # of a pair that an embedding model scored: the document's
    num_cached_tokens: int
    media: list[MediaInfo]
    finished: bool = True
