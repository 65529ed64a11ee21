"""What the front end emits. An event belongs to no protocol: `LLM` and each HTTP API put it into their own shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from vl_engine.outputs import MediaInfo, Region
from vl_engine.protocol.logprobs import Logprobs, PromptLogprobs
from vl_engine.protocol.request import FinishReason, Timings
from vl_engine.tools.parser import ToolCallDelta


@dataclass(frozen=True)
class PrefillInfo:
    """What it took to reach a prompt's first token. The prompt's choices share one prefill, and so one of these."""

    cached_tokens: int
    media: list[MediaInfo]
    timings: Timings
    prompt_logprobs: PromptLogprobs | None = None
    pooled: bytes | None = None  # see `Update.pooled`


@dataclass(frozen=True)
class FinishInfo:
    """How a choice ended."""

    reason: FinishReason
    stop_reason: int | str | None  # the request's own stop token id or stop string
    called_tools: bool
    regions: list[Region] | None  # None unless they were asked for
    timings: Timings  # the choice's own


@dataclass(slots=True)
class OutputEvent:
    """What one choice has added since its previous event. A whole answer is one event that is both first and last."""

    index: int  # choice `i` of prompt `p` has the index `p * n + i`
    first: bool
    prefill: PrefillInfo
    token_ids: list[int]
    logprobs: list[Logprobs] | None  # one for each token
    text: str  # as the model wrote it, with its tool calls and without `reasoning`
    content: str  # the text outside tool calls
    tool_calls: Sequence[ToolCallDelta] = ()  # at most one delta for each call
    finish: FinishInfo | None = None  # on the choice's last event
    reasoning: str | None = None  # it precedes `text`; None throughout, unless a chat's prompt leaves a <think> open
    reasoning_tokens: int = 0  # the first so many of `token_ids`


@dataclass(slots=True)
class TokenUsage:
    """A request's tokens so far, over all its prompts and choices."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's
    accepted_drafts: int = 0  # likewise
    rejected_drafts: int = 0
