"""What only a GPU runs, checked as far as a CPU can: the Triton kernels, the graphs' buffers, and host syncs."""

import dataclasses
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from testbed.drafts import FREE
from testbed.harness import Harness, assert_same_output, greedy, user
from testbed.standins import picture
from testbed.standins.qwen3_5 import cached_hybrid
from tests.engine.worker.fake_cuda import FakeCopier, without_a_driver
from vl_engine import LLM, SamplingParams, StructuredOutputsParams
from vl_engine.core import outputs
from vl_engine.core.pixel_loader import PixelLoader
from vl_engine.core.rates import RateEstimator
from vl_engine.scheduler.planner import StepPlanner
from vl_engine.worker.sampling.sampler import SamplerOutput

CONVERSATIONS = [[user(picture(1, 140, 84), "What is this?")], [user("Hello")], [user("Tell me about the harbour.")]]


def test_the_whole_engine_on_the_triton_kernels_matches_the_references(tiny_checkpoint, monkeypatch, tmp_path):
    def answers():
        with LLM(str(tiny_checkpoint), device="cpu", max_num_batched_tokens=48) as llm:
            results = llm.chat(CONVERSATIONS[:2], greedy(3), use_tqdm=False)
            with open(f"/proc/{llm._engine.info.pids[0]}/maps") as libraries:
                loaded = libraries.read()
            assert "llvmlite" not in loaded
            return results, "libtriton" in loaded

    with monkeypatch.context() as without_avx2:  # or the Numba kernels would stand in for the references
        without_avx2.setenv("ATEN_CPU_CAPABILITY", "default")
        references, references_loaded_triton = answers()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernels, kernels_loaded_triton = answers()
    assert kernels_loaded_triton and not references_loaded_triton
    for ours, theirs in zip(kernels, references, strict=True):
        assert_same_output(ours, theirs)


def test_decoding_from_the_graphs_padded_buffers_matches_eager(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("vl_engine.worker.graphs.mixed_buckets", lambda _: [])
    monkeypatch.setattr("vl_engine.worker.graphs.vision_buckets", lambda _: [])
    replays = []

    def capture(run):
        run()

        def replay():
            replays.append(len(hidden := run()))
            return hidden

        return replay

    def answers(**options):
        harness = Harness(tiny_checkpoint, async_scheduling=True, max_num_seqs=3, **options)
        answers = [harness.submit(m, greedy(10 * number))[0] for number, m in enumerate(CONVERSATIONS, 1)]
        harness.finish()
        return answers

    for graphed, eager in zip(answers(capture=capture), answers(), strict=True):
        assert graphed.token_ids == eager.token_ids
        assert [step.chosen for step in graphed.logprobs] == pytest.approx([s.chosen for s in eager.logprobs], abs=1e-4)
    assert set(replays) == {1, 2, 4}


class Watch(TorchDispatchMode):
    """Notes each operation that would make the host wait. Reading a value raises in the fake mode by itself."""

    def __init__(self, copier):
        super().__init__()
        self.copier, self.faults, self.operations = copier, [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self.operations += any(tensor.is_cuda for tensor in tensors)
        if len({tensor.device.type for tensor in tensors}) > 1:
            staged = args[0].is_cuda or any(args[0] is tensor for tensor in self.copier.pinned)
            non_blocking = args[2:] == (True,) if "copy_." in str(operation) else (kwargs or {}).get("non_blocking")
            if not (staged and non_blocking):
                self.faults.append(str(operation))
        return result


@pytest.fixture
def hybrid_checkpoint():
    """With an MTP head. The host cannot read its fake guesses, so it takes each for the token that it will sample."""

    def read(planner, step, result):
        assert result.guesses is None or result.guesses.device.type == "cpu"
        rows = [[200] * (0 if result.guesses is None else result.guesses.shape[1])] * len(step.batch.sampled)
        planner.head.read(step.batch.sampled, rows)

    with mock.patch.object(StepPlanner, "read", read), mock.patch.object(RateEstimator, "step_cost", lambda *_: FREE):
        yield cached_hybrid(mtp=True, experts=False)


@pytest.mark.parametrize(
    ("checkpoint", "graphs"),
    [
        ("tiny_checkpoint", False),
        ("tiny_checkpoint", True),
        ("tiny_qwen3_checkpoint", False),
        ("hybrid_checkpoint", True),
    ],
)
def test_a_step_on_fake_cuda_tensors_has_no_host_sync_and_no_stray_cpu_tensor(request, checkpoint, monkeypatch, graphs):
    folder, launched = request.getfixturevalue(checkpoint), without_a_driver(monkeypatch)

    def read(output):
        assert all(tensor.device.type == "cpu" for tensor in output.host)
        return [200] * len(output.tokens), [True] * len(output.tokens), {}

    def at_once(loader, entry, media, source):
        """Decodes in a thread, which the fake mode does not reach, and turns the pixels into fake ones."""
        threads = loader._threads[loader._started[entry].size]
        pieces, seconds = threads.submit(loader._load, entry, media, source).result()
        done = Future()
        done.set_result(([(key, copier.pin(clip)) for key, clip in pieces], seconds))
        loader._on_done(entry, done)

    monkeypatch.setattr(PixelLoader, "_start_thread", lambda *_: None)
    monkeypatch.setattr(PixelLoader, "_decode", at_once)
    monkeypatch.setattr(SamplerOutput, "read", read)
    monkeypatch.setattr(outputs, "pack_records", lambda parts: np.zeros((len(parts[0]), 6), np.int32))
    everything = SamplingParams(
        top_p=0.9,
        min_p=0.1,
        repetition_penalty=1.1,
        presence_penalty=1,
        logit_bias={1: 1},
        min_tokens=2,
        logprobs=2,
        max_tokens=16,
    )
    requests = [
        (CONVERSATIONS[0], everything),
        (
            CONVERSATIONS[1],
            dataclasses.replace(everything, top_k=5, frequency_penalty=1, prompt_logprobs=2, bad_words=["a b"]),
        ),
        (CONVERSATIONS[2], greedy(1, structured_outputs=StructuredOutputsParams(regex="(?s:.)+"))),
        ([{"role": "user", "content": [{"type": "video", "video": [picture(n) for n in range(4)]}]}], greedy()),
    ]
    with FakeTensorMode() as mode:
        copier = FakeCopier()
        options = {"load_format": "dummy", "dtype": "bfloat16", "max_num_batched_tokens": 64, "async_scheduling": True}
        harness = Harness(folder, copier=copier, capture=(lambda run: run) if graphs else None, **options)
    answers = [harness.submit(*each)[0] for each in requests]
    with mode, Watch(copier) as watch:
        harness.finish()
        assert watch.faults == []
        torch.zeros(1).to(copier.device)
        assert watch.faults, "the watch must notice a blocking copy"
    assert [len(answer.token_ids) for answer in answers] == [16, 16, 1, 8]
    assert watch.operations > 1000 and len(launched) >= 6
    assert bool(harness.core.counters.accepted_draft_tokens) == bool(harness.model.decoder.mtp)
