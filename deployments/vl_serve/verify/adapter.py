"""Applies an adapter to transformers' model with PEFT, and sees to it that PEFT leaves no tensor out."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, inject_adapter_in_model, set_peft_model_state_dict

from vl_engine.checkpoints.peft_format.weights import read_files
from vl_engine.errors import StartupError
from vl_engine.models.family import ModelFamily


def apply_with_peft(model: Any, folder: Path, family: ModelFamily) -> None:
    """In place. Of names from before transformers 4.52, PEFT itself would apply none, with only a warning."""

    def current_name(name: str) -> str:
        return family.transformers_name(name.removeprefix("base_model.model.").replace(".default.", "."))

    config: Any = PeftConfig.from_pretrained(str(folder))
    tensors = {current_name(name): tensor for name, tensor in read_files(folder).items()}
    config.target_modules = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for patterns in config.rank_pattern, config.alpha_pattern:
        renamed = {current_name(pattern): value for pattern, value in patterns.items()}
        patterns.clear()
        patterns.update(renamed)
    inject_adapter_in_model(config, model)
    loaded: Any = set_peft_model_state_dict(model, tensors)
    if unused := loaded.unexpected_keys:
        raise StartupError(f"PEFT has no place for the adapter's tensor {unused[0]}.")
    model.eval()
