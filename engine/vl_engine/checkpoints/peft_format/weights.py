"""Reads an adapter's tensors, and checks each against the base model's layers."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vl_engine.checkpoints.peft_format.config import SIDE_FILES, WEIGHT_FILES, AdapterConfig, AdapterError
from vl_engine.checkpoints.pickled_weights import is_pickled, map_tensors
from vl_engine.errors import StartupError
from vl_engine.layers.lora import LowRank
from vl_engine.layers.module import Module
from vl_engine.layers.tensors import TensorSpecs
from vl_engine.models.family import ModelFamily
from vl_engine.models.registry import FAMILIES

# What follows a module's name in PEFT's files. `default` is there if a trainer saved the state dict itself.
_PART = re.compile(
    r"(?P<module>.+?)\.(?:"
    r"lora_(?:embedding_)?(?P<factor>[AB])(?:\.default)?(?:\.weight)?"
    r"|(?P<factor_bias>lora_B(?:\.default)?\.bias)"
    r"|(?P<magnitude>lora_magnitude_vector(?:\.default)?(?:\.weight)?)"
    r"|(?P<rows>token_adapter\.trainable_tokens_delta(?:\.default)?)"
    r"|(?:token_adapter\.)?(?:base_layer\.)?(?P<whole>weight|bias))"
)


@dataclass
class AdapterWeights:
    """Each table is keyed by the name of the base's tensor that changes."""

    low_rank: dict[str, LowRank] = field(default_factory=dict)
    replaced: dict[str, Tensor] = field(default_factory=dict)  # trained in full
    magnitudes: dict[str, Tensor] = field(default_factory=dict)  # DoRA's length for each output's row
    added: dict[str, Tensor] = field(default_factory=dict)  # to a bias
    rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # of an embedding table, by token id

    def changes(self, name: str) -> bool:
        return any(name in table for table in vars(self).values())

    def merged(self, name: str, base: Tensor) -> Tensor:
        """The base's whole tensor with the adapter applied, in float32."""
        tensor = self.replaced.get(name, base).to(torch.float32, copy=True)
        if update := self.low_rank.get(name):
            tensor.view(len(tensor), -1).addmm_(update.b.float(), update.a.float(), alpha=update.scale)
        if name in self.magnitudes:
            matrix = tensor.view(len(tensor), -1)
            matrix *= (self.magnitudes[name].flatten() / matrix.norm(dim=1))[:, None]
        if name in self.added:
            tensor += self.added[name]
        if name in self.rows:
            ids, rows = self.rows[name]
            tensor[ids] = rows.float()
        return tensor


def read_adapter(folder: Path, config: AdapterConfig, family: ModelFamily, base: Module) -> AdapterWeights:
    """`base` is the unquantised model on one rank. Raises AdapterError for any tensor that does not fit it."""
    _check_family(config, family)
    specs, weights = base.tensors() | base.optional_tensors(), AdapterWeights()
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by the module's name in training

    def target(module: str, kind: str, stored: str) -> str:
        if (name := family.tensor_name(f"{module}.{kind}")) is None or name not in specs:
            raise AdapterError(f"has the tensor {stored}, for which this model has no place.{_base_hint(config)}")
        return name

    for stored, tensor in read_files(folder).items():
        if not (part := _PART.fullmatch(stored.removeprefix("base_model.model."))):
            raise AdapterError(f"has the tensor {stored}, which is of no kind that LoRA has")
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise AdapterError(f"has values in {stored} that are not finite floating-point numbers")
        module = part["module"]
        name = target(module, "bias" if part["factor_bias"] else part["whole"] or "weight", stored)
        shape = specs[name].shape
        if part["factor"]:
            factors[module][part["factor"]] = tensor
        elif part["factor_bias"]:
            weights.added[name] = _shaped(tensor, shape, stored, config).float() * config.scale(module)
        elif part["magnitude"] and "embed_tokens" in module:
            raise AdapterError(f"has the tensor {stored}, and DoRA on embeddings is not supported. Merge it with PEFT")
        elif part["magnitude"]:
            weights.magnitudes[name] = _shaped(tensor.flatten(), shape[:1], stored, config)
        elif part["rows"]:
            ids = config.trained_tokens(module)
            if not all(type(token) is int and 0 <= token < shape[0] for token in ids):
                raise AdapterError(f"has trainable_token_indices outside the vocabulary.{_base_hint(config)}")
            weights.rows[name] = ids, _shaped(tensor, (len(ids), shape[1]), stored, config)
        else:
            weights.replaced[name] = _shaped(tensor, shape, stored, config)
    for module, pair in factors.items():
        name = target(module, "weight", module)
        weights.low_rank[name] = _low_rank(module, pair, specs, name, config)
    if not any(vars(weights).values()):
        raise AdapterError("has no tensors")
    _check_complete(weights, config, specs)
    return weights


def _check_complete(weights: AdapterWeights, config: AdapterConfig, specs: TensorSpecs) -> None:
    """A file that was not copied, or a state dict that was filtered, would leave the base's tensors in place."""
    if config.raw.get("use_dora") and (missing := weights.low_rank.keys() - weights.magnitudes.keys()):
        raise AdapterError(f"sets use_dora, but has no lora_magnitude_vector for {min(missing)}")
    for module in config.raw.get("modules_to_save") or ():
        inner = re.sub(r"^(model\.)?(language_model\.)?", "", str(module))
        names = [name for name in specs if f".{inner}." in f".{name}"]
        if names and not any(map(weights.changes, names)):
            raise AdapterError(f"lists {module} in modules_to_save, but none of its files has {names[0]}")


def _low_rank(module: str, pair: dict[str, Tensor], specs: TensorSpecs, name: str, config: AdapterConfig) -> LowRank:
    if missing := {"A", "B"} - pair.keys():
        raise AdapterError(f"lacks {module}.lora_{missing.pop()}")
    (outputs, *inputs), rank = specs[name].shape, config.rank(module)
    if not inputs:
        raise AdapterError(f"has the tensor {module}.lora_A, but that module is no matrix")
    is_table = name.endswith(("embed_tokens.weight", "pos_embed.weight"))  # an embedding is stored transposed
    sides = (rank, *([outputs] if is_table else inputs)), (inputs[0] if is_table else outputs, rank)
    a = _shaped(pair["A"], sides[0], f"{module}.lora_A", config)
    b = _shaped(pair["B"], (*sides[1], *[1] * (len(inputs) - 1)), f"{module}.lora_B", config)
    update = LowRank(a.flatten(1), b.flatten(1), config.scale(module))
    return replace(update, a=update.b.T, b=update.a.T) if is_table else update


def _shaped(tensor: Tensor, shape: tuple[int, ...], stored: str, config: AdapterConfig) -> Tensor:
    if tensor.shape != shape:
        raise AdapterError(
            f"has {stored} of shape {tuple(tensor.shape)}, where this model and the adapter's rank need {shape}."
            + _base_hint(config)
        )
    return tensor


def _base_hint(config: AdapterConfig) -> str:
    return f" It may be for another base model: it names {config.base or 'none'}"


def _check_family(config: AdapterConfig, family: ModelFamily) -> None:
    """Two families' decoders can have the same shapes, so only the base's name tells them apart."""

    def plain(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    mapping = config.raw.get("auto_mapping")
    clues = plain(f"{Path(config.base).name} {mapping.get('base_model_class') if isinstance(mapping, dict) else ''}")
    named = [each.title for each in FAMILIES.values() if plain(each.title) in clues]
    if not named and re.search(r"qwen\d+b(?!.*vl)", clues) and "forconditionalgeneration" not in clues:
        named = ["a model for text alone"]
    if named and family.title not in named:
        raise AdapterError(f"is for another base model, {config.base or named[0]}, and this is a {family.title}")


def read_files(folder: Path) -> dict[str, Tensor]:
    main = next((name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if main is None:
        raise AdapterError(f"has no {' or '.join(WEIGHT_FILES)}")
    tensors: dict[str, Tensor] = {}
    for path in (folder / name for name in (main, *SIDE_FILES)):
        try:
            if path.is_file():
                tensors |= map_tensors(path) if is_pickled(path) else load_file(path, backend="pread")
        except (SafetensorError, StartupError, OSError) as error:
            raise AdapterError(f"has a {path.name} that cannot be read: {str(error).rstrip('.')}") from None
    return tensors
