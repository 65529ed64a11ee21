"""Applies the `hf_overrides` setting to a config.json, whichever layout each of them has."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from vl_engine.config.declaration import suggestion
from vl_engine.errors import StartupError

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers' old and new name for one thing
_ARCHITECTURES = re.compile(r"ForConditionalGeneration|Qwen3VL\w*ForSequenceClassification")
_ROPE_TYPE_KEYS = ("type", "rope_type")
# The keys that count even where config.json leaves them out.
_OPTIONAL = (
    *_ROPE_KEYS,
    "rope_theta",
    "max_position_embeddings",
    "tie_word_embeddings",
    "architectures",
    "quantization_config",
    # vLLM's, for embeddings and reranking. Any `dimensions` is served without the last two.
    *("classifier_from_token", "is_original_qwen3_reranker", "is_matryoshka", "matryoshka_dimensions"),
)


def with_overrides(raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A changed copy. A key of the decoder may be given at the top or under `text_config`, and is set in both."""
    config = copy.deepcopy(dict(raw))
    changes = dict(overrides)
    changes |= _object("text_config", changes.pop("text_config", {}))
    vision = _object("vision_config", changes.pop("vision_config", {}))
    layers = [config, config["text_config"]] if config.get("text_config") else [config]
    _check_keys(changes, {*_OPTIONAL, *(key for layer in layers for key in layer)})
    _check_keys(vision, set(config.get("vision_config") or ()))
    if "architectures" in changes and not _ARCHITECTURES.search(str(changes["architectures"])):
        raise StartupError(
            f"hf_overrides asks for {changes['architectures']}; vl-serve runs only models that generate, "
            "and Qwen3-VL's embedding and reranking models."
        )
    if vision:
        config["vision_config"] |= vision

    rope = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
    for key in _ROPE_KEYS:
        if key in changes:
            value = changes.pop(key)
            rope |= {"rope_type": "default"} if value is None else _object(key, value)
    for layer in layers:
        layer.update({key: value for key, value in changes.items() if key in layer or layer is layers[-1]})
    if rope:
        _change_rope(layers, rope)
    return config


def _change_rope(layers: list[dict[str, Any]], changes: Mapping[str, Any]) -> None:
    """What the changes do not name stays, above all `mrope_section`, which a YaRN override often leaves out."""
    places = [(layer, key) for layer in layers for key in _ROPE_KEYS if layer.get(key)]
    for layer, key in places or [(layers[-1], "rope_scaling")]:
        replaced = _ROPE_TYPE_KEYS if changes.keys() & _ROPE_TYPE_KEYS else ()
        kept = {name: value for name, value in (layer.get(key) or {}).items() if name not in replaced}
        layer[key] = {**kept, **changes}


def _object(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise StartupError(f"In hf_overrides, {key} must be an object (got {value!r}).")
    return value


def _check_keys(changes: Mapping[str, Any], known: set[str]) -> None:
    for key in changes:
        if key not in known:
            advice = suggestion(key, known)
            raise StartupError(f"hf_overrides sets {key!r}, which this model's config.json lacks. {advice}".strip())
