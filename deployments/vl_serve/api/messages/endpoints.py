"""`/v1/messages` and `/v1/messages/count_tokens`: parse a request for the front end."""

import asyncio
from collections.abc import Mapping
from typing import Any

from vl_engine.errors import PromptTooLargeError
from vl_serve.api.formatter import Formatter
from vl_serve.api.messages import shapes
from vl_serve.api.messages.formatter import MessagesFormatter
from vl_serve.api.messages.request import MessagesRequest
from vl_serve.api.messages.transcript import MessagesTranscript
from vl_serve.api.service import RequestContext, Service


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await MessagesRequest.read(body)
    model = service.model_name(fields.model)
    try:
        generation = await (await _read(service, fields)).prepare(service, context)
    except PromptTooLargeError as error:
        # Anthropic's clients look for these words to know that they should shorten the history.
        raise PromptTooLargeError(f"The prompt is too long. {error}", error.param) from None
    return MessagesFormatter(generation, fields, context, model, service.tokenizer)


async def count_tokens(service: Service, fields: MessagesRequest) -> shapes.MessageTokenCount:
    service.model_name(fields.model)
    return {"input_tokens": await (await _read(service, fields)).count_tokens(service)}


async def _read(service: Service, fields: MessagesRequest) -> MessagesTranscript:
    return await asyncio.to_thread(MessagesTranscript, fields, service.settings.engine.max_messages)
