"""The detector of loops, against its definition and on pages as OCR models write them."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.inputs.shorthand import refused
from tests.engine.published_vocabulary import qwen3_vocabulary
from vl_engine import SamplingParams, StartupError
from vl_engine.client.repetition import RepetitionDetector
from vl_engine.config.settings import EngineSettings
from vl_engine.sampling_params import RepetitionDetectionParams

DOCUMENTS = RepetitionDetectionParams.of(True)


def end_of(token_ids, params=DOCUMENTS, min_tokens=0):
    """How many tokens the answer has when it is stopped."""
    detector = RepetitionDetector(params, min_tokens)
    return next((count for count, token in enumerate(token_ids, 1) if detector.push(token)), None)


def is_loop(tokens, params):
    for size in range(max(params.min_pattern_size, 1), params.max_pattern_size + 1):
        length = max(size * params.min_count, params.min_loop_tokens)
        if len(tokens) >= length and tokens[-length:-size] == tokens[size - length :]:
            return True
    return False


RUNS = st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 6)), max_size=6)


@given(RUNS, st.integers(0, 4), st.integers(1, 5), st.integers(2, 5), st.integers(0, 24), st.integers(0, 30))
@settings(max_examples=400)
def test_it_stops_at_the_first_token_that_completes_a_loop(runs, smallest, more, count, length, min_tokens):
    tokens = [token for pattern, times in runs for token in pattern * times]
    params = RepetitionDetectionParams(smallest + more, smallest, count, length)
    ends = (end for end in range(max(min_tokens, 1), len(tokens) + 1) if is_loop(tokens[:end], params))
    assert end_of(tokens, params, min_tokens) == next(ends, None)


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |\n"


def html_row(*cells):
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>\n"


def prose(seed, words):
    vocabulary = "the party shall agree to pay any costs of this contract within thirty days after notice".split()  # noqa: SIM905
    return " ".join(random.Random(seed).choices(vocabulary, k=words)).capitalize() + ".\n\n"


PAGES = {
    "a ledger whose rows differ in one digit": "".join(row(i, "Widget", "0.00", "0.00", "n/a") for i in range(400)),
    "a timetable": "".join(html_row(f"{6 + i // 6}:{i % 6}0", *["x"] * 12) for i in range(100)),
    "a form with 100 blank rows": row(*"ABCDEFGH") + row(*["---"] * 8) + row(*[""] * 8) * 100,
    "an HTML form of 50 by 10 blank cells": "<table>\n" + html_row(*[""] * 10) * 50 + "</table>",
    "the same with a line for each cell": ("  <tr>\n" + "    <td></td>\n" * 10 + "  </tr>\n") * 50,
    "60 identical rows": row("Not applicable", "0.00", "0.00", "n/a") * 60,
    "blocks of zeros": "".join(row(f"Region {i}") + row(*[0] * 10) * 30 for i in range(8)),
    "dot leaders": "".join(f"Chapter {i} {'. ' * 60}{9 * i}\n" for i in range(40)),
    "three copies of a clause": prose(0, 800) * 3,
    "boxes": "".join(f'{{"bbox_2d": [10, {i}, 90, {i + 9}], "label": "cell"}},\n' for i in range(300)),
}
LOOPS = {
    "a character": "!",
    "line breaks": " \n",
    "a word": " the",
    "a phrase in Chinese": "根据本合同的规定",
    "LaTeX": "\\quad \\cdots ",
    "a blank row": html_row(*[""] * 8),
    "a box": '{"bbox_2d": [10, 20, 90, 29], "label": "cell"},\n',
    "a paragraph": prose(1, 150),
    "two paragraphs in turn": prose(2, 400) + prose(3, 400),
}


@pytest.fixture(scope="module")
def encode(reference_files, tmp_path_factory):
    return qwen3_vocabulary(reference_files, tmp_path_factory)[1].encode


@pytest.mark.parametrize("name", PAGES)
def test_a_page_of_like_rows_is_not_a_loop(encode, name):
    assert end_of(encode(prose(9, 50) + PAGES[name])) is None


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_ends_once_it_has_filled_its_tokens_and_come_four_times(encode, name):
    before, pattern = encode(prose(9, 50) + "#"), encode(LOOPS[name])
    assert end_of(before + pattern * (8192 // len(pattern))) == len(before) + max(4096, 4 * len(pattern))


def test_a_token_costs_less_than_one_check_on_average(encode, monkeypatch):
    checks, check = [], RepetitionDetector._missing
    monkeypatch.setattr(RepetitionDetector, "_missing", lambda self, size: checks.append(size) or check(self, size))
    token_ids = encode("".join(PAGES.values()))
    assert end_of(token_ids) is None and 0 < len(checks) < len(token_ids)


@pytest.mark.parametrize(
    "value, param",
    [
        ({"max_pattern_size": 4}, "repetition_detection.min_count"),
        ({"max_pattern_size": 4, "min_pattern_size": 5, "min_count": 2}, "repetition_detection.min_pattern_size"),
        ({"max_pattern_size": 5000, "min_count": 2}, "repetition_detection.max_pattern_size"),
        ({"min_loop_tokens": "9"}, "repetition_detection.min_loop_tokens"),
        ({"count": 2}, "repetition_detection"),
        (3, "repetition_detection"),
    ],
)
def test_a_bad_value_is_named_in_a_request_and_in_the_setting(value, param):
    with refused(None, param):
        SamplingParams(repetition_detection=value)
    if value != {"min_loop_tokens": "9"}:  # a setting may be the text of a flag
        with pytest.raises(StartupError, match=f"^repetition_detection .*{param.partition('.')[2]}"):
            EngineSettings(model="demo", repetition_detection=value)
