"""The test case for the sampling kernels, which bring their own check: a draw cannot be compared by a tolerance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vl_kernels.sampling import check_sampling_kernels
from vl_kernels.sampling_interface import GROUP_SIZE
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import KernelCheck, require_equal_bits

CPU_VOCAB_SIZE = 2 * GROUP_SIZE + 44  # a real one would cost a CPU more than the rest of the self-test


@dataclass(frozen=True)
class SamplingCase:
    vocab_size: int

    def check_against(self, reference: Any, target: KernelTarget) -> KernelCheck:
        def check(kernel: Any, repeats: int = 0) -> None:
            first = check_sampling_kernels(kernel, target.device, self.vocab_size, target.dtype)
            for _ in range(repeats):
                require_equal_bits(check_sampling_kernels(kernel, target.device, self.vocab_size, target.dtype), first)

        return check


def sampling(target: KernelTarget) -> Iterator[SamplingCase]:
    vocab_size = target.shapes.vocab_size
    yield SamplingCase(vocab_size if target.platform == "cuda" else min(vocab_size, CPU_VOCAB_SIZE))
