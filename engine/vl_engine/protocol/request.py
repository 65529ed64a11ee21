"""What enters and leaves an engine. Everything here pickles, and nothing here needs torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, Self, runtime_checkable

from vl_engine.errors import EngineError, RequestError
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.logprobs import Logprobs, PromptLogprobs
from vl_engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor


class Grid(NamedTuple):
    """A resized image or video, counted in patches."""

    t: int  # frames that the encoder takes one by one: a video's frame pairs, or an image's tiles
    h: int
    w: int
    merge_size: int = 2  # patches on each side of a token

    @property
    def patches(self) -> int:
        return self.t * self.h * self.w

    @property
    def tokens(self) -> int:
        return self.patches // self.merge_size**2

    @property
    def piece_tokens(self) -> int:
        """Of one frame pair or tile."""
        return self.h * self.w // self.merge_size**2


@dataclass(frozen=True)
class Resize:
    """How a model family turns a picture into the vision encoder's frames."""

    size: tuple[int, int]  # width and height
    resample: Literal["bicubic", "lanczos"] = "bicubic"
    via: tuple[int, int] | None = None  # a size that the picture is resized to first
    tile: int = 0  # a larger picture is cut into squares of this side, row by row, and its thumbnail follows them

    @property
    def rows_and_columns(self) -> tuple[int, int]:
        """Of the tiles; zeros if the picture stays whole."""
        width, height = self.size
        return (height // self.tile, width // self.tile) if 0 < self.tile < max(self.size) else (0, 0)

    @property
    def frames(self) -> int:
        return math.prod(self.rows_and_columns) + 1

    def direct(self) -> "Resize":
        """For pixels that are made at `size`, as those of a PDF's page are."""
        return replace(self, via=None)


class PixelSource(Protocol):
    """A picture or a video that has not been decoded yet."""

    def load(self) -> "Tensor":
        """Decodes and resizes, in a worker thread of the engine core. Raises RequestError if the file is damaged.

        The result is uint8 [frames, 3, height, width] with any strides: an image or its tiles, or a video's frames.
        """


@runtime_checkable
class InterruptibleSource(Protocol):
    """A `PixelSource` that may take minutes."""

    def load_while(self, wanted: Callable[[], bool]) -> "Tensor | None":
        """`load`, which gives up and returns None once `wanted` returns False."""


@runtime_checkable
class SeekableSource(Protocol):
    """The `PixelSource` of a video."""

    def from_frame(self, first: int) -> Self:
        """A source of the frames from `first` on, and of as few before them as it can."""


@runtime_checkable
class PageSource(Protocol):
    """A `PixelSource` that holds a whole document."""

    def for_page(self, media: "Media") -> PixelSource:
        """The source of any page that has the same `document_key`."""


@dataclass(frozen=True)
class Media:
    key: bytes  # cryptographic hash of the content, of each option that changes its pixels, and of the prompt's salt
    kind: Literal["image", "video"]
    grid: Grid
    original_size: tuple[int, int]  # width and height, upright
    source: PixelSource | None = field(repr=False)  # None: the file stays with the sender until it is asked for
    seconds_per_grid: float = 0.0  # of a video: 2 / sampled fps
    decoded_frames: int = 1  # those sampled, and those that they depend on
    frame_times: tuple[float, ...] = field(default=(), repr=False)  # of a video: each frame's second in its source
    patch_weight: float = 1.0  # see `VisionConfig.patch_weight`
    page: int | None = None  # of a PDF or a TIFF, counted from 1
    page_count: int | None = None  # in that file
    document_key: bytes | None = None  # the same for the pages of one file, which travels once for all of them
    resize: Resize | None = None  # None for the made-up images of a warm-up
    text_layer: str = field(default="", repr=False)  # of a PDF's page: a source of drafts, and no part of the prompt
    # Of a video: like `key`, for each frame pair. It is known without decoding, and later frames do not change it.
    piece_keys: tuple[bytes, ...] = field(default=(), repr=False)
    salt: bytes = field(default=b"", repr=False)  # media with different salts share no piece

    @property
    def weighted_patches(self) -> int:
        """The work of encoding it."""
        return round(self.grid.patches * self.patch_weight)


@dataclass(frozen=True)
class Span:
    """A run of placeholder tokens, filled with rows of one image's or video's embedding.

    An item may have several spans with text between them, which take its rows in order.
    """

    start: int
    media: Media
    rows: range | None = None  # None: all of them

    @property
    def first_row(self) -> int:
        return self.rows.start if self.rows else 0

    @property
    def end(self) -> int:
        return self.start + (len(self.rows) if self.rows else self.media.grid.tokens)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int] = field(repr=False)  # placeholders expanded
    spans: tuple[Span, ...] = ()  # in order
    salt: bytes = b""  # prompts with different salts share no cached page
    fetch_s: float = 0.0  # spent waiting for its media's URLs
    file_bytes: int = 0  # of its media's files
    adapter: Adapter | None = None
    shared_tokens: int = 0  # at its start: a system prompt and tools, whose pages take `shared_salt` in place of `salt`
    shared_salt: bytes = b""  # the salt without the end user
    needs_checkpoint: bool = False  # its model has recurrent state, so a prefix hit can end only where one was saved
    branch_points: tuple[int, ...] = ()  # how many tokens later requests are likely to share; for recurrent state

    @property
    def page_salt(self) -> bytes:
        """All that tells its pages from those of another prompt with the same tokens and media."""
        return self.salt + b"adapter" + self.adapter.digest if self.adapter else self.salt

    @property
    def media(self) -> list[Media]:
        """The images and videos, in order."""
        return [span.media for span in self.spans if not span.first_row]


@dataclass(frozen=True)
class Choice:
    """One of a request's `n` answers. To resume it on another engine, give the tokens that were delivered."""

    index: int
    seed: int
    output_ids: tuple[int, ...] = ()


class SchedulingClass(NamedTuple):
    """Whose a request is and how urgent, which decide its place in every queue. Lower priorities go first."""

    tenant: str = ""  # tenants share a busy engine equally
    priority: int = 0
    tenant_priority: int = 0

    @property
    def level(self) -> int:
        """Its priority among other tenants' requests, where it cannot be more urgent than its tenant is."""
        return max(self.priority, self.tenant_priority)


AGEING_S = 30.0  # a request that has waited this long gets a turn, whatever its priority


@dataclass(frozen=True)
class Request:
    id: str  # unique within an engine
    prompt: Prompt
    params: SamplingParams  # with max_tokens and the checkpoint's defaults filled in; 0 tokens asks for `pooled`
    choices: tuple[Choice, ...]  # those not finished yet
    scheduling: SchedulingClass = SchedulingClass()
    bad_word_ids: tuple[tuple[int, ...], ...] = ()  # the tokens of each spelling of `params.bad_words`
    prediction_ids: tuple[int, ...] = field(default=(), repr=False)  # in place of `params.prediction`
    reasoning: bool = False  # the prompt leaves a <think> open, so the output is reasoning up to its </think>
    splits_reasoning: bool = False  # that goes into `Update.reasoning`, where no stop string ends it

    def without_files(self) -> "Request":
        """The request as it travels. An engine asks for a file only if it has no embedding of it."""
        if not self.prompt.spans:
            return self
        spans = tuple(replace(span, media=replace(span.media, source=None)) for span in self.prompt.spans)
        return replace(self, prompt=replace(self.prompt, spans=spans))

    def file(self, key: bytes) -> PixelSource | None:
        return next((span.media.source for span in self.prompt.spans if span.media.key == key), None)


@dataclass
class Timings:
    """Seconds that one choice spent in an engine. The first four add up to the time to its first token."""

    queue: float = 0.0
    preprocess: float = 0.0  # decoding and resizing
    encoder: float = 0.0
    prefill: float = 0.0
    generation: float = 0.0


@dataclass
class Report:
    """What an engine did for one choice."""

    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    cached_media: tuple[bool, ...] = ()  # for each image and video: it was neither decoded nor encoded for this request
    timings: Timings = field(default_factory=Timings)


FinishReason = Literal["stop", "length", "repetition"]


@dataclass(slots=True)
class Update:
    """The new output of one choice."""

    index: int
    token_ids: list[int]  # an end token is included here, though not in the text
    text: str = ""
    logprobs: list[Logprobs] | None = None  # one for each token
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the request's own stop id or stop string
    report: Report | None = None  # on a choice's first and last updates; generation time only on the last
    prompt_logprobs: PromptLogprobs | None = None  # on the first update of choice 0
    accepted_drafts: int = 0  # draft tokens, of any source
    rejected_drafts: int = 0
    reasoning: str = ""  # it comes before `text`
    reasoning_tokens: int = 0  # the first so many of `token_ids`
    pooled: bytes | None = None  # in place of tokens: float32, a vector that is not normalised yet, or one logit

    def extend(self, later: "Update") -> None:
        """Takes in the same choice's next update."""
        self.token_ids += later.token_ids
        self.text += later.text
        self.accepted_drafts += later.accepted_drafts
        self.rejected_drafts += later.rejected_drafts
        self.reasoning += later.reasoning
        self.reasoning_tokens += later.reasoning_tokens
        if self.logprobs is not None:
            self.logprobs += later.logprobs or ()
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.report = later.report or self.report


Failure = RequestError | EngineError
