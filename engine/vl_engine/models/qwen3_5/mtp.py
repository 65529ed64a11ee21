"""The multi-token prediction head: one more decoder layer, which guesses the token after the next."""

import dataclasses

import torch
from torch import Tensor

from vl_engine.layers.embedding import VocabParallelEmbedding
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.linear import ColumnParallelLinear
from vl_engine.layers.module import LayerContext
from vl_engine.layers.norm import RMSNorm
from vl_engine.layers.rotary import MRotaryEmbedding
from vl_engine.models.decoder import DecoderLayer
from vl_engine.models.interfaces import MtpHead
from vl_engine.models.qwen3_5.attention import GatedAttention
from vl_engine.models.qwen3_5.config import Qwen35Config


class Qwen35MtpHead(MtpHead):
    """As in transformers, an image's tokens are embedded as their placeholder."""

    def __init__(
        self, context: LayerContext, config: Qwen35Config, embedding: VocabParallelEmbedding, rotary: MRotaryEmbedding
    ) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(f"mtp.{name}", config.width, config.norm_eps, plus_one=True)

        self._shared = embedding, rotary  # in a tuple, so that they are no children
        self.embedding_norm, self.hidden_norm = norm("pre_fc_norm_embedding"), norm("pre_fc_norm_hidden")
        # Every rank holds all of it, which saves an all-reduce.
        unpacked = dataclasses.replace(context, linear_method=context.linear_method.dequantizing())
        whole = {"mtp.fc": (config.width, (range(config.width),))}
        self.fc = ColumnParallelLinear(unpacked, 2 * config.width, whole, bias=False)
        attention = GatedAttention(context, "mtp.layers.0.self_attn", config, is_last=True)
        self.layer = DecoderLayer(context, "mtp.layers.0", config.layers, config, attention, is_last=True)
        self.norm = norm("norm")

    def __call__(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        embedding, rotary = self._shared
        batch = dataclasses.replace(batch, adapters=None, logits_adapters=None)
        halves = self.embedding_norm(embedding(batch.input_ids), None)[0], self.hidden_norm(hidden, None)[0]
        x, residual = self.layer(self.fc(torch.cat(halves, dim=1)), None, rotary(batch.positions), batch)
        return self.norm(x, residual)[0]

    def all_reduce_sizes(self, tokens: int, logits: int) -> list[int]:
        embedded = [tokens * width for width in self._shared[0].all_reduce_widths()]
        return embedded + [logits * width for width in self.layer.all_reduce_widths()]
