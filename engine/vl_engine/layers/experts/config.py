"""The sizes of a mixture of experts, from config.json. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vl_engine.errors import StartupError


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int  # for each token
    inner: int  # the inner width of each
    shared_inner: int = 0  # of the expert that every token gets, if there is one
    dense_layers: frozenset[int] = frozenset()  # those that have an ordinary MLP instead
    expert_parallel: bool = False  # ranks hold whole experts, even if each could be cut


def parse_experts(text: Mapping[str, Any]) -> ExpertsConfig | None:
    """From the decoder's keys. As in transformers, a token's weights sum to 1 whatever `norm_topk_prob` is."""
    count = text.get("num_experts") or text.get("num_local_experts")
    if not count:
        return None
    chosen, inner = text.get("num_experts_per_tok"), text.get("moe_intermediate_size")
    if not (chosen and inner and chosen <= count):
        raise StartupError(
            f"config.json has {count} experts, so it needs moe_intermediate_size, and a num_experts_per_tok of at most "
            f"{count}. They are {inner} and {chosen}."
        )
    step = text.get("decoder_sparse_step") or 1
    between = (index for index in range(text.get("num_hidden_layers", 0)) if (index + 1) % step)
    dense_layers = frozenset((*between, *(text.get("mlp_only_layers") or ())))
    return ExpertsConfig(count, chosen, inner, text.get("shared_expert_intermediate_size") or 0, dense_layers)
