"""The Gated DeltaNet kernels against the recurrence in float64, over slots that start as NaN."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from vl_kernels.delta import DeltaState
from vl_kernels.delta_shapes import DeltaShapes
from vl_kernels.selection import delta_cases
from vl_kernels.selection.candidates import ANY_SHAPES, KernelTarget
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.delta_cases import PADDING, Run, random_weights, state_batch
from vl_kernels.selection.table import OPERATIONS

SHAPES = DeltaShapes(key_heads=2, value_heads=4, key_dim=12, value_dim=20)
LENGTH = 22


class Layer:
    """One sequence's inputs, and two layers of slots, of which the second is computed."""

    def __init__(self, target, shapes=SHAPES, length=LENGTH):
        random = RandomInputs(target.dtype, target.device)
        self.target, self.kernels, self.shapes = target, target.kernels, shapes
        self.weights, self.ba = random_weights(shapes, random), random.normal(length, 2 * shapes.value_heads)
        self.mixed = random.normal(length, shapes.channels + shapes.value_width)
        self.states = DeltaState.empty(shapes, 2, 5, 8, target.dtype, target.device)
        for tensor in self.states.tensors:
            tensor.fill_(torch.nan)
        self.outputs, self.matrices = self._recurrence()

    def step(self, tokens, /, decodes=(), chunks=(), **options):
        self.batch = state_batch(decodes, chunks, device=self.target.device, **options)
        tokens = list(tokens)
        inputs = self.mixed[tokens], self.ba[tokens]
        return self.kernels.gated_delta(*inputs, self.weights, self.states.layer(1), self.batch)

    def check(self, out, tokens):
        self.target.assert_close(out, self.outputs[list(tokens)])

    def check_slot(self, slot, length):
        matrix = self.states.matrices[1, slot].flatten()[None].to(self.target.dtype)
        self.target.assert_close(matrix, self.matrices[length - 1].flatten()[None])
        inputs = F.pad(self.mixed[:length, : self.shapes.channels], (0, 0, 3, 0))
        assert torch.equal(self.states.windows[1, slot], inputs[-3:])

    def _recurrence(self):
        shapes, weights = self.shapes, self.weights
        x = F.pad(self.mixed[:, : shapes.channels].double().T, (3, 0))
        x = F.silu(F.conv1d(x, weights.taps.double().T[:, None], groups=shapes.channels)).T
        q, k, v = x.split([shapes.key_width, shapes.key_width, shapes.value_width], 1)
        q, k = (each.view(len(x), -1, shapes.key_dim).repeat_interleave(shapes.group, 1) for each in (q, k))
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        b, a = self.ba.double().chunk(2, 1)
        decays = torch.exp(weights.decay_rate * F.softplus(a + weights.dt_bias))
        matrix, outputs, matrices = x.new_zeros(shapes.value_heads, shapes.key_dim, shapes.value_dim), [], []
        for t, value in enumerate(v.view(len(x), -1, shapes.value_dim)):
            matrix = matrix * decays[t, :, None, None]
            delta = b[t, :, None].sigmoid() * (value - torch.einsum("hkv,hk->hv", matrix, k[t]))
            matrices.append(matrix := matrix + torch.einsum("hk,hv->hkv", k[t], delta))
            outputs.append(torch.einsum("hkv,hk->hv", matrix, q[t]).flatten() / shapes.key_dim**0.5)
        return torch.stack(outputs), matrices


def test_a_sequence_may_be_cut_anywhere_into_chunks_and_decodes(target):
    layer = Layer(target)
    layer.check(layer.step([0], chunks=[Run(1, -1, 2)]), [0])
    layer.check(layer.step([1], decodes=[Run(1, 2, 2)]), [1])
    layer.check(layer.step(range(2, 20), chunks=[Run(18, 2, 2)]), range(2, 20))
    layer.check(layer.step(range(20, 22), decodes=[Run(2, 2, 2)]), range(20, 22))
    layer.check_slot(2, 22)
    assert layer.states.matrices[0].isnan().all() and layer.states.matrices[1, [0, 1, 3, 4]].isnan().all()


def test_checkpoints_fall_inside_a_chunk_and_several_sequences_start_from_one(target):
    layer = Layer(target)
    layer.step(range(18), chunks=[Run(18, -1, 0)], saves={1: 3, 16: 1})
    tokens = [17, 0, 17, 18, 19, 2, 3, 0]
    decodes, chunks = [Run(1, 1, 0), PADDING], [Run(3, 1, 2), Run(2, 3, 4), Run(0, -1, -1)]
    out = layer.step(tokens, decodes, chunks, tokens=8)
    layer.check(out[[0, 2, 3, 4, 5, 6]], [17, 17, 18, 19, 2, 3])
    assert not out[1].any()
    for slot, length in enumerate((18, 17, 20, 2, 4)):
        layer.check_slot(slot, length)


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_replay_keeps_the_accepted_rows_of_a_draft_and_no_others(target, kept):
    layer = Layer(target)
    layer.step(range(4), chunks=[Run(4, -1, 0)], saves={3: 1})
    tokens = [4, 4, 5, 6, 7]
    layer.check(layer.step(tokens, decodes=[Run(1, 1, 1), Run(4, 0, 0, tentative=True)]), tokens)
    layer.check_slot(0, 4)
    layer.kernels.delta_replay(layer.states, layer.batch, torch.tensor([3, kept, 3, 3, 3], device=target.device))
    layer.check_slot(0, 4 + kept)
    layer.check_slot(1, 5)


def test_the_norm_comes_before_the_gate(target):
    x, mixed, gain = target.random(9, 60), target.random(9, 100), target.random(20).float()
    heads = x.double().view(9, 3, 20)
    normed = heads / (heads.square().mean(2, keepdim=True) + 0.1).sqrt() * gain
    expected = normed.flatten(1) * F.silu(mixed[:, 40:].double())
    target.assert_close(target.kernels.gated_norm(x, mixed, gain, 0.1), expected)


@pytest.mark.parametrize("name", ["delta_decode", "delta_prefill", "delta_replay", "gated_norm"])
def test_the_self_test_passes_them_at_the_published_width(target, name):
    shapes = dataclasses.replace(ANY_SHAPES, delta=DeltaShapes(1, 2, 128, 128))
    operation, at = OPERATIONS[name], KernelTarget(target.device, target.dtype, shapes)
    for case in operation.cases(at):
        assert case.check_against(operation.reference.load(), at)(getattr(target.kernels, name)) is not None


def test_the_self_test_refuses_a_prefill_that_ignores_checkpoints():
    shapes, operation = dataclasses.replace(ANY_SHAPES, delta=SHAPES), OPERATIONS["delta_prefill"]
    at, reference = KernelTarget(torch.device("cpu"), torch.bfloat16, shapes), operation.reference.load()

    def forgetful(*arguments):
        reference(*arguments[:-1], dataclasses.replace(arguments[-1], saves=torch.full_like(arguments[-1].saves, -1)))

    (case,) = delta_cases.prefill(at)
    with pytest.raises(Exception, match="relative error of the states"):
        case.check_against(reference, at)(forgetful)


@pytest.mark.slow
def test_flash_linear_attentions_prefill_equals_the_reference_with_checkpoints_and_padding(request):
    pytest.importorskip("triton")
    command, environment = [sys.executable, "-m", "tests.kernels.interpreted_fla"], {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=os.environ | environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
