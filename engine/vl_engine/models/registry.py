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
from vl_engine.models.qwen3_5.family import Qwen35
from vl_engine.models.qwen3_vl.family import Qwen3VL

FAMILIES: dict[str, type[ModelFamily]] = {
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "idefics3": Idefics3,
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    model_type = str(raw.get("model_type")).removesuffix("_text")
    if model_type not in FAMILIES:
        *titles, last = dict.fromkeys(family.title for family in FAMILIES.values())
        raise StartupError(f"This is a {model_type!r} model; vl-serve runs {', '.join(titles)} and {last}.")
    found = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
    found = found or raw.get("compression_config")  # its name in early compressed-tensors files
    quantization = parse_quantization(found) if found else None
    return dataclasses.replace(FAMILIES[model_type].parse_config(raw), quantization=quantization)


def family_of(config: ModelConfig) -> ModelFamily:
    return FAMILIES[config.family](config)
