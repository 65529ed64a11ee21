"""Shorthand for building prompts without an engine."""

import asyncio
import base64
from contextlib import contextmanager
from functools import cache

import pytest

from testbed import standins
from vl_engine import RequestError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.frontend.output_processor import OutputProcessor
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.outputs import ToolCall
from vl_engine.protocol.request import Update
from vl_engine.tools.toolset import read_tools


def opened(folder=None):
    """The checkpoint and its tokenizer; by default the tiny stand-in's."""
    return _opened(folder)


@cache
def _opened(folder):
    checkpoint = Checkpoint(str(folder or standins.cached(standins.tiny)))
    return checkpoint, Tokenizer(checkpoint)


@cache
def processor(folder=None):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(opened(folder)[0].folder)


def builder(folder=None, trusted=False, **settings):
    checkpoint, tokenizer = opened(folder)
    settings = {"model": str(checkpoint.folder), "max_model_len": 32768} | settings
    return PromptBuilder(EngineSettings(**settings), checkpoint, tokenizer, trusted=trusted)


@cache
def default_builder():
    return builder()


def chat(messages, using=None, tenant="", **options):
    using = using or default_builder()
    return asyncio.run(using.build(using.read_chat(messages, **options), tenant))


def parse_tool_calls(text, tools, parallel_tool_calls=True):
    """The content and the calls of a whole answer."""
    processor = OutputProcessor(read_tools(tools, None, parallel_tool_calls), None)
    event = processor.process(Update(0, [], text, finish_reason="stop"), None)
    return event.content, [ToolCall(call.name, call.arguments) for call in event.tool_calls]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def as_url(data, mime="application/octet-stream"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def image_part(source, **options):
    return {
        "type": "image_url",
        "image_url": {"url": as_url(source) if isinstance(source, bytes) else source, **options},
    }


def video_part(source, **options):
    return {
        "type": "video_url",
        "video_url": {"url": as_url(source) if isinstance(source, bytes) else source},
        **options,
    }


def media(part, using=None, **options):
    return chat(user(part), using, **options).spans[0].media


@contextmanager
def refused(match, param=None):
    with pytest.raises(RequestError, match=match) as caught:
        yield caught
    assert param is None or caught.value.param == param
