"""How a route is declared, and the OpenAPI document that is generated from the declarations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from vl_serve.api import shapes
from vl_serve.api.errors import ApiError
from vl_serve.api.fields import RequestFields


@dataclass(frozen=True)
class ErrorForm:
    shape: Any = shapes.ErrorResponse
    body: Callable[[ApiError], Any] = field(default=ApiError.body)


@dataclass(frozen=True)
class RouteSpec:
    summary: str
    endpoint: Callable[..., Any]  # as Starlette's Route takes it
    response: Any  # a type, or the media type of a response that is not JSON
    request: type[RequestFields] | None = None  # the type of the body, if there is one
    chunk: Any = None  # the type of each event of a streamed response
    stream_description: str = "whose data is a {} or an ErrorResponse, and last of all [DONE]"
    errors: ErrorForm = field(default_factory=ErrorForm)
    public: bool = False  # it needs no API key
    admin: bool = False  # it needs the admin key, and is off unless `allowed_lora_sources` is set

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


_BODY_ERRORS = {
    400: "The request is at fault; `param` names the field",
    404: "The model is not served here",
    413: "The body is larger than max_body_bytes",
    415: "The body is compressed",
    429: "Too much work is waiting; Retry-After says when to come back",
}
_ADMIN_ERRORS = {
    401: "The admin key is missing or wrong",
    403: "An API key was sent in place of the admin key",
    404: "No adapter has that name",
}
_ENGINE_ERRORS = {500: "The engine failed on this request", 503: "No engine is available"}


class _SchemaNamer(GenerateJsonSchema):
    """Names each schema as `shapes.SCHEMA_NAMES` says."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(shapes.SCHEMA_NAMES.get(name, name))


def document(routes: Mapping[str, RouteSpec], with_keys: bool) -> dict[str, Any]:
    named = [
        kind for route in routes.values() for kind in (route.request, route.response, route.chunk, route.errors.shape)
    ]
    kinds = {kind: None for kind in named if kind and not isinstance(kind, str)}
    references, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaNamer,
    )
    schemas = {kind: reference for (kind, _), reference in references.items()}
    components: dict[str, Any] = {
        "schemas": {name: schema | {"title": name} for name, schema in definitions["$defs"].items()}
    }
    needed = {"key": with_keys, "admin": any(route.admin for route in routes.values())}
    if schemes := {name: {"type": "http", "scheme": "bearer"} for name in needed if needed[name]}:
        components["securitySchemes"] = schemes
    return {
        "openapi": "3.1.0",
        "info": {"title": "vl-serve", "version": version("vl-serve")},
        "paths": {
            path: {route.method.lower(): _operation(path, route, schemas, with_keys)} for path, route in routes.items()
        },
        "components": components,
    }


def _operation(path: str, route: RouteSpec, schemas: dict[Any, Any], with_keys: bool) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        if isinstance(kind, str):
            return {kind: {"schema": {"type": "string"}}}
        return {"application/json": {"schema": schemas[kind]}}

    operation: dict[str, Any] = {"summary": route.summary}
    answers = {"200": {"description": "Success", "content": content(route.response)}}
    errors: dict[int, str] = {}
    if route.request:
        operation["requestBody"] = {"required": True, "content": content(route.request)}
        errors |= _BODY_ERRORS
    if route.chunk:
        description = f"With `stream`: events {route.stream_description.format(route.chunk.__name__)}."
        answers["200"] = {"description": description, "content": content(route.response) | {"text/event-stream": {}}}
        errors |= _ENGINE_ERRORS
    if path.endswith("{model}"):
        operation["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
        errors[404] = _BODY_ERRORS[404]
    if path == "/health":
        answers["503"] = {"description": _ENGINE_ERRORS[503], "content": content(route.response)}
    if route.admin:
        operation["security"] = [{"admin": []}]
        errors |= _ADMIN_ERRORS
    elif with_keys and not route.public:
        operation["security"] = [{"key": []}]
        errors[401] = "The API key is missing or wrong"
    for status, description in sorted(errors.items()):
        answers[str(status)] = {"description": description, "content": content(route.errors.shape)}
    return operation | {"responses": answers}
