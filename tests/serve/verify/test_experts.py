"""`vl-serve verify` on a model with experts."""

import pytest

from testbed.standins import quantizers, qwen3_moe
from tests.serve.verify.test_command import findings, verify  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("quantized", [False, True], ids=["as published", "in FP8"])
def test_a_model_with_experts_is_the_same_in_transformers(verify, tmp_path, quantized):  # noqa: F811
    def in_fp8(fused):
        return qwen3_moe.fp8_as_published(quantizers.block_fp8(qwen3_moe.matrices_of(fused), (32, 32))[1])

    change = (
        (in_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}) if quantized else (qwen3_moe.as_published,)
    )
    folder = qwen3_moe.rewritten(qwen3_moe.tiny_qwen3_moe(tmp_path / "saved"), tmp_path / "model", *change)
    assert findings(verify(folder, "--prompt", "Why?"))[-1] == ("logits", "same")
