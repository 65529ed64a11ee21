"""CUDA graphs for the steps that take the host longer to launch than the device to run.

A graph replays its kernels on the very tensors that it was captured with. So each kind keeps its inputs in fixed
buffers, overwrites them before a replay, and pads a batch up to the nearest captured size. All graphs share one memory
pool, so a result is valid only until the next replay of any of them.
"""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel, vision_dtype
from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.planning.buckets import CHUNKS_IN_A_GRAPH, decode_buckets, mixed_buckets, vision_buckets
from vl_engine.planning.limits import EngineLimits
from vl_engine.worker.input_layout import StepShape, blank, flat_size
from vl_kernels import Segments

T = TypeVar("T")
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]  # takes a function, and returns its replay

_FRAMES_IN_A_GRAPH = 8
_PATCHES_A_WINDOW = 16  # at least, on average; a full window has 64


def capture_for(device: torch.device) -> Capture | None:
    """None for a device that has no graphs."""
    return cuda_capture() if device.type == "cuda" else None


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()

    def capture(run: Callable[[], T]) -> Callable[[], T]:
        run()  # compiles kernels and makes workspaces, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may query its events meanwhile, and must not void the capture.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = run()

        def replay() -> T:
            graph.replay()
            return output

        return replay

    return capture


class DecoderGraphs:
    """Graphs for steps that only decode, and for small steps with prefill chunks."""

    def __init__(
        self,
        run: Callable[[Tensor, StepShape, Tensor | None], Tensor],  # flat inputs, shape, media -> hidden states
        model: VisionLanguageModel,
        limits: EngineLimits,
        capture: Capture,
        mixed: bool = True,
    ) -> None:
        device, config = model.copier.device, model.config
        self._copier = model.copier
        self.decode_shapes = [StepShape(size, size) for size in decode_buckets(limits)]
        self.mixed_shapes = [
            StepShape(tokens, decodes, CHUNKS_IN_A_GRAPH, decodes + CHUNKS_IN_A_GRAPH)
            for tokens, decodes in (mixed_buckets(limits) if mixed else ())
        ]
        shapes = sorted(self.decode_shapes + self.mixed_shapes, reverse=True)
        self.inputs = torch.empty(max(map(flat_size, shapes)), dtype=torch.int64, device=device)
        media_shape = (
            max((shape.tokens for shape in self.mixed_shapes), default=0),
            config.vision.outputs,
            config.width,
        )
        self.media = torch.zeros(media_shape, dtype=model.dtype, device=device)
        self._replays = {}
        for shape in shapes:  # the largest first, so that the others fit in its memory
            self._write(blank(shape))
            media = self.media[: shape.tokens] if shape.chunks else None
            self._replays[shape] = capture(partial(run, self.inputs, shape, media))

    def shape_for(self, needed: StepShape) -> StepShape | None:
        """The smallest captured shape that holds a step."""
        if needed.chunks:
            return next((shape for shape in self.mixed_shapes if shape.holds(needed)), None)
        index = bisect.bisect_left(self.decode_shapes, needed)
        return self.decode_shapes[index] if index < len(self.decode_shapes) else None

    def replay(self, flat: np.ndarray, shape: StepShape) -> Tensor:
        """The caller has written the step's media features to `media`."""
        self._write(flat)
        return self._replays[shape]()

    def _write(self, flat: np.ndarray) -> None:
        self.inputs[: len(flat)].copy_(self._copier.upload(flat)[0])


class _VisionBuffers(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    window_starts: Tensor
    frame_starts: Tensor
    reading_order: Tensor


class VisionGraphs:
    """Graphs for all the blocks and the merger, on a batch of small images."""

    def __init__(self, model: VisionLanguageModel, limits: EngineLimits, capture: Capture) -> None:
        self._model, self.buckets = model, vision_buckets(limits)
        config, most = model.config.vision, max(self.buckets, default=0)
        zeros = partial(torch.zeros, device=model.copier.device)
        self._buffers = _VisionBuffers(
            x=zeros((most, config.width), dtype=vision_dtype(model.dtype)),
            cos=zeros((most, config.rotary_angles), dtype=torch.float32),
            sin=zeros((most, config.rotary_angles), dtype=torch.float32),
            window_starts=zeros(most // _PATCHES_A_WINDOW + 1, dtype=torch.int64),
            frame_starts=zeros(_FRAMES_IN_A_GRAPH + 1, dtype=torch.int64),
            reading_order=zeros(most // config.token_patches, dtype=torch.int64),
        )
        self._replays = {size: capture(partial(self._run, size)) for size in reversed(self.buckets)}

    def bucket_for(self, patches: int, frames: int, windows: int) -> int | None:
        """The smallest captured size that holds a batch."""
        fitting = (size for size in self.buckets if patches <= size and windows <= size // _PATCHES_A_WINDOW)
        return next(fitting, None) if frames <= _FRAMES_IN_A_GRAPH else None

    def replay(self, batch: VisionBatch, size: int) -> tuple[Tensor, ...]:
        """The encoder's outputs, with rows of padding after the batch's own."""
        self._write(batch)
        return self._replays[size]()

    def run_eagerly(self, batch: VisionBatch, size: int) -> tuple[Tensor, ...]:
        """What `replay` should give."""
        self._write(batch)
        return self._run(size)

    def _write(self, batch: VisionBatch) -> None:
        buffers = self._buffers
        buffers.window_starts.fill_(len(batch.x))  # the spare segments are empty
        buffers.frame_starts.fill_(len(batch.x))
        buffers.reading_order.zero_()
        given = batch.x, batch.cos, batch.sin, batch.windows.starts, batch.frames.starts, batch.reading_order
        for buffer, values in zip(buffers, given, strict=True):
            buffer[: len(values)].copy_(values)

    def _run(self, size: int) -> tuple[Tensor, ...]:
        """What a graph captures."""
        buffers, vision, windows = self._buffers, self._model.vision, size // _PATCHES_A_WINDOW
        config = self._model.config.vision
        window_patches = config.window**2 * config.token_patches
        batch = VisionBatch(
            x=buffers.x[:size],
            cos=buffers.cos[:size],
            sin=buffers.sin[:size],
            windows=Segments(buffers.window_starts[: windows + 1], (window_patches,) * windows, padded=True),
            frames=Segments(buffers.frame_starts, (size,) * _FRAMES_IN_A_GRAPH, padded=True),
            reading_order=buffers.reading_order[: size // config.token_patches],
        )
        return vision.run_blocks(batch, range(len(vision.blocks)))
