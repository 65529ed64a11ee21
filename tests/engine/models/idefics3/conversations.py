"""Conversations for the tiny Idefics3, and transformers' answers to them."""

from functools import cache

from testbed.harness import greedy, user
from testbed.standins import Oracle, cached, picture, tiny_idefics3

STEPS = 6
PARAMS = greedy(STEPS)
IMAGE = [user(picture(0, 333, 217), "Describe this picture.")]
CONVERSATIONS = {
    "text": [user("Tell me a story about <doctag> and café.")],
    "an image": IMAGE,
    "a strip, and a small square": [user("Which?", picture(1, 31, 500), picture(2, 20, 20), "\nTell me.")],
    "turns": [*IMAGE, {"role": "assistant", "content": "A dog."}, user(picture(3, 700, 301), "And this?")],
}


def folder():
    return cached(tiny_idefics3)


@cache
def oracle():
    return Oracle(folder(), backend="pil")


def reference(messages, steps=STEPS, **processor_kwargs):
    return oracle().answer(messages, steps, ignore_eos=True, **processor_kwargs)


@cache
def cases():
    return {name: (messages, reference(messages)) for name, messages in CONVERSATIONS.items()}


def answer_cases(harness):
    """In one batch. Pairs of our answer and transformers'."""
    conversations, expected = zip(*cases().values(), strict=True)
    return list(zip(harness.answer_all(conversations, PARAMS), expected, strict=True))
