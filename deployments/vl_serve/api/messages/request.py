"""The fields of `/v1/messages`. It also takes the sampling fields of the other APIs."""

from typing import Annotated, Any, Literal

from pydantic import Field

from vl_engine.inputs.prompts.effort import Effort
from vl_engine.sampling_params import StructuredOutputsParams
from vl_serve.api.fields import Absent, Empty, Ignored, Integer, Object, Objects, Off, RequestFields, Strings, only
from vl_serve.api.requests import ConversationRequest

_MESSAGES = "Anthropic's messages. Blocks are text, image, document, search_result, thinking, tool_use and tool_result."


class Thinking(RequestFields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    display: str | None = Field(None, description="omitted leaves the thinking out of the response.")


class OutputFormat(RequestFields):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(RequestFields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ConversationRequest):
    messages: Objects = Field(description=_MESSAGES, examples=[[{"role": "user", "content": "Hello"}]])
    system: str | Objects | None = None
    stop_sequences: Strings | None = None
    tool_choice: Object | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The former name of output_config.format.")
    metadata: Object | None = Field(None, description="Its user_id names the end user.")

    cache_control: Ignored = None  # every prefix is cached
    context_management: Ignored = None  # it only drops old blocks, to save tokens
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    speed: Ignored = None

    container: Absent = None
    mcp_servers: Empty = None
    n: Annotated[Any, *only(1)] = None
    top_logprobs: Absent = None
    logprob_token_ids: Empty = None
    prompt_logprobs: Absent = None
    return_token_ids: Off = None

    @property
    def shows_reasoning(self) -> bool:
        return super().shows_reasoning and not (self.thinking and self.thinking.display == "omitted")

    def _user_names(self) -> list[Any]:
        return [*super()._user_names(), (self.metadata or {}).get("user_id")]

    def _thinking(self) -> dict[str, bool | Effort | None]:
        return super()._thinking() | {
            "thinking": self.thinking.type != "disabled" if self.thinking else None,
            "output_config.effort": self.output_config.effort if self.output_config else None,
        }

    def _constraints(self) -> dict[str, StructuredOutputsParams | None]:
        formats = {"output_config.format": self.output_config and self.output_config.format}
        given = {
            name: StructuredOutputsParams(json=format.schema_, disable_additional_properties=True)
            for name, format in (formats | {"output_format": self.output_format}).items()
            if format
        }
        return given | super()._constraints()

    def _sampling_values(self) -> dict[str, Any]:
        values = super()._sampling_values() | {"n": 1}
        if self.stop_sequences:
            values["stop"] = self.stop_sequences
        if self.thinking and self.thinking.budget_tokens is not None:
            values["thinking_token_budget"] = self.thinking.budget_tokens
        return values
