"""`/v1/responses` and `/v1/responses/input_tokens`: parse a request for the front end."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from vl_engine.errors import PromptTooLargeError
from vl_engine.inputs.prompts.conversation import Conversation
from vl_serve.api.formatter import Formatter
from vl_serve.api.requests import attribute_grammar_errors_to
from vl_serve.api.responses_api import shapes
from vl_serve.api.responses_api.formatter import ResponsesFormatter
from vl_serve.api.responses_api.request import ResponsesRequest
from vl_serve.api.responses_api.transcript import Transcript, chat_tool_choice, chat_tools
from vl_serve.api.service import RequestContext, Service

T = TypeVar("T")


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = ResponsesRequest.parse(body)
    model = service.model_name(fields.model)
    field, constraint = fields.constraint() or ("tools", None)
    params = fields.sampling_params(None, fields.alternatives, constraint)
    regions = fields.with_regions
    with attribute_grammar_errors_to(field):
        generation = await _with_conversation(
            service, fields, lambda conversation: service.prepare(context, conversation, params, with_regions=regions)
        )
    fields.check_reasoning(generation.requests)
    return ResponsesFormatter(generation, fields, context, model, service.tokenizer)


async def count_input_tokens(service: Service, fields: ResponsesRequest) -> shapes.InputTokenCount:
    service.model_name(fields.model)
    prompt = await _with_conversation(service, fields, service.frontend.builder.build)
    return {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}


async def _with_conversation(
    service: Service, fields: ResponsesRequest, build: Callable[[Conversation], Awaitable[T]]
) -> T:
    """Builds the request's prompt. With `truncation` at "auto", old turns are dropped until it fits."""
    most_items = service.settings.engine.max_messages
    transcript = await asyncio.to_thread(Transcript, fields.instructions, fields.input, most_items)
    with transcript.naming_fields():
        while True:
            try:
                return await build(await asyncio.to_thread(_read, service, fields, transcript))
            except PromptTooLargeError:
                if fields.truncation != "auto" or not transcript.drop_oldest_turns():
                    raise


def _read(service: Service, fields: ResponsesRequest, transcript: Transcript) -> Conversation:
    arguments = fields.chat_arguments()
    arguments.update(tools=chat_tools(fields.tools), tool_choice=chat_tool_choice(fields.tool_choice))
    conversation = service.frontend.builder.read_chat(transcript.messages, **arguments)
    # A file may turn out to be damaged only in the engine, which then names it by this.
    media = [dataclasses.replace(ref, param=transcript.field_name(ref.param)) for ref in conversation.media]
    return dataclasses.replace(conversation, media=media)
