"""`/v1/responses` and `/v1/responses/input_tokens`: parse a request for the front end."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

from vl_engine.inputs.prompts.conversation import Conversation
from vl_engine.inputs.prompts.history import most_messages
from vl_serve.api.formatter import Formatter
from vl_serve.api.requests import attribute_grammar_errors_to, unshared_salt
from vl_serve.api.responses import shapes
from vl_serve.api.responses.formatter import ResponsesFormatter
from vl_serve.api.responses.request import ResponsesRequest
from vl_serve.api.responses.transcript import Transcript, chat_tool_choice, chat_tools
from vl_serve.api.service import RequestContext, Service


async def accept(service: Service, context: RequestContext, body: Mapping[str, Any]) -> Formatter:
    fields = await ResponsesRequest.read(body)
    model = service.model_name(fields.model)
    field, constraint = fields.constraint() or ("tools", None)
    params = await fields.sampling_params(None, fields.alternatives, constraint)
    transcript, conversation = await asyncio.to_thread(_read, service, fields)
    with attribute_grammar_errors_to(field), transcript.naming_fields():
        generation = await service.prepare(context, conversation, params, with_regions=fields.with_regions)
    fields.check_reasoning(generation.requests)
    return ResponsesFormatter(generation, fields, context, model, service.tokenizer)


async def count_input_tokens(service: Service, fields: ResponsesRequest) -> shapes.InputTokenCount:
    service.model_name(fields.model)
    transcript, conversation = await asyncio.to_thread(_read, service, fields)
    conversation = dataclasses.replace(conversation, cache_salt=unshared_salt(), end_user="")
    with transcript.naming_fields():
        prompt = await service.build_prompt(conversation)
    return {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}


def _read(service: Service, fields: ResponsesRequest) -> tuple[Transcript, Conversation]:
    truncation = fields.auto_truncation
    most_items = most_messages(service.settings.engine.max_messages, truncation)
    transcript = Transcript(fields.instructions, fields.input, most_items)
    with transcript.naming_fields():
        arguments = fields.chat_arguments()
        arguments.update(tools=chat_tools(fields.tools), tool_choice=chat_tool_choice(fields.tool_choice))
        conversation = service.frontend.builder.read_chat(transcript.messages, auto_truncation=truncation, **arguments)
    # A file may turn out to be damaged only in the engine, which then names it by this.
    media = [dataclasses.replace(ref, param=transcript.field_name(ref.param)) for ref in conversation.media]
    return transcript, dataclasses.replace(conversation, media=media)
