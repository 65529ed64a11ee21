"""How a request's fields are declared and read, for every API: their types, and the errors that name them."""

import asyncio
from collections.abc import Mapping, Set
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
)
from pydantic import model_validator as validator

from vl_engine.config.declaration import suggestion
from vl_engine.errors import RequestError
from vl_engine.inputs.prompts.unread import advice_for, is_empty
from vl_engine.sampling_params import MAX_LOGPROBS
from vl_serve.api import unknown_fields
from vl_serve.api.body import field_name

_INLINE_ITEMS = 1024  # a shorter list takes less time to read than to hand to a thread


def integral(value: Any) -> Any:
    """JSON does not tell 5.0 from 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def has_long_list(fields: Mapping[str, Any]) -> bool:
    """A list of lists, such as prompts of token ids, counts as long."""
    lists = [value for value in fields.values() if isinstance(value, list | dict)]
    nested = [value for value in lists if isinstance(value, list) and value and isinstance(value[0], list)]
    return len(fields) + sum(map(len, lists)) > _INLINE_ITEMS or bool(nested)


def only(*harmless: Any, problem: str = "is not supported; leave it out") -> tuple[AfterValidator, WithJsonSchema]:
    """Marks a field of OpenAI's or vLLM's that is accepted only with the values at which it changes nothing."""

    def check(value: Any) -> None:
        # To Python 0 is False, and to JSON it is not.
        if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in harmless):
            raise ValueError(problem)

    return AfterValidator(check), WithJsonSchema({"enum": [*harmless, None], "description": "Not supported."})


Integer = Annotated[int, BeforeValidator(integral)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(integral)]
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


def _admit_null(schema: dict[str, Any]) -> None:
    """Says in the OpenAPI document that an optional field may be null."""
    null = {"type": "null"}
    for name, field in schema.get("properties", {}).items():
        if name in schema.get("required", ()) or null in field.get("anyOf", ()):
            continue
        if constraints := {key: field.pop(key) for key in ("type", "enum", "anyOf") if key in field}:
            field["anyOf"] = [constraints, null]


class RequestFields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra=_admit_null)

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


class ModelRequest(RequestFields):
    """A whole body. A field that is not listed is ignored, unless it holds content or looks like a mistake."""

    model_config = ConfigDict(extra="allow")
    FOREIGN_OPTIONS: ClassVar[Mapping[str, str]] = {}
    CONTENT_FIELDS: ClassVar[str] = ""  # where the model's input goes, in a request without messages

    model: str | None = Field(None, description="One of the names in /v1/models. It may be left out.")

    @classmethod
    async def read(cls, values: Mapping[str, Any]) -> Self:
        """`parse`, off the event loop if that takes time."""
        return await asyncio.to_thread(cls.parse, values) if has_long_list(values) else cls.parse(values)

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
                own = f"Put content in {cls.CONTENT_FIELDS}, and its options in mm_processor_kwargs."
                raise _UnknownFieldError(name, own if cls.CONTENT_FIELDS else advice)
        unknown_fields.log_once(names)
