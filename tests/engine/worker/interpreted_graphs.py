"""Graphs replayed by the recorder. test_graphs.py runs these in a process whose Triton kernels are interpreted."""

import multiprocessing
from collections import Counter

import pytest
import torch

from testbed.graph_recorder import record
from testbed.harness import Harness, assert_matches, greedy, logprob_gap, user
from testbed.standins import Oracle, picture
from testbed.standins.adapters import DECODER, adapted
from vl_engine.lora.store import AdapterStore
from vl_engine.worker import graphs, self_test
from vl_engine.worker.input_layout import split
from vl_engine.worker.startup_channel import StartupChannel
from vl_kernels import ALL_GRAPHS

CONVERSATIONS = [[user("Hi")], [user(picture(1, 140, 56), "What?")]]  # the picture has two windows
SETTINGS = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_num_batched_patches": 256, "async_scheduling": True}


@pytest.fixture(scope="module")
def references(tiny_checkpoint):
    oracle = Oracle(tiny_checkpoint)
    return [oracle.answer(messages, 4, ignore_eos=True) for messages in CONVERSATIONS]


def test_decode_mixed_and_vision_graphs_give_transformers_answers(tiny_checkpoint, references, monkeypatch):
    harness, kinds, replay = (
        Harness(tiny_checkpoint, capture=record, **SETTINGS),
        Counter(),
        graphs.DecoderGraphs.replay,
    )

    def counted(self, flat, shape):
        kinds["decode" if not shape.chunks else "mixed" if split(flat, shape).seq_lens[0] else "prefill"] += 1
        return replay(self, flat, shape)

    monkeypatch.setattr(graphs.DecoderGraphs, "replay", counted)
    harness.model.vision.blocks[:] = [None] * len(harness.model.vision.blocks)  # so only a replay can run them
    harness.model.decoder.layers[:] = [None] * len(harness.model.decoder.layers)
    (first,) = harness.submit(CONVERSATIONS[0], greedy(4))
    while not any(sequence.decoding for sequence in harness.core.scheduler.running):
        harness.step()
    (second,) = harness.submit(CONVERSATIONS[1], greedy(4))
    harness.wait_until_decoded(1)
    harness.finish()
    assert_matches(first, references[0])
    assert_matches(second, references[1])
    assert kinds.keys() == {"prefill", "mixed", "decode"}


def test_adapters_replay_in_graphs_after_their_slot_is_refilled(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "vision_buckets", lambda _: [])
    monkeypatch.setattr(graphs, "decode_buckets", lambda _: [2])
    monkeypatch.setattr(graphs, "mixed_buckets", lambda _: [(32, 2)])
    settings = SETTINGS | {"enable_lora": True, "max_loras": 1}
    harness, oracle = Harness(tiny_checkpoint, capture=record, **settings), Oracle(tiny_checkpoint)
    harness.model.decoder.layers[:] = [None] * len(harness.model.decoder.layers)  # so only a replay can run them
    store, messages = AdapterStore(harness.checkpoint, harness.settings), CONVERSATIONS[0]
    expected = [(harness.submit(messages, greedy(2))[0], oracle.answer(messages, 2, ignore_eos=True))]
    for name, modules in ("first", DECODER), ("second", ["v_proj"]):
        reference = adapted(oracle, tmp_path / name, target_modules=modules).answer(messages, 2, ignore_eos=True)
        prompt = harness.prompt(messages, store.add(name, str(tmp_path / name)))
        expected.append((harness.submit(prompt, greedy(2))[0], reference))
    harness.finish()
    for answer, reference in expected:
        assert_matches(answer, reference)


def bake_a_python_value(monkeypatch):
    """Takes the first position from the host's copy of the inputs, which a replay never reads again."""
    write, init, host = graphs.DecoderGraphs._write, graphs.DecoderGraphs.__init__, {}

    def faulty(run):
        def run_with_baked_position(flat, shape, media):
            flat = flat.clone()
            split(flat, shape).positions[:3].fill_(int(split(host["flat"], shape).positions[0]))
            return run(flat, shape, media)

        return run_with_baked_position

    monkeypatch.setattr(graphs.DecoderGraphs, "_write", lambda self, flat: write(self, host.update(flat=flat) or flat))
    monkeypatch.setattr(graphs.DecoderGraphs, "__init__", lambda self, run, *rest: init(self, faulty(run), *rest))


def rebind_the_inputs(monkeypatch):
    def write(self, flat):
        (self.inputs,) = self._copier.upload(flat)

    monkeypatch.setattr(graphs.DecoderGraphs, "_write", write)


def rebind_the_media(monkeypatch):
    init = graphs.DecoderGraphs.__init__

    def faulty(self, *arguments):
        init(self, *arguments)
        self.media = self.media.clone()

    monkeypatch.setattr(graphs.DecoderGraphs, "__init__", faulty)


def test_the_self_test_notices_graphs_that_do_not_see_the_images(tiny_checkpoint, monkeypatch):
    rebind_the_media(monkeypatch)
    monkeypatch.setattr(graphs, "vision_buckets", lambda _: [])
    settings = SETTINGS | {"max_num_batched_tokens": 16}
    errors = self_test.graph_errors(Harness(tiny_checkpoint, capture=record, **settings).worker)
    assert {error for step, error in errors.items() if "decode" in step} == {0}
    assert errors["a mixed step of 16 tokens"] > 0.1


def test_a_baked_value_passes_when_the_python_runs_again_and_fails_in_the_recorder(
    tiny_checkpoint, references, monkeypatch
):
    bake_a_python_value(monkeypatch)
    monkeypatch.setattr(graphs, "mixed_buckets", lambda _: [])
    rerun, recorded = (
        Harness(tiny_checkpoint, capture=capture, **SETTINGS).answer(CONVERSATIONS[0], greedy(4))
        for capture in (lambda run: run, record)
    )
    assert_matches(rerun, references[0])
    assert logprob_gap(recorded, references[0]) > 0.01


@pytest.mark.parametrize("plant", [bake_a_python_value, rebind_the_inputs])
def test_the_self_test_catches_a_faulty_graph_and_eager_steps_take_over(
    tiny_checkpoint, references, monkeypatch, plant
):
    plant(monkeypatch)
    monkeypatch.setattr(graphs, "mixed_buckets", lambda _: [])
    monkeypatch.setattr(graphs, "vision_buckets", lambda _: [])
    harness, (supervisor, rank) = Harness(tiny_checkpoint, **SETTINGS), multiprocessing.Pipe()
    channel = StartupChannel(0, rank, [], {})
    assert self_test.capture_and_check_graphs(harness.worker, record, ALL_GRAPHS, channel)
    *_, report = (supervisor.recv() for _ in range(3))
    assert channel.failures == {("step", "cuda_graphs")} and "the replay of a decode step" in report.warnings[0]
    assert_matches(harness.answer(CONVERSATIONS[0], greedy(4)), references[0])


def test_reading_the_device_during_a_capture_is_refused():
    with pytest.raises(RuntimeError, match="not permitted during a capture"):
        record(lambda: torch.ones(2).tolist())
