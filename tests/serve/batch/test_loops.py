"""What becomes of an answer that runs into its limit."""

import asyncio
import json

import pytest

from testbed.answerers import chat_completion
from tests.serve.servers import CHAT
from vl_serve.batch.answerer import Answerer

OPENING = "A page begins with a paragraph that the model reads well. " + " ".join(map(chr, range(0x4E00, 0x4F00)))
ROWS = json.dumps([{"item": "Widget", "price": 0}] * 300)
COUNTING = "".join(f"| {row} | Widget | {10 * row}.00 |\n" for row in range(200))


def ask(*responses):
    """The reply, and the requests that it took."""
    sent = []

    async def post(url, body):
        sent.append(body)
        return chat_completion(*responses[len(sent) - 1])

    reply = asyncio.run(Answerer(post, 0).ask(CHAT, {}, "key"))
    return reply.body["choices"][0]["message"]["content"], reply.failure and reply.failure.code, len(sent)


@pytest.mark.parametrize("table", [ROWS, COUNTING], ids=["equal", "counting"])
def test_a_table_of_like_rows_that_ends_is_an_answer(table):
    assert ask((table, "stop")) == (table, None, 1)


@pytest.mark.parametrize("loop", [ROWS[:-9], COUNTING, " the" * 200], ids=["equal", "counting", "a word"])
def test_a_loop_is_asked_again_and_the_better_answer_stays(loop):
    first, whole = (OPENING + loop, "length"), OPENING + "The end."
    assert ask(first, (whole, "stop")) == (whole, None, 2)
    assert ask(first, ("I cannot read this.", "stop")) == (first[0], "repetition", 2)
    assert ask(first, (whole + loop, "length")) == (first[0], "repetition", 2)


def test_an_answer_that_is_only_too_long_is_an_error_that_keeps_its_text():
    assert ask((OPENING, "length")) == (OPENING, "length", 1)
