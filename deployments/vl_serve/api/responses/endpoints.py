"""`/v1/responses` and `/v1/responses/input_tokens`: parse a request for the front end."""

import asyncio
from collections.abc import Mapping
from typing import Any

from vl_serve.api.formatter import Formatter
from vl_serve.api.responses import shapes
from vl_serve.api.responses.formatter import ResponsesFormatter
from vl_serve.api.responses.request import ResponsesRequest
from vl_serve.api.responses.transcript import ResponsesTranscript
from vl_serve.api.service import RequestContext, Service


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await ResponsesRequest.read(body)
    model = service.model_name(fields.model)
    transcript = await _read(service, fields)
    generation = await transcript.prepare(service, context, fields.alternatives)
    return ResponsesFormatter(generation, fields, context, model, service.tokenizer, transcript.tool_names)


async def count_input_tokens(service: Service, fields: ResponsesRequest) -> shapes.InputTokenCount:
    service.model_name(fields.model)
    count = await (await _read(service, fields)).count_tokens(service)
    return {"object": "response.input_tokens", "input_tokens": count}


async def _read(service: Service, fields: ResponsesRequest) -> ResponsesTranscript:
    return await asyncio.to_thread(ResponsesTranscript, fields, service.settings.engine.max_messages)
