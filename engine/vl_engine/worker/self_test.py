"""A rank's self-test at start-up: its kernels against their references, and its graphs against eager steps."""

import dataclasses
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, vision_dtype
from vl_engine.errors import StartupError
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.protocol.startup import CandidateCrashed
from vl_engine.protocol.step import ZERO_STATE, HeadInputs, MediaPlacement, StateInputs, StepInputs
from vl_engine.worker.graphs import Capture
from vl_engine.worker.input_layout import StepShape
from vl_engine.worker.startup_channel import StartupChannel
from vl_engine.worker.worker import Worker
from vl_kernels import ALL_GRAPHS, GraphKind, KernelError, Kernels, KernelTrial, PoisonedContext, self_test
from vl_kernels.device import device_name

_OPERATION, _GRAPHS = "step", "cuda_graphs"
_IMAGE = b"the self-test's image"
# Of the result's norm. Both sides run the same kernels on the same shapes; only a collective's order may differ.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-2, torch.bfloat16: 3e-2}


def choose_kernels(
    model: VisionLanguageModel, device: torch.device, dtype: torch.dtype, backend: str, channel: StartupChannel
) -> dict[torch.dtype, Kernels]:
    """The kernels for the decoder's type and for the vision encoder's."""
    chosen = {}
    for each in dict.fromkeys((dtype, vision_dtype(dtype))):
        try:
            chosen[each], report = self_test(
                device,
                each,
                kernel_shapes(model),
                attention_backend=backend,
                excluded=channel.excluded,
                announce=channel.announce,
            )
        except PoisonedContext as error:
            raise CandidateCrashed(error.candidate_id, error.reason) from error
        except KernelError as error:
            raise StartupError(str(error)) from error
        channel.announce(None)
        channel.report_trials(report.lines(), report.trials, report.device)
    return chosen


def capturable_graphs(kernels: dict[torch.dtype, Kernels], dtype: torch.dtype) -> frozenset[GraphKind]:
    """In float16 the decoder and the vision encoder have kernels of their own."""
    return kernels[dtype].capturable - {"vision"} | kernels[vision_dtype(dtype)].capturable & {"vision"}


def capture_and_check_graphs(
    worker: Worker, capture: Capture, capturable: frozenset[GraphKind], channel: StartupChannel
) -> bool:
    """`try_graphs`, and its report. Returns False if memory ran out."""
    if outcome := try_graphs(worker, capture, capturable, channel):
        channel.report_trials([f"  {outcome}"], [outcome], device_name(worker.model.copier.device))
    return outcome is not None


def try_graphs(
    worker: Worker, capture: Capture, capturable: frozenset[GraphKind], channel: StartupChannel
) -> KernelTrial | None:
    """Leaves the worker with graphs that passed on every rank, or with none. Returns None if memory ran out."""
    trial, candidate_id = partial(KernelTrial, _OPERATION, _GRAPHS), f"{_OPERATION}/{_GRAPHS}"
    kinds = capturable.intersection(*channel.all_gather(capturable))
    uncapturable = f"a graph cannot replay a kernel of these steps: {', '.join(sorted(ALL_GRAPHS - kinds))}"
    if reason := channel.excluded.get(candidate_id):
        outcome = trial("failed", reason=reason)
    elif not kinds & {"decode", "vision"}:
        outcome = trial("unavailable", reason=uncapturable)
    else:

        def capture_and_compare() -> dict[str, float]:
            if "vision" in kinds:
                worker.encoder_runner.capture_graphs(capture)
            if "decode" in kinds:
                worker.model_runner.capture_graphs(capture, kinds)
            return graph_errors(worker)

        with channel.risky_trial(candidate_id):
            errors = unless_out_of_memory(capture_and_compare)
        if errors is None:
            return None
        every_error = (each for own in channel.all_gather(errors) for each in own.items())
        name, error = max(every_error, key=lambda each: each[1], default=("", 0.0))
        if error <= _TOLERANCE[vision_dtype(worker.model.dtype)]:
            outcome = trial("chosen", error=error, reason="" if kinds == ALL_GRAPHS else uncapturable)
        else:
            outcome = trial("failed", error=error, reason=f"the replay of {name} differs from the eager step")
            worker.drop_graphs()
    return outcome


def graph_errors(worker: Worker) -> dict[str, float]:
    """How far the smallest and the largest graph of each kind are from eager runs, on inputs they have not seen.

    The eager run is padded as the graph is. With other shapes, rounding would differ, and grow from layer to layer.
    """
    return dict(_decoder_errors(worker)) | dict(_vision_errors(worker))


def _decoder_errors(worker: Worker) -> Iterator[tuple[str, float]]:
    runner, graphs, model = worker.model_runner, worker.model_runner.graphs, worker.model
    if not graphs:
        return
    config, generator = model.config, torch.Generator().manual_seed(0)
    image = torch.randn((2, config.vision.outputs, config.width), generator=generator)
    worker.encoder_runner.embeddings[_IMAGE] = image.to(model.copier.device, model.dtype)
    # One sequence decodes in the last batch slot and page. Another prefills in the first, where there is room for it.
    last = worker.limits.max_seqs - 1, runner.kv_cache.pages - 1
    runner.kv_cache.clear_page(last[1])  # an MTP head reads its keys for this prompt, which no step here writes
    prompt = _made_up_step([(*last, 0, 4)], decodes=0)
    runner.run_eagerly(prompt, StepShape.of(prompt))
    decode, chunk = [(*last, 4, 5)], [(0, 0, 0, 4)]
    steps: tuple[tuple[str, list[StepShape], StepInputs], ...] = (
        ("decode step", graphs.decode_shapes, _made_up_step(decode, decodes=1)),
        ("mixed step", graphs.mixed_shapes, _made_up_step(decode * all(last) + chunk, decodes=int(all(last)))),
    )
    if runner.adapter_graphs:
        steps += tuple((f"{kind} with an adapter", shapes, _adapted(step)) for kind, shapes, step in steps)
    worker.adapters.factors[:1].uniform_(-0.02, 0.02)  # filling a slot leaves nothing of this
    worker.adapters.ranks[:, :1] = worker.limits.adapter_rank
    for kind, shapes, step in steps:
        for shape in dict.fromkeys(shapes[:1] + shapes[-1:]):
            inputs = dataclasses.replace(step, positions=step.positions + shape.tokens)  # new keys for the cache
            rows = len(inputs.kv_slots if model.decoder.mtp else inputs.logits_indices)  # the head needs every token's
            replayed = runner.replay(inputs, shape)[:rows].clone()
            eager = runner.run_eagerly(inputs, shape)[: len(replayed)]
            yield f"a {kind} of {shape.tokens} tokens", _error(replayed, eager)
    worker.encoder_runner.drop([_IMAGE])
    yield from _draft_errors(worker, _made_up_step([(*last, 4, 5), (*last, 5, 6)], decodes=2), graphs.decode_shapes)


def _draft_errors(worker: Worker, step: StepInputs, shapes: list[StepShape]) -> Iterator[tuple[str, float]]:
    """`step` has a draft of one token, which turns out wrong. The graphs settle it, and then what they captured."""
    runner, drafts = worker.model_runner, worker.model_runner.drafts
    shapes = [shape for shape in shapes if shape.decodes >= step.num_decodes]
    if not (drafts and runner.states and step.states and shapes):
        return
    head = HeadInputs(np.zeros(2, bool), np.array([-1, -2]), np.array([PAGE_SIZE]), guesses=1) if drafts.head else None
    states = step.states._replace(tentative=np.ones(2, bool))
    step = dataclasses.replace(step, decode_token_ids=np.array([1, 2]), states=states, head=head)
    (sampled,), written = worker.model.copier.upload(np.array([3, 4])), runner.states.cache.all_layers.matrices[:, 1]
    for shape in dict.fromkeys([shapes[0], shapes[-1]]):
        outcomes = []
        for context in nullcontext(), drafts.without_replays():
            written.zero_()
            with context:
                runner.replay(dataclasses.replace(step, positions=step.positions + shape.tokens), shape)
                if runner.settle_drafts(np.array([0, 2]), sampled) is None:
                    raise MemoryError
                outcomes.append([written.clone(), *(drafts.head.trace() if drafts.head else ())])
        yield f"the end of a step of {shape.tokens} tokens", max(map(_error, *outcomes))


def _vision_errors(worker: Worker) -> Iterator[tuple[str, float]]:
    model, graphs = worker.model, worker.encoder_runner.graphs
    if not graphs:
        return
    vision, generator = model.config.vision, torch.Generator().manual_seed(0)
    for size in dict.fromkeys(graphs.buckets[:1] + graphs.buckets[-1:]):
        frames = [vision.frame_size(2, 5), vision.frame_size(1, 1)]
        shapes = [(1, height, width, 3) for width, height in frames[: size // vision.grid(1, frames[0]).patches]]
        clips = [torch.randint(256, shape, dtype=torch.uint8, generator=generator) for shape in shapes]
        batch = model.vision.embed(clips, model.pixels)
        replayed = torch.stack(graphs.replay(batch, size))[:, : len(batch.reading_order)]
        eager = torch.stack(graphs.run_eagerly(batch, size))[:, : len(batch.reading_order)]
        yield f"the vision encoder on {size} patches", _error(replayed, eager)


def _made_up_step(sequences: list[tuple[int, int, int, int]], decodes: int) -> StepInputs:
    """Each sequence is a batch slot, its one page, and its first and end positions. A chunk ends with an image."""
    slots, pages, firsts, ends = np.array(sequences).T
    places, starts = np.concatenate(list(map(np.arange, firsts, ends))), np.cumsum([0, *(ends - firsts)])
    return StepInputs(
        num_decodes=decodes,
        chunk_token_ids=places[decodes:] + 1,
        positions=places[:, None].repeat(3, axis=1),
        kv_slots=pages.repeat(ends - firsts) * PAGE_SIZE + places,
        batch_slots=slots,
        seq_lens=ends,
        query_starts=starts,
        logits_indices=starts[1:] - 1,
        table_updates=np.stack([slots, np.zeros_like(slots), pages]),
        placements=[MediaPlacement(_IMAGE, 0, end - 2, 2) for end in starts[decodes + 1 :].tolist()],
        # Each writes a state that it does not read, so that the step can be repeated. Decodes go on from the prompt's.
        states=StateInputs(
            sources=np.where(firsts > 0, 0, ZERO_STATE),
            targets=np.where(firsts > 0, 1, 2 if decodes else 0),
            saves=np.full(len(places), -1),
            tentative=np.zeros(decodes, bool),
        ),
    )


def _adapted(step: StepInputs) -> StepInputs:
    return dataclasses.replace(step, adapter_slots=np.zeros_like(step.kv_slots))


def _error(actual: Tensor, expected: Tensor) -> float:
    """Values that are not finite on both sides are the model's fault, not the graph's. The warm-up reports those."""
    actual, expected = (each.float().nan_to_num(1e4, 1e4, -1e4) for each in (actual, expected))
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).item()
