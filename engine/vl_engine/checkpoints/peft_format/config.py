"""An adapter's folder and its adapter_config.json. It imports no torch."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vl_engine.errors import StartupError

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
# Where ms-swift and LLaVA-style trainers put the modules that they trained in full, which PEFT itself never reads.
SIDE_FILES = ("vit.safetensors", "non_lora_state_dict.bin", "non_lora_trainables.bin")

# The keys that are applied, that the tensors themselves tell, or that matter only in training.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern trainable_token_indices init_lora_weights peft_type
    base_model_name_or_path revision auto_mapping task_type inference_mode peft_version runtime_config
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias lora_bias use_dora
    ensure_weight_tying lora_dropout megatron_core qalora_group_size eva_config corda_config loftq_config
    lora_dtype lorap_lr_ratio lorap_emb_lr swift_type""".split()  # noqa: SIM905
)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora")


class AdapterError(StartupError):
    """The message is the rest of a sentence that begins with the adapter's name."""

    def naming(self, name: str) -> StartupError:
        return StartupError(f"The adapter {name!r} {self}.")


@dataclass(frozen=True)
class AdapterConfig:
    raw: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "AdapterConfig":
        try:
            raw = json.loads((folder / CONFIG_FILE).read_bytes())
        except OSError:
            raise AdapterError(f"has no {CONFIG_FILE}") from None
        except ValueError as error:
            raise AdapterError(f"has an {CONFIG_FILE} that is not valid JSON: {error}") from None
        if not isinstance(raw, dict):
            raise AdapterError(f"has an {CONFIG_FILE} that is not a JSON object")
        config = cls(raw)
        config._check()
        return config

    @property
    def base(self) -> str:
        return str(self.raw.get("base_model_name_or_path") or "")

    @property
    def highest_rank(self) -> int:
        return int(max([self.raw["r"], *(self.raw.get("rank_pattern") or {}).values()]))

    def rank(self, module: str) -> int:
        """`module` is the name that it had in training."""
        return self._value(module, "r", "rank_pattern")

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._value(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.raw.get("use_rslora") else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """The ids of the rows that were trained in an embedding table."""
        indices = self.raw.get("trainable_token_indices") or []
        if isinstance(indices, Mapping):
            return next((ids for name, ids in indices.items() if module.endswith(name)), [])
        return indices

    def _value(self, module: str, key: str, patterns: str) -> Any:
        matching = (v for end, v in (self.raw.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({end})", module))
        return next(matching, self.raw[key])

    def _check(self) -> None:
        raw = self.raw
        if str(kind := raw.get("peft_type") or "LORA").upper() != "LORA":
            raise AdapterError(f"is of the type {kind}, and only LoRA is served. Merge it into its base")
        others = (key for key in raw.keys() - _UNDERSTOOD if not key.startswith("unsloth_"))  # its notes to itself
        if unknown := sorted(key for key in others if raw[key]):
            raise AdapterError(f"sets {', '.join(unknown)} in {CONFIG_FILE}, which is not served. Merge it with PEFT")
        if (init := raw.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
            raise AdapterError(
                f"has init_lora_weights={init!r}, which changed the base's weights before training. "
                "Convert it with PEFT's path_initial_model_for_weight_conversion"
            )
        for key, patterns in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
            table = raw.get(patterns) or {}
            values: list[Any] = [raw.get(key), *table.values()] if isinstance(table, Mapping) else [None]
            if not all(type(value) in (int, float) and 0 < value < math.inf for value in values):
                raise AdapterError(f"needs positive numbers as {key} and in {patterns} in {CONFIG_FILE}")
            for pattern in table:
                try:
                    re.compile(f"({pattern})")
                except re.error:
                    raise AdapterError(f"has {pattern!r} in {patterns}, which is no regular expression") from None


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter whose weights may not have been downloaded yet."""

    source: str
    folder: Path
    config: AdapterConfig
    download: Callable[[Sequence[str]], object] | None

    def fetch(self) -> Path:
        if self.download:
            self.download(WEIGHT_FILES + SIDE_FILES)
        return self.folder
