"""A checkpoint's files, in a folder, on the hub or in S3."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vl_engine.checkpoints.overrides import with_overrides
from vl_engine.checkpoints.peft_format.config import CONFIG_FILE, AdapterConfig, AdapterError, AdapterFiles
from vl_engine.checkpoints.pooling_task import find_pooling
from vl_engine.checkpoints.processor_files import added_tokens, processor_configs, read_json, stored_templates
from vl_engine.checkpoints.remote.hub import HubFiles
from vl_engine.checkpoints.remote.s3 import S3Files
from vl_engine.checkpoints.safetensors_header import tensor_names
from vl_engine.config.input_settings import InputSettings
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.layers.quantization.schemes import SCALE_SUFFIXES
from vl_engine.models.config import MTP_PREFIX, ModelConfig, PixelConfig, as_served
from vl_engine.models.pooling import MAX_IMAGE_PIXELS
from vl_engine.models.registry import family_of, parse_config
from vl_engine.sampling_params import NEUTRAL

DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "checkpoint"
EMBEDDED = {"demo": DEMO_FOLDER, "demo/spanish": DEMO_FOLDER.with_name("spanish")}  # the model and its adapter
RECIPE_FILE = "recipe.yaml"  # in which llm-compressor lists what it did
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", RECIPE_FILE)
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json")
_RETRY_S = 60.0


def is_remote(model: str) -> bool:
    """Whether `model` names a checkpoint on the hub or in S3, and not a path."""
    return not (model in EMBEDDED or model.startswith((".", "/", "~")) or Path(model).exists())


def local_folder(source: str) -> Path:
    """Where a model or an adapter is that is not remote."""
    return EMBEDDED.get(source) or Path(source).expanduser()


class Checkpoint:
    """Opening one downloads its small files only; `weight_files` downloads the rest.

    An adapter's folder opens as its base, with the `adapter` to merge in, and any part of a processor that it saved.
    """

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        download_dir: str | None = None,
        retry_s: float | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.overrides = overrides or {}
        self._generation_overrides: Mapping[str, Any] = {}
        self._remote: HubFiles | S3Files | None = None
        self.revision = revision  # opens these very files again, whatever has been published since
        if is_remote(model):
            source = S3Files if model.lower().startswith("s3://") else HubFiles
            self._remote = source(model, revision, download_dir, retry_s or _RETRY_S)
            self.folder = self._remote.fetch(_SMALL_FILES)
            self.revision = self.folder.name
        else:
            self.folder = local_folder(model)
            if not self.folder.is_dir():
                raise StartupError(f"{model} is not a folder.")
        self.tokenizer_folder = self.image_processor_folder = self._template_folder = self.folder
        self.adapter: AdapterFiles | None = None
        if (self.folder / CONFIG_FILE).is_file() and not self._has_own_weights():
            self._open_base(model, download_dir, retry_s)
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json.")
        self.raw_config = with_overrides(self.read_json("config.json"), self.overrides)
        self.config: ModelConfig = parse_config(self.raw_config)
        self.family = family_of(self.config)
        if self.config.quantization:
            quantization = dataclasses.replace(self.config.quantization, modules=self._quantized_modules())
            self.config = dataclasses.replace(self.config, quantization=quantization)
        if self.config.mtp and (names := self._tensor_names()):
            self.config = dataclasses.replace(self.config, mtp=any(name.startswith(MTP_PREFIX) for name in names))

    @classmethod
    def from_settings(cls, settings: EngineSettings) -> Self:
        checkpoint = cls(
            settings.model,
            settings.revision,
            download_dir=settings.download_dir,
            retry_s=settings.download_retry_s,
            overrides=settings.hf_overrides,
        )
        checkpoint.config = as_served(checkpoint.config, settings)
        folders = checkpoint.folder, checkpoint.tokenizer_folder
        name = checkpoint.adapter.config.base if checkpoint.adapter else settings.model
        if pooling := find_pooling(settings.but(model=name), checkpoint.config, checkpoint.raw_config, *folders):
            checkpoint.config = dataclasses.replace(checkpoint.config, pooling=pooling, mtp=False)
            checkpoint.family = family_of(checkpoint.config)
        checkpoint._generation_overrides = settings.override_generation_config
        if max(settings.override_generation_config.get("eos_token_id") or [0]) >= checkpoint.config.vocab_size:
            raise StartupError(
                f"Each eos_token_id must be below {checkpoint.config.vocab_size}, the vocabulary's size."
            )
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json((self.tokenizer_folder if name == "tokenizer_config.json" else self.folder) / name)

    def weight_files(self, holding: Collection[str] | None = None) -> list[Path]:
        """All of them, or those that hold these tensors, by the layers' names for them."""
        for whole in _WEIGHT_FILES:
            index = self.read_json(f"{whole}.index.json")
            files = (index.get("weight_map") or {}).items()
            wanted = {file for name, file in files if holding is None or self.family.tensor_name(name) in holding}
            names = sorted(wanted) if index else [whole]
            if not (missing := self._missing(names)):
                return [self.folder / name for name in names]
            if index:
                if not self._missing([whole]):  # saving a model whole over a sharded one leaves the old index behind
                    return [self.folder / whole]
                raise StartupError(f"The checkpoint lacks {', '.join(missing)}.")
        raise StartupError(f"The checkpoint lacks {' or '.join(_WEIGHT_FILES)}.")

    def _has_own_weights(self) -> bool:
        """Some trainers save the base's config.json beside an adapter."""
        return any(self.read_json(f"{name}.index.json") or not self._missing([name]) for name in _WEIGHT_FILES)

    def _open_base(self, model: str, download_dir: str | None, retry_s: float | None) -> None:
        advice = (
            f"Set base_model_name_or_path in its {CONFIG_FILE} to the unquantised base, "
            f"or serve the base with --lora-modules NAME={model}"
        )
        try:
            config = AdapterConfig.read(self.folder)
            if not config.base or Path(config.base).resolve() == self.folder.resolve():
                raise AdapterError(f"names no base_model_name_or_path. {advice}")
            try:
                base = Checkpoint(config.base, config.raw.get("revision"), download_dir=download_dir, retry_s=retry_s)
            except StartupError as error:
                raise AdapterError(f"needs the base {config.base}. {error} {advice}") from None
            if base.adapter or base.config.quantization:
                kind = "an adapter itself" if base.adapter else "quantised"
                raise AdapterError(f"cannot be merged into {config.base}, which is {kind}. {advice}")
        except AdapterError as error:
            raise error.naming(model) from None
        self.adapter = AdapterFiles(model, self.folder, config, self._remote.fetch if self._remote else None)
        has_vocabulary = any((self.folder / name).is_file() for name in _VOCABULARY_FILES)
        if not (has_vocabulary and (self.folder / "tokenizer_config.json").is_file()):
            self.tokenizer_folder = base.folder
        if not processor_configs(self.folder)[0]:
            self.image_processor_folder = base.folder
        # A saved copy of the base's tokenizer brings that tokenizer's template, which may know no images.
        if set(stored_templates(self.folder)[:1]) <= set(stored_templates(base.folder)):
            self._template_folder = base.folder
        self.folder, self._remote = base.folder, base._remote

    def _missing(self, names: list[str]) -> list[str]:
        """After downloading those that can be."""
        if self._remote:
            self._remote.fetch(names)
        return [name for name in names if not (self.folder / name).is_file()]

    def _tensor_names(self) -> list[str]:
        """Empty unless an index, or a weight file that is here already, names them."""
        index = self.read_json(f"{_WEIGHT_FILES[0]}.index.json").get("weight_map")
        return list(index or tensor_names(self.folder / _WEIGHT_FILES[0]))

    def _quantized_modules(self) -> frozenset[str] | None:
        names = filter(None, map(self.family.tensor_name, self._tensor_names()))
        return frozenset(name.rpartition(".")[0] for name in names if name.endswith(SCALE_SUFFIXES)) or None

    @cached_property
    def pixels(self) -> PixelConfig:
        """As in transformers, the image processor's config stands in for a video processor's that is missing."""
        image, video = processor_configs(self.image_processor_folder)
        return self.family.parse_pixel_config(image, video or processor_configs(self.folder)[1] or image)

    @cached_property
    def chat_template(self) -> str | None:
        return next(iter(stored_templates(self._template_folder)), None)

    def max_pixels(self, settings: InputSettings) -> int:
        """The most that a request may ask for."""
        default = MAX_IMAGE_PIXELS if self.config.pooling else self.pixels.max_pixels
        return self.processor_options(settings).get("max_pixels", default)

    def processor_options(self, settings: InputSettings) -> dict[str, Any]:
        """The setting mm_processor_kwargs, as the family reads it."""
        try:
            return self.family.processor_options(settings.mm_processor_kwargs)
        except RequestError as error:
            raise StartupError(str(error)) from None

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Those that the generation config lists, and the tokens that end a turn, which fine-tunes often leave out."""
        generation, config = self.read_json("generation_config.json"), self.raw_config
        sources = (self._generation_overrides, generation, config.get("text_config") or {}, config)
        listed: Any = next((ids for source in sources if (ids := source.get("eos_token_id")) is not None), [])
        eos = self.read_json("tokenizer_config.json").get("eos_token")
        names = {*self.family.end_of_turn, eos["content"] if isinstance(eos, dict) else eos}
        turn_ends = [token_id for name, token_id in added_tokens(self.tokenizer_folder).items() if name in names]
        ids = frozenset([*(listed if isinstance(listed, list | tuple) else [listed]), *turn_ends])
        return frozenset(token_id for token_id in ids if token_id < self.config.vocab_size)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        raw = self.read_json("generation_config.json")
        defaults = {name: raw[name] for name in NEUTRAL if raw.get(name) is not None}
        if raw.get("do_sample") is False:
            defaults["temperature"] = 0.0
        return defaults
