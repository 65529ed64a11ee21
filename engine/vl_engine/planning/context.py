"""Chooses the context when the settings leave it open: the model's own, or the longest that fits.

A model with recurrent states also gets the largest batch that its state slots allow.
"""

import bisect

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.planning.limits import DeviceMemory, decide_limits
from vl_engine.planning.memory import CPU_KV_BYTES, plan_memory

_STEP = 1024  # tokens; coarse, so that replicas whose free memory differs a little agree
_SHORTEST = 4096  # a shorter context holds no screenshot and its answer, so nobody gets one without asking


def with_fitting_context(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory) -> EngineSettings:
    """The settings that start-up runs with."""
    settings = _with_fitting_length(checkpoint, settings, memory)
    while checkpoint.config.recurrent_layers:  # until the plan for the smaller batch holds it too
        most = plan_memory(checkpoint, settings, memory).most_seqs
        if decide_limits(checkpoint, settings, memory).max_seqs <= most:
            break
        settings = settings.replace(max_num_seqs=most)
    return settings


def _with_fitting_length(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory) -> EngineSettings:
    """Sets `max_model_len` if it is unset, the model's own context does not fit, and a useful one does."""
    if settings.max_model_len or plan_memory(checkpoint, settings, memory).is_roomy:
        return settings

    def too_long(length: int) -> bool:
        plan = plan_memory(checkpoint, settings.replace(max_model_len=length), memory)
        # Other programs need main memory too, so a CPU keeps to its default cache.
        is_bounded = memory.on_gpu or settings.kv_cache_memory_bytes or length == _SHORTEST
        fits = plan.fits if length == _SHORTEST else plan.is_roomy
        return not fits or not (is_bounded or plan.request_bytes <= CPU_KV_BYTES // settings.tensor_parallel_size)

    lengths = range(_SHORTEST, checkpoint.config.max_positions, _STEP)
    count = bisect.bisect_left(lengths, True, key=too_long)
    return settings.replace(max_model_len=lengths[count - 1]) if count else settings


def shortened_context(checkpoint: Checkpoint, settings: EngineSettings) -> str:
    """What to tell the user of settings that `with_fitting_context` changed."""
    own = checkpoint.config.max_positions
    return (
        f"The context is {settings.max_model_len:,} tokens, because the model's own {own:,} do not fit in memory. "
        "--max-model-len sets it; if that is too long, start-up names what would make room."
    )
