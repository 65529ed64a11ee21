"""Divides a rank's memory between weights, working memory and the cache. `vl-serve plan` and start-up share it."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.config.settings import EngineSettings
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.models.config import ModelConfig, as_served
from vl_engine.planning.limits import GIB, DeviceMemory, decide_limits
from vl_engine.planning.working_memory import working_bytes
from vl_engine.protocol.prefix import PAGE_SIZE, pages_for

# The CUDA context, the libraries' code and workspaces, the graphs' executables and the ViT's layout cache.
GPU_OVERHEAD = GIB
_NCCL_BUFFERS = GIB // 2
# Where no setting sizes the KV cache: the share of the card in which the model and one request of full length must fit,
# and what then stays free at the warm-up's peak, for the code that the driver loads later.
_DEFAULT_SHARE, GPU_MARGIN = 0.9, 256 * 2**20
CPU_KV_BYTES = 4 * GIB  # and as much again for recurrent states
_SPARE_SLOTS = 2  # beside one for each running sequence, so that a checkpoint can always be read and another saved
_SLOTS_A_SEQUENCE, _ENOUGH_SLOTS = 4, 32  # where memory allows. Those that no sequence runs in hold checkpoints


@dataclass(frozen=True)
class MemoryPlan:
    """One rank's memory, in bytes."""

    weights: int
    working: int  # activations at their peak, the embedding cache and the graphs' buffers
    overhead: int
    kv_token: int  # for each token in the KV cache
    kv: int  # what is left for the KV cache and any recurrent states; negative if the rest does not fit
    context: int  # tokens
    state_slot: int = 0  # for one sequence's recurrent state, or one checkpoint
    wanted_slots: int = 0
    extra_kv: int = 0  # for more pages. Only the warm-up can tell how many, so no context or batch size counts on them

    @property
    def cache(self) -> int:
        """The pages and the states."""
        return max(self.kv + self.extra_kv, 0)

    @property
    def state_slots(self) -> int:
        """States get up to half of the cache, if that leaves the pages of one request of full length."""
        if not self.state_slot:
            return 0
        return max(min(self._states_share, self.kv - self._request_pages_bytes) // self.state_slot, 1 + _SPARE_SLOTS)

    @property
    def most_seqs(self) -> int:
        """That may run at once in the state slots. A quarter of those stay free for checkpoints."""
        return min(self.state_slots - _SPARE_SLOTS, self.state_slots * 3 // 4)

    @property
    def pages(self) -> int:
        return max(self.cache - self.state_slots * self.state_slot, 0) // self.kv_token // PAGE_SIZE

    @property
    def request_bytes(self) -> int:
        """The cache that one request of full length needs."""
        return self._request_pages_bytes + (1 + _SPARE_SLOTS) * self.state_slot

    @property
    def is_roomy(self) -> bool:
        """Whether one request of full length fits without taking from the states' share."""
        return self.fits and self.kv - self._request_pages_bytes >= self._states_share

    @property
    def _request_pages_bytes(self) -> int:
        return pages_for(self.context) * PAGE_SIZE * self.kv_token

    @property
    def _states_share(self) -> int:
        return min(self.kv // 2, self.wanted_slots * self.state_slot)

    @property
    def fits(self) -> bool:
        return self.kv >= self.request_bytes

    def __str__(self) -> str:
        states = self.state_slots * self.state_slot
        return (
            f"weights {self.weights / GIB:.2f} GiB, working memory {self.working / GIB:.2f} GiB, "
            f"overhead {self.overhead / GIB:.2f} GiB, "
            f"KV cache {max(self.cache - states, 0) / GIB:.2f} GiB ({self.pages * PAGE_SIZE:,} tokens)"
        ) + (f", recurrent states {states / GIB:.2f} GiB ({self.state_slots:,} slots)" if states else "")


def rank_of(settings: EngineSettings, rank: int = 0) -> TensorParallelRank:
    return TensorParallelRank(rank, settings.tensor_parallel_size, settings.mm_encoder_tp_mode == "weights")


@lru_cache(maxsize=16)
def unloaded_model(config: ModelConfig, tp: TensorParallelRank) -> VisionLanguageModel:
    """The layers, to ask about their sizes."""
    return VisionLanguageModel(config, tp)


def plan_memory(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory) -> MemoryPlan:
    config = as_served(checkpoint.config, settings)
    model, limits = unloaded_model(config, rank_of(settings)), decide_limits(checkpoint, settings, memory)
    dtype, ranks = getattr(torch, limits.dtype), settings.tensor_parallel_size
    weights, kv_token = model.nbytes(dtype), model.decoder.kv_token_bytes(dtype)
    working = working_bytes(model, limits, graphs=memory.on_gpu and not settings.enforce_eager)
    slot, slots = model.decoder.state_slot_bytes(dtype), max(_SLOTS_A_SEQUENCE * limits.max_seqs, _ENOUGH_SLOTS)
    if not memory.on_gpu:  # The cache is touched only as it fills, so a generous one costs nothing at first.
        one_request = pages_for(limits.max_model_len) * PAGE_SIZE * kv_token
        overhead, available = 0, memory.free - weights
        kv = min(max(CPU_KV_BYTES // ranks, one_request), one_request * limits.max_seqs)
        if states := min(CPU_KV_BYTES // ranks, slots * slot):
            kv = max(kv, states) + states
    else:
        overhead = GPU_OVERHEAD + (_NCCL_BUFFERS if ranks > 1 else 0)
        available = memory.free - weights - working - overhead
        kv = int(memory.total * (settings.gpu_memory_utilization or _DEFAULT_SHARE)) - weights - working - overhead
        if settings.cache_max_entry_count:
            kv = int((memory.free - weights) * settings.cache_max_entry_count)
    kv = min(settings.kv_cache_memory_bytes or kv, available)
    plan = MemoryPlan(weights, working, overhead, kv_token, kv, limits.max_model_len, slot, slots)
    if plan.fits and sizes_cache_by_warm_up(settings, memory):
        return replace(plan, extra_kv=max(available - GPU_MARGIN - kv, 0))
    return plan


def sizes_cache_by_warm_up(settings: EngineSettings, memory: DeviceMemory) -> bool:
    is_set = settings.gpu_memory_utilization or settings.cache_max_entry_count or settings.kv_cache_memory_bytes
    return memory.on_gpu and not is_set
