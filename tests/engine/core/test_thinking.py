"""The core holds a grammar back while a model reasons, whether the model or its budget ends the reasoning."""

import dataclasses
import re

import pytest

from tests.engine.core.test_several_tokens import CONVERSATIONS, guessing, harness_of, run
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.checkpoints.tokenizer import Tokenizer

PATTERN = "(the [a-c]{1,3} harbour, ){2}"
PARAMS = SamplingParams(seed=2, max_tokens=60, structured_outputs=StructuredOutputsParams(regex=PATTERN))


@pytest.fixture
def thinking(tiny_checkpoint, monkeypatch):
    """Makes a harness whose requests reason, and have already written `begun`."""

    def make(begun="", engine="plain", overlap=False):
        harness = harness_of(tiny_checkpoint, engine, overlap)
        tokenizer, build = Tokenizer(harness.checkpoint), harness.builder.request

        def request(*arguments):
            plain = build(*arguments)
            choices = [dataclasses.replace(each, output_ids=tuple(tokenizer.encode(begun))) for each in plain.choices]
            return dataclasses.replace(plain, reasoning=True, choices=tuple(choices))

        monkeypatch.setattr(harness.builder, "request", request)
        return harness, tokenizer

    return make


@pytest.mark.parametrize("begun, due", [("Hm.\n</think>", "\n\n"), ("Hm.\n</think", ">\n\n")])
def test_the_grammar_begins_where_the_model_closes_its_reasoning(thinking, begun, due):
    harness, tokenizer = thinking(begun)
    assert re.fullmatch(due + PATTERN, tokenizer.decode(harness.answer(CONVERSATIONS[2], PARAMS).token_ids, True))


def test_an_end_token_cannot_skip_a_constrained_answer(thinking):
    harness, _ = thinking()
    ends = dict.fromkeys(harness.checkpoint.eos_token_ids, 100)
    answer = harness.answer(CONVERSATIONS[2], dataclasses.replace(PARAMS, logit_bias=ends, max_tokens=5))
    assert len(answer.token_ids) == 5 and ends.keys().isdisjoint(answer.token_ids)


@pytest.mark.parametrize("engine, overlap", [("plain", False), ("padded as in graphs", True)])
def test_drafts_across_the_end_of_the_reasoning_change_no_token(thinking, engine, overlap):
    harness, tokenizer = thinking("", engine, overlap)
    variants = [{}, {"structured_outputs": None, "max_tokens": 30}, {"bad_words": ["ab"]}]
    requests = [
        (CONVERSATIONS[2], dataclasses.replace(PARAMS, seed=n, thinking_token_budget=4 + n, **options))
        for n, options in enumerate(variants)
    ]
    plain = run(harness, requests)
    for n, answer in enumerate(plain):
        assert re.match(f"\n</think>\n\n{'' if n == 1 else PATTERN}", tokenizer.decode(answer.token_ids[4 + n :]))
    for right in (1, 0.8):
        drafted = run(harness, requests, guessing(harness, requests, plain, right, lengths=(4, 20)))
        assert [(each.error, each.token_ids) for each in drafted] == [(None, each.token_ids) for each in plain]
