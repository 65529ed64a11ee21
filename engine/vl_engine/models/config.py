"""A model's shape, in the terms that every family shares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.layers.experts.config import ExpertsConfig
from vl_engine.layers.quantization.schemes import Quantization, requested
from vl_engine.models.pooling import PoolingConfig
from vl_engine.protocol.request import Grid, Resize

# (width and height, min_pixels, max_pixels) -> what the model gets. It must pickle.
ResizeRule = Callable[[tuple[int, int], int, int], Resize]
# (size, frames, min_pixels, max_pixels) -> the size of a video's frames, with the bounds over all of them.
ClipResizeRule = Callable[[tuple[int, int], int, int, int], tuple[int, int]]

MTP_PREFIX = "mtp."  # of the tensors of a multi-token prediction head
_UNIT_FRAME_PATCHES = 4096  # about a megapixel


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    patch_size: int  # pixels on each side of a patch
    merge_size: int  # patches on each side of a token
    temporal_patch_size: int  # frames of a video in a patch
    tile_size: int = 0  # pixels on each side of every frame; 0 if a frame may have any size
    rotary: bool = True
    norm_eps: float = 1e-6
    depth: int
    width: int
    heads: int
    mlp_width: int
    gated: bool  # RMSNorm and SwiGLU; otherwise LayerNorm and a two-matrix MLP
    window: int  # merged tokens on each side of an attention window; 0 if there are none
    full_attention_blocks: frozenset[int]  # the others attend within windows
    outputs: int = 1  # tensors that the encoder returns, each with a row of the decoder's width for each token

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def token_side(self) -> int:
        """The pixels on each side of the square that becomes one token."""
        return self.patch_size * self.merge_size

    @property
    def token_patches(self) -> int:
        return self.merge_size**2

    @property
    def tile_patches(self) -> int:
        """0 if there are no tiles."""
        return (self.tile_size // self.patch_size) ** 2

    @property
    def rotary_angles(self) -> int:
        """For each patch."""
        return self.head_dim // 2 if self.rotary else 0

    def frame_size(self, rows: int, columns: int) -> tuple[int, int]:
        """The width and height of a frame of so many tokens, or of a tile if the encoder takes nothing else."""
        return self.tile_size or columns * self.token_side, self.tile_size or rows * self.token_side

    def grid(self, frames: int, size: tuple[int, int]) -> Grid:
        """Of so many frames of a picture that has been resized to `size`."""
        width, height = ((self.tile_size or side) // self.patch_size for side in size)
        return Grid(frames, height, width, self.merge_size)

    def patch_weight(self, grid: Grid) -> float:
        """The arithmetic for each patch of this grid, relative to that in a frame of 4,096 patches.

        A block without windows attends over the whole frame, so its cost grows with the square of the frame's patches.
        """
        products = self.depth * (4 * self.width + (3 if self.gated else 2) * self.mlp_width)
        per_key = 2 * len(self.full_attention_blocks)
        return (products + per_key * grid.h * grid.w) / (products + per_key * _UNIT_FRAME_PATCHES)


@dataclass(frozen=True)
class Yarn:
    """Stretches the context by slowing the low rotary frequencies (arXiv:2309.00071)."""

    factor: float
    ramp: tuple[float, float]  # the frequencies before this range of indices are kept, and those after it are slowed
    attention_factor: float  # multiplies the cosines and sines
    positions: int  # the stretched context

    def multipliers(self, count: int) -> list[float]:
        """For each of `count` frequencies, from 1 down to 1 / factor."""
        low, high = self.ramp
        slowed = (min(max((index - low) / (high - low or 1e-3), 0), 1) for index in range(count))
        return [1 - share + share / self.factor for share in slowed]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A family may subclass this and `VisionConfig` for what only it has."""

    family: str  # a key of the registry
    vision: VisionConfig
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    experts: ExpertsConfig | None = None  # they take the place of the MLP
    qkv_bias: bool = True
    qk_norm: bool = False  # an RMSNorm over each head's query and key, before they are rotated
    norms_add_one: bool = False  # the decoder's norms multiply by 1 + their weight
    recurrent_layers: frozenset[int] = frozenset()  # they keep a state for each sequence, and no KV
    mtp: bool = False  # whether a multi-token prediction head is loaded
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    mrope_section: tuple[int, int, int]
    tied_embeddings: bool
    dtype: str
    image_token_id: int
    video_token_id: int | None  # None: the model takes no video
    yarn: Yarn | None = None
    quantization: Quantization | None = None
    int8_kv_cache: bool = False
    adapters: bool = False  # whether there are slots for LoRA adapters
    pooling: PoolingConfig | None = None  # of a model that embeds or reranks

    @property
    def mrope_axes(self) -> list[int]:
        """For each rotary frequency, whether time (0), the row (1) or the column (2) drives it."""
        return [axis for axis, count in enumerate(self.mrope_section) for _ in range(count)]

    def splits_over(self, ranks: int) -> bool:
        """Whether each rank gets whole heads, and each query head its KV head."""
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)


@dataclass(frozen=True, kw_only=True)
class ClipLimits:
    """Of a checkpoint that bounds the pixels of all a video's frames together."""

    min_pixels: int
    max_pixels: int
    resize_rule: ClipResizeRule
    timestamp_pixels: int = 0  # those that would take as many tokens as the text around one frame pair


@dataclass(frozen=True, kw_only=True)
class PixelConfig:
    """The checkpoint's own image preprocessing."""

    min_pixels: int
    max_pixels: int
    max_frame_pixels: int = 0  # of a video's frame, unless a request asks for more
    mean: tuple[float, ...]  # of each channel, on the scale of uint8
    std: tuple[float, ...]
    do_image_splitting: bool = True  # into tiles, if the model has them
    clip: ClipLimits | None = None  # None: a frame is sized as an image is
    # A video's first and last frames are both sampled, and the last is repeated to fill a pair. Otherwise each sample
    # begins an equal part of the video, and their count is rounded down to whole pairs.
    samples_both_ends: bool = False


def channel_values(processor: Mapping[str, Any], key: str, default: Sequence[float]) -> tuple[float, ...]:
    """A mean or a standard deviation, on the scale of uint8."""
    scale = 1 / processor.get("rescale_factor", 1 / 255)
    return tuple(scale * value for value in processor.get(key, default))


def as_served(config: ModelConfig, settings: EngineSettings) -> ModelConfig:
    """With the settings that change how weights and the KV cache are held. Applying them again changes nothing."""
    quantization = requested(config.quantization, settings.quantization)
    if config.experts:
        experts = dataclasses.replace(config.experts, expert_parallel=settings.enable_expert_parallel)
        config = dataclasses.replace(config, experts=experts)
    int8, adapters = settings.kv_cache_dtype == "int8", settings.serves_adapters
    mtp = config.mtp and settings.enable_speculation and settings.speculative_config.get("method") != "ngram"
    return dataclasses.replace(config, quantization=quantization, int8_kv_cache=int8, adapters=adapters, mtp=mtp)


def require(what: str, value: object, *supported: object) -> None:
    """Refuses a value of config.json that would give wrong answers."""
    if value not in supported:
        raise StartupError(f"In config.json, {what} is {value!r}; vl-serve needs {' or '.join(map(repr, supported))}.")
