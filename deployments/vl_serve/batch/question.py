"""What a job asks about each page or document, and how the reply becomes a record's fields."""

import asyncio
import base64
import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.sampling_params import SamplingParams
from vl_serve.batch.answerer import Answerer, Reply

_SAMPLING = {"temperature", "top_k", "top_p"}
_REGION = {"kind": pa.string(), "label": pa.string(), "coordinates": pa.list_(pa.float64()), "time": pa.float64()}
_ANSWER_COLUMNS = {
    **dict.fromkeys(("text", "reasoning", "finish_reason"), pa.string()),
    "regions": pa.list_(pa.struct(_REGION | {"page": pa.int32()})),
    **dict.fromkeys(("prompt_tokens", "completion_tokens"), pa.int32()),
    "retried": pa.bool_(),
    "error": pa.string(),
}
_VECTOR_COLUMNS = {"embedding": pa.list_(pa.float32()), "prompt_tokens": pa.int32(), "error": pa.string()}


@dataclass(frozen=True)
class Question:
    settings: EngineSettings  # with at most one adapter, which answers
    params: SamplingParams
    prompt: str
    system_prompt: str | None = None
    pages: str | None = None  # as `page_ranges` writes them
    per_document: bool = False
    embeds: bool = False  # the answer is a vector

    @property
    def columns(self) -> dict[str, Any]:
        return _VECTOR_COLUMNS if self.embeds else _ANSWER_COLUMNS

    def messages(self, part: dict[str, Any]) -> list[dict[str, Any]]:
        """The page comes first, as in Qwen's training. An embedding model's system prompt is its `instruction`."""
        system = [] if self.embeds or (text := self.system_prompt) is None else [{"role": "system", "content": text}]
        return [*system, {"role": "user", "content": [part, {"type": "text", "text": self.prompt}]}]

    def checked(self) -> "Question":
        """Greedy, unless something asks for sampling. Raises for a prompt or a schema that would fail every page."""
        checkpoint = Checkpoint.from_settings(self.settings)
        if checkpoint.config.pooling and checkpoint.config.pooling.task == "score":
            raise StartupError("A reranker scores documents for a query. Give it lines for /v1/rerank, with -i.")
        builder = PromptBuilder(self.settings, checkpoint, Tokenizer(checkpoint))
        with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop already, as a notebook's is
            thread.submit(asyncio.run, builder.check(self.params)).result()
            thread.submit(asyncio.run, builder.chat(self.messages({"type": "text", "text": ""}))).result()
        is_decided = self.params.temperature is not None or builder.sampling_defaults.keys() & _SAMPLING
        return self if is_decided else dataclasses.replace(self, params=dataclasses.replace(self.params, temperature=0))

    async def ask(self, answerer: Answerer, messages: Any, key: str | None = None) -> Reply:
        common = {"model": name for name in self.settings.lora_modules} | {"messages": messages}  # noqa: B035
        if self.embeds:
            options = self.settings.pooler_config | {"encoding_format": "base64", "instruction": self.system_prompt}
            return await answerer.ask("/v1/embeddings", common | options, key)
        given = dataclasses.asdict(self.params).items()
        changed = {name: value for name, value in given if np.any(value != getattr(SamplingParams, name))}
        body = json.loads(json.dumps(changed, default=lambda value: np.asarray(value).tolist()))
        if key:  # the page's own seed follows from the job's
            key = f"{body.pop('seed', None)} {answerer.seed} {key}"
        if "prediction" in body:
            body["prediction"] = {"content": body["prediction"]}
        return await answerer.ask("/v1/chat/completions", body | common | {"return_regions": True}, key)

    def fields(self, reply: Reply) -> dict[str, Any]:
        fields: dict[str, Any] = dict.fromkeys(self.columns)
        if (body := reply.body) and self.embeds:
            vector = np.frombuffer(base64.b64decode(body["data"][0]["embedding"]), "<f4")  # an eighth of a list's bytes
            fields |= {"embedding": vector, "prompt_tokens": body["usage"]["prompt_tokens"]}
        elif body:
            [choice], kept = body["choices"], [*_REGION, "page"] if self.per_document else _REGION
            fields |= {name: body["usage"][name] for name in ("prompt_tokens", "completion_tokens")} | {
                "text": choice["message"]["content"],
                "reasoning": choice["message"].get("reasoning"),
                "finish_reason": reply.failure.code if reply.failure else choice["finish_reason"],
                "regions": [{name: each[name] for name in kept if name in each} for each in choice.get("regions", ())],
                "retried": reply.retried,
            }
        return fields | {"error": reply.failure and re.sub("^the ", "The ", reply.failure.message)}
