"""A checkpoint's defaults never undo what a request asks for."""

import json
import shutil

import pytest

from tests.engine.inputs.shorthand import builder, opened
from vl_engine import LLM, SamplingParams
from vl_engine.protocol.request import Prompt

QWEN = {"do_sample": True, "temperature": 0.1, "top_k": 1, "top_p": 0.001}


@pytest.fixture(scope="module")
def llm(tiny_checkpoint, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("greedy") / "model")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | QWEN))
    with LLM(str(folder), max_model_len=64) as llm:
        yield llm


def different_answers(llm, params):
    params.n, params.max_tokens, params.seed = 8, 6, 0
    return len({tuple(output.token_ids) for output in llm.generate("a", params, use_tqdm=False)[0].outputs})


def test_a_greedy_checkpoint_samples_at_the_requests_temperature_and_only_then(llm):
    assert different_answers(llm, SamplingParams(temperature=5)) == 8
    assert different_answers(llm, SamplingParams()) == 1
    assert different_answers(llm, SamplingParams(temperature=5, top_k=1)) == 1
    defaults = llm.get_default_sampling_params()
    defaults.temperature = 5
    assert different_answers(llm, defaults) == 8


def test_an_answer_runs_to_the_end_of_the_context_unless_max_tokens_is_given(llm):
    [result] = llm.generate("a", SamplingParams(temperature=0, ignore_eos=True), use_tqdm=False)
    assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 64


@pytest.mark.parametrize(
    ("checkpoint", "operator", "asked", "expected"),
    [
        ({"top_p": 0.001, "top_k": 50}, {}, {"temperature": 1}, (1, 50, 1)),
        ({"top_k": 1}, {"temperature": 0.7}, {}, (0.7, 0, 1)),
        ({}, {"top_k": 1, "temperature": 0.1}, {"temperature": 1}, (1, 0, 1)),
        ({"temperature": 0.7}, {"top_k": 1}, {}, (0.7, 1, 1)),
        ({"top_k": 1, "temperature": 1.0}, {}, {"top_k": 50}, (1, 50, 1)),
        (QWEN, {}, {"top_k": 50}, (0.1, 50, 1)),
        (QWEN, {}, {"top_p": 1}, (0.1, 1, 1)),
        ({"temperature": 0.7, "top_k": 20, "top_p": 0.8}, {}, {"temperature": 1}, (1, 20, 0.8)),
    ],
)
def test_each_spelling_of_greedy_yields_to_a_later_temperature(monkeypatch, checkpoint, operator, asked, expected):
    monkeypatch.setattr(opened()[0], "sampling_defaults", checkpoint)
    params = builder(override_generation_config=operator).request("a", Prompt([1]), SamplingParams(**asked)).params
    assert (params.temperature, params.top_k, params.top_p) == expected
