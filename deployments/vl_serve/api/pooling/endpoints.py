"""The routes that embed and score: each parses a request for the front end, and formats its values."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.pooling import Pooling, PoolingCall, PoolingFrontend
from vl_engine.inputs.prompts.pooling_builder import CacheScope
from vl_engine.inputs.prompts.pooling_inputs import EmbeddingInput, Item, is_conversation, listed
from vl_engine.pooling_params import PoolingParams
from vl_serve.api.encoding import encoded_array, json_pieces, to_json
from vl_serve.api.errors import ApiError
from vl_serve.api.formatter import Formatter
from vl_serve.api.pooling import shapes
from vl_serve.api.pooling.requests import (
    CohereEmbedRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
    ScoringRequest,
    truncation,
)
from vl_serve.api.service import RequestContext, Service

T = TypeVar("T")
_Shape = Callable[[np.ndarray, shapes.PoolingUsage], Mapping[str, Any]]  # the response, from the values


class PoolingFormatter(Formatter):
    """Of a response that is never streamed."""

    def __init__(self, pooling: Pooling, fields: PoolingRequest, shape: _Shape) -> None:
        self.generation, self.ignored_fields, self.streamed = pooling.generation, fields.ignored_fields, False
        self._pooling, self._shape = pooling, shape

    def answer(self, choices: Sequence[OutputEvent]) -> Iterator[str]:
        used = self.generation.usage
        usage = shapes.PoolingUsage(
            prompt_tokens=used.prompt_tokens,
            total_tokens=used.prompt_tokens,
            prompt_tokens_details={"cached_tokens": used.cached_tokens},
        )
        return json_pieces(self._shape(self._pooling.values(choices), usage))

    def stream(self, events: Sequence[OutputEvent]) -> Iterator[str]:
        return iter(())

    def stream_end(self) -> Iterator[str]:
        return iter(())

    def stream_error(self, error: ApiError) -> Iterator[str]:
        return iter(())


async def accept_embeddings(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await EmbeddingRequest.read(body)
    head, (given, name) = _list_head(service, context, fields), fields.one_of("input", "messages")
    if name == "messages" and not all(is_conversation(each) for each, _ in listed(given, name)):
        raise RequestError("messages must be a list of messages, or a list of such lists.", name)
    params = fields.params(use_activation=fields.normalized, **truncation(fields.truncate))
    pooling = await _embed(service, context, fields, given, name, params)
    dtype = np.dtype(fields.embed_dtype).newbyteorder(">" if fields.endianness == "big" else "<")
    encode = partial(_base64, dtype=dtype) if fields.encoding_format == "base64" else _floats

    def shape(vectors: np.ndarray, usage: shapes.PoolingUsage) -> Mapping[str, Any]:
        rows = (f'{{"object":"embedding","index":{i},"embedding":{encode(row)}}}' for i, row in enumerate(vectors))
        return {**head, "data": encoded_array(rows), "usage": usage}

    return PoolingFormatter(pooling, fields, shape)


async def accept_cohere_embed(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await CohereEmbedRequest.read(body)
    service.model_name(fields.model)
    given, name = fields.one_of("texts", "images", "inputs")
    params = fields.params(dimensions=fields.output_dimension, **truncation(fields.truncate, fields.max_tokens))
    inputs = [{"image": image} for image in given] if name == "images" else given
    pooling = await _embed(service, context, fields, inputs, name, params)
    kinds, echoed = fields.embedding_types or ["float"], {"texts": fields.texts} if fields.texts else {}

    def shape(vectors: np.ndarray, usage: shapes.PoolingUsage) -> Mapping[str, Any]:
        embeddings = {kind: encoded_array(map(_COHERE_TYPES[kind], vectors)) for kind in kinds}
        typed = {"response_type": "embeddings_by_type", "embeddings": embeddings}
        return {"id": context.id, **typed, **echoed, "meta": _cohere_meta(usage)}

    return PoolingFormatter(pooling, fields, shape)


async def accept_rerank(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await RerankRequest.read(body)
    model, given = service.model_name(fields.model), fields.one_of("documents")
    pooling, documents = await _score(service, context, fields, [(fields.query, "query")], listed(*given))
    shown: list[shapes.RankedDocument] = [{"text": document.text} for document in documents]
    for each, document, (raw, _) in zip(shown, documents, listed(*given), strict=True):
        if fields.return_documents and document.media:
            each["multi_modal"] = raw.get("content", raw) if isinstance(raw, dict) else raw
    top_n, with_documents = fields.top_n or None, fields.return_documents is not False

    def results(scores: np.ndarray) -> Iterator[shapes.RerankResult]:
        for index in np.argsort(-scores, kind="stable")[:top_n].tolist():
            result = shapes.RerankResult(index=index, relevance_score=float(scores[index]))
            yield result | {"document": shown[index]} if with_documents else result

    def shape(scores: np.ndarray, usage: shapes.PoolingUsage) -> Mapping[str, Any]:
        return {
            "id": context.id,
            "model": model,
            "results": results(scores),
            "usage": usage,
            "meta": _cohere_meta(usage),
        }

    return PoolingFormatter(pooling, fields, shape)


async def accept_score(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await ScoreRequest.read(body)
    head = _list_head(service, context, fields)
    queries, documents = (
        fields.one_of("queries", "data_1", "text_1"),
        fields.one_of("documents", "items", "data_2", "text_2"),
    )
    pooling, _ = await _score(service, context, fields, listed(*queries), listed(*documents))

    def shape(scores: np.ndarray, usage: shapes.PoolingUsage) -> Mapping[str, Any]:
        data = [shapes.Score(object="score", index=index, score=score) for index, score in enumerate(scores.tolist())]
        return {**head, "data": data, "usage": usage}

    return PoolingFormatter(pooling, fields, shape)


async def _embed(
    service: Service, context: RequestContext, fields: PoolingRequest, given: Any, name: str, params: PoolingParams
) -> Pooling:
    frontend = _frontend(service)
    inputs = await _read(service, listed(given, name), partial(frontend.read_input, **fields.template_options()))
    async with _calling(service, context, fields, inputs) as call:
        return _charged(service, context, await frontend.embed(call, inputs, params, name))


async def _score(
    service: Service,
    context: RequestContext,
    fields: ScoringRequest,
    given_queries: list[tuple[Any, str]],
    given_documents: list[tuple[Any, str]],
) -> tuple[Pooling, list[Item]]:
    frontend = _frontend(service)
    read = partial(frontend.read_item, **fields.template_options())
    queries, documents = await _read(service, given_queries, read), await _read(service, given_documents, read)
    async with _calling(service, context, fields, [*queries, *documents]) as call:
        params = fields.params(**truncation(fields.truncate))
        return _charged(service, context, await frontend.score(call, queries, documents, params)), documents


def _frontend(service: Service) -> PoolingFrontend:
    if service.pooling is None:
        message = "This model generates text. For vectors or scores, serve Qwen3-VL-Embedding or Qwen3-VL-Reranker."
        raise RequestError(message, "model")
    return service.pooling


async def _read(service: Service, given: list[tuple[Any, str]], read: Callable[[Any, str], T]) -> list[T]:
    if len(given) > (most := service.settings.service.max_prompts):
        name = given[0][1].partition("[")[0]
        raise RequestError(f"{name} may hold at most {most} items (max_prompts).", name)
    return await asyncio.to_thread(lambda: [read(raw, param) for raw, param in given])


@asynccontextmanager
async def _calling(
    service: Service, context: RequestContext, fields: PoolingRequest, inputs: Iterable[EmbeddingInput]
) -> AsyncIterator[PoolingCall]:
    scope = CacheScope(context.caller.cache_scope, fields.cache_salt, fields.end_user, context.adapter)
    async with service.reading_files((ref.source for each in inputs for ref in each.media), context.scheduling.tenant):
        stream = partial(service.backend.stream, record=context.record)
        yield PoolingCall(context.id, stream, scope, context.scheduling, context.record.span("fetch"))


def _charged(service: Service, context: RequestContext, pooling: Pooling) -> Pooling:
    service.charge_prompts(context, pooling.generation)
    return pooling


def _list_head(service: Service, context: RequestContext, fields: PoolingRequest) -> dict[str, Any]:
    return {"id": context.id, "object": "list", "created": int(time.time()), "model": service.model_name(fields.model)}


def _cohere_meta(usage: shapes.PoolingUsage) -> shapes.CohereMeta:
    return {"api_version": {"version": "2"}, "billed_units": {"input_tokens": usage["prompt_tokens"]}}


def _floats(vector: np.ndarray) -> str:
    """Nine digits give back the same float32, in half the bytes of a double's."""
    return f"[{','.join(map('{:.9g}'.format, vector.tolist()))}]"


def _base64(vector: np.ndarray, dtype: np.dtype[Any] | str = "<f4") -> str:
    return f'"{base64.b64encode(vector.astype(dtype).tobytes()).decode()}"'


def _bits(vector: np.ndarray, offset: int) -> str:
    """A bit for each value's sign, eight to a number."""
    return to_json((np.packbits(vector >= 0).astype(int) + offset).tolist())


_COHERE_TYPES: dict[str, Callable[[np.ndarray], str]] = {
    "float": _floats,
    "base64": _base64,
    "ubinary": partial(_bits, offset=0),
    "binary": partial(_bits, offset=-128),
}
