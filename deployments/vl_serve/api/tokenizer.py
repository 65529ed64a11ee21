"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

import asyncio
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from vl_engine.errors import RequestError
from vl_serve.api import shapes
from vl_serve.api.fields import Ignored, ModelRequest, Objects, TokenIds
from vl_serve.api.requests import MESSAGES_HELP, TemplateOptions, unshared_salt
from vl_serve.api.service import Service


class TokenizeRequest(ModelRequest, TemplateOptions):
    prompt: str | None = None
    messages: Objects | None = Field(None, description=MESSAGES_HELP)
    add_special_tokens: Ignored = None
    return_token_strs: bool | None = None

    @field_validator("prompt")
    @classmethod
    def _has_no_tools(cls, prompt: str, info: ValidationInfo) -> str:
        if info.data.get("tools"):
            raise ValueError("has no place for tools; send messages")
        return prompt

    def template_arguments(self) -> dict[str, Any]:
        return super().template_arguments() | {"cache_salt": unshared_salt()}


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds


async def tokenize(service: Service, fields: TokenizeRequest) -> shapes.TokenizeResponse:
    builder, max_model_len = service.frontend.builder, service.max_model_len()
    service.model_name(fields.model)
    if fields.prompt is not None and fields.messages is None:
        tokens = await builder.tokenize(fields.prompt)
    elif fields.messages is not None and fields.prompt is None:
        conversation = await asyncio.to_thread(builder.read_chat, fields.messages, **fields.template_arguments())
        tokens = (await service.build_prompt(conversation)).token_ids
    else:
        raise RequestError("Set exactly one of prompt and messages.", "prompt")
    answer: shapes.TokenizeResponse = {
        "count": len(tokens),
        "max_model_len": max_model_len,
        "tokens": tokens,
    }
    if fields.return_token_strs:
        answer["token_strs"] = await asyncio.to_thread(service.tokenizer.token_strings, tokens)
    return answer


async def detokenize(service: Service, fields: DetokenizeRequest) -> shapes.DetokenizeResponse:
    service.model_name(fields.model)
    if len(fields.tokens) > (most := service.max_model_len()):
        raise RequestError(f"tokens must hold at most max_model_len ({most}) ids.", "tokens")
    if not all(0 <= token < service.checkpoint.config.vocab_size for token in fields.tokens):
        raise RequestError(f"Each id in tokens must be from 0 to {service.checkpoint.config.vocab_size - 1}.", "tokens")
    return {"prompt": await asyncio.to_thread(service.tokenizer.decode, fields.tokens)}


def tokenizer_info(service: Service) -> dict[str, Any]:
    """As vLLM gives it: tokenizer_config.json with each token as a string, and the chat template that is in use."""
    config = service.checkpoint.read_json("tokenizer_config.json")
    # A fine-tune's file may keep the paths of its trainer's machine.
    info = {key: _plain(value) for key, value in config.items() if not key.endswith(("_file", "_path"))}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **info,
        "chat_template": service.frontend.builder.template.source,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return value["content"] if "content" in value else {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
