"""The fields that constrain an answer: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Literal

from pydantic import (
    Field,
)

from vl_engine.errors import RequestError
from vl_engine.sampling_params import StructuredOutputsParams
from vl_serve.api.fields import (
    Object,
    RequestFields,
    Strings,
)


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
