"""What the fused kernels save on a 1080p image."""

import tempfile
from functools import partial

import torch

from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from benchmarks.gpu_check.timing import device_seconds
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes
from vl_engine.layers.parallel import TensorParallelRank
from vl_kernels import Kernels, Segments, select_kernels
from vl_kernels.attention import WINDOW
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import RandomInputs


def run(size: Size) -> Results:
    """The self-test has checked each of these kernels, so this only times them."""
    config = Checkpoint(str(size.write_checkpoint(tempfile.mkdtemp()))).config
    shapes = kernel_shapes(VisionLanguageModel(config, TensorParallelRank()))
    target = KernelTarget(torch.device(size.device), getattr(torch, size.model.dtype), shapes)
    yield from _fused(target, size.patches // WINDOW * WINDOW)


def _fused(target: KernelTarget, patches: int) -> Results:
    shapes, kernels = target.shapes, select_kernels(target.device, target.dtype)
    random, seconds = RandomInputs(target.dtype, target.device), partial(device_seconds, device=target.device.type)
    qkv = random.normal(patches, 3, shapes.vision_heads, shapes.vision_head_dim)
    angles, lengths = random.cos_and_sin(patches, shapes.vision_head_dim), (WINDOW,) * (patches // WINDOW)
    windows = Segments(torch.arange(0, patches + 1, WINDOW, device=target.device), lengths)
    fused_s = seconds(lambda: kernels.rotary_attention(qkv, *angles, windows))
    apart_s = seconds(lambda: (kernels.vision_rope(qkv, *angles), kernels.vision_attention(qkv, windows)))
    yield "rotary_windows", {"fused_s": fused_s, "apart_s": apart_s, "saved_bytes": qkv.nbytes * 4 // 3}

    x, residual = random.normal(2, patches, shapes.vision_hidden_size)
    inputs = x, residual, *random.normal(2, shapes.vision_hidden_size), 1e-6
    fused_s, apart_s = (seconds(partial(each.add_layer_norm, *inputs)) for each in (kernels, Kernels({})))
    yield "add_layer_norm", {"fused_s": fused_s, "apart_s": apart_s, "saved_bytes": x.nbytes}
