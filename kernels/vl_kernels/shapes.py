"""The sizes of a model that its kernels depend on, and the memory that the kernels need at them. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from vl_kernels.delta_shapes import DeltaShapes

# The limits of the vendor kernels, which bound their workspace. What is beyond them goes to Triton.
FLASH_MAX_CONTEXT = 65536  # the tokens whose keys and values one step copies out of the cache
CUDNN_PREFILL_SIZES = range(4096, 8192 + 1, 1024)  # tokens
CUDNN_IMAGE_SIZES = range(4096, 16384 + 1, 1024)  # patches
CUDNN_MASK_DIMS = 8  # added to each of the ViT's heads
_SMALL_TENSORS = 2**20  # bytes, for offsets, page tables and torch's unused random state

# Of the products with quantised weights.
TILE_OUTPUTS, TILE_INPUTS = 64, 128  # packed weights are padded to these
GROUP_MULTIPLE = 32  # a group of inputs that share a scale is a multiple of this
# For more tokens than this, writing the weights out in 16 bits for cuBLAS should cost less than unpacking them again
# for every tile of tokens. On a GPU the self-test times the choices.
FUSED_TOKENS = 256
FUSED_TOKENS_CHOICES = (FUSED_TOKENS, 128, 512)
SCRATCH_WEIGHTS = 2**26  # that are dequantised at once
_SPLIT_RESULTS = 2**24  # bytes: a float32 tile for each of the programs that fill a card

# Of the LoRA kernels.
LORA_RANK_TILE = 16  # ranks are padded to a multiple of this
LORA_FEW_TOKENS, LORA_SPLITS = 256, 8  # up to so many tokens, so many programs share a token's inputs

GROUPED_MM_ROWS = 128  # for each expert, on average. From there on, arithmetic begins to bound a mixture of experts

WeightKind = Literal["int4", "int8", "fp8"]


@dataclass(frozen=True)
class WeightFormat:
    """What a product's kernel is compiled for."""

    kind: WeightKind
    group_size: int | None = None  # the inputs that share a scale; None: all of them
    fp8_activations: bool = False  # whether a kernel may round its input to FP8, with a scale for each token and group

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size) if self.group_size else 1

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        """A matrix on the device: its codes, and 32 bits for each group's scale and zero point."""
        outputs, inputs = outputs + -outputs % TILE_OUTPUTS, inputs + -inputs % TILE_INPUTS
        return outputs * (inputs * self.bits // 8 + 4 * self.groups(inputs))

    def __str__(self) -> str:
        return self.kind + (f" in groups of {self.group_size}" if self.group_size else "")


@dataclass(frozen=True)
class ExpertShapes:
    count: int  # on all ranks
    chosen: int  # for each token
    inner: int  # on this rank
    formats: tuple[WeightFormat, ...] = ()  # in which they may be quantised


@dataclass(frozen=True, kw_only=True)
class ModelShapes:
    """One rank's share: with tensor parallelism, heads and intermediate sizes are already divided."""

    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    intermediate_size: int
    vision_heads: int
    vision_head_dim: int
    vision_hidden_size: int
    vision_intermediate_size: int  # 0 if the ViT has neither SwiGLU nor RMSNorm
    vocab_size: int
    page_size: int
    weight_formats: tuple[WeightFormat, ...] = ()  # of the matrices that stay packed
    int8_kv_cache: bool = False
    adapters: bool = False
    qk_norm: bool = False
    float32_gains: bool = False  # of the decoder's norms
    experts: ExpertShapes | None = None
    delta: DeltaShapes | None = None


def quantized_workspace_bytes(outputs: int, inputs: int, tokens: int, itemsize: int) -> int:
    """The most that a product with packed weights holds beside its input and output, until it returns.

    That is the scratch buffer or the splits' results, and a copy of the input that is reordered or in FP8.
    """
    is_dequantized = tokens > min(FUSED_TOKENS_CHOICES)
    scratch = min((outputs + TILE_OUTPUTS) * inputs, SCRATCH_WEIGHTS) * itemsize if is_dequantized else 0
    return max(scratch, _SPLIT_RESULTS) + tokens * (inputs + TILE_INPUTS) * itemsize


def experts_workspace_bytes(pairs: int, width: int, inner: int, itemsize: int) -> int:
    """For so many pairs of token and expert. It is what `grouped_mm` holds, which is more than Triton's kernels do."""
    return pairs * (max(2 * width, width + 2 * inner, 3 * inner) * itemsize + 48) + _SMALL_TENSORS


def lora_workspace_bytes(rank: int, parts: int, tokens: int) -> int:
    """The tokens at the adapters' rank, in float32, and their order."""
    return max(tokens, LORA_SPLITS * min(tokens, LORA_FEW_TOKENS)) * parts * rank * 4 + 64 * tokens


def prefill_workspace_bytes(shapes: ModelShapes, tokens: int) -> int:
    """The most that a vendor's kernel holds beside its input and output in a step of `tokens`, until it returns.

    That is copies of queries, keys, values and the output in 16 bits, and a float32 log-sum for each head.
    """
    query, key_and_value = 2 * shapes.heads * shapes.head_dim, 4 * shapes.kv_heads * shapes.head_dim  # bytes a token
    flash = FLASH_MAX_CONTEXT * (key_and_value + 8) + tokens * (query + 4 * shapes.heads)
    cudnn = CUDNN_PREFILL_SIZES[-1] * (2 * query + key_and_value + 4 * shapes.heads)
    return max(flash, cudnn) + _SMALL_TENSORS


def vision_workspace_bytes(shapes: ModelShapes, patches: int) -> int:
    """The same for the ViT's attention over images of up to `patches`: cuDNN's padded q, k, v and output."""
    padded = min(patches + CUDNN_IMAGE_SIZES.step, CUDNN_IMAGE_SIZES[-1])
    return padded * shapes.vision_heads * (4 * 2 * (shapes.vision_head_dim + CUDNN_MASK_DIMS) + 4) + _SMALL_TENSORS
