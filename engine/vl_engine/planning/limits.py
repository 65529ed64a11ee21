"""Decides the settings that depend on the model or the device. It imports no torch."""

from dataclasses import dataclass

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.config.speculative import MAX_DRAFT_TOKENS
from vl_engine.errors import StartupError
from vl_engine.lora.store import with_adapter_defaults
from vl_engine.models.config import ModelConfig
from vl_kernels.shapes import LORA_RANK_TILE

GIB = 2**30
_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_STEP_PATCHES_A_TOKEN = 4  # the encoder's default budget, for each token of the decoder's
_MOST_RANKS = 16  # a replica stays on one node
_SMALL_GPU = 32 * GIB  # up to here, the default budgets are cut so that the 7B leaves room for a KV cache


@dataclass(frozen=True)
class DeviceMemory:
    """What one rank can use, in bytes, before it loads anything."""

    on_gpu: bool
    total: int
    free: int


@dataclass(frozen=True)
class EngineLimits:
    """The settings, with every default decided."""

    dtype: str
    max_model_len: int
    max_seqs: int
    max_logits: int  # rows in one step: one for each sequence, and one for each token of a draft
    step_tokens: int
    step_patches: int  # for each rank that encodes
    image_patches: int  # of the largest image, tile or frame pair
    embedding_tokens: int  # capacity of the embedding cache
    embedding_token_bytes: int
    overlap: bool
    stall_timeout_s: float
    tile_patches: int = 0  # of every frame, if the model cuts images into tiles
    adapter_slots: int = 0
    adapter_rank: int = 0  # of each slot
    host_adapters: int = 0

    @property
    def encoder_patches(self) -> int:
        """Of a rank's largest encoder batch."""
        return max(self.step_patches, self.image_patches)

    @property
    def embedding_bytes(self) -> int:
        """A request that runs alone may hold more embeddings than the cache's size, but never more than its context."""
        return max(self.embedding_tokens, self.max_model_len) * self.embedding_token_bytes


def decide_limits(checkpoint: Checkpoint, settings: EngineSettings, memory: DeviceMemory) -> EngineLimits:
    config, on_gpu, dtype = checkpoint.config, memory.on_gpu, settings.dtype
    tokens, embedding_bytes = (
        (1024, GIB) if not on_gpu else (8192, GIB) if memory.total > _SMALL_GPU else (2048, GIB // 4)
    )
    if settings.mm_embedding_cache_bytes is not None:
        embedding_bytes = settings.mm_embedding_cache_bytes
    if dtype == "auto" and on_gpu and (config.quantization or settings.quantization == "fp8"):
        dtype = "bfloat16"  # a quantised checkpoint says float16 only because its tool's kernels need that
    elif dtype == "auto":
        dtype = config.dtype if on_gpu and config.dtype in _ITEM_BYTES else "float32"
    step_tokens = settings.max_num_batched_tokens or tokens
    max_model_len = settings.max_model_len or config.max_positions
    vision = config.vision
    image_tokens = min(max(checkpoint.max_pixels(settings) // vision.token_side**2, 1), max_model_len)
    token_bytes = vision.outputs * config.width * _ITEM_BYTES[dtype]
    max_seqs = min(settings.max_num_seqs, step_tokens)  # so that a step has a token for every sequence
    draft_tokens = max(max_seqs, MAX_DRAFT_TOKENS) if settings.enable_speculation and not config.pooling else 0
    return EngineLimits(
        dtype=dtype,
        max_model_len=max_model_len,
        max_seqs=max_seqs,
        max_logits=min(max_seqs + draft_tokens, step_tokens),
        step_tokens=step_tokens,
        step_patches=settings.max_num_batched_patches or tokens * _STEP_PATCHES_A_TOKEN,
        image_patches=vision.tile_patches or image_tokens * vision.token_patches,
        tile_patches=vision.tile_patches,
        embedding_tokens=embedding_bytes // token_bytes,
        embedding_token_bytes=token_bytes,
        overlap=on_gpu if settings.async_scheduling is None else settings.async_scheduling,
        stall_timeout_s=settings.stall_timeout_s or (60 if on_gpu else 600),
        **_adapter_limits(settings),
    )


def _adapter_limits(settings: EngineSettings) -> dict[str, int]:
    if not settings.serves_adapters:
        return {}
    sized = with_adapter_defaults(settings)
    assert sized.max_loras and sized.max_lora_rank and sized.max_cpu_loras
    rank = sized.max_lora_rank + -sized.max_lora_rank % LORA_RANK_TILE
    return {"adapter_slots": sized.max_loras, "adapter_rank": rank, "host_adapters": sized.max_cpu_loras}


def valid_sizes(config: ModelConfig, shard_vision: bool = False) -> list[int]:
    """The tensor-parallel sizes that give each rank whole heads."""
    return [
        size
        for size in range(1, _MOST_RANKS + 1)
        if config.splits_over(size) and not (shard_vision and config.vision.heads % size)
    ]


def check_split(config: ModelConfig, settings: EngineSettings) -> None:
    """Refuses what the config alone rules out."""
    size, shard_vision = settings.tensor_parallel_size, settings.mm_encoder_tp_mode == "weights"
    if size not in (sizes := valid_sizes(config, shard_vision)):
        vision = f", and the vision encoder's {config.vision.heads}," if shard_vision else ""
        recurrent = ", with those of its recurrent layers," if config.recurrent_layers else ""
        raise StartupError(
            f"This model's {config.heads} query heads and {config.kv_heads} KV heads{recurrent}{vision} do not split "
            f"over {size} ranks. --tensor-parallel-size can be {', '.join(map(str, sizes))}; "
            "use further GPUs through --data-parallel-size."
        )
    if (settings.max_model_len or 0) > config.max_positions:
        raise StartupError(f"--max-model-len can be at most {config.max_positions}, the model's own context.")
