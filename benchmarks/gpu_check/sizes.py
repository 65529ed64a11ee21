"""The model and the workloads, at the real size and at toy size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from testbed.standins import vocabulary
from testbed.standins.layout import Spec, write

PATCH_SIZE = 14


class Batch(NamedTuple):
    requests: int
    prompt: int  # tokens
    output: int


class StepLoad(NamedTuple):
    """A step of the decoder. The tokens that are not decodes are one prefill chunk."""

    decodes: int
    tokens: int


@dataclass(frozen=True, eq=False)  # hashed by identity, so that what stages share can be cached by it
class Size:
    device: str
    model: Spec
    parity_model: dict[str, Any]  # fields of Spec: few enough weights for transformers to run them on the CPU
    single: Batch  # for the time per token
    image: tuple[int, int]  # rows and columns of patches
    short_batch: Batch  # as much as transformers can generate in the time
    long_batch: Batch
    chunk: int  # the tokens of one prefill step
    matrix: int  # the side of the product that measures the device's rate
    demo_dtypes: tuple[str, ...]
    max_seqs: int  # the largest batch that gets a graph
    graph_loads: tuple[StepLoad, ...]
    graph_steps: int  # that are timed at each load
    sampling_rows: tuple[int, ...]
    quantized_recipes: tuple[str, ...]  # the tiny checkpoints that are compared with transformers
    quantized_engines: tuple[str, ...]  # keys of that stage's settings
    step_batches: tuple[int, ...]  # at which quantised models and experts are timed, from the least to the most
    h100_targets: dict[str, float]  # seconds, by workload

    @property
    def patches(self) -> int:
        return self.image[0] * self.image[1]

    def write_checkpoint(self, folder: str) -> Path:
        """Every file but the weights."""
        return write(folder, self.model, vocabulary.learn(["Hello"], 256), {})


QWEN_7B_SAMPLING = {"do_sample": True, "temperature": 1e-6, "repetition_penalty": 1.05}

QWEN_7B = Spec(
    layers=28,
    width=3584,
    heads=28,
    kv_heads=4,
    mlp_width=18944,
    vocab_size=152064,
    max_positions=32768,
    rope_theta=1e6,
    mrope_section=(16, 24, 24),
    vision_depth=32,
    vision_width=1280,
    vision_heads=16,
    vision_mlp_width=3420,
    full_attention_blocks=(7, 15, 23, 31),
    dtype="bfloat16",
    generation=QWEN_7B_SAMPLING,
)

SIZES = {
    "7b": Size(
        device="cuda",
        model=QWEN_7B,
        # The 7B's heads, so that its attention kernels are the ones compared, and are compiled once.
        parity_model={
            "width": 3584,
            "heads": 28,
            "kv_heads": 4,
            "mrope_section": (16, 24, 24),
            "vision_width": 1280,
            "vision_heads": 16,
            "max_positions": 8192,
            "max_pixels": 1280 * 28**2,
        },
        single=Batch(1, 128, 128),
        image=(78, 138),  # 1920x1080, resized
        short_batch=Batch(8, 8000, 100),
        long_batch=Batch(128, 8000, 1000),
        chunk=8000,
        matrix=8192,
        demo_dtypes=("auto", "float32"),
        max_seqs=512,
        graph_loads=(
            *(StepLoad(decodes, decodes) for decodes in (1, 256, 300, 512)),
            StepLoad(4, 64),
            StepLoad(32, 250),
            StepLoad(200, 512),
        ),
        graph_steps=16,
        sampling_rows=(1, 256),
        quantized_recipes=("awq", "gptq-4-act-order", "w8a8", "fp8-dynamic", "fp8-block"),
        quantized_engines=("awq", "fp8", "fp8_block", "bfloat16", "awq_int8_cache"),
        step_batches=(8, 32, 128),
        h100_targets={
            "time_per_token": 0.0055,
            "image_first_token": 0.085,
            "long_batch": 55.0,
            "awq/time_per_token": 0.0029,
            "fp8/time_per_token": 0.0036,
        },
    ),
    "toy": Size(
        device="cpu",
        model=Spec(vocab_size=512, max_positions=256, max_pixels=64 * 28**2, generation=QWEN_7B_SAMPLING),
        parity_model={},
        single=Batch(1, 16, 16),
        image=(10, 18),
        short_batch=Batch(2, 80, 4),
        long_batch=Batch(8, 80, 10),
        chunk=80,
        matrix=256,
        demo_dtypes=("auto",),  # which is float32 on a CPU
        max_seqs=8,
        graph_loads=(StepLoad(7, 7), StepLoad(2, 15)),
        graph_steps=4,
        sampling_rows=(1, 8),
        quantized_recipes=("awq",),
        quantized_engines=("awq_int8_cache",),
        step_batches=(4,),
        h100_targets={},
    ),
}
