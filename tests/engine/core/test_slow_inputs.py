"""Slow videos and grammars, held up here for as long as a test likes, delay no small one."""

import dataclasses
import threading
import time

import pytest

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine.protocol.messages import Abort
from vl_engine.protocol.request import Prompt, Span
from vl_engine.structured import grammar
from vl_engine.structured.grammar import LarkGrammar


@pytest.fixture
def harness(tiny_checkpoint):
    return Harness(tiny_checkpoint)


def step_until(harness, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        harness.step()


class EndlessVideo:
    def __init__(self):
        self.began, self.gave_up = threading.Event(), threading.Event()

    def load_while(self, wanted):
        self.began.set()
        deadline = time.monotonic() + 90
        while wanted() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.gave_up.set()


def test_long_videos_delay_no_image_or_clip_and_stop_when_they_are_aborted(harness):
    videos, answers = [EndlessVideo() for _ in range(8)], []
    for seed, video in enumerate(videos):
        prompt = harness.prompt([user(picture(seed))])
        media = dataclasses.replace(prompt.media[0], kind="video", source=video, decoded_frames=10**6)
        answers += harness.submit(Prompt(prompt.token_ids, (Span(prompt.spans[0].start, media),)))
    clip = {"role": "user", "content": [{"video": [picture(0), picture(1)]}]}
    small = harness.submit([user(picture(9))]) + harness.submit([clip])
    step_until(harness, lambda: all(len(answer.token_ids) == 8 for answer in small) and videos[0].began.is_set())
    assert not any(video.gave_up.is_set() for video in videos)
    harness.core.post(Abort(tuple(answer.seq_id for answer in answers)))
    harness.finish()
    assert videos[0].gave_up.wait(30)


def test_a_video_gives_up_between_frames(harness):
    source = harness.prompt([{"role": "user", "content": [{"video": [picture(0)] * 6}]}]).media[0].source
    answers = iter([True, False])
    assert source.load_while(lambda: next(answers)) is None


def test_slow_grammars_delay_no_small_one_and_are_compiled_once(harness, monkeypatch):
    release, compiled, new_parser = threading.Event(), [], grammar.new_parser

    def held_up(vocabulary, text):
        compiled.append(text)
        assert "slow" not in text or release.wait(90)
        return new_parser(vocabulary, text)

    def submit(word, **options):
        constraint = LarkGrammar(grammar=f'start: "{word}"', param="structured_outputs", slow="slow" in word)
        return harness.submit([user("Hello")], greedy(structured_outputs=constraint, **options))

    monkeypatch.setattr(grammar, "new_parser", held_up)
    slow, (aborted,), (small,) = submit("slow", n=4) + submit("slow"), submit("slower"), submit("small")
    harness.core.post(Abort((aborted.seq_id,)))
    step_until(harness, lambda: small.token_ids)
    assert not any(answer.token_ids for answer in slow)
    release.set()
    harness.finish()
    assert len({tuple(answer.token_ids) for answer in slow}) == 1 and not any(answer.error for answer in slow)
    assert sorted(compiled) == ['start: "slow"', 'start: "small"']
