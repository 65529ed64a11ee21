"""The check's stages, in groups that each take under 9 minutes. A stage is a module of this package."""

from typing import NamedTuple

TIME_LIMIT_S = 510  # of one run. Starting it and writing its results take less than the rest of 9 minutes
COLD_START_S = 90  # a run must first compile the kernels and start an engine
DEFAULT_GROUP = "headline"


class CheckStage(NamedTuple):
    group: str
    estimate_s: int  # on an H100, when the stages before it have compiled their kernels
    process: str | None = None  # neighbours that name the same one share it, and the engines that it has started


# In the order in which they run.
STAGES = {
    # Correctness from end to end, then the three headline figures, so that an overrun cuts neither.
    "demo": CheckStage("headline", 50),
    "parity": CheckStage("headline", 75),
    "self_test": CheckStage("headline", 35, "7B"),
    "engine": CheckStage("headline", 80, "7B"),
    "graphs": CheckStage("headline", 20, "7B"),
    "floors": CheckStage("headline", 10, "kernels"),
    "sampling": CheckStage("headline", 20, "kernels"),
    "kernel_tests": CheckStage("headline", 70),
    # What a card's memory holds, and what happens beyond it.
    "memory": CheckStage("memory", 40, "7B"),
    "out_of_memory": CheckStage("memory", 10, "7B"),
    "l4": CheckStage("memory", 45),
    "tensor_parallel": CheckStage("memory", 70),
    # The ways to do less work for the same answers.
    "speculation": CheckStage("savings", 40, "7B"),
    "shared_reads": CheckStage("savings", 40, "7B"),
    "pieces": CheckStage("savings", 15, "7B"),
    "fusions": CheckStage("savings", 20),
    "resize": CheckStage("savings", 5),
    # Each kernel beside torch's, and the engine beside transformers.
    "kernel_times": CheckStage("kernels", 25),
    "generate": CheckStage("kernels", 50),
    "lora": CheckStage("kernels", 90),
    "quantized_kernels": CheckStage("quantized", 120),
    "quantized_engine": CheckStage("quantized", 150),
    # The other model families.
    "qwen3": CheckStage("models", 200),
    "pooling": CheckStage("models", 150),
    "experts": CheckStage("experts", 300),
    "qwen3_5": CheckStage("hybrids", 340),
}
