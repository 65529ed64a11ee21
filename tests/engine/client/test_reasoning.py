"""Reasoning and the answer come apart alike whether the closing tag is one token or several."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.inputs.shorthand import opened
from tests.engine.published_vocabulary import qwen3_vocabulary
from vl_engine import SamplingParams
from vl_engine.client.detokenizer import Detokenizer
from vl_engine.client.reasoning import ReasoningParser, opens_reasoning
from vl_engine.structured.reasoning import ReasoningRules


@pytest.fixture(scope="module", params=["several tokens", "one token"])
def tokenizer(request, tmp_path_factory):
    if request.param == "several tokens":
        return opened()[1]
    return qwen3_vocabulary(request.getfixturevalue("reference_files"), tmp_path_factory)[1]


def streamed(tokenizer, token_ids, splits=True, **params):
    """The reasoning, the text, the stop string, and the tokens of reasoning."""
    detokenizer, text, count = Detokenizer(tokenizer, SamplingParams(**params), True, splits), "", 0
    for token in token_ids:
        count += detokenizer.in_reasoning
        text += detokenizer.push(token)
        if detokenizer.stopped_by:
            break
    text += detokenizer.flush()
    return detokenizer.take_reasoning(), text, detokenizer.stopped_by, count


@given(st.lists(st.sampled_from(["\n", "\n\n", "<", "</", "think", ">", "</think>", "</think", ">\n", "a", " "])))
@settings(max_examples=400)
def test_however_the_text_is_cut_it_is_parted_at_the_first_closing_tag(pieces):
    parser = ReasoningParser()
    parts = [*map(parser.push, pieces), (parser.flush(), "")]
    reasoning, closed, answer = "".join(pieces).partition("</think>")
    expected = (
        (reasoning.removesuffix("\n"), answer.removeprefix("\n").removeprefix("\n")) if closed else (reasoning, "")
    )
    assert tuple(map("".join, zip(*parts, strict=True))) == expected


def test_stop_strings_end_the_answer_and_not_the_reasoning(tokenizer):
    reasoning, answer = tokenizer.encode("Hm.\n\nA 🚀\n</think>"), tokenizer.encode("\n\nRed\nor blue")
    assert streamed(tokenizer, reasoning + answer, stop="\n") == ("Hm.\n\nA 🚀", "Red", "\n", len(reasoning))
    assert streamed(tokenizer, reasoning + answer, stop="</think>")[:3] == ("Hm.\n\nA 🚀", "", "</think>")


def test_the_text_after_a_raw_prompt_stays_whole_and_stops_anywhere(tokenizer):
    reasoning, answer = tokenizer.encode("Hm.\n</think>"), tokenizer.encode("\n\nRed")
    assert streamed(tokenizer, reasoning + answer, False) == ("", "Hm.\n</think>\n\nRed", None, len(reasoning))
    assert streamed(tokenizer, reasoning + answer, False, stop=".")[1] == "Hm"


def test_output_that_is_cut_off_before_the_tag_is_all_reasoning(tokenizer):
    token_ids = tokenizer.encode("Hm.\n</thi")
    assert streamed(tokenizer, token_ids) == ("Hm.\n</thi", "", None, len(token_ids))


@pytest.mark.parametrize(
    "prompt, opens",
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("Question: why?\nAnswer: <think>", True),
        ("<|im_start|>assistant\n<think>\nFirst" + ", and then" * 30, True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\nReason in <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("<|im_start|>assistant\n<think>\nCut<|im_end|>\n<|im_start|>user\nGo on", False),
        ("<|im_start|>assistant\nThe tag <think> means", False),
        ("Put your reasoning in <think> tags. Answer:", False),
    ],
)
def test_only_a_tag_that_the_model_is_left_inside_opens_reasoning(tokenizer, prompt, opens):
    assert opens_reasoning(tokenizer.encode(prompt), tokenizer) == opens


def written(tokenizer, wanted, budget, constrained):
    """What a model writes before its answer, if it takes the next token of `wanted` whenever it has a choice."""
    rules = ReasoningRules(tokenizer, [end := tokenizer.special_ids["<|im_end|>"]], budget, constrained)
    state, row, wanted, token_ids = rules.start, np.zeros(tokenizer.size // 32 + 1, np.int32), iter(wanted), []
    while not state.answering:
        rules.fill(state, row)
        allowed = np.unpackbits(row.view(np.uint8), bitorder="little")
        forced = allowed.sum() == 1
        assert forced or allowed[end] != constrained
        token_ids.append(int(allowed.argmax()) if forced else next(wanted))
        state = rules.after(state, token_ids[-1])
    return tokenizer.decode(token_ids)


@pytest.mark.parametrize("constrained", [False, True])
def test_a_budget_closes_the_reasoning_wherever_it_is_spent(tokenizer, constrained):
    wanted = tokenizer.encode("It is red.\n</think>")
    for budget in range(len(wanted)):
        before = tokenizer.decode(wanted[:budget])
        ending = ">\n\n" if before.endswith("</think") else "\n</think>\n\n"
        assert written(tokenizer, wanted, budget, constrained) == before + ending
    for budget in (len(wanted), None, -1):
        assert written(tokenizer, wanted, budget, constrained) == "It is red.\n</think>" + "\n\n" * constrained
