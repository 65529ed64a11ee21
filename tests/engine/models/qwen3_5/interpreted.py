"""Answers a saved case in recorded graphs. test_hybrid_parity.py runs this with the Triton kernels interpreted."""

import sys

import torch

from testbed.drafts import free_drafts
from testbed.graph_recorder import record
from testbed.harness import Harness, assert_matches, greedy
from vl_engine.worker import graphs, self_test

if __name__ == "__main__":
    graphs.mixed_buckets = lambda _: [(32, 1)]  # each capture takes seconds
    graphs.decode_buckets = lambda _: [4]
    graphs.vision_buckets = lambda _: []
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "async_scheduling": True}
    harness = free_drafts(Harness(sys.argv[2], capture=record, **settings))
    decoder = harness.model.decoder
    if decoder.mtp:
        errors = self_test.graph_errors(harness.worker)
        assert errors["the end of a step of 4 tokens"] == max(errors.values()) == 0, errors
    # So only a replay can run these.
    decoder.layers[:], decoder.replay = [None] * len(decoder.layers), None
    if decoder.mtp:
        harness.worker.model_runner.drafts.head._next_pass = None
        harness.core.planner.head._step_share = 0.0  # beside only two layers, a second guess would not pay
    messages, expected = torch.load(sys.argv[1], weights_only=False)
    answer = harness.answer(messages, greedy(len(expected.token_ids)))
    assert_matches(answer, expected)
    assert len(answer.prompt.token_ids) > 32
    assert harness.core.counters.accepted_draft_tokens >= (4 if decoder.mtp else 0)
