"""The fields of `/v1/responses`. It also takes the sampling fields of the other APIs."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.conversation import AutoTruncation
from vl_engine.inputs.prompts.effort import Effort
from vl_engine.inputs.prompts.unread import holds_content
from vl_engine.sampling_params import StructuredOutputsParams
from vl_serve.api.answer_formats import JsonSchema, ResponseFormat
from vl_serve.api.fields import (
    Absent,
    Empty,
    Ignored,
    Integer,
    Objects,
    Off,
    RequestFields,
    Strings,
    only,
)
from vl_serve.api.requests import ConversationRequest
from vl_serve.api.responses.tools import is_offline_search

_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "is not supported: this server stores nothing. Send the whole conversation in input"
_INPUT = "Text, or items: messages with text, images and files; reasoning; calls of tools, and their outputs."


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    def constraint(self) -> StructuredOutputsParams | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise RequestError("text.format.schema is required.", "text.format.schema")
        if self.type != "json_schema" and self.schema_:
            raise RequestError("text.format has a schema, so its type must be json_schema.", "text.format.type")
        return ResponseFormat(type=self.type, json_schema=self).constraint()


class TextOptions(RequestFields):
    format: TextFormat | None = None
    verbosity: Ignored = None


class ReasoningOptions(RequestFields):
    effort: Effort | None = None
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Ignored = None
    mode: Ignored = None


class ResponsesRequest(ConversationRequest):
    input: str | Objects | None = Field(None, description=_INPUT, examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    text: TextOptions | None = None
    include: Strings | None = Field(None, description=f"Only {_INCLUDE_LOGPROBS} has anything to add.")
    truncation: Literal["auto", "disabled"] | None = None
    reasoning: ReasoningOptions | None = None
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None

    max_tool_calls: Ignored = None  # it limits OpenAI's hosted tools alone
    access_programs: Ignored = None
    storage_routing: Ignored = None
    image: Ignored = None  # OpenAI's options for keeping images

    previous_response_id: Annotated[Any, *only(problem=_STATELESS)] = None
    conversation: Annotated[Any, *only(problem=_STATELESS)] = None
    prompt: Annotated[Any, *only(problem=_STATELESS)] = None
    previous_input_messages: Absent = None
    background: Off = None
    context_management: Empty = None
    moderation: Absent = None
    n: Annotated[Any, *only(1)] = None
    prompt_logprobs: Absent = None
    return_token_ids: Off = None

    @field_validator("image")
    @classmethod
    def _no_picture(cls, value: Any) -> Any:
        if value and (not isinstance(value, dict) or holds_content("image", value)):
            raise ValueError("would not reach the model. Put it in an input_image part of input")
        return value

    @field_validator("max_output_tokens")
    @classmethod
    def _at_least_one(cls, value: int) -> int:
        if value < 1:
            raise ValueError("must be at least 1")
        return value

    @property
    def ignored_fields(self) -> list[str]:
        return super().ignored_fields + (["tools.web_search"] if any(map(is_offline_search, self.tools or ())) else [])

    @property
    def alternatives(self) -> int | None:
        """For `SamplingParams.logprobs`."""
        return self.top_logprobs or (0 if _INCLUDE_LOGPROBS in (self.include or ()) else None)

    @property
    def auto_truncation(self) -> AutoTruncation | None:
        if self.truncation != "auto":
            return None
        return AutoTruncation(self.max_output_tokens or self.max_completion_tokens or self.max_tokens)

    def _thinking(self) -> dict[str, bool | Effort | None]:
        return super()._thinking() | {"reasoning.effort": self.reasoning.effort if self.reasoning else None}

    def _constraints(self) -> dict[str, StructuredOutputsParams | None]:
        format = self.text.format if self.text else None
        return {"text.format": format.constraint() if format else None, **super()._constraints()}

    def _sampling_values(self) -> dict[str, Any]:
        limit = {"max_tokens": self.max_output_tokens} if self.max_output_tokens else {}
        return super()._sampling_values() | limit | {"n": 1}
