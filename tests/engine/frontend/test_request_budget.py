"""A request whose sizes each pass their own limit is still bounded as a whole, and its lists are held once."""

import asyncio
import pickle

import pytest

from tests.engine.inputs.shorthand import opened, refused
from vl_engine import SamplingParams
from vl_engine.config.settings import EngineSettings
from vl_engine.frontend.generation import Frontend
from vl_engine.inputs.prompts.raw import RawPrompt

IDS = list(range(256))
BIAS = dict.fromkeys(reversed(IDS), 1.5)


def prepared(prompts, params, trusted=False, length=1, **settings):
    checkpoint, tokenizer = opened()
    frontend = Frontend(
        EngineSettings(model=str(checkpoint.folder), max_model_len=32768, **settings),
        checkpoint,
        tokenizer,
        trusted=trusted,
    )
    inputs = [RawPrompt([1] * length)] * prompts
    return asyncio.run(frontend.prepare("id", inputs, SamplingParams(**params), None)).requests


@pytest.mark.parametrize(
    ("prompts", "params"),
    [
        (100, {"logit_bias": dict.fromkeys(range(150_000), 1)}),
        (1, {"logit_bias": dict.fromkeys(range(150_000), 1), "n": 128}),
        (1024, {"bad_words": [f"word {number}" for number in range(1024)]}),
        (1024, {"stop": [f"{number:1024}" for number in range(64)]}),
    ],
)
def test_lists_times_answers_are_bounded_by_default(prompts, params):
    with refused("max_sampling_entries", next(iter(params))):
        prepared(prompts, params)


@pytest.mark.parametrize(("name", "n"), [("logit_bias", 2), ("stop_token_ids", 2), ("allowed_token_ids", 1)])
def test_each_list_counts_once_for_each_copy(name, n):
    params, copies = {name: BIAS if name == "logit_bias" else IDS, "n": 2}, 3 * n
    assert len(prepared(3, params, max_sampling_entries=copies * len(IDS))) == 3
    with refused("max_sampling_entries", name):
        prepared(3, params, max_sampling_entries=copies * len(IDS) - 1)


def test_prompts_share_one_packed_copy_of_each_list():
    first, second = prepared(2, {"logit_bias": BIAS | {7: -2}, "allowed_token_ids": IDS, "bad_words": ["a"]})
    assert first.params.logit_bias is second.params.logit_bias and first.bad_word_ids is second.bad_word_ids
    assert first.params.allowed_token_ids is second.params.allowed_token_ids
    assert pickle.loads(pickle.dumps(first.params.logit_bias)) == BIAS | {7: -2} and 300 not in first.params.logit_bias


def test_tokens_times_answers_are_bounded_by_default():
    with refused("max_request_tokens.*at most 8191 tokens in each", "max_tokens"):
        prepared(1, {"n": 128, "max_tokens": 30_000, "logprobs": 20})
    with refused("max_request_tokens", "prompt"):
        prepared(1024, {"max_tokens": 1, "prompt_logprobs": 20}, length=30_000)
    assert prepared(1, {"n": 128, "max_tokens": 30_000})[0].params.max_tokens == 30_000


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_answers_that_may_fill_the_context_share_the_tokens_that_are_left(max_tokens):
    requests = prepared(2, {"n": 5, "max_tokens": max_tokens}, length=100, max_request_tokens=1200)
    assert [request.params.max_tokens for request in requests] == [100, 100]


def test_a_prediction_is_cut_to_its_share():
    [request] = prepared(1, {"n": 10, "prediction": "a b " * 1000}, max_sampling_entries=500)
    assert len(request.prediction_ids) == 50


@pytest.mark.parametrize(("n", "trusted"), [(1, False), (8, True)])
def test_a_single_answer_and_a_script_of_ones_own_are_not_limited(n, trusted):
    [request] = prepared(1, {"n": n, "logit_bias": BIAS}, trusted, max_request_tokens=9, max_sampling_entries=9)
    assert request.params.max_tokens == 32767
