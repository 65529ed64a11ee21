"""Compiles the sampling kernels at the 7B's vocabulary, for GPUs that need not be present."""

import re

import numpy as np
import pytest
import torch

from tests.kernels.test_compilation import GENERATIONS, SHARED_MEMORY, absent_gpu, stack_bytes  # noqa: F401
from vl_kernels import select_kernels
from vl_kernels.sampling_interface import SLOT_OPTIONS, SamplingBatch

VOCAB = 152064


def sample(rows, context=32768, biases=0, masks=0, greedy=False):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    batch = SamplingBatch(
        options=empty(rows, SLOT_OPTIONS.itemsize // 4),
        rows=empty(rows, 3),
        history=empty(rows, context),
        bias_ids=empty(biases),
        bias_amounts=empty(biases, 2, dtype=torch.float32),
        grammar_masks=empty(masks, VOCAB // 32),
        host_options=np.zeros(rows, SLOT_OPTIONS),
        host_rows=np.zeros((rows, 3), np.int32),
    )
    kernels = select_kernels(torch.device("cuda")).sampling
    scores = kernels.process_logits(empty(rows, VOCAB, dtype=torch.bfloat16), batch)
    kernels.pick_tokens(scores, None if greedy else kernels.find_cutoffs(scores, batch), batch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", GENERATIONS)
def test_sampling_compiles_once_without_spills_float_atomics_or_rough_logarithms(absent_gpu, arch, tmp_path):  # noqa: F811
    compiled = absent_gpu(arch)
    sample(3)
    for count in (1, 2, 16, 17, 256):
        sample(count, context=count, biases=count, masks=count)
        sample(count, greedy=True)
    names = sorted(kernel.name for kernel in compiled.values())
    assert names == ["_find_cutoffs", "_group_logsumexp", "_pick_tokens", "_process_logits"]
    for kernel in compiled.values():
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
        assert stack_bytes(kernel, tmp_path) == 0, kernel.name
        assert not re.search(r"\b(atom|red)\.\S*f32", ptx), f"{kernel.name} adds floats in an order that can vary"
        assert "lg2.approx" not in ptx, f"{kernel.name} would get the noise wrong where the uniform is near 1"
        assert not re.search(r"ld\.global\S*\.b16", ptx), f"{kernel.name} loads one logit at a time"
