"""An adapter as one checked file, which is all that a rank reads of it."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.checkpoints.peft_format.config import AdapterError
from vl_engine.checkpoints.peft_format.weights import AdapterWeights
from vl_engine.layers.linear import linear_layers
from vl_engine.layers.lora import LowRank
from vl_engine.layers.module import Module

_MERGE = "It can be served only on its own: give its folder as the model"


@dataclass(frozen=True)
class AdapterSnapshot:
    """Both tables are keyed by the name of the base's tensor that changes."""

    low_rank: dict[str, LowRank]
    replaced: dict[str, Tensor]  # of the vision encoder, outside its blocks

    @classmethod
    def of(cls, weights: AdapterWeights, base: VisionLanguageModel) -> "AdapterSnapshot":
        """Refuses what cannot be applied beside other adapters."""
        for table, kind in (weights.magnitudes, "DoRA"), (weights.added, "lora_bias"), (weights.rows, "trained tokens"):
            if table:
                raise AdapterError(f"has {kind}, in {min(table)}. {_MERGE}")
        layouts = [layer.lora_layout(False) for layer in (*linear_layers(base.vision), *base.decoder.lora_layers())]
        matrices = {f"{each.name}.weight" for layout in layouts for each in layout.projections}
        convolutions = {name for name, spec in base.vision.tensors().items() if len(spec.shape) > 2}
        if others := weights.low_rank.keys() - matrices - convolutions:
            raise AdapterError(f"adapts {min(others)}, which all adapters share. {_MERGE}")
        whole = {name for layer in replaceable_layers(base) if layer.tensors().keys() <= weights.replaced.keys()
                 for name in layer.tensors()}  # fmt: skip
        if others := (weights.replaced.keys() - whole) | (whole & weights.low_rank.keys()):
            raise AdapterError(f"replaces {min(others)}, which all adapters share. {_MERGE}")
        return cls(weights.low_rank, weights.replaced)

    @property
    def rank(self) -> int:
        return max((len(update.a) for update in self.low_rank.values()), default=0)

    def digest(self, within: Collection[str] | None = None) -> bytes:
        """A hash of the changes to these tensors of the base, or to all. It is empty if there are none."""
        changes: dict[str, tuple[float, tuple[Tensor, ...]]] = {n: (0, (t,)) for n, t in self.replaced.items()}
        changes |= {name: (update.scale, (update.a, update.b)) for name, update in self.low_rank.items()}
        names, digest = sorted(name for name in changes if within is None or name in within), hashlib.sha256()
        for name in names:
            scale, tensors = changes[name]
            digest.update(repr((name, scale, [(each.dtype, *each.shape) for each in tensors])).encode())
            for tensor in tensors:
                digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.digest() if names else b""

    def save(self, path: Path) -> None:
        tensors = dict(self.replaced)
        for name, update in self.low_rank.items():
            tensors[f"{name}.a"], tensors[f"{name}.b"] = update.a, update.b
        scales = json.dumps({name: update.scale for name, update in self.low_rank.items()})
        own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(own, path, {"scales": scales})

    @classmethod
    def load(cls, path: str) -> "AdapterSnapshot":
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            scales = json.loads(file.metadata()["scales"])
        low_rank = {name: LowRank(tensors.pop(f"{name}.a"), tensors.pop(f"{name}.b"), s) for name, s in scales.items()}
        return cls(low_rank, tensors)


def replaceable_layers(model: VisionLanguageModel) -> list[Module]:
    """Those that an adapter may bring its own copy of: the vision encoder's, outside its blocks."""
    parts = [child for child in model.vision.children() if child not in model.vision.blocks]
    return [each for part in parts for each in part.modules() if not any(each.children())]
