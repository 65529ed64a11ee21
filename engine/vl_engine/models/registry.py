"""The model families, by the `model_type` of their config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vl_engine.errors import StartupError
from vl_engine.layers.quantization.schemes import parse_quantization
from vl_engine.models.config import ModelConfig
from vl_engine.models.family import ModelFamily
from vl_engine.models.idefics3.family import Idefics3
from vl_engine.models.qwen2_vl.family import Qwen2VL, Qwen25VL
from vl_engine.models.qwen3_vl.family import Qwen3VL

FAMILIES: dict[str, type[ModelFamily]] = {
    "qwen3_vl": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "idefics3": Idefics3,
}
_NOT_YET = {
    "qwen3_vl_moe": "Qwen3-VL's mixture-of-experts models (30B-A3B and 235B-A22B) are not supported yet. "
    "Use a dense one: 2B, 4B, 8B or 32B."
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    model_type = str(raw.get("model_type")).removesuffix("_text")
    if model_type not in FAMILIES:
        *titles, last = (family.title for family in FAMILIES.values())
        unknown = f"This is a {model_type!r} model; vl-serve runs {', '.join(titles)} and {last}."
        raise StartupError(_NOT_YET.get(model_type, unknown))
    found = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
    found = found or raw.get("compression_config")  # its name in early compressed-tensors files
    quantization = parse_quantization(found) if found else None
    return dataclasses.replace(FAMILIES[model_type].parse_config(raw), quantization=quantization)


def family_of(config: ModelConfig) -> ModelFamily:
    return FAMILIES[config.family](config)
