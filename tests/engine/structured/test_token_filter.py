"""allowed_token_ids and bad_words, on a real model."""

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from testbed.harness import Harness, greedy, user
from testbed.standins.oracle import Oracle
from vl_engine import RequestError, SamplingParams, StructuredOutputsParams
from vl_engine.protocol.messages import Submit
from vl_engine.protocol.request import Choice, Prompt, Request

MESSAGES = [user("Tell me about the harbour.")]


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def harness(request, tiny_checkpoint):
    return Harness(tiny_checkpoint, async_scheduling=request.param)


@pytest.fixture(scope="module")
def oracle(tiny_checkpoint):
    return Oracle(tiny_checkpoint)


def generated(oracle, count, **options):
    inputs = oracle.inputs(MESSAGES)
    options |= {"max_new_tokens": count, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
    return oracle.model.generate(**inputs, **options)[0, -count:].tolist()


def text_of(harness, answer):
    assert answer.error is None
    return harness.builder._tokenizer.decode(answer.token_ids, True)


def test_allowed_tokens_give_transformers_answer_and_leave_the_logprobs_the_models_own(harness, oracle):
    allowed = [31, 32, 70, 200, 255]
    answer = harness.answer(MESSAGES, greedy(8, allowed_token_ids=allowed))
    assert answer.token_ids == generated(oracle, 8, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert dict(answer.logprobs[0].top) == pytest.approx(dict(harness.answer(MESSAGES).logprobs[0].top), abs=1e-4)
    drawn = harness.answer(
        MESSAGES, SamplingParams(allowed_token_ids=allowed, temperature=50, top_k=0, top_p=1, max_tokens=60, seed=1)
    )
    assert set(drawn.token_ids) == set(allowed)


def test_banned_sequences_give_transformers_answer(harness, oracle, monkeypatch):
    free = harness.answer(MESSAGES, greedy(8)).token_ids
    for banned in ([free[:1]], [free[1:3]], [free[:4], free[6:]]):
        monkeypatch.setattr(
            "vl_engine.inputs.prompts.builder.PromptBuilder.bad_word_ids", lambda *_, banned=banned: banned
        )
        answer = harness.answer(MESSAGES, greedy(8))
        assert free != answer.token_ids == generated(oracle, 8, bad_words_ids=banned)


def test_a_bad_word_is_banned_after_a_space_too_and_within_a_grammar(harness):
    encode = harness.builder._tokenizer.encode
    request = harness.builder.request("id", Prompt([1]), greedy(bad_words=["the", "\n", "<|image_pad|>"]))
    assert set(request.bad_word_ids) >= {tuple(encode(text)) for text in ("the", " the", "\n", "<|image_pad|>")}
    (q,), (z,) = encode("Q"), encode("Z")
    options = {"structured_outputs": StructuredOutputsParams(regex="[QZ]{6}"), "logit_bias": {q: 100, z: 50}}
    assert text_of(harness, harness.answer(MESSAGES, greedy(**options))) == "QQQQQQ"
    assert text_of(harness, harness.answer(MESSAGES, greedy(bad_words=["QQQ"], **options))) == "QQZQQZ"


def test_a_request_that_leaves_no_token_fails_alone(harness):
    constraint = StructuredOutputsParams(regex="Q+")
    (stuck,) = harness.submit(MESSAGES, greedy(allowed_token_ids=[1], structured_outputs=constraint))
    assert len(harness.answer(MESSAGES).token_ids) == 8
    assert type(stuck.error) is RequestError and stuck.error.param == "allowed_token_ids"


def test_a_resumed_choice_remembers_the_start_of_a_bad_word(harness):
    request = Request("moved", Prompt([1]), greedy(), (Choice(0, 0, (9, 7, 8)),), bad_word_ids=((7, 8, 3), (8, 8, 4)))
    (sequence,) = harness.core._factory.sequences(Submit(request, (0,)))
    mask = torch.zeros(-(-harness.checkpoint.config.vocab_size // 32), dtype=torch.int32).numpy()
    sequence.matcher.fill(mask)
    assert mask[0] == ~(1 << 3)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_repeats_in_the_answer_as_in_transformers(harness, oracle, size):
    allowed, start = list(range(30, 36 + 24 // size**2)), oracle.inputs(MESSAGES)["input_ids"].shape[1]
    rule = NoRepeatNGramLogitsProcessor(size)

    def on_the_answer(token_ids, scores):
        return rule(token_ids[:, start:], scores) if token_ids.shape[1] > start else scores

    expected = generated(oracle, 12, prefix_allowed_tokens_fn=lambda *_: allowed, logits_processor=[on_the_answer])
    answer = harness.answer(MESSAGES, greedy(12, allowed_token_ids=allowed, extra_args={"no_repeat_ngram_size": size}))
    assert answer.token_ids == expected != harness.answer(MESSAGES, greedy(12, allowed_token_ids=allowed)).token_ids
