"""Finds whether a checkpoint generates, embeds or reranks. Its config.json is a chat model's in all three cases."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vl_engine.checkpoints.processor_files import read_json, stored_templates
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.models.config import ModelConfig
from vl_engine.models.pooling import PoolingConfig, PoolingTask

_QWEN_LABELS = {"no": 2152, "yes": 9693}  # for a plan, whose folder may have no vocabulary
_CONVERSIONS: dict[str, PoolingTask] = {"embed": "embed", "classify": "score"}


def find_pooling(
    settings: EngineSettings, config: ModelConfig, raw: Mapping[str, Any], folder: Path, tokenizer_folder: Path
) -> PoolingConfig | None:
    """None for a model that generates. `raw` is config.json with its overrides."""
    raw = {**raw, **(raw.get("text_config") or {})} | {"architectures": raw.get("architectures")}
    asked = _CONVERSIONS.get(settings.convert) or _CONVERSIONS.get(settings.pooler_config.get("task", ""))
    if settings.runner == "generate":
        if asked:
            raise StartupError("--runner generate contradicts --convert. Leave one of them out.")
        return None
    is_classifier = "ForSequenceClassification" in str(raw["architectures"])
    task = asked or ("score" if is_classifier else _task_by_files(settings.model, config, folder))
    if task is None and settings.runner == "pooling":
        task = "score" if "rerank" in Path(settings.model).name.lower() else "embed"
    if task is None:
        return None
    if not config.family.startswith("qwen3_vl"):
        raise StartupError(
            f"Embeddings and reranking are served for Qwen3-VL models only, and this is a {config.family} model. "
            "If it generates text, add --runner generate."
        )
    if task == "embed":
        _check_last_token_pooling(folder)
        return PoolingConfig(task)
    if is_classifier and not raw.get("classifier_from_token"):
        return PoolingConfig(task)
    return PoolingConfig(task, _label_ids(raw.get("classifier_from_token"), config, folder, tokenizer_folder))


def _task_by_files(model: str, config: ModelConfig, folder: Path) -> PoolingTask | None:
    """By sentence-transformers' list of modules, the published name, the chat template, or the lack of a head."""
    modules = " ".join(_modules(folder))
    if re.search("LogitScore|ScoreHead", modules) or re.search(r"qwen3.?vl.?reranker", model, re.IGNORECASE):
        return "score"
    if "Pooling" in modules or re.search(r"qwen3.?vl.?embedding", model, re.IGNORECASE):
        return "embed"
    tensors = read_json(folder / "model.safetensors.index.json").get("weight_map")
    is_headless = tensors and not config.tied_embeddings and not any("lm_head" in name for name in tensors)
    has_template = any("Represent the user" in template for template in stored_templates(folder))
    return "embed" if config.family.startswith("qwen3_vl") and (is_headless or has_template) else None


def _modules(folder: Path) -> dict[str, dict[str, Any]]:
    """The config of each of sentence-transformers' modules, by its class."""
    listed: Any = read_json(folder / "modules.json")
    paths = {str(each.get("type")): str(each.get("path")) for each in listed if isinstance(each, dict)}
    return {kind: read_json(folder / Path(path).name / "config.json") if path else {} for kind, path in paths.items()}


def _check_last_token_pooling(folder: Path) -> None:
    for kind, module in _modules(folder).items():
        modes = {key.removeprefix("pooling_mode_") for key in module if key.startswith("pooling_mode_") and module[key]}
        modes |= {str(module["pooling_mode"])} if "pooling_mode" in module else set()
        if modes - {"lasttoken"} or not kind.endswith(("Transformer", "Pooling", "Normalize")):
            found = f"pools by {', '.join(sorted(modes))}" if modes else f"has the module {kind}"
            raise StartupError(f"By its modules.json this model {found}; vl-serve reads the last token's state only.")


def _label_ids(labels: Any, config: ModelConfig, folder: Path, tokenizer_folder: Path) -> tuple[int, int]:
    saved = next((module for module in _modules(folder).values() if "true_token_id" in module), {})
    if not labels and "false_token_id" in saved:
        ids = [saved["false_token_id"], saved["true_token_id"]]
    else:
        vocabulary = read_json(tokenizer_folder / "vocab.json")
        vocabulary = vocabulary or read_json(tokenizer_folder / "tokenizer.json").get("model", {}).get("vocab")
        ids = [(vocabulary or _QWEN_LABELS).get(str(label)) for label in labels or _QWEN_LABELS]
    if len(ids) != 2 or not all(isinstance(each, int) and 0 <= each < config.vocab_size for each in ids):
        raise StartupError('A reranker needs two tokens of its vocabulary as classifier_from_token, as ["no", "yes"].')
    return ids[0], ids[1]
