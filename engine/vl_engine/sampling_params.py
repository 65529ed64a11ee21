"""A request's sampling options and structured-output constraint."""

import copy
import dataclasses
import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Self

from vl_engine.errors import RequestError

MAX_LOGPROBS = 20
MAX_LOGPROB_TOKEN_IDS = 128
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128  # characters
MAX_PATTERN_SIZE, MAX_LOOP_TOKENS = 4096, 32768  # they bound the time for which a check can hold up other answers

# The defaults where neither the request nor the checkpoint gives a value.
NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_TOP_P = 0.01  # a default of at most this is meant to leave one token; Qwen's checkpoints have 0.001

# Inclusive bounds. Those of the penalty and the temperature keep float32 logits finite.
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, math.inf),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "max_tokens": (Integral, 1, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "no_repeat_ngram_size": (Integral, 0, math.inf),
    "truncate_prompt_tokens": (Integral, -1, math.inf),
    "thinking_token_budget": (Integral, -1, math.inf),
}
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on the answer. Set exactly one of the first five fields."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in GBNF, or in llguidance's dialect of Lark
    # For JSON.
    disable_additional_properties: bool = False  # an object that lists its properties allows no others
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None  # a regex for what may stand between two tokens of JSON

    def __post_init__(self) -> None:
        if len(self._constraints()) != 1:
            raise RequestError(f"Set exactly one of {', '.join(_CONSTRAINTS)}.", "structured_outputs")

    def _constraints(self) -> list[Any]:
        return [value for name in _CONSTRAINTS if (value := getattr(self, name)) is not None and value is not False]


class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's former name. Its `backend` is unused: every constraint runs on llguidance."""

    def __init__(self, *, backend: str | None = None, **constraint: Any) -> None:
        super().__init__(**constraint)


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """A loop is one pattern of tokens, at least `min_count` times in a row. The first three fields are vLLM's."""

    max_pattern_size: int = 0  # 0 turns the detection off
    min_pattern_size: int = 0
    min_count: int = 0
    min_loop_tokens: int = 0  # the repeats must also fill this many tokens, which spares rules and blank rows

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_pattern_size", 0, MAX_PATTERN_SIZE),
            ("min_pattern_size", 0, self.max_pattern_size),
            ("min_count", 2 if self.max_pattern_size else 0, math.inf),
            ("min_loop_tokens", 0, MAX_LOOP_TOKENS),
        ):
            _check_range(f"repetition_detection.{name}", getattr(self, name), Integral, low, high)

    @classmethod
    def of(cls, value: Any) -> Self:
        """Reads a mapping of the fields, False, or True for the values that suit documents."""
        if isinstance(value, cls):
            return value
        if isinstance(value, bool):
            return cls(max_pattern_size=1024, min_count=4, min_loop_tokens=4096) if value else cls()
        names = [each.name for each in dataclasses.fields(cls)]
        if not isinstance(value, Mapping) or not value.keys() <= set(names):
            message = f"repetition_detection must be true, false or an object with the keys {', '.join(names)}."
            raise RequestError(message, "repetition_detection")
        return cls(**{name: item for name, item in value.items() if item is not None})


class PackedBias(Mapping[int, float]):
    """A `logit_bias` in two arrays, which take a tenth of a dict's memory and are pickled as plain bytes."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        self._ids = array("i", sorted(bias))
        self._amounts = array("d", map(bias.__getitem__, self._ids))

    def __getitem__(self, token_id: int) -> float:
        index = bisect_left(self._ids, token_id)
        if index == len(self._ids) or self._ids[index] != token_id:
            raise KeyError(token_id)
        return self._amounts[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"PackedBias({self._ids}, {self._amounts})"

    def values(self) -> Sequence[float]:  # type: ignore[override]
        return self._amounts


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling options, with vLLM's names. The first five default to the checkpoint's generation_config.json."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    n: int = 1
    seed: int | None = None
    max_tokens: int | None = None  # None runs to the end of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = (
        None  # None keeps grounding markers and DocTags, and drops the other special tokens
    )
    logprobs: int | None = None  # how many alternatives to report beside each token's own logprob
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    logprob_token_ids: Sequence[int] | None = None  # the alternatives to report, in place of the likeliest
    logprobs_mode: str | None = None  # one of LOGPROBS_MODES, for the answer's tokens; None takes the engine's setting
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # vLLM's former name; it is moved to structured_outputs
    allowed_token_ids: Sequence[int] | None = None  # the answer consists of these alone
    bad_words: Sequence[str] | None = None  # the answer holds none of these, as the tokenizer would write them
    no_repeat_ngram_size: int = 0  # no run of this many tokens comes twice in the answer; 0 allows any
    extra_args: Mapping[str, Any] | None = None  # vLLM's options for plug-ins; MinerU's is moved to the field above
    truncate_prompt_tokens: int | None = None  # how many to keep; -1 keeps what leaves room for max_tokens
    truncation_side: Literal["left", "right"] | None = None  # the end that is cut off; None is left
    # Ends an answer that loops. True suits documents, False turns it off, and None takes the engine's setting.
    repetition_detection: RepetitionDetectionParams | Mapping[str, int] | bool | None = None
    thinking_token_budget: int | None = None  # the most tokens of reasoning before the answer; -1 sets no limit
    prediction: str | None = field(default=None, repr=False)  # what the answer may repeat; it changes only the speed
    # vLLM's options that cannot change an answer here.
    best_of: int | None = None  # at most n
    detokenize: bool = True  # the text is always made
    spaces_between_special_tokens: bool = True  # it concerns only slow tokenizers

    def __post_init__(self) -> None:
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise RequestError("Set either structured_outputs or guided_decoding.", "guided_decoding")
            self.structured_outputs = StructuredOutputsParams(**vars(self.guided_decoding))
            self.guided_decoding = None
        if self.extra_args:
            self.no_repeat_ngram_size = _ngram_size(self.extra_args) or self.no_repeat_ngram_size
            self.extra_args = None
        if self.logprob_token_ids:
            if len(self.logprob_token_ids) > MAX_LOGPROB_TOKEN_IDS:
                message = f"logprob_token_ids may hold at most {MAX_LOGPROB_TOKEN_IDS} ids."
                raise RequestError(message, "logprob_token_ids")
            self.logprobs = 0
        if self.logprobs_mode not in (None, *LOGPROBS_MODES):
            raise RequestError(f"logprobs_mode must be one of {', '.join(LOGPROBS_MODES)}.", "logprobs_mode")
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or getattr(SamplingParams, name) is not None:
                _check_range(name, value, kind, low, high)
        if self.best_of is not None and self.best_of not in range(1, self.n + 1):
            raise RequestError("best_of above n is not supported. Raise n, and choose by logprobs.", "best_of")
        _check_each("logit_bias", (self.logit_bias or {}).values(), Real, -100, 100)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens ({self.max_tokens}).", "min_tokens")
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise RequestError("Each stop string must be text of at least one character.", "stop")
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        if self.bad_words:
            _check_bad_words(self.bad_words)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        if self.repetition_detection is not None:
            self.repetition_detection = RepetitionDetectionParams.of(self.repetition_detection)
        if not isinstance(self.prediction, str | None):
            raise RequestError("prediction must be a string.", "prediction")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be 'left' or 'right'.", "truncation_side")

    @property
    def alternatives(self) -> int | None:
        """How many tokens are reported beside each of the answer's. None if it has no logprobs."""
        return len(self.logprob_token_ids) if self.logprob_token_ids else self.logprobs

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) and self.stop else tuple(self.stop or ())


def overlay_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `defaults`. If it asks for sampling, a default that leaves one token no longer undoes that."""
    greedy = _greedy_cutoffs(defaults)
    # Many clients always send a top_p of 1.
    asks_to_sample = "temperature" in given or "top_k" in given or given.get("top_p", 1) < 1
    return {**defaults, **(greedy if asks_to_sample else {}), **given}


def default_values(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The five options. Greedy decoding is written as a temperature of 0, so that a new temperature is enough."""
    values = {name: defaults.get(name, value) for name, value in NEUTRAL.items()}
    return values | greedy | {"temperature": 0.0} if (greedy := _greedy_cutoffs(values)) else values


def _greedy_cutoffs(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that leave one token, each with its neutral value."""
    is_greedy = {"top_k": options.get("top_k") == 1, "top_p": options.get("top_p", 1) <= _GREEDY_TOP_P}
    return {name: NEUTRAL[name] for name in is_greedy if is_greedy[name]}


def resolve(params: SamplingParams, defaults: Mapping[str, Any], vocab_size: int, room: int) -> SamplingParams:
    """A checked copy in which the five defaults and `max_tokens` are set, and the lists of token ids are packed.

    `room` is the context left for the answer.
    """
    given = {name: value for name in NEUTRAL if (value := getattr(params, name)) is not None}
    overlaid = overlay_defaults(defaults, given)
    values = {name: overlaid.get(name, value) for name, value in NEUTRAL.items()}
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
        if token_ids := getattr(params, name):
            _check_each(name, token_ids, Integral, 0, vocab_size - 1, "Each token id in ")
            values[name] = PackedBias(token_ids) if name == "logit_bias" else array("i", token_ids)
    return fit_to_room(dataclasses.replace(params, **values), room)


def fit_to_room(params: SamplingParams, room: int) -> SamplingParams:
    """A copy whose `max_tokens` is set, and at most `room`. It shares the lists, and does not check them again."""
    if params.min_tokens > room:
        raise RequestError(f"min_tokens must be at most {room}, the context that the prompt leaves.", "min_tokens")
    fitted = copy.copy(params)
    fitted.max_tokens = min(params.max_tokens or room, room)
    return fitted


def _ngram_size(extra_args: Mapping[str, Any]) -> Any:
    """MinerU's `debug` only makes its plug-in log."""
    for name in extra_args.keys() - {"no_repeat_ngram_size", "debug"}:
        message = f"{str(name)[:80]} is for a plug-in that is not here. Only no_repeat_ngram_size is read; remove it."
        raise RequestError(message, "vllm_xargs")
    return extra_args.get("no_repeat_ngram_size")


def _check_bad_words(words: Sequence[str]) -> None:
    if isinstance(words, str) or len(words) > MAX_BAD_WORDS:
        raise RequestError(f"bad_words must be a list of at most {MAX_BAD_WORDS} strings.", "bad_words")
    if not all(isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_LENGTH for word in words):
        raise RequestError(f"Each of bad_words must be text of 1 to {MAX_BAD_WORD_LENGTH} characters.", "bad_words")


def _check_each(name: str, values: Iterable[Any], kind: type, low: float, high: float, lead: str = "") -> None:
    """There may be one for each token of the vocabulary, so plain numbers skip the slow test of their kind."""
    plain = (int,) if kind is Integral else (int, float)
    for value in values:
        if type(value) not in plain or not low <= value <= high:
            _check_range(name, value, kind, low, high, lead)


def _check_range(name: str, value: Any, kind: type, low: float, high: float, lead: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise RequestError(f"{lead}{name} must be {noun} {bounds}.", name)
