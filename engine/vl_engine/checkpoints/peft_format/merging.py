"""An adapter that is given as the model, and so is merged into its base's weights as they load."""

from vl_engine.checkpoints.peft_format.config import AdapterError, AdapterFiles
from vl_engine.checkpoints.peft_format.weights import AdapterWeights, read_adapter
from vl_engine.layers.module import Module
from vl_engine.layers.tensors import StoredTensor
from vl_engine.models.family import ModelFamily

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def adapter_to_merge(
    adapter: AdapterFiles, family: ModelFamily, base: Module, stored: dict[str, StoredTensor]
) -> AdapterWeights:
    """If the adapter changes a tied head or its table, the head gets an entry of its own in `stored`."""
    try:
        weights = read_adapter(adapter.fetch(), adapter.config, family, base)
    except AdapterError as error:
        raise error.naming(adapter.source) from None
    if family.config.tied_embeddings and (weights.changes(_TABLE) or weights.changes(_HEAD)):
        stored.setdefault(_HEAD, stored[_TABLE])
        if _TABLE in weights.rows:  # PEFT trains these rows in both
            weights.rows.setdefault(_HEAD, weights.rows[_TABLE])
    return weights
