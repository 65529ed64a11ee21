"""Steps padded to a graph's shape, and replayed without their Python."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine.planning.buckets import CHUNKS_IN_A_GRAPH
from vl_engine.protocol.startup import CandidateCrashed
from vl_engine.worker.input_layout import StepShape
from vl_engine.worker.self_test import capture_and_check_graphs
from vl_engine.worker.startup_channel import StartupChannel
from vl_kernels import ALL_GRAPHS


@pytest.mark.slow
def test_the_recorder_replays_graphs_rightly_and_exposes_planted_faults(request):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command.append(Path(__file__).with_name("interpreted_graphs.py"))
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("checkpoint", ["tiny_checkpoint", "tiny_qwen2_checkpoint"])
def test_a_crowd_of_requests_answers_alike_padded_and_eager(request, checkpoint):
    video = {"type": "video", "video": [picture(n, 84, 56) for n in range(4)]}
    conversations = [[user(picture(n, 56 + 28 * n, 168 - 14 * n), "What is this?" * (n % 3))] for n in range(9)]
    conversations += [[{"role": "user", "content": [video]}], *([user("Hello " * 9 * n)] for n in range(1, 4))]

    def answers(**options):
        harness, found = Harness(request.getfixturevalue(checkpoint), max_num_batched_tokens=96, **options), []
        for messages in conversations:
            found += harness.submit(messages, greedy(30))
            harness.step()
        harness.finish()
        return found

    for padded, eager in zip(answers(capture=lambda run: run, async_scheduling=True), answers(), strict=True):
        assert padded.token_ids == eager.token_ids
        assert [each.chosen for each in padded.logprobs] == pytest.approx([e.chosen for e in eager.logprobs], abs=1e-4)


def test_a_step_takes_the_smallest_graph_that_holds_it_or_none(tiny_checkpoint):
    harness = Harness(tiny_checkpoint, capture=lambda run: run, max_num_seqs=256, max_model_len=64)
    shape_for = harness.worker.model_runner.graphs.shape_for
    assert shape_for(StepShape(3, 3)) == StepShape(4, 4)
    assert shape_for(StepShape(40, 2, 1, 3))[:2] == (64, 8)
    assert shape_for(StepShape(100, 70, 2, 72))[:2] == (128, 128)
    assert shape_for(StepShape(513, 0, 1, 1)) is shape_for(StepShape(40, 0, CHUNKS_IN_A_GRAPH + 1, 1)) is None


@pytest.fixture
def channel():
    supervisor, rank = multiprocessing.Pipe()
    with supervisor, rank:
        yield StartupChannel(0, rank, [], {})


def test_a_capture_that_raises_asks_for_a_restart_without_graphs(tiny_checkpoint, channel):
    def capture(run):
        raise RuntimeError("operation not permitted when stream is capturing")

    worker = Harness(tiny_checkpoint).worker
    with pytest.raises(CandidateCrashed) as crash:
        capture_and_check_graphs(worker, capture, ALL_GRAPHS, channel)
    channel.excluded = {crash.value.candidate_id: crash.value.reason}
    assert capture_and_check_graphs(worker, capture, ALL_GRAPHS, channel)
    assert (worker.model_runner.graphs, channel.failures) == (None, {("step", "cuda_graphs")})


def test_kernels_that_read_the_device_get_no_graphs_and_no_warning(tiny_checkpoint, channel):
    worker = Harness(tiny_checkpoint).worker
    assert capture_and_check_graphs(worker, lambda run: run, frozenset(), channel)
    assert (worker.model_runner.graphs, channel.failures) == (None, set())


@pytest.mark.parametrize(
    "lost",
    [{"vision"}, {"mixed"}, {"adapter"}, {"decode", "mixed", "adapter"}],
    ids=lambda kinds: "-".join(sorted(kinds)),
)
def test_a_fallback_turns_off_only_the_graphs_that_hold_it(tiny_checkpoint, channel, lost):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_num_batched_patches": 256}
    harness = Harness(tiny_checkpoint, enable_lora=True, max_loras=1, max_lora_rank=16, **sizes)
    assert capture_and_check_graphs(harness.worker, lambda run: run, ALL_GRAPHS - lost, channel)
    decoder = harness.worker.model_runner
    captured = {
        "vision": harness.worker.encoder_runner.graphs,
        "decode": decoder.graphs,
        "mixed": decoder.graphs and decoder.graphs.mixed_shapes,
        "adapter": decoder.adapter_graphs,
    }
    assert {kind for kind, graphs in captured.items() if not graphs} == lost
    assert harness.answer([{"role": "user", "content": "Hi"}]).token_ids
