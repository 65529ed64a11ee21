"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, with vLLM's fields and answers."""

from typing import Annotated

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from vl_engine.credentials import without_credentials
from vl_serve.adapters.listing import Catalog, UnknownAdapterError
from vl_serve.api.errors import ApiError
from vl_serve.api.fields import Ignored, Off, RequestFields
from vl_serve.api.service import Service
from vl_serve.http.access_log import log_entry
from vl_serve.http.connection import bytes_response
from vl_serve.http.keys import ADMIN_KEY_VARIABLE


class LoadAdapterRequest(RequestFields):
    lora_name: Annotated[str, Field(max_length=200)]
    lora_path: Annotated[str, Field(max_length=4096, description="It must lie within allowed_lora_sources.")]
    load_inplace: Annotated[bool, Field(description="Replaces the adapter of that name, if there is one.")] = False
    is_3d_lora_weight: Off = None


class UnloadAdapterRequest(RequestFields):
    lora_name: Annotated[str, Field(max_length=200)]
    lora_int_id: Ignored = None


async def load(request: HttpRequest) -> Response:
    catalog = _catalog(request)
    async with request.app.state.bodies.read(request) as body:
        fields = LoadAdapterRequest.parse(body)
    log_entry(request.scope).fields.update(adapter=fields.lora_name, source=without_credentials(fields.lora_path))
    await catalog.load(fields.lora_name, fields.lora_path, fields.load_inplace)
    return _success(fields.lora_name, "added")


async def unload(request: HttpRequest) -> Response:
    catalog = _catalog(request)
    async with request.app.state.bodies.read(request) as body:
        fields = UnloadAdapterRequest.parse(body)
    log_entry(request.scope).fields.update(adapter=fields.lora_name)
    try:
        await catalog.unload(fields.lora_name)
    except UnknownAdapterError as error:
        raise ApiError(404, str(error), param=error.param, code="model_not_found") from None
    return _success(fields.lora_name, "removed")


def _catalog(request: HttpRequest) -> Catalog:
    service: Service = request.app.state.service
    if not service.settings.fleet.allowed_lora_sources or not service.adapters.catalog:
        how = f"Start the server with allowed_lora_sources and {ADMIN_KEY_VARIABLE}."
        raise ApiError(404, f"Loading and unloading adapters is off. {how}")
    return service.adapters.catalog


def _success(name: str, verb: str) -> Response:
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return bytes_response(text.encode(), {"content-type": "text/plain; charset=utf-8"})
