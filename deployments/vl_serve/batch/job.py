"""Runs the lines of a batch file through the service, as many at once as keep an engine full."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from vl_engine.config.declaration import suggestion
from vl_engine.errors import EngineDeadError, RequestError
from vl_serve.api.errors import as_api_error
from vl_serve.api.service import Service
from vl_serve.batch.files import BatchLine
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.results import ResultFile
from vl_serve.batch.window import Window
from vl_serve.http.generation import GenerationEndpoint
from vl_serve.http.routes import ROUTES

_KEYS = ("custom_id", "method", "url", "body")
_ENDPOINTS = {path: spec.endpoint for path, spec in ROUTES.items() if isinstance(spec.endpoint, GenerationEndpoint)}


async def run_job(
    service: Service,
    lines: Iterator[BatchLine],
    results: ResultFile,
    provenance: Provenance,
    advance: Callable[[], Any],
) -> None:
    """Raises EngineDeadError, and leaves the unanswered lines for the next run, if the engine stops."""

    async def record(line: BatchLine) -> None:
        # Before the answer, so that a file which is replaced in between shows as changed.
        made_with = await asyncio.to_thread(provenance.record, line.request)
        result = await _answer(service, line)
        results.append(line.id, result if result["error"] else result | {"made_with": made_with})
        advance()

    async with Window(service.settings.engine) as window:
        while line := await asyncio.to_thread(next, lines, None):
            if results.needs(line.id):
                await window.start(record(line), line.size)


async def _answer(service: Service, line: BatchLine) -> dict[str, Any]:
    custom_id = line.request.get("custom_id")
    try:
        endpoint, body = _request(line)
        with service.request_context(endpoint.operation, endpoint.id_prefix, {}) as context:
            formatter = await endpoint.accept(service, service.admit(context, body), body | {"stream": False})
            answer = formatter.whole(await formatter.generation.collect())
    except EngineDeadError:
        raise
    except Exception as cause:
        error = as_api_error(cause)
        detail = error.body()["error"]
        problem = {"code": error.code or detail["type"], "message": str(error), "param": error.param}
        return {"custom_id": custom_id, "response": None, "error": problem | {"line": line.number}}
    response = {"status_code": 200, "request_id": context.id, "body": answer}
    return {"custom_id": custom_id, "response": response, "error": None}


def _request(line: BatchLine) -> tuple[GenerationEndpoint, dict[str, Any]]:
    if line.error:
        raise line.error
    if (unknown := next((key for key in line.request if key not in _KEYS), None)) is not None:
        advice = suggestion(unknown[:80], _KEYS) or f"Its keys are {', '.join(_KEYS)}."
        raise RequestError(f"{unknown[:80]} is not a key of a batch line. {advice}", unknown)
    url, body = line.request.get("url"), line.request.get("body")
    if str(line.request.get("method", "POST")).upper() != "POST":
        raise RequestError("method must be POST.", "method")
    if not isinstance(url, str) or url not in _ENDPOINTS:
        raise RequestError(f"url must be {' or '.join(_ENDPOINTS)}.", "url")
    if not isinstance(body, dict):
        raise RequestError("body must be an object.", "body")
    return _ENDPOINTS[url], body
