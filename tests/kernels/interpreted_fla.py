"""Checks the prefill through flash-linear-attention against the reference. Run with the Triton kernels interpreted."""

import dataclasses
from functools import partial

import torch
from triton.runtime.autotuner import Autotuner

from vl_kernels.delta_shapes import DeltaShapes
from vl_kernels.reference import delta as reference
from vl_kernels.selection.candidates import ANY_SHAPES, KernelTarget
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.delta_cases import PADDING, Run, state_batch, step_case


class LoopIndex(int):
    """The interpreter's loops count in Python's integers, which the library's kernel casts."""

    def to(self, dtype):
        return int(self)


if __name__ == "__main__":
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0]  # which would need a GPU
    from fla.ops.common import chunk_delta_h

    from vl_kernels.vendor import fla

    chunk_delta_h.range = lambda *bounds: map(LoopIndex, range(*bounds))
    shapes = dataclasses.replace(ANY_SHAPES, delta=DeltaShapes(1, 2, 128, 128))
    target = KernelTarget(torch.device("cpu"), torch.float16, shapes)
    chunks = [Run(1, -1, 0), Run(150, 1, 1), Run(18, 5, 2), Run(0, -1, -1)]
    batch = state_batch([PADDING] * 3, chunks, saves={67: 3, 140: 4}, tokens=192)
    case = step_case("a graph's step", target, RandomInputs(target.dtype), batch, slots=6)
    print(case.check_against(reference.prefill, target)(partial(fla.prefill, None)))
