"""Trained models, quantised, answer rightly over HTTP."""

import pytest

from testbed.standins.quantized import quantized
from tests.serve.servers import serving, start_engine
from vl_engine.demo.drawings import example


def test_the_demo_in_awq_with_an_8_bit_cache_answers_about_pictures(tmp_path):
    folder, _ = quantized(tmp_path / "demo", "demo-awq")
    questions = [example(seed, kind) for seed in range(4) for kind in ("colour", "which")]
    with start_engine(folder, quantization="awq_marlin", kv_cache_dtype="int8") as engine, serving(engine) as api:
        assert [api.text(each.messages()) for each in questions] == [each.answer for each in questions]


@pytest.mark.slow
def test_smollm_in_fp8_with_an_8_bit_cache_knows_the_capital_of_france(smollm_checkpoint):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    settings = {"quantization": "fp8", "kv_cache_dtype": "int8", "max_model_len": 1024}
    with start_engine(smollm_checkpoint, **settings) as engine, serving(engine, smollm_checkpoint) as api:
        assert api.text(question, temperature=0, max_tokens=7) == "The capital of France is Paris."
