"""Test cases for the Gated DeltaNet kernels. Their heads range from those that remember to those that forget."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vl_kernels.delta import DeltaState, DeltaWeights, StateBatch
from vl_kernels.delta_shapes import WINDOW, DeltaShapes
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import MAX_ERROR, KernelCase, NamedTensors, RandomInputs
from vl_kernels.selection.layer_cases import LARGE_EPS

# flash-linear-attention also rounds its triangle, w, u, the state and the deltas, which is twice the usual roundings.
# In Triton's interpreter its largest error was 3.4 epsilons over 8 heads, and a model has up to 64. The limit on the
# average error is the usual one.
_CHUNKED_MAX_ERROR = 2 * MAX_ERROR


class Run(NamedTuple):
    """A sequence's tokens in a step."""

    tokens: int
    source: int
    target: int
    tentative: bool = False


PADDING = Run(1, -1, -1)
_DECODES = Run(1, 0, 0), Run(5, 1, 1, True), PADDING, Run(1, -1, 2), Run(2, 3, 4), Run(1, 3, 5, True), PADDING


def decode(target: KernelTarget) -> Iterator[KernelCase]:
    batch = state_batch(_DECODES, [], saves={3: 6})
    yield step_case("drafts, a new sequence, a checkpoint and padding", target, RandomInputs(target.dtype), batch, 7)


def prefill(target: KernelTarget) -> Iterator[KernelCase]:
    chunks = [Run(21, 0, 0), Run(2, 1, 2), Run(1, -1, 3), Run(0, -1, -1)]
    batch = state_batch([Run(1, 4, 4)], chunks, saves={1: 5, 18: 6}, tokens=28)
    yield step_case("new and resumed chunks, checkpoints and padding", target, RandomInputs(target.dtype), batch, 7)


def prefill_timing(target: KernelTarget) -> Iterator[KernelCase]:
    random = RandomInputs(target.dtype, target.device)
    batch = state_batch([], [Run(2100, 0, 0)], saves={63: 1, 1999: 2}, device=target.device)
    yield step_case("an image with checkpoints", target, random, batch, 3, _CHUNKED_MAX_ERROR)
    chunks = [Run(1 + 17 * slot, slot if slot % 2 else -1, slot) for slot in range(9)]
    batch = state_batch([PADDING] * 3, [*chunks, Run(0, -1, -1)], saves={500: 9}, tokens=640, device=target.device)
    yield step_case("many chunks, and padding", target, random, batch, 10, _CHUNKED_MAX_ERROR)


def replay(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, states: DeltaState, batch: StateBatch, kept: Tensor) -> NamedTensors:
        kernel(states, batch, kept)
        return _slots(states)

    runs = Run(5, 0, 0, True), Run(1, 1, 1), PADDING, Run(3, 2, 2, True), Run(2, -1, 3, True), Run(1, 1, 4, True)
    kept = torch.tensor([4, 9, 9, 9, 9, 1, 1, 1, 9, 9, 2, 9, 0])
    states = random_state(_shapes(target), 2, 5, len(kept), RandomInputs(target.dtype))
    yield KernelCase("some, all and none of the rows kept", call, (states, state_batch(runs, []), kept))


def gated_norm(target: KernelTarget) -> Iterator[KernelCase]:
    def call(kernel: Any, x: Tensor, mixed: Tensor, gain: Tensor) -> NamedTensors:
        return {"the output": kernel(x, mixed, gain, LARGE_EPS)}

    shapes, random = _shapes(target), RandomInputs(target.dtype)
    x, mixed = random.normal(21, shapes.value_width), random.normal(21, shapes.channels + shapes.value_width, scale=3)
    yield KernelCase("21 tokens", call, (x, mixed, random.normal(shapes.value_dim).float()))


def state_batch(
    decodes: Sequence[Run],
    chunks: Sequence[Run],
    saves: Mapping[int, int] | None = None,  # slots, by token
    tokens: int = 0,  # with the padding after the last chunk
    device: torch.device | str = "cpu",
) -> StateBatch:
    rows = [run for run in decodes for _ in range(run.tokens)]
    starts = [*range(len(rows)), *accumulate((run.tokens for run in chunks), initial=len(rows))]
    columns = (
        [run.source for run in (*rows, *chunks)],
        [run.target for run in (*rows, *chunks)],
        [(saves or {}).get(token, -1) for token in range(max(tokens, starts[-1]))],
        [int(run.tentative and not row) for run in decodes for row in range(run.tokens)],
        starts,
    )
    sources, targets, saved, tentative, query_starts = (torch.tensor(each, device=device).long() for each in columns)
    return StateBatch(sources, targets, saved, tentative, query_starts, len(rows))


def random_weights(shapes: DeltaShapes, random: RandomInputs) -> DeltaWeights:
    decay_rate = -torch.logspace(-2, 1, shapes.value_heads, device=random.device)
    taps = random.normal(WINDOW + 1, shapes.channels).sign().float() / 2  # so that all channels are equally large
    return DeltaWeights(taps, decay_rate, random.normal(shapes.value_heads).float())


def random_state(shapes: DeltaShapes, layers: int, slots: int, rows: int, random: RandomInputs) -> DeltaState:
    """Its matrices are about as large as a sequence's become."""
    state = DeltaState.empty(shapes, layers, slots, rows, random.dtype, torch.device(random.device))
    for tensor in state.tensors:
        tensor.copy_(random.normal(*tensor.shape))
    state.matrices.mul_(0.3 * shapes.key_dim**-0.5)
    state.keys.mul_(shapes.key_dim**-0.5)
    state.decays.sigmoid_()
    return state


def step_case(
    name: str, target: KernelTarget, random: RandomInputs, batch: StateBatch, slots: int, max_error: float = MAX_ERROR
) -> KernelCase:
    def call(kernel: Any, out: Tensor, *arguments: Any) -> NamedTensors:
        kernel(out, *arguments)
        state = arguments[3]
        journal = {"decays": state.decays, "keys": state.keys, "deltas": state.deltas, "inputs": state.inputs}
        journal = {f"the journal's {name}": each.flatten(1).to(out.dtype) for name, each in journal.items()}
        by_head = out.unflatten(1, (shapes.value_heads, -1)).transpose(0, 1).flatten(1)  # heads differ in size
        return {"the output": by_head, **_slots(state), **journal}

    shapes, tokens = _shapes(target), len(batch.saves)
    out, ba = random.normal(tokens, shapes.value_width, scale=0.01), random.normal(tokens, 2 * shapes.value_heads)
    mixed = random.normal(tokens, shapes.channels + shapes.value_width)
    state = random_state(shapes, 1, slots, batch.num_decodes + 1, random).layer(0)
    return KernelCase(name, call, (out, mixed, ba, random_weights(shapes, random), state, batch), max_error)


def _slots(state: DeltaState) -> NamedTensors:
    """Keys and values are rounded to the model's type on their way into a matrix, so it is judged as that type is."""
    return {"the states": state.matrices.flatten(-2).to(state.windows.dtype), "the windows": state.windows}


def _shapes(target: KernelTarget) -> DeltaShapes:
    assert target.shapes.delta
    return target.shapes.delta
