"""Everything that one rank keeps on its device, and how it runs a `StepPlan` there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import DeviceEvent, unless_out_of_memory
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.working_memory import collective_buffer_bytes
from vl_engine.protocol.step import AdapterResult, AdapterWork, EncoderBatch, StepInputs, StepPlan
from vl_engine.structured.masks import Masks
from vl_engine.worker.acceptance import drafted_rows
from vl_engine.worker.adapter_runner import AdapterRunner
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.cpu_threads import CpuThreads
from vl_engine.worker.encoder_runner import EncoderRunner
from vl_engine.worker.graphs import Capture
from vl_engine.worker.model_runner import ModelRunner
from vl_engine.worker.peers import Peers
from vl_engine.worker.pooling_runner import PoolingRunner
from vl_engine.worker.sampling.sampler import Sampler, SamplerOutput
from vl_engine.worker.sampling.state import SampledSequence


class Sampling(NamedTuple):
    """The part of a step that needs the tokens of the step before: see `Sampler.sample`."""

    sequences: Sequence[SampledSequence]
    drafts: Mapping[int, Sequence[int]]
    masks: Mapping[int, Masks]


@dataclass(slots=True)
class StepResult:
    """A launched step, which the device may still be running. Its tensors hold their values once `end` has happened."""

    start: DeviceEvent
    decoder_start: DeviceEvent
    end: DeviceEvent
    adapters: AdapterResult | None = None
    # Whether the encoder and the decoder ran. A part of the plan that did not, ran out of memory on some rank.
    encoded: bool = False
    decoded: bool = False
    sampled: SamplerOutput | None = None
    pooled: Tensor | None = None  # in place of `sampled`, for an embedding or a reranking model: [sequences, outputs]
    guesses: Tensor | None = None  # of the MTP head: [sampled sequences, guesses]
    prompt_logprobs: Sequence[list[Tensor]] = ()  # see `ModelRunner.take_prompt_logprobs`


class Worker:
    """For each step, every rank calls `execute` and then `finish`. Only rank 0 has a sampler."""

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        pages: int,
        sampler: Sampler | None = None,
        state_slots: int = 0,
    ) -> None:
        self.model, self.limits, self.sampler = model, limits, sampler
        buffer = CollectiveBuffer(collective_buffer_bytes(model, limits), model.copier.device)
        self.adapters = AdapterRunner(model, limits)
        self.encoder_runner = EncoderRunner(model, limits, buffer, self.adapters.encoders)
        runner = PoolingRunner if model.config.pooling else ModelRunner
        self.model_runner = runner(
            model, limits, pages, self.encoder_runner.embeddings, buffer, self.adapters, state_slots
        )
        self.threads = CpuThreads()
        self._reserved: Tensor | None = None

    def execute(self, plan: StepPlan, clips: Sequence[Tensor], peers: Peers) -> None:
        """`clips` are this rank's, for an encoder batch that begins."""
        self.threads.adjust()
        self.encoder_runner.drop(plan.dropped_embeddings)
        adapters = plan.adapters and self._load_adapters(plan.adapters, peers)
        start = self.model.copier.record_event()
        result = self._result = StepResult(start, start, start, adapters)
        inputs = plan.decoder
        if plan.encoder:
            result.encoded = self._encode(plan.encoder, clips, peers)
            result.decoder_start = self.model.copier.record_event()
            lost = set() if result.encoded else {item.key for item in plan.encoder.items}
            if inputs and any(placement.key in lost for placement in inputs.placements):
                inputs = None
        self._inputs, self._peers = inputs, peers
        if inputs:
            result.decoded = all(peers.gather(self.model_runner.forward(inputs)))

    def finish(self, sampling: Sampling | None) -> StepResult:
        """Samples, and keeps the tokens on the device for the next step."""
        result, inputs, tokens = self._result, self._inputs, None
        if isinstance(self.model_runner, PoolingRunner):
            if inputs and len(inputs.logits_indices) and result.decoded:
                result.pooled = self.model_runner.take_pooled()
        elif inputs and len(inputs.logits_indices):
            if sampling and result.decoded:
                result.sampled = unless_out_of_memory(partial(self._sample, inputs, sampling))
                result.decoded = result.sampled is not None
            tokens = self.model_runner.keep_sampled(
                len(inputs.logits_indices), result.sampled.tokens if result.sampled else None
            )
        if inputs and inputs.has_drafts_to_settle:
            self._settle_drafts(inputs, sampling, tokens)
        result.prompt_logprobs, result.end = self.model_runner.take_prompt_logprobs(), self.model.copier.record_event()
        return result

    def capture_graphs(self, capture: Capture) -> None:
        self.encoder_runner.capture_graphs(capture)
        self.model_runner.capture_graphs(capture)

    def drop_graphs(self) -> None:
        self.encoder_runner.graphs = None
        self.model_runner.drop_graphs()

    def reserve(self, nbytes: int) -> bool:
        """Holds this much memory in place of what it held before. The warm-up stands in for a full cache with it."""
        self._reserved = None
        self._reserved = unless_out_of_memory(
            lambda: torch.empty(nbytes, dtype=torch.uint8, device=self.model.copier.device)
        )
        return self._reserved is not None

    def _load_adapters(self, work: AdapterWork, peers: Peers) -> AdapterResult:
        results = peers.gather(self.adapters.run(work))
        installed = [all(each) for each in zip(*(result.installed for result in results), strict=True)]
        ended = [digest for digest in results[0].read if all(digest in result.read for result in results)]
        return AdapterResult(installed, {digest: all(result.read[digest] for result in results) for digest in ended})

    def _encode(self, batch: EncoderBatch, clips: Sequence[Tensor], peers: Peers) -> bool:
        if not all(peers.all_gather(self.encoder_runner.encode(batch, clips))):
            self.encoder_runner.discard()
            return False
        if batch.blocks.stop == self.model.config.vision.depth:
            self.encoder_runner.store(batch.items)
        return True

    def _sample(self, inputs: StepInputs, sampling: Sampling) -> SamplerOutput:
        assert self.sampler
        logits, (slots, lengths) = self.model_runner.take_logits(), inputs.sampled_positions(bool(sampling.drafts))
        if inputs.head:  # the plan's lengths may count rejected drafts, which the host has read since
            lengths = np.minimum(lengths, [len(sequence.tokens) for sequence in sampling.sequences])
        return self.sampler.sample(logits, sampling.sequences, slots, lengths, sampling.drafts, sampling.masks)

    def _settle_drafts(self, inputs: StepInputs, sampling: Sampling | None, tokens: Tensor | None) -> None:
        """Only rank 0 knows whether the step has succeeded so far, and what the constraints allow."""
        result = self._result
        own = drafted_rows(inputs, sampling.drafts, result.sampled) if sampling and result.decoded else None
        if (drafted := self._peers.broadcast(own)) is None:
            return
        guesses = self.model_runner.settle_drafts(drafted, tokens)
        result.guesses, result.decoded = guesses[0] if guesses else None, all(self._peers.gather(guesses is not None))
        if not result.decoded:
            result.sampled = None
