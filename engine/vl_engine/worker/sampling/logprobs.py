"""Computes logprobs on the device, for sampled tokens and for a prompt's own, and packs them on the host."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


def token_logprobs(
    logits: Tensor, tokens: Tensor, count: int, named: Tensor | None = None, normalise: bool = True
) -> tuple[Tensor, ...]:
    """For each row: its token's logprob and rank, and the `count` best logprobs and their ids.

    An id in `named` [rows, count] that is not -1 takes the place of one of the best. Without `normalise` the values are
    the logits, which are then overwritten.
    """
    logprobs = logits.float().log_softmax(-1) if normalise else logits.float()
    del logits
    chosen = logprobs.gather(1, tokens[:, None])
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    if named is not None:
        ids = named.where(named >= 0, ids)
        values = logprobs.gather(1, ids)
    # In place and in float32, which counts exactly: summing booleans would first widen them to int64.
    return chosen[:, 0], logprobs.gt_(chosen).sum(-1) + 1, values, ids


def pack_records(parts: Sequence[Tensor]) -> np.ndarray:
    """The host's copies of `token_logprobs`, as int32 [rows, 2 + 2 * count] in the layout of `PromptLogprobs`."""
    chosen, ranks, values, ids = (part.numpy() for part in parts)
    records = np.empty((len(chosen), 2 + 2 * ids.shape[1]), np.int32)
    records[:, 0], records[:, 1] = chosen.view(np.int32), ranks
    records[:, 2::2], records[:, 3::2] = ids, values.view(np.int32)
    return records
