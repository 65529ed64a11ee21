"""`vl-serve verify` on models with recurrent state."""

import pytest

from testbed.standins.quantized_hybrids import quantized_as_published
from testbed.standins.qwen3_5 import cached_hybrid
from tests.serve.verify.test_command import findings, verify  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_dense_hybrid_is_the_same_in_transformers_in_every_built_in_case(verify):  # noqa: F811
    found = findings(verify(cached_hybrid(mtp=True, experts=False)))
    assert found.count(("logits", "same")) == 6 and {verdict for _, verdict in found} == {"same"}


def test_a_hybrid_with_experts_in_fp8_is_the_same_in_transformers(verify, tmp_path):  # noqa: F811
    folder, _ = quantized_as_published(cached_hybrid(mtp=True, experts=True), tmp_path, "fp8")
    assert findings(verify(folder, "--prompt", "Why?"))[-1] == ("logits", "same")


def test_in_bfloat16_with_an_8_bit_cache_a_hybrid_is_within_its_allowance(verify):  # noqa: F811
    flags = "--prompt", "Why?", "--dtype", "bfloat16", "--kv-cache-dtype", "int8"
    stage, verdict = findings(verify(cached_hybrid(mtp=True, experts=False), *flags))[-1]
    assert stage == "logits" and verdict != "DIFFERS"
