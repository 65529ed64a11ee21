"""Compiles the Gated DeltaNet kernels at the 27B's shapes, for GPUs that need not be present."""

import pytest
import torch

from tests.kernels.test_attention_compilation import empty, faults
from tests.kernels.test_compilation import absent_gpu, stack_bytes  # noqa: F401
from vl_kernels import StateBatch
from vl_kernels.delta import DeltaState, DeltaWeights
from vl_kernels.delta_shapes import DeltaShapes

SHAPES = DeltaShapes(16, 48, 128, 128)
KERNELS = {"_prepare", "_recurrence", "_replay", "_gated_norm", "_write_slots"}


def launch_all(decodes, chunks, tokens, slots):
    from vl_kernels.gpu import delta, delta_inputs, delta_slots

    def indices(count):
        """It starts at an odd place for some counts, as a slice of one buffer does."""
        return empty(count + tokens, dtype=torch.int64)[tokens:]

    sequences, heads = decodes + chunks, empty(SHAPES.value_heads, dtype=torch.float32)
    batch = StateBatch(*map(indices, (sequences, sequences, tokens, decodes, sequences + 1)), decodes)
    states = DeltaState.empty(SHAPES, 3, slots, decodes, torch.bfloat16, torch.device("meta"))
    out, mixed = empty(tokens, SHAPES.value_width), empty(tokens, SHAPES.channels + SHAPES.value_width)
    weights = DeltaWeights(empty(4, SHAPES.channels, dtype=torch.float32), heads, heads)
    step = mixed, empty(tokens, 2 * SHAPES.value_heads), weights, states.layer(slots % 3), batch
    delta.decode(out, *step)
    delta.prefill(out, *step)
    inputs = delta_inputs.prepare_inputs(*step, decodes=False, writes_targets=False)
    delta_slots.write_slots(out, out, inputs.v, mixed, inputs, *step[-2:])
    delta.replay(states, batch, indices(decodes))
    delta.gated_norm(out, mixed, empty(SHAPES.value_dim, dtype=torch.float32), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [89, 90, 100])
def test_they_fit_the_card_avoid_the_compilers_faults_and_compile_once(absent_gpu, arch, tmp_path):  # noqa: F811
    compiled = absent_gpu(arch)
    launch_all(decodes=3, chunks=2, tokens=70, slots=7)
    warm = dict(compiled)
    assert {kernel.name for kernel in warm.values()} == KERNELS
    assert not [kernel.name for kernel in warm.values() if stack_bytes(kernel, tmp_path)]
    (with_dots,) = (kernel for kernel in warm.values() if "tt.dot" in kernel.asm["ttir"])
    assert not list(faults(with_dots, arch, tmp_path))
    for count in 1, 16, 17:  # Triton specialises an integer that is 1 or a multiple of 16, unless it is told not to
        launch_all(decodes=count, chunks=count, tokens=3 * count, slots=count)
    assert compiled.keys() == warm.keys()
