import io

import pytest
from PIL import Image

from demo.evaluate import is_right
from vl_engine import LLM, SamplingParams
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import KINDS, SIZES, example

TYPINGS = (str, str.lower, str.upper, str.title, lambda question: question[:-1].lower())


@pytest.fixture(scope="module")
def ask():
    with LLM("demo", kv_cache_memory_bytes="64MiB") as llm:
        params = SamplingParams(max_tokens=32)
        yield lambda chats: [result.outputs[0] for result in llm.chat(chats, params, use_tqdm=False)]


def examples(kind):
    """Training draws from other random streams, so none of these has been seen."""
    return [example(1000 * KINDS.index(kind) + seed, kind, SIZES[seed % len(SIZES)]) for seed in range(90)]


def as_typed(found, index):
    (turn,) = found.messages(image_first=index % 2)
    question = TYPINGS[index % len(TYPINGS)](found.question)
    return [turn | {"content": [part | {"text": question} if "text" in part else part for part in turn["content"]]}]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_question_is_answered_rightly_however_it_is_typed(ask, kind):
    cases = examples(kind)
    answers = ask([as_typed(found, index) for index, found in enumerate(cases)])
    assert sum(map(is_right, cases, answers)) >= 0.95 * len(cases)


def test_a_follow_up_question_about_a_jpeg_is_answered(ask):
    cases, chats = examples("place")[:40], []
    for found in cases:
        found.drawings[0].image().save(file := io.BytesIO(), "jpeg")
        opening = [{"type": "image", "image": Image.open(file)}, {"type": "text", "text": "How many shapes are there?"}]
        chats.append([{"role": "user", "content": opening}])
    for chat, found, first in zip(chats, cases, ask(chats), strict=True):
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": found.question}]
    assert sum(map(is_right, cases, ask(chats))) >= 38


def test_without_a_picture_it_says_what_it_knows(ask):
    (answer,) = ask([[{"role": "user", "content": "What is the capital of France?"}]])
    assert answer.text.startswith("I only know drawn shapes.")


def test_it_is_small_enough_to_ship():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) <= 5_000_000
