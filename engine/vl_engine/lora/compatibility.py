"""Refuses an adapter that would not answer here as it was trained to, though its tensors fit."""

import dataclasses
import json
import re
from pathlib import Path

from vl_engine.checkpoints.checkpoint import RECIPE_FILE, Checkpoint
from vl_engine.checkpoints.peft_format.config import AdapterConfig, AdapterError
from vl_engine.checkpoints.processor_files import added_tokens, given_template, processor_configs, stored_templates
from vl_engine.config.settings import EngineSettings

PROCESSOR_FILES = (
    "chat_template.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)
_ALONE = "Give its folder as the model"


def check_base(config: AdapterConfig, checkpoint: Checkpoint, settings: EngineSettings) -> None:
    """AWQ and SmoothQuant rescale the inputs of layers, and the factors cannot be recovered from the checkpoint."""
    method = (checkpoint.raw_config.get("quantization_config") or {}).get("quant_method")
    recipe = checkpoint.folder / RECIPE_FILE
    steps = recipe.read_text(errors="replace") if recipe.is_file() else ""
    rescaling = re.search("awq|smoothquant", f"{method} {steps}", re.IGNORECASE)
    is_this_base = Path(config.base).resolve() == Path(settings.model).resolve()  # equal hub ids resolve alike too
    if rescaling and not is_this_base and rescaling[0].lower() not in Path(config.base).name.lower():
        raise AdapterError(
            f"was trained on {config.base or 'an unnamed base'}, and this base's layers were rescaled by "
            f"{rescaling[0].upper()}, which would change its answers. Serve it on a GPTQ, FP8 or unquantised base. "
            "If it was trained on this very checkpoint, name that in its base_model_name_or_path"
        )


def check_processor(folder: Path, checkpoint: Checkpoint, settings: EngineSettings) -> None:
    """Trainers save their processor beside an adapter. It must be the base's, or the one that the server is set to."""
    served = [given_template(settings.chat_template)] if settings.chat_template else []
    known = {
        template.strip() for template in (*served, checkpoint.chat_template or "", *stored_templates(checkpoint.folder))
    }
    if (own := stored_templates(folder)) and own[0].strip() not in known:
        raise AdapterError(
            f"has a chat template of its own, and all adapters share the server's. {_ALONE}, set chat_template to "
            "its template, or delete the template from its folder"
        )
    if tokens := sorted(added_tokens(folder).keys() - added_tokens(checkpoint.tokenizer_folder).keys()):
        raise AdapterError(f"adds the token {tokens[0]} to the tokenizer, which all adapters share. {_ALONE}")
    image, video = processor_configs(folder)
    if image:
        _check_pixels(checkpoint, settings, image, video or processor_configs(checkpoint.folder)[1])


def _check_pixels(checkpoint: Checkpoint, settings: EngineSettings, image: dict, video: dict) -> None:
    own, base = checkpoint.family.parse_pixel_config(image, video or image), checkpoint.pixels
    given = checkpoint.processor_options(settings)
    names = ("min_pixels", "max_pixels", "do_image_splitting")
    wanted = {name: getattr(own, name) for name in names}
    if differing := {
        name: value for name, value in wanted.items() if value not in (getattr(base, name), given.get(name))
    }:
        raise AdapterError(
            f"was trained with pixel limits of its own, and all adapters share the server's. {_ALONE}, set "
            f"mm_processor_kwargs to {json.dumps(differing)}, or delete the processor's config from its folder"
        )
    if (own.mean, own.std) != (base.mean, base.std):
        raise AdapterError(f"normalises pixels in a way of its own. {_ALONE}")
    if (
        video
        and own.clip
        and base.clip
        and dataclasses.replace(own.clip, resize_rule=base.clip.resize_rule) != base.clip
    ):
        raise AdapterError(f"was trained with video limits of its own. {_ALONE}, or delete that config from its folder")
