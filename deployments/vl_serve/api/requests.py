"""The fields that each endpoint takes. `vl_engine` checks their ranges, and reads messages and tools, for every API."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)
from pydantic import model_validator as validator

from vl_engine.config.declaration import suggestion
from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.unread import advice_for, is_empty
from vl_engine.protocol.request import Request
from vl_engine.sampling_params import MAX_LOGPROBS, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from vl_serve.api import unknown_fields
from vl_serve.api.body import field_name

_MOST_BIASES = 2**18  # more than a vocabulary has tokens
_MOST_INDICES = 2**14  # more than a context has room for images
_INLINE_ITEMS = 1024  # a shorter list takes less time to read than to hand to a thread

# The models know no levels of effort, so each stands for a thinking budget. -1 sets no limit.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": -1, "xhigh": -1, "max": -1}


def _integral(value: Any) -> Any:
    """JSON does not tell 5.0 from 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _few_biases(value: Any) -> Any:
    """Counted before any is read, since pydantic holds the GIL while it reads them."""
    if isinstance(value, dict) and len(value) > _MOST_BIASES:
        raise ValueError(f"may hold at most {_MOST_BIASES} tokens")
    return value


def _as_loop_rule(value: Any) -> Any:
    return dataclasses.asdict(RepetitionDetectionParams.of(value)) if isinstance(value, bool) else value


def _has_long_list(fields: Mapping[str, Any]) -> bool:
    """A list of lists, such as prompts of token ids, counts as long."""
    lists = [value for value in fields.values() if isinstance(value, list | dict)]
    nested = [value for value in lists if isinstance(value, list) and value and isinstance(value[0], list)]
    return len(fields) + sum(map(len, lists)) > _INLINE_ITEMS or bool(nested)


def unshared_salt() -> str:
    """For the routes that count tokens, so that their speed tells nothing of the files that others have sent."""
    return secrets.token_hex(16)


def only(*harmless: Any, problem: str = "is not supported; leave it out") -> tuple[AfterValidator, WithJsonSchema]:
    """Marks a field of OpenAI's or vLLM's that is accepted only with the values at which it changes nothing."""

    def check(value: Any) -> None:
        # To Python 0 is False, and to JSON it is not.
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in harmless):
            raise ValueError(problem)

    return AfterValidator(check), WithJsonSchema({"enum": [*harmless, None], "description": "Not supported."})


Integer = Annotated[int, BeforeValidator(_integral)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_integral)]
Object = dict[str, Any]
Objects = Annotated[list[Object], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Absent = Annotated[Any, *only()]
Off = Annotated[Any, *only(False)]
Empty = Annotated[Any, *only([])]
One = Annotated[Any, *only(1)]
_NO_EFFECT = "Accepted, and without effect on the answer."
Ignored = Annotated[Any, Field(description=_NO_EFFECT)]
EndUser = Annotated[Any, Field(description="End users share only the cached system prompt and tools.")]


class RequestFields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        """Null stands for absent, as in OpenAI's API."""
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        if unknown := {key: value for key, value in values.items() if key not in known and value is not None}:
            cls._check_unknown(unknown, known)
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def _check_unknown(cls, unknown: Mapping[str, Any], known: Set[str]) -> None:
        name = next(iter(unknown))
        raise _UnknownFieldError(name, suggestion(name[:80], known))

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _as_request_error(error) from None


class _UnknownFieldError(ValueError):
    pass


def _as_request_error(error: ValidationError) -> RequestError:
    problems = error.errors(include_input=False, include_url=False)
    first = problems[0]
    path, cause = first["loc"], first.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownFieldError):
        path, problem = (*path, cause.args[0]), f"is not a known field. {cause.args[1]}"
    elif cause:
        problem = f"{cause}."
    elif first["type"] == "missing":
        problem = "is required."
    elif union := next((step for step in path[:2] if step in _UNIONS), None):
        path, problem = path[: path.index(union) + 1], f"must be {_UNIONS[str(union)]}."
    elif first["type"] in ("model_type", "dict_type"):
        problem = "must be an object."
    else:
        problem = (
            first["msg"].replace("Input should", "must").replace("a valid ", "a ").replace("a int", "an int") + "."
        )
    return RequestError(f"{field_name(path)} {problem}", field_name(path))


# pydantic reports a union's failure once for each member, in terms of Python's types.
_UNIONS = {
    "regions_media_index": "an integer or a list of integers",
    "prediction": "OpenAI's object, whose content is a string or a list of text parts",
    "stop": "a string or a list of strings",
    "prompt": "a string, a list of token ids, or a list of either",
    "input": "a string or a list of items",
    "tool_choice": "'none', 'auto', 'required' or an object that names a function",
    "guided_json": "a JSON schema",
    "json": "a JSON schema",
}


class StreamOptions(RequestFields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Ignored = None


class JsonSchema(RequestFields):
    name: str | None = None
    description: str | None = None
    schema_: Object | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="Objects get no keys that the schema does not list.")


class ResponseFormat(RequestFields):
    type: Literal["text", "json_object", "json_schema", "regex_schema"]
    json_schema: JsonSchema | None = None
    regex_schema: str | None = Field(default=None, description="LMDeploy's way to give a regex.")

    def constraint(self) -> StructuredOutputsParams | None:
        given = {"json_schema": self.json_schema and self.json_schema.schema_, "regex_schema": self.regex_schema}
        for kind, value in given.items():
            if value and self.type != kind:
                message = f"response_format has a {kind}, so its type must be {kind}."
                raise RequestError(message, "response_format.type")
        if self.type == "regex_schema":
            if self.regex_schema is None:
                raise RequestError("response_format.regex_schema is required.", "response_format.regex_schema")
            return StructuredOutputsParams(regex=self.regex_schema)
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise RequestError("response_format.json_schema.schema is required.", "response_format.json_schema.schema")
        strict = bool(self.json_schema.strict)
        return StructuredOutputsParams(json=self.json_schema.schema_, disable_additional_properties=strict)


class StructuredOutputs(RequestFields):
    json_: str | Object | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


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


class ModelRequest(RequestFields):
    """A whole body. A field that is not listed is ignored, unless it holds content or looks like a mistake."""

    model_config = ConfigDict(extra="allow")
    FOREIGN_OPTIONS: ClassVar[Mapping[str, str]] = {}

    model: str | None = Field(None, description="One of the names in /v1/models. It may be left out.")

    @classmethod
    async def read(cls, values: Mapping[str, Any]) -> Self:
        """`parse`, off the event loop if that takes time."""
        return await asyncio.to_thread(cls.parse, values) if _has_long_list(values) else cls.parse(values)

    @property
    def ignored_fields(self) -> list[str]:
        return list(self.model_extra or ())

    @classmethod
    def _check_unknown(cls, unknown: Mapping[str, Any], known: Set[str]) -> None:
        names = list(unknown)
        if len(names) > (most := unknown_fields.MOST_IGNORED):
            raise _UnknownFieldError(names[most], f"At most {most} unknown fields are ignored.")
        effective = known - {name for name, field in cls.model_fields.items() if field.description == _NO_EFFECT}
        for name in names:
            if name in cls.FOREIGN_OPTIONS and not is_empty(unknown[name]):
                raise _UnknownFieldError(name, f"Use {cls.FOREIGN_OPTIONS[name]}.")
            if intended := unknown_fields.intended_field(name, effective):
                raise _UnknownFieldError(name, f"Did you mean {intended!r}?")
            if advice := advice_for(name, unknown[name]):
                raise _UnknownFieldError(name, advice)
        unknown_fields.log_once(names)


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
    priority: Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_integral)] | None = None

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
    logprob_token_ids: Empty = None
    logits_processors: Empty = None
    watermarking: Off = None
    return_prompt_text: Off = None
    return_token_offsets: Off = None
    return_routed_experts: Off = None
    kv_transfer_params: Absent = None
    ec_transfer_params: Absent = None
    vllm_xargs: Annotated[Any, *only({})] = None
    do_preprocess: Annotated[Any, *only(True)] = None

    @property
    def end_user(self) -> str:
        """Empty if the request names none. Front ends send numbers and objects as well as strings."""
        names = [name for name in (self.user, self.safety_identifier) if name not in (None, "")]
        return ",".join(dict.fromkeys(json.dumps(name, sort_keys=True) for name in names))

    def _effort(self) -> tuple[str, Effort | None]:
        """The reasoning that is asked for, with the name of the field that asks."""
        name = "think" if self.enable_thinking is None else "enable_thinking"
        thinks = getattr(self, name)
        return name, None if thinks is None else "high" if thinks else "none"

    def check_reasoning(self, requests: Sequence[Request]) -> None:
        """Refuses to answer without reasoning a request that asks for some."""
        name, effort = self._effort()
        if effort not in (None, "none") and not all(request.reasoning for request in requests):
            raise RequestError(f"{name} is not supported: this model does not reason first; leave it out.", name)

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

        return await asyncio.to_thread(make) if _has_long_list(vars(self)) else make()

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
        if effort := self._effort()[1]:
            values.setdefault("thinking_token_budget", _EFFORT_BUDGETS[effort])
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


_MESSAGES = "OpenAI's messages. Content parts are text, image_url, file and video_url, or Qwen's image and video."
_EXAMPLE = [{"role": "user", "content": "Hello"}]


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
        return {name: getattr(self, name) for name in names} | self.template_arguments()


class ChatRequest(ConversationRequest):
    messages: Objects = Field(description=_MESSAGES, examples=[_EXAMPLE])
    logprobs: bool | None = None
    reasoning_effort: Effort | None = None

    echo: Off = None
    modalities: Annotated[Any, *only(["text"])] = None
    verbosity: Annotated[Any, *only("medium")] = None
    functions: Empty = None
    function_call: Annotated[Any, *only("none")] = None
    audio: Absent = None
    moderation: Absent = None
    web_search_options: Absent = None
    documents: Absent = None

    def _effort(self) -> tuple[str, Effort | None]:
        return ("reasoning_effort", self.reasoning_effort) if self.reasoning_effort else super()._effort()


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(examples=["Hello"])
    logprobs: Integer | None = None
    echo: bool | None = None
    suffix: Annotated[Any, *only("")] = None

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)


class TokenizeRequest(ModelRequest, TemplateOptions):
    prompt: str | None = None
    messages: Objects | None = Field(None, description=_MESSAGES)
    add_special_tokens: Ignored = None
    return_token_strs: bool | None = None

    @field_validator("prompt")
    @classmethod
    def _has_no_tools(cls, prompt: str, info: ValidationInfo) -> str:
        if info.data.get("tools"):
            raise ValueError("has no place for tools; send messages")
        return prompt

    def template_arguments(self) -> dict[str, Any]:
        return super().template_arguments() | {"cache_salt": unshared_salt()}


class PreviewRequest(ModelRequest):
    file: str = Field(description="An image, a PDF, a TIFF or a video, as a data URL.")
    page: Integer = Field(1, ge=1)


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
