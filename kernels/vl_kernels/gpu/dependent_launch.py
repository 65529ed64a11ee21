"""Programmatic dependent launch, from Hopper on: a kernel is launched while the one before it still runs.

A launcher passes its `pdl` both as Triton's `launch_pdl` and as the kernel's `PDL`.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_previous_kernel(PDL: tl.constexpr):
    """Must come before any load or store. It also lets the next kernel be launched, which waits in the same way."""
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
