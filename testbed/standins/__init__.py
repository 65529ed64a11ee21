"""Checkpoints that stand in for Qwen's, in its true format, and transformers as the oracle for them."""

from testbed.standins.checkpoints import benchmark, cached, smollm, tiny
from testbed.standins.idefics3 import GRANITE_DOCLING, SMOLVLM, downloaded, tiny_idefics3
from testbed.standins.oracle import Oracle, Reference
from testbed.standins.pictures import data_url, picture
from testbed.standins.qwen3 import benchmark_qwen3, tiny_qwen3

__all__ = [
    "GRANITE_DOCLING",
    "SMOLVLM",
    "Oracle",
    "Reference",
    "benchmark",
    "benchmark_qwen3",
    "cached",
    "data_url",
    "downloaded",
    "picture",
    "smollm",
    "tiny",
    "tiny_idefics3",
    "tiny_qwen3",
]
