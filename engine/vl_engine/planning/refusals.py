"""Refuses settings that do not fit in memory, and finds settings that would. Each suggestion is checked by the plan."""

import bisect
import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.planning.limits import GIB, DeviceMemory, decide_limits, valid_sizes
from vl_engine.planning.memory import plan_memory, rank_of
from vl_engine.protocol.prefix import PAGE_SIZE, pages_for

Changes = dict[str, Any]  # to the settings

_SMALLEST_IMAGE_TOKENS = 1280  # about a megapixel: a lower max_pixels is not worth suggesting
_HIGHEST_SHARE = 97  # percent
_LEAN = {"max_num_seqs": 16, "max_num_batched_tokens": 1024, "max_num_batched_patches": 4096}


def size_cache(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory) -> int:
    """The pages of the KV cache. Refuses weights, or one full-length request, that do not fit."""
    plan = plan_memory(checkpoint, settings, memory)
    if plan.fits and (settings.kv_cache_memory_bytes or 0) > plan.kv:
        raise StartupError(f"--kv-cache-memory-bytes can be at most {plan.kv}, which is what the model leaves free.")
    if plan.fits:
        return plan.pages
    raise StartupError(
        f"One request of {plan.context} tokens needs {plan.request_bytes / GIB:.2f} GiB of KV cache, and there is "
        f"{max(plan.kv, 0) / GIB:.2f} GiB: each rank has {memory.free / GIB:.1f} GiB of "
        f"{'GPU' if memory.on_gpu else 'main'} memory free, and its weights take {plan.weights / GIB:.1f} GiB. "
        + _advice(fitting_changes(checkpoint, settings, memory))
    )


def out_of_memory(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory, stage: str) -> StartupError:
    """For a plan that fitted on paper and not on the device. The suggestions leave its working memory twice over."""
    plan = plan_memory(checkpoint, settings, memory)
    tighter = dataclasses.replace(memory, free=min(memory.free, plan.weights + plan.overhead + plan.kv))
    remedies = []
    for changes in (
        [{}] if plan_memory(checkpoint, settings, tighter).fits else fitting_changes(checkpoint, settings, tighter)
    ):
        # Without a size of its own, the cache would take what the other changes free.
        remedies.append(
            changes | {"kv_cache_memory_bytes": plan_memory(checkpoint, settings.replace(**changes), tighter).kv}
        )
    return StartupError(
        f"Memory ran out while {stage}, although the plan fitted ({plan}). Another process may be using the device. "
        + _advice(remedies)
    )


def fitting_changes(
    checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory, most_ranks: int | None = None
) -> list[Changes]:
    """The single changes that make the model fit or, if there is none, one set of changes that does.

    Quantising comes last, since it alone changes the answers.
    """
    search = _Search(checkpoint, settings, memory, most_ranks)
    singles = [changes for changes in search.single_changes() if changes and search.fits(changes)]
    lossy: list[Changes] = [{"kv_cache_dtype": "int8"}] if settings.kv_cache_dtype == "auto" else []
    if settings.quantization == "auto" and not checkpoint.config.quantization:
        lossy.append({"quantization": "fp8"})
    exact = singles or [changes for changes in [search.combined_changes()] if changes]
    return exact + [changes for changes in lossy if memory.on_gpu and search.fits(changes)]


def as_flags(changes: Changes) -> str:
    values = {name: json.dumps(value) if isinstance(value, dict) else str(value) for name, value in changes.items()}
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in values.items())


def _advice(remedies: Sequence[Changes]) -> str:
    return f"Use {' or '.join(map(as_flags, remedies)) or 'a smaller model, or a machine with more memory'}."


class _Search:
    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory, most_ranks: int | None
    ) -> None:
        self._checkpoint, self._settings, self._memory = checkpoint, settings, memory
        self._limits = decide_limits(checkpoint, settings, memory)
        self._token_pixels = checkpoint.config.vision.token_side**2
        least_pixels = checkpoint.processor_options(settings).get("min_pixels", 0)
        least_tokens = max(_SMALLEST_IMAGE_TOKENS, -(-least_pixels // self._token_pixels))
        self._image_tokens = range(least_tokens, self._limits.image_patches // checkpoint.config.vision.token_patches)
        sizes = valid_sizes(checkpoint.config, rank_of(settings).shard_vision) if memory.on_gpu else []
        sizes = [size for size in sizes if size <= (most_ranks or size)]
        self._more_ranks = [{"tensor_parallel_size": size} for size in sizes if size > settings.tensor_parallel_size]

    def fits(self, changes: Changes) -> bool:
        settings = self._settings.replace(**changes)
        plan = plan_memory(self._checkpoint, settings, self._memory)
        return plan.fits and (settings.kv_cache_memory_bytes or 0) <= plan.kv

    def single_changes(self) -> Iterator[Changes | None]:
        yield self._longest_context({})
        if self._settings.kv_cache_memory_bytes:
            yield self._one_request({})
        elif self._memory.on_gpu:
            yield self._largest(self._image_tokens, self._max_pixels)
            name = "cache_max_entry_count" if self._settings.cache_max_entry_count else "gpu_memory_utilization"
            yield self._first_fitting([{name: percent / 100} for percent in range(1, _HIGHEST_SHARE + 1)])
            yield next(filter(self.fits, self._more_ranks), None)
        if self._limits.dtype == "float32":
            yield {"dtype": "bfloat16"}

    def combined_changes(self) -> Changes | None:
        """On as few ranks as will do: small batches and images, and the longest context that then fits."""
        lean: Changes = {"dtype": "bfloat16"} if self._limits.dtype == "float32" else {}
        if self._memory.on_gpu:
            present = self._limits.max_seqs, self._limits.step_tokens, self._limits.step_patches
            lean |= {name: low for (name, low), now in zip(_LEAN.items(), present, strict=True) if low < now}
            lean |= self._max_pixels(self._image_tokens[0]) if self._image_tokens else {}
        for ranks in [{}, *self._more_ranks]:
            for changes in (ranks, ranks | lean):
                if found := changes if self.fits(changes) else self._longest_context(changes, resize_cache=True):
                    return found
        return None

    def _longest_context(self, changes: Changes, resize_cache: bool = False) -> Changes | None:
        def with_pages(pages: int) -> Changes:
            shorter = changes | {"max_model_len": pages * PAGE_SIZE}
            return self._one_request(shorter) if resize_cache and self._settings.kv_cache_memory_bytes else shorter

        return self._largest(range(1, pages_for(self._limits.max_model_len)), with_pages)

    def _one_request(self, changes: Changes) -> Changes:
        plan = plan_memory(self._checkpoint, self._settings.replace(**changes), self._memory)
        return changes | {"kv_cache_memory_bytes": plan.request_bytes}

    def _max_pixels(self, tokens: int) -> Changes:
        return {"mm_processor_kwargs": self._settings.mm_processor_kwargs | {"max_pixels": tokens * self._token_pixels}}

    def _largest(self, values: range, changes_for: Callable[[int], Changes]) -> Changes | None:
        """A bisection: a smaller value never needs more memory."""
        count = bisect.bisect_left(values, True, key=lambda value: not self.fits(changes_for(value)))
        return changes_for(values[count - 1]) if count else None

    def _first_fitting(self, options: Sequence[Changes]) -> Changes | None:
        """A bisection: each option gives more memory than the one before."""
        index = bisect.bisect_left(options, True, key=self.fits)
        return options[index] if index < len(options) else None
