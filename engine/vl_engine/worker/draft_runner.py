"""Ends a step of a model with recurrent state: rolls back the rejected drafts, and has the MTP head guess the next.

That takes over a hundred small operators, so a decode step that replayed a graph is settled by a graph too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.planning.buckets import decode_buckets, most_rows
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.step import StepInputs
from vl_engine.worker.acceptance import kept_rows
from vl_engine.worker.draft_layout import DraftViews, blank_drafts, draft_size, lay_out_drafts, split_drafts
from vl_engine.worker.graphs import Capture
from vl_engine.worker.head_runner import HeadRunner
from vl_engine.worker.input_layout import StepShape, blank, flat_size


class DecodedStep(NamedTuple):
    """What the decoder has just run on, and its result."""

    inputs: StepInputs
    shape: StepShape
    flat: Tensor  # see `InputViews`
    hidden: Tensor | None  # [tokens, width], if the head is to run
    replayed: bool


class DraftRunner:
    """`make_batch` takes a step's flat inputs and shape, and the host's inputs if the shape has no padding."""

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        head: HeadRunner | None,
        make_batch: Callable[[Tensor, StepShape, StepInputs | None], ForwardBatch],
    ) -> None:
        self._model, self._copier, self._spare_slot = model, model.copier, limits.max_seqs
        self.head, self._make_batch = head, make_batch
        most, zeros = decode_buckets(limits)[-1], partial(torch.zeros, dtype=torch.int64, device=model.copier.device)
        self._sampled = zeros(most_rows(limits))
        # Only graphs read these three.
        self._inputs, self._drafts = (
            zeros(flat_size(StepShape(most, most))),
            zeros(draft_size(StepShape(most, most), most)),
        )
        self._hidden = zeros((most if head else 0, model.config.width), dtype=model.dtype)
        self._replays: dict[StepShape, Callable[[], object]] = {}

    def capture_graphs(self, capture: Capture, shapes: list[StepShape]) -> None:
        """For decode steps of these shapes. The step's slots of state must be all padding."""
        for shape in reversed(shapes):
            inputs, drafts = self._copier.upload(blank(shape), blank_drafts(shape, shape.decodes, self._spare_slot))
            self._write(inputs, drafts)
            self._replays[shape] = capture(partial(self._run_padded, shape))
        if self.head:
            self.head.capture_graphs(capture, [shape.decodes for shape in shapes])

    def drop_graphs(self) -> None:
        self._replays = {}
        if self.head:
            self.head.drop_graphs()

    @contextmanager
    def without_replays(self) -> Iterator[None]:
        """For the self-test: meanwhile what each graph captured runs in its place, on the same padded buffers."""
        replays, self._replays = self._replays, {shape: partial(self._run_padded, shape) for shape in self._replays}
        with self.head.without_replays() if self.head else nullcontext():
            yield
        self._replays = replays

    def settle(self, step: DecodedStep, drafted: np.ndarray, sampled: Tensor | None) -> list[Tensor] | None:
        """Returns the host's copy of any guesses, or None if memory ran out. The rank joins every collective anyway."""
        head_inputs = step.inputs.head
        replay = self._replays.get(step.shape) if step.replayed and bool(head_inputs) == bool(self.head) else None
        if sampled is not None:
            self._sampled[: len(sampled)].copy_(sampled)
        rows = step.shape.decodes if replay else max(len(head_inputs.capacities), 1) if head_inputs else 0
        # Without guesses the head only fills its KV, and one row of padding goes through the rest of its layer.
        output_rows = rows if replay or (head_inputs and head_inputs.guesses) else 1

        def run() -> bool:
            (drafts,) = self._copier.upload(lay_out_drafts(step.inputs, drafted, step.shape, rows, self._spare_slot))
            if replay:
                self._write(step.flat[: flat_size(step.shape)], drafts, step.hidden)
                replay()
            else:
                exact = step.inputs if step.shape == StepShape.of(step.inputs) else None
                rolls_back = bool(step.inputs.states and step.inputs.states.tentative.any())
                views = split_drafts(drafts, step.shape, rows)
                self._run(self._make_batch(step.flat, step.shape, exact), views, step.hidden, rolls_back, output_rows)
            return True

        if self.head and head_inputs:
            return self.head.guess(head_inputs, run, step.shape.tokens, output_rows, step.replayed)
        return [] if unless_out_of_memory(run) else None

    def _write(self, inputs: Tensor, drafts: Tensor, hidden: Tensor | None = None) -> None:
        for buffer, values in (self._inputs, inputs), (self._drafts, drafts), (self._hidden, hidden):
            if values is not None:
                buffer[: len(values)].copy_(values)

    def _run_padded(self, shape: StepShape) -> None:
        """What a graph captures."""
        views = split_drafts(self._drafts, shape, shape.decodes)
        hidden = self._hidden[: shape.tokens] if self.head else None
        self._run(self._make_batch(self._inputs, shape, None), views, hidden, True, shape.decodes)

    def _run(
        self, batch: ForwardBatch, views: DraftViews, hidden: Tensor | None, rolls_back: bool, output_rows: int
    ) -> None:
        kept = kept_rows(views.run_starts, views.drafted, self._sampled[: len(views.drafted)])
        if rolls_back and batch.state_cache and batch.states:
            self._model.decoder.replay(batch.state_cache, batch.states, kept)
        if self.head and hidden is not None:
            self.head.first_pass(batch, hidden, views, self._sampled, kept, output_rows)
