"""Answers a saved case in recorded graphs. test_parity.py runs this with the Triton kernels interpreted."""

import sys

import torch

from testbed.graph_recorder import record
from testbed.harness import Harness, assert_matches, greedy
from testbed.standins import cached, tiny_qwen3
from vl_engine.worker import graphs

if __name__ == "__main__":
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 48, "max_num_batched_patches": 256}
    graphs.mixed_buckets = lambda _: [(48, 1)]  # each capture takes seconds
    graphs.decode_buckets = lambda _: [1]
    harness = Harness(sys.argv[2] if sys.argv[2:] else cached(tiny_qwen3), capture=record, **settings)
    for layers in harness.model.vision.blocks, harness.model.decoder.layers:
        layers[:] = [None] * len(layers)  # so only a replay can run them
    messages, expected = torch.load(sys.argv[1], weights_only=False)
    assert_matches(harness.answer(messages, greedy(len(expected.token_ids))), expected)
