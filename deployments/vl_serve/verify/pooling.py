"""The comparison for an embedding or a reranking model: transformers follows Qwen's own scripts."""

import asyncio
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import stored_tensors
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.checkpoints.weights import read_tensor
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.frontend.pooling import PoolingCall, PoolingFrontend
from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart, Conversation
from vl_engine.inputs.prompts.pooling_builder import CacheScope
from vl_engine.inputs.prompts.pooling_inputs import Item
from vl_engine.models import pooling as recipe
from vl_engine.pooling_params import PoolingParams
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.request import Request
from vl_engine.protocol.stats import EngineInfo
from vl_serve.verify import ours, stages
from vl_serve.verify.cases import Case
from vl_serve.verify.reference import TransformersModel, in_order
from vl_serve.verify.stages import Finding, Outputs

TOLERANCE = 1e-4  # in float32: of each value of a unit vector, or of a score
_DOCUMENT = "A red circle lies to the left of a blue square."  # for a question that comes with no picture
_QUERY = "What does this show?"  # for a prompt that is one image or video, which becomes the document


async def build(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    cases: Sequence[Case],
    adapter: Adapter | None,
) -> list[ours.Asked]:
    """An embedding model embeds what a case's user sent. A reranker scores its last picture against the rest."""
    frontend, asked = PoolingFrontend(settings, checkpoint, tokenizer, trusted=True), []
    for case in cases:
        call = PoolingCall(case.name, _not_run, CacheScope(adapter=adapter))
        try:
            conversation = frontend.builder.read_chat(case.messages, mm_processor_kwargs=case.mm_processor_kwargs)
            item = _user_content(conversation)
            if frontend.is_reranker:
                query, document = _as_pair(item)
                pooling = await frontend.score(call, [query], [document], PoolingParams())
                system, lead = recipe.JUDGE_PROMPT, _text(f"<Instruct>: {recipe.SCORE_INSTRUCTION}<Query>:")
                parts = [lead, *query.parts, _text("\n<Document>:"), *document.parts]
            else:
                pooling = await frontend.embed(call, [item], PoolingParams(apply_chat_template=True))
                system, parts = recipe.EMBED_INSTRUCTION, item.parts
            messages = [ChatMessage(role="system", content=system), ChatMessage(role="user", content=parts)]
            asked.append(ours.as_asked(Conversation(messages, item.media), pooling.generation.requests[0], checkpoint))
        except RequestError as error:
            raise StartupError(f"In {case.name}: {error}") from None
    return asked


async def answer(
    settings: EngineSettings, tokenizer: Tokenizer, asked: Sequence[ours.Asked]
) -> tuple[EngineInfo, list[torch.Tensor]]:
    """Each prompt's last hidden state, or its logit. All run at once."""

    async def one(request: Request) -> torch.Tensor:
        ((update,),) = [updates async for updates in engine.generate(request)]
        return torch.tensor(np.frombuffer(update.pooled or b"", np.float32))

    with EngineClient(settings, tokenizer) as engine:
        return engine.info, await asyncio.gather(*(one(each.request) for each in asked))


class PoolingReference(TransformersModel):
    """Its `Outputs` have the last hidden state, or the logit, in place of logprobs."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str, adapter: Path | None = None) -> None:
        assert checkpoint.config.pooling
        self._pooling, whole = checkpoint.config.pooling, copy.copy(checkpoint)
        whole.config = dataclasses.replace(
            checkpoint.config, pooling=recipe.PoolingConfig("embed")
        )  # with all its head
        super().__init__(whole, dtype, device, adapter)
        score = stored_tensors(checkpoint).get("score.weight")
        self._score = score and read_tensor(score).float()

    @torch.no_grad()
    def _follow(self, asked: ours.Asked, batch: Any, answer: list[int]) -> Outputs:
        inputs = {name: value.to(self._device) for name, value in batch.items()}
        embeddings = in_order(asked, self._family.embeddings(inputs, asked.request.prompt.media))
        pooled = self._model.model(**inputs).last_hidden_state[0, -1].float().cpu()
        if self._pooling.label_ids:
            no, yes = self._model.lm_head.weight[list(self._pooling.label_ids)].float().cpu()
            pooled = (pooled @ (yes - no))[None]
        elif self._pooling.task == "score":
            pooled = self._score @ pooled
        return Outputs([each.float().cpu() for each in embeddings], pooled)


def compare_outputs(
    embeddings: list[torch.Tensor], pooled: torch.Tensor, theirs: Outputs, exact: Outputs
) -> Iterator[Finding]:
    """`theirs` was computed in our type, and `exact` in float32."""
    if embeddings:
        yield stages.compare_embeddings(embeddings, theirs.embeddings, exact.embeddings)
    is_score = len(pooled) == 1
    mine, other, truth = (x.sigmoid() if is_score else x / x.norm() for x in (pooled, theirs.logprobs, exact.logprobs))
    error, allowed = float((mine - truth).abs().max()), stages.allowance(TOLERANCE, float((other - truth).abs().max()))
    figure = f"{float(mine):.4f}" if is_score else f"cosine {float(mine @ truth):.6f}"
    detail = f"{figure}, off by {error:.1e} (allowed {allowed:.1e})"
    yield Finding("score" if is_score else "vector", "same" if error <= allowed else "DIFFERS", detail)


def _user_content(conversation: Conversation) -> Item:
    users = [index for index, message in enumerate(conversation.messages) if message["role"] == "user"]
    conversation, parts = conversation.select(users), []
    for message in conversation.messages:
        parts += [_text(content)] if isinstance(content := message["content"], str) else content
    return Item(parts, conversation.media, "messages")


def _as_pair(item: Item) -> tuple[Item, Item]:
    if not item.media:
        return item, Item([_text(_DOCUMENT)], [], item.param)
    last = max(index for index, part in enumerate(item.parts) if part["type"] != "text")
    rest = item.parts[:last] + item.parts[last + 1 :] or [_text(_QUERY)]
    return Item(rest, item.media[:-1], item.param), Item([item.parts[last]], item.media[-1:], item.param)


def _text(text: str) -> ContentPart:
    return ContentPart(type="text", text=text)


def _not_run(request: Request) -> Any:
    raise AssertionError("`answer` runs the requests, once the engine has started")
