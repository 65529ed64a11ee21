"""The fields that the APIs share. `vl_engine` checks their ranges, and reads messages and tools."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.effort import Effort
from vl_engine.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from vl_serve.api import unknown_fields
from vl_serve.api.answer_formats import ResponseFormat, StructuredOutputs
from vl_serve.api.fields import (
    Absent,
    Empty,
    EndUser,
    Ignored,
    Integer,
    ModelRequest,
    Object,
    Objects,
    Off,
    One,
    RequestFields,
    Strings,
    TokenIds,
    TopLogprobs,
    has_long_list,
    integral,
    only,
)

_MOST_BIASES = 2**18  # more than a vocabulary has tokens
_MOST_INDICES = 2**14  # more than a context has room for images


def _few_biases(value: Any) -> Any:
    """Counted before any is read, since pydantic holds the GIL while it reads them."""
    if isinstance(value, dict) and len(value) > _MOST_BIASES:
        raise ValueError(f"may hold at most {_MOST_BIASES} tokens")
    return value


def _as_loop_rule(value: Any) -> Any:
    return dataclasses.asdict(RepetitionDetectionParams.of(value)) if isinstance(value, bool) else value


def unshared_salt() -> str:
    """For the routes that count tokens, so that their speed tells nothing of the files that others have sent."""
    return secrets.token_hex(16)


class StreamOptions(RequestFields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Ignored = None


class RepetitionDetection(RequestFields):
    max_pattern_size: Integer | None = None
    min_pattern_size: Integer | None = None
    min_count: Integer | None = None
    min_loop_tokens: Integer | None = Field(None, description="The repeats must also fill this many tokens.")


LoopRule = Annotated[RepetitionDetection, BeforeValidator(_as_loop_rule, RepetitionDetection | bool)]


class TextPart(RequestFields):
    type: Literal["text"]
    text: str


class Prediction(RequestFields):
    type: Literal["content"] | None = None
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class GenerationRequest(ModelRequest):
    FOREIGN_OPTIONS = unknown_fields.FOREIGN_OPTIONS

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_timings: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str | None = None
    user: EndUser = None
    safety_identifier: EndUser = None
    priority: Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(integral)] | None = None

    n: Integer | None = None
    seed: Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True), BeforeValidator(_few_biases)] | None = None
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    min_new_tokens: Integer | None = Field(None, description="LMDeploy's name for min_tokens.")
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    prompt_logprobs: Integer | None = None
    logprob_token_ids: TokenIds | None = Field(None, description="The alternatives to report, in place of the best.")
    logprobs_mode: str | None = Field(None, description="It overrules the server's setting.")
    vllm_xargs: Object | None = Field(None, description="MinerU's no_repeat_ngram_size.")
    truncate_prompt_tokens: Integer | None = None
    truncation_side: Literal["left", "right"] | None = None
    repetition_detection: LoopRule | None = Field(None, description="Ends an answer that loops. true suits documents.")
    thinking_token_budget: Integer | None = Field(None, description="The most tokens of reasoning. -1 sets no limit.")
    enable_thinking: bool | None = None
    think: bool | None = Field(None, description="Ollama's name for enable_thinking.")
    include_reasoning: bool | None = Field(None, description="false leaves the reasoning out of a chat's response.")
    prediction: Prediction | None = Field(None, description="Text that the answer may repeat. It changes only speed.")

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Object | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    request_id: Ignored = None
    guided_decoding_backend: Ignored = None
    add_special_tokens: Ignored = None  # Qwen's tokenizer has none to add
    spaces_between_special_tokens: Ignored = None
    session_id: Ignored = None
    stream_interval: Ignored = None

    best_of: One = None
    use_beam_search: Off = None
    length_penalty: One = None
    prompt_embeds: Absent = None
    logits_processors: Empty = None
    watermarking: Off = None
    return_prompt_text: Off = None
    return_token_offsets: Off = None
    return_routed_experts: Off = None
    kv_transfer_params: Absent = None
    ec_transfer_params: Absent = None
    do_preprocess: Annotated[Any, *only(True)] = None

    @property
    def end_user(self) -> str:
        """Empty if the request names none. Front ends send numbers and objects as well as strings."""
        names = [name for name in self._user_names() if name not in (None, "")]
        return ",".join(dict.fromkeys(json.dumps(name, sort_keys=True) for name in names))

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning is not False

    def asking_to_think(self) -> list[str]:
        """The fields that do. Gateways set them for every model, so one that does not reason ignores them."""
        return [name for name, value in self._thinking().items() if value not in (None, False, "none")]

    def _user_names(self) -> list[Any]:
        return [self.user, self.safety_identifier]

    def _thinking(self) -> dict[str, bool | Effort | None]:
        """Each field that turns thinking on or off, or gives an effort, by its name. Later ones overrule."""
        return {"think": self.think, "enable_thinking": self.enable_thinking}

    def _constraints(self) -> dict[str, StructuredOutputsParams | None]:
        given = {"response_format": self.response_format.constraint() if self.response_format else None}
        if self.structured_outputs:
            given["structured_outputs"] = StructuredOutputsParams(**self.structured_outputs.model_dump(by_alias=True))
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = StructuredOutputsParams(**{kind: value})
        return given

    def constraint(self) -> tuple[str, StructuredOutputsParams] | None:
        """The constraint on the answer, with the name of the field that asks for it."""
        found = [(name, constraint) for name, constraint in self._constraints().items() if constraint]
        if len(found) > 1:
            raise RequestError(f"Set only one of {found[0][0]} and {found[1][0]}.", found[1][0])
        return found[0] if found else None

    async def sampling_params(
        self, default_max_tokens: int | None, logprobs: int | None, constraint: StructuredOutputsParams | None
    ) -> SamplingParams:
        def make() -> SamplingParams:
            values = self._sampling_values()
            values.setdefault("max_tokens", default_max_tokens)
            values.update(logprobs=logprobs, structured_outputs=constraint)
            return SamplingParams(**values)

        return await asyncio.to_thread(make) if has_long_list(vars(self)) else make()

    def _sampling_values(self) -> dict[str, Any]:
        given = self.model_fields_set.difference(self.ignored_fields)
        values = {name: getattr(self, name) for name in _SAMPLING_FIELDS & given}
        if self.max_completion_tokens is not None:
            if self.max_completion_tokens < 1:
                raise RequestError("max_completion_tokens must be at least 1.", "max_completion_tokens")
            values["max_tokens"] = self.max_completion_tokens
        if self.min_new_tokens is not None:
            values.setdefault("min_tokens", self.min_new_tokens)
        if self.repetition_detection:
            values["repetition_detection"] = self.repetition_detection.model_dump()
        if self.vllm_xargs:
            values["extra_args"] = self.vllm_xargs
        if self.prediction:
            values["prediction"] = self.prediction.text
        if self.logit_bias:
            try:
                values["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
            except ValueError:
                raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        return values


_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


@contextlib.contextmanager
def attribute_grammar_errors_to(field: str) -> Iterator[None]:
    """The engine knows every constraint as `structured_outputs`. This names the field that the client sent instead."""
    try:
        yield
    except RequestError as error:
        if error.param == "structured_outputs":
            error.param = field
        raise


class TemplateOptions(RequestFields):
    model_config = ModelRequest.model_config  # or its own would overrule that in a class that inherits both

    tools: Objects | None = None
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Object | None = None
    chat_template: Absent = None

    def template_arguments(self) -> dict[str, Any]:
        """Those that were given, as keywords of `PromptBuilder.read_chat`."""
        return {name: getattr(self, name) for name in TemplateOptions.model_fields.keys() & self.model_fields_set}


MESSAGES_HELP = "OpenAI's messages. Content parts are text, image_url, file and video_url, or Qwen's image and video."


class ConversationRequest(GenerationRequest, TemplateOptions):
    """What the APIs that answer a conversation share."""

    top_logprobs: TopLogprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    return_regions: bool | None = None
    regions_media_index: int | Annotated[list[int], Field(fail_fast=True, max_length=_MOST_INDICES)] | None = None

    @property
    def with_regions(self) -> bool:
        return bool(self.return_regions) or self.regions_media_index is not None

    def chat_arguments(self) -> dict[str, Any]:
        """The keywords of `PromptBuilder.read_chat`."""
        names = ("tool_choice", "parallel_tool_calls", "cache_salt", "end_user", "regions_media_index")
        arguments = {name: getattr(self, name) for name in names} | self.template_arguments()
        thinking = {
            "enable_thinking" if isinstance(value, bool) else "reasoning_effort": value
            for value in self._thinking().values()
            if value is not None
        }
        return arguments | {"chat_template_kwargs": thinking | (self.chat_template_kwargs or {})}


class PreviewRequest(ModelRequest):
    file: str = Field(description="An image, a PDF, a TIFF or a video, as a data URL.")
    page: Integer = Field(1, ge=1)
