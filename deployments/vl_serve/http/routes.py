"""The table of routes, and the endpoints that do not generate. A new route is one entry in `ROUTES`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from vl_engine.inputs.media.preview import draw_preview
from vl_serve.api import chat, completions, requests, shapes, tokenizer, unknown_fields
from vl_serve.api.fields import ModelRequest
from vl_serve.api.messages import endpoints as messages_api
from vl_serve.api.messages import shapes as messages_shapes
from vl_serve.api.messages.request import MessagesRequest
from vl_serve.api.pooling import endpoints as pooling_api
from vl_serve.api.pooling import requests as pooling_requests
from vl_serve.api.pooling import shapes as pooling_shapes
from vl_serve.api.responses import endpoints as responses_api
from vl_serve.api.responses import shapes as responses_shapes
from vl_serve.api.responses.request import ResponsesRequest
from vl_serve.api.service import Service
from vl_serve.http import adapters, openapi
from vl_serve.http.connection import bytes_response, json_response, while_connected
from vl_serve.http.generation import GenerationEndpoint
from vl_serve.http.keys import check_metrics_access
from vl_serve.http.openapi import ErrorForm, RouteSpec
from vl_serve.playground import page
from vl_serve.telemetry.metrics import CONTENT_TYPE as METRICS_TYPE


def _json_route(
    summary: str,
    method: Callable[[Service, Any], Awaitable[Any]],
    response: Any,
    kind: type[ModelRequest],
    **options: Any,
) -> RouteSpec:
    """The route for a function that takes the service and a body's fields, and returns JSON."""

    async def endpoint(request: HttpRequest) -> Response:
        async with request.app.state.bodies.read(request) as body:
            fields = await kind.read(body)
            with while_connected(request):
                answer = await method(_service(request), fields)
        return json_response(answer, headers=unknown_fields.headers(fields.ignored_fields))

    return RouteSpec(summary, endpoint, response, kind, **options)


async def _models(request: HttpRequest) -> Response:
    return json_response(_service(request).models())


async def _model(request: HttpRequest) -> Response:
    return json_response(_service(request).model(request.path_params["model"]))


async def _tokenizer_info(request: HttpRequest) -> Response:
    return json_response(await asyncio.to_thread(tokenizer.tokenizer_info, _service(request)))


async def _health(request: HttpRequest) -> Response:
    health = await _service(request).backend.health()
    return json_response({"status": health.status, "replicas": health.replicas}, 200 if health.ok else 503)


async def _metrics(request: HttpRequest) -> Response:
    check_metrics_access(request.user)
    return bytes_response(await _service(request).backend.metrics(), {"content-type": METRICS_TYPE})


async def _openapi(request: HttpRequest) -> Response:
    settings = _service(request).settings
    root_path, with_admin = settings.service.root_path, bool(settings.fleet.allowed_lora_sources)
    servers = {"servers": [{"url": root_path}]} if root_path else {}
    return json_response(_openapi_document(bool(request.app.state.keys), with_admin) | servers)


async def _playground(request: HttpRequest) -> Response:
    return bytes_response(*page(takes_video=_service(request).frontend.builder.media.limits["video"] > 0))


async def _preview(service: Service, fields: requests.PreviewRequest) -> shapes.PreviewResponse:
    async with service.reading_files([fields.file]):
        url, kind, page_count, seconds = await draw_preview(
            fields.file, fields.page, service.frontend.builder.media, "file"
        )
    return {"url": url, "kind": kind, "page_count": page_count, "seconds": seconds}


def _service(request: HttpRequest) -> Service:
    return request.app.state.service


@functools.cache
def _openapi_document(with_keys: bool, with_admin: bool) -> dict[str, Any]:
    return openapi.document({path: route for path, route in ROUTES.items() if with_admin or not route.admin}, with_keys)


_ANTHROPIC_ERRORS = ErrorForm(messages_shapes.MessageError, messages_shapes.error_body)

ROUTES = {
    "/v1/chat/completions": RouteSpec(
        "Answers a conversation",
        GenerationEndpoint("chat", "chatcmpl", chat.accept),
        shapes.ChatCompletion,
        chat.ChatRequest,
        chunk=shapes.ChatCompletionChunk,
    ),
    "/v1/completions": RouteSpec(
        "Continues raw prompts",
        GenerationEndpoint("text_completion", "cmpl", completions.accept),
        shapes.Completion,
        completions.CompletionRequest,
        chunk=shapes.Completion,
    ),
    "/v1/responses": RouteSpec(
        "Answers a conversation in the form of OpenAI's Responses API, and stores nothing",
        GenerationEndpoint("chat", "resp", responses_api.accept),
        responses_shapes.ResponseObject,
        ResponsesRequest,
        chunk=responses_shapes.ResponseEvent,
        stream_description="whose data is a {}",
    ),
    "/v1/responses/input_tokens": _json_route(
        "Counts the tokens of a request to /v1/responses",
        responses_api.count_input_tokens,
        responses_shapes.InputTokenCount,
        ResponsesRequest,
    ),
    "/v1/messages": RouteSpec(
        "Answers a conversation in the form of Anthropic's Messages API",
        GenerationEndpoint("chat", "msg", messages_api.accept),
        messages_shapes.MessageObject,
        MessagesRequest,
        chunk=messages_shapes.MessageEvent,
        stream_description="whose data is a {}",
        errors=_ANTHROPIC_ERRORS,
    ),
    "/v1/messages/count_tokens": _json_route(
        "Counts the tokens of a request to /v1/messages",
        messages_api.count_tokens,
        messages_shapes.MessageTokenCount,
        MessagesRequest,
        errors=_ANTHROPIC_ERRORS,
    ),
    "/v1/embeddings": RouteSpec(
        "Turns texts, images, pages and videos into vectors",
        GenerationEndpoint("embeddings", "embd", pooling_api.accept_embeddings),
        pooling_shapes.EmbeddingList,
        pooling_requests.EmbeddingRequest,
    ),
    "/v2/embed": RouteSpec(
        "Turns texts and images into vectors, in Cohere's form",
        GenerationEndpoint("embeddings", "embd", pooling_api.accept_cohere_embed),
        pooling_shapes.CohereEmbedResponse,
        pooling_requests.CohereEmbedRequest,
    ),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"),
        RouteSpec(
            "Orders documents by their relevance to a query",
            GenerationEndpoint("rerank", "rerank", pooling_api.accept_rerank),
            pooling_shapes.RerankResponse,
            pooling_requests.RerankRequest,
        ),
    ),
    **dict.fromkeys(
        ("/score", "/v1/score"),
        RouteSpec(
            "Scores pairs of a query and a document",
            GenerationEndpoint("score", "score", pooling_api.accept_score),
            pooling_shapes.ScoreList,
            pooling_requests.ScoreRequest,
        ),
    ),
    "/v1/models": RouteSpec("Lists the served names", _models, shapes.ModelList),
    "/v1/models/{model}": RouteSpec("Describes one served name", _model, shapes.ModelCard),
    "/v1/load_lora_adapter": RouteSpec(
        "Adds or replaces a LoRA adapter on the whole fleet",
        adapters.load,
        "text/plain",
        adapters.LoadAdapterRequest,
        admin=True,
    ),
    "/v1/unload_lora_adapter": RouteSpec(
        "Removes a LoRA adapter from the whole fleet",
        adapters.unload,
        "text/plain",
        adapters.UnloadAdapterRequest,
        admin=True,
    ),
    "/tokenize": _json_route(
        "Turns a prompt or a conversation into token ids",
        tokenizer.tokenize,
        shapes.TokenizeResponse,
        tokenizer.TokenizeRequest,
    ),
    "/detokenize": _json_route(
        "Turns token ids into text",
        tokenizer.detokenize,
        shapes.DetokenizeResponse,
        tokenizer.DetokenizeRequest,
    ),
    "/tokenizer_info": RouteSpec("Gives the tokenizer's config and the chat template", _tokenizer_info, dict[str, Any]),
    "/health": RouteSpec("Says whether requests can be served", _health, shapes.HealthResponse, public=True),
    "/metrics": RouteSpec("Gives the whole fleet's Prometheus metrics", _metrics, "text/plain"),
    "/openapi.json": RouteSpec("Gives this document", _openapi, dict[str, Any]),
    "/": RouteSpec("Serves the playground", _playground, "text/html", public=True),
    "/playground/preview": _json_route(
        "Draws an image, a page or a video's first frame small and upright, as the model will see it",
        _preview,
        shapes.PreviewResponse,
        requests.PreviewRequest,
    ),
}
