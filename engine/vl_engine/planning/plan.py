"""Compares the ways to spread a model over a node's GPUs, from its config alone."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.lora.store import with_adapter_defaults
from vl_engine.models.config import ModelConfig
from vl_engine.planning.context import with_fitting_context
from vl_engine.planning.floors import decode_seconds, first_token_seconds, step_growth
from vl_engine.planning.gpus import Gpu, find_gpu
from vl_engine.planning.limits import GIB, DeviceMemory, check_split, valid_sizes
from vl_engine.planning.memory import MemoryPlan, plan_memory
from vl_engine.planning.refusals import as_flags, fitting_changes
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.protocol.request import Grid

_CARD_SIZES = (8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 180)  # GB, as cards are sold
_NODE_GPUS = 8
_BATCH = 32  # for the floor of a step in which many tokens read more weights than one does
_ROOMY_IMAGES = 32  # a cache that holds fewer 1080p images than this keeps batches too small to fill the GPUs


@dataclass(frozen=True)
class SplitOption:
    tensor_parallel: int
    replicas: int
    memory: MemoryPlan
    max_seqs: int
    image: Grid  # 1920x1080, as the model gets it

    @property
    def images(self) -> int:
        """That the KV cache holds."""
        return self.kv_tokens // self.image.tokens

    @property
    def kv_tokens(self) -> int:
        return self.memory.pages * PAGE_SIZE


@dataclass(frozen=True)
class Plan:
    """As a string, it is what `vl-serve plan` prints."""

    settings: EngineSettings
    config: ModelConfig
    gpu: str
    card: Gpu
    gpus: int
    replicas: int  # that were asked for
    options: list[SplitOption]
    remedies: list[str]  # if no option fits

    @property
    def given(self) -> SplitOption | None:
        """The split that the settings ask for, if they ask for more than one GPU."""
        size = self.settings.tensor_parallel_size
        return next(each for each in self.options if each.tensor_parallel == size) if size * self.replicas > 1 else None

    @property
    def fits(self) -> bool:
        return self.given.memory.fits if self.given else recommend(self.options) is not None

    def as_json(self) -> dict[str, Any]:
        """Sizes are in bytes and for one rank, and times in seconds."""
        best = recommend(self.options)
        return {
            "model": self.settings.model,
            "gpu": self.gpu,
            "gpus": self.gpus,
            "gpu_memory_bytes": self.card.memory,
            "fits": self.fits,
            "recommended": best and self._option_json(best),
            "options": [self._option_json(option) for option in self.options],
            "remedies": [" ".join(remedy.split()) for remedy in self.remedies],
        }

    def _option_json(self, option: SplitOption) -> dict[str, Any]:
        config, card, size, memory = self.config, self.card, option.tensor_parallel, option.memory
        return {
            "tensor_parallel_size": size,
            "data_parallel_size": option.replicas,
            "max_model_len": memory.context,
            "fits": memory.fits,
            "weights_bytes": memory.weights,
            "working_bytes": memory.working,
            "overhead_bytes": memory.overhead,
            "kv_cache_bytes": memory.cache,
            "kv_cache_tokens": option.kv_tokens,
            "state_slots": memory.state_slots,
            "max_num_seqs": option.max_seqs,
            "images_1080p": option.images,
            "token_floor_s": decode_seconds(config, card, size) if card.bandwidth else None,
            "batch_32_floor_s": decode_seconds(config, card, size, _BATCH) if card.bandwidth else None,
            "first_token_floor_s": first_token_seconds(config, card, size, option.image) if card.bandwidth else None,
        }

    def __str__(self) -> str:
        settings, card, options = self.settings, self.card, self.options
        length = settings.max_model_len or self.config.max_positions
        usable = "" if card.bandwidth else f" ({card.memory / GIB:.1f} GiB usable)"
        shortened = any(option.memory.context < length for option in options)
        context = f"context up to {length:,} tokens" if shortened else f"context {length:,} tokens"
        lines = [f"{settings.model} on {self.gpus} x {self.gpu}{usable}, {context}{_precision(self.config)}", ""]
        if settings.serves_adapters:
            lines.insert(1, f"Memory is set aside for {settings.max_loras} adapters of rank {settings.max_lora_rank}.")
        lines += [*_table(options, self.config, card, shortened), ""]
        if shortened:
            lines.append("Without --max-model-len, start-up takes the longest context that fits.")
        if self.config.recurrent_layers:
            lines.append("A state serves one running sequence, up to the batch, or keeps a prefix for reuse.")
        if card.bandwidth:
            lines.append("KV figures are for one replica. Floors are computed from the card's data sheet, leave out")
            lines.append("communication, and are not measurements: real times are longer.\n")
        else:
            lines.append("KV figures are for one replica. The speed of a card given by its memory is unknown.\n")
        if self.given:
            outcome = "fits" if self.fits else "does not fit"
            lines.append(f"As given, {_split_flags(settings.tensor_parallel_size, self.replicas)} {outcome}.")
        if best := recommend(options):
            flags = _split_flags(best.tensor_parallel, best.replicas)
            is_set = settings.max_model_len or best.memory.context < length
            lines.append(f"Recommended: {flags}" + (f" --max-model-len {best.memory.context}" if is_set else ""))
        else:
            lines.append(f"No split fits. {'What would:' if self.remedies else 'Use a smaller model.'}")
            lines += [f"  {remedy}" for remedy in self.remedies]
        return "\n".join(lines)


def make_plan(settings: EngineSettings, gpu: str, gpus: int = 1, replicas: int = 1) -> Plan:
    """Every setting counts as it would at start-up. Each tensor-parallel size is tried, beside the one that is set."""
    card = find_gpu(gpu)
    if gpus < 1:
        raise StartupError("--gpus must be at least 1.")
    settings = with_adapter_defaults(settings)
    checkpoint = Checkpoint.from_settings(settings)
    check_split(checkpoint.config, settings)
    needed = settings.tensor_parallel_size * replicas
    if 1 < gpus < needed:
        raise StartupError(f"{_split_flags(settings.tensor_parallel_size, replicas)} needs {needed} GPUs, not {gpus}.")
    gpus = max(gpus, needed)
    options = _options(checkpoint, settings, card, gpus)
    remedies = () if recommend(options) else _remedies(checkpoint, settings, card, gpus, options[-1].tensor_parallel)
    return Plan(settings, checkpoint.config, gpu, card, gpus, replicas, options, list(remedies))


def report(model: str, gpu: str, gpus: int, max_model_len: int | str | None = None, **others: Any) -> str:
    """The plan as text, for settings that are given by name."""
    settings = EngineSettings.from_mapping({"model": model, "max_model_len": max_model_len, **others})
    return str(make_plan(settings, gpu, gpus))


def _options(checkpoint: Checkpoint, settings: EngineSettings, card: Gpu, gpus: int) -> list[SplitOption]:
    sizes = valid_sizes(checkpoint.config, settings.mm_encoder_tp_mode == "weights")
    memory, image = _memory(card), full_hd(checkpoint)

    def option(size: int) -> SplitOption:
        split = with_fitting_context(checkpoint, settings.replace(tensor_parallel_size=size), memory)
        return SplitOption(size, gpus // size, plan_memory(checkpoint, split, memory), split.max_num_seqs, image)

    return [option(size) for size in sizes if size <= gpus]


def full_hd(checkpoint: Checkpoint) -> Grid:
    """Of a 1920x1080 image that no limit on pixels shrinks."""
    resize = checkpoint.family.resize_rule()((1920, 1080), checkpoint.pixels.min_pixels, sys.maxsize)
    return checkpoint.config.vision.grid(resize.frames, resize.size)


def _remedies(checkpoint: Checkpoint, settings: EngineSettings, card: Gpu, gpus: int, ranks: int) -> Iterator[str]:
    """Other flags on these GPUs, more of them, and larger ones. `ranks` is the widest split of these."""
    split: dict[str, Any] = {"tensor_parallel_size": ranks} if ranks > 1 else {}
    widest = settings.replace(tensor_parallel_size=ranks)
    found = fitting_changes(checkpoint, widest, _memory(card), ranks)
    if not found and not checkpoint.config.quantization:  # 8-bit weights may fit together with other changes
        found = fitting_changes(checkpoint, widest.replace(quantization="fp8"), _memory(card), ranks)
        found = [{"quantization": "fp8", **changes} for changes in found]
    for changes in found:
        yield f"Other settings:  {as_flags(split | changes)}"
    wider = _options(checkpoint, settings, card, sys.maxsize)
    if size := next((option.tensor_parallel for option in wider if option.memory.fits), None):
        yield f"More GPUs:       --gpus {size} --tensor-parallel-size {size}"
    for title, count in (("A larger card:", gpus), ("Other hardware:", _NODE_GPUS)):
        for name in (f"{gigabytes}GB" for gigabytes in _CARD_SIZES):
            best = recommend(_options(checkpoint, settings, find_gpu(name), count))
            if best and find_gpu(name).memory > card.memory:
                ranks = best.tensor_parallel
                more = {"gpus": ranks} if ranks > gpus else {}
                split = {"tensor_parallel_size": ranks} if ranks > 1 else {}
                yield f"{title:<17}{as_flags({'gpu': name, **more, **split})}"
                return


def _memory(card: Gpu) -> DeviceMemory:
    return DeviceMemory(on_gpu=True, total=card.memory, free=card.memory)


def _split_flags(ranks: int, replicas: int) -> str:
    return f"--tensor-parallel-size {ranks} --data-parallel-size {replicas}"


def recommend(options: list[SplitOption]) -> SplitOption | None:
    """The fewest ranks with a roomy cache: replicas need no communication, so more of them serve more."""
    fitting = [option for option in options if option.memory.fits]
    roomy = [option for option in fitting if option.images >= _ROOMY_IMAGES]
    return roomy[0] if roomy else fitting[-1] if fitting else None


def _precision(config: ModelConfig) -> str:
    formats = dict.fromkeys(str(scheme.format) for scheme in config.quantization.schemes) if config.quantization else {}
    weights = f", weights in {' and '.join(formats)}" if formats else ""
    return f"{weights}, KV cache in int8" if config.int8_kv_cache else weights


def _table(options: list[SplitOption], config: ModelConfig, card: Gpu, with_context: bool) -> list[str]:
    batches = (1, _BATCH) if card.bandwidth and step_growth(config, card, 1)[0] else (1,)
    names = ("Token floor", *(f"At batch {batch}" for batch in batches[1:]), "1080p first token")
    floors = names if card.bandwidth else ()
    context, states = ("Context",) if with_context else (), ("States", "Batch") if config.recurrent_layers else ()
    rows = [("Ranks", "Replicas", "Weights/rank", *context, "KV tokens", "1080p images", *states, *floors, "")]
    for option in options:
        size = option.tensor_parallel
        note = "" if option.memory.fits else "context does not fit" if option.kv_tokens else "does not fit"
        if card.bandwidth:
            floors = (
                *(f"{decode_seconds(config, card, size, batch) * 1000:.1f} ms" for batch in batches),
                f"{first_token_seconds(config, card, size, option.image) * 1000:.0f} ms",
            )
        if context:
            context = (f"{option.memory.context:,}" if option.memory.fits else "-",)
        if states:
            states = (f"{option.memory.state_slots:,}", f"{option.max_seqs:,}") if option.memory.fits else ("-", "-")
        rows.append(
            (
                str(size),
                str(option.replicas),
                f"{option.memory.weights / GIB:.1f} GiB",
                *context,
                f"{option.kv_tokens:,}",
                f"{option.images:,}",
                *states,
                *floors,
                note,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row[:-1], widths)) + f"  {row[-1]}".rstrip() for row in rows]
