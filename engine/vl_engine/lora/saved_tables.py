"""Recognises the copies of the base's head and embedding table that PEFT saves beside an adapter."""

import torch
from torch import Tensor

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.peft_format.weights import AdapterWeights
from vl_engine.checkpoints.weights import read_headers, read_tensor

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_AT_ONCE = 4096


def drop_unchanged_tables(weights: AdapterWeights, checkpoint: Checkpoint, dummy: bool) -> None:
    """A table that differs from the base's stays among the replaced tensors. Dummy weights have none to compare."""
    for name in weights.replaced.keys() & {_TABLE, _HEAD}:
        if dummy or _is_copy(weights.replaced[name], _base_tensor(checkpoint, name)):
            del weights.replaced[name]


def _base_tensor(checkpoint: Checkpoint, name: str) -> Tensor | None:
    names = (name, _TABLE) if checkpoint.config.tied_embeddings else (name,)
    stored = read_headers(checkpoint.weight_files(holding=names), checkpoint.family.tensor_name)
    return next((read_tensor(stored[each]) for each in names if each in stored), None)


def _is_copy(saved: Tensor, base: Tensor | None) -> bool:
    """A trainer or a quantiser may have cast either to another type."""
    if base is None or base.shape != saved.shape or base.dtype.itemsize < 2:
        return False
    pairs = zip(saved.split(_ROWS_AT_ONCE), base.split(_ROWS_AT_ONCE), strict=True)
    return all(torch.equal(a, b.to(a.dtype)) or torch.equal(a.to(b.dtype), b) for a, b in pairs)
