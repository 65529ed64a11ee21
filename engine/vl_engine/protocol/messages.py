"""What an engine and its core say to each other. Each choice of a request is one sequence, with an id."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vl_engine.protocol.logprobs import Logprobs, PromptLogprobs
from vl_engine.protocol.request import Failure, PixelSource, Report, Request
from vl_engine.protocol.stats import EngineInfo, EngineStats


@dataclass(frozen=True)
class Submit:
    request: Request
    seq_ids: tuple[int, ...]  # one for each choice


@dataclass(frozen=True)
class Abort:
    seq_ids: tuple[int, ...]


@dataclass(frozen=True)
class FileRequest:
    """The core needs an image or a video of this sequence's request."""

    seq_id: int
    key: bytes


@dataclass(frozen=True)
class MediaFile:
    """The answer to a `FileRequest`."""

    key: bytes
    source: PixelSource


@dataclass(frozen=True)
class Ready:
    info: EngineInfo
    stats: EngineStats
    stall_timeout_s: float


class Pooled(NamedTuple):
    """The one result of a sequence of an embedding or a reranking model."""

    seq_id: int
    values: bytes  # see `Update.pooled`
    report: Report


@dataclass
class StepOutput:
    """One step's tokens, in columns because they pickle fastest. The mappings go by index in the columns.

    A sequence that got several tokens stands in the columns once for each, in order.
    """

    seq_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)  # with a sequence's first token
    prompt_logprobs: dict[int, PromptLogprobs] = field(default_factory=dict)  # likewise
    ended: dict[int, bool] = field(default_factory=dict)  # True by an end token, False by length
    accepted_drafts: set[int] = field(default_factory=set)  # the tokens that a draft had guessed
    rejected_drafts: dict[int, int] = field(default_factory=dict)  # how many, at the token that the first missed
    pooled: list[Pooled] = field(default_factory=list)


@dataclass(frozen=True)
class Failed:
    seq_id: int
    error: Failure


Input = Submit | Abort | MediaFile
Output = StepOutput | Failed | FileRequest | EngineStats
