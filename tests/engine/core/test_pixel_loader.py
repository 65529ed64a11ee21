"""Decoding beside the loop, and the rates that start-up measures."""

import dataclasses
import threading
from types import SimpleNamespace

import pytest

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine.core import warmup
from vl_engine.core.pixel_loader import size_class
from vl_engine.demo.drawings import pdf_pages, write_pdf
from vl_engine.inputs.media.documents import DocumentPage
from vl_engine.protocol.messages import Abort, FileRequest, MediaFile
from vl_engine.protocol.request import Request, SchedulingClass


def test_videos_that_decode_slowly_do_not_hold_up_an_image(tiny_checkpoint):
    harness, go_on, decoding = Harness(tiny_checkpoint), threading.Event(), []

    def slowly(source):
        return SimpleNamespace(load=lambda: decoding.append(source) or (go_on.wait(60) and source.load()))

    videos = []
    for number in range(10):
        prompt = harness.prompt([{"role": "user", "content": [{"type": "video", "video": [picture(number)] * 2}]}])
        (span,) = prompt.spans
        span = dataclasses.replace(span, media=dataclasses.replace(span.media, source=slowly(span.media.source)))
        videos += harness.submit(dataclasses.replace(prompt, spans=(span,)), greedy(1))
    (image,) = harness.submit([user(picture(50), "What is this?")], greedy(1))
    for _ in range(3000):
        if not image.token_ids:
            harness.step()
    assert image.token_ids and len(decoding) <= size_class(span.media).at_once
    go_on.set()
    harness.finish()
    assert all(video.token_ids for video in videos)


@pytest.mark.parametrize(
    ("slow_requests", "tenant"), [(["ab"], ""), (["a", "b", "c"], "another")], ids=["one request", "one tenant"]
)
def test_slow_documents_leave_a_thread_to_others(slow_requests, tenant, tiny_checkpoint, tmp_path, monkeypatch):
    harness, go_on, load = Harness(tiny_checkpoint), threading.Event(), DocumentPage.load_while
    for seed, name in enumerate("abcz"):
        write_pdf(tmp_path / name, [page.drawings[0] for page in pdf_pages(1 if name == "z" else 5, seed, (56, 56))])
    monkeypatch.setattr(
        DocumentPage,
        "load_while",
        lambda page, wanted: (page.document.page_count == 1 or go_on.wait(60)) and load(page, wanted),
    )

    def submit(names):
        content = [{"file": tmp_path / name} for name in names]
        return harness.submit(
            [{"role": "user", "content": content}], dataclasses.replace(greedy(1), n=2, temperature=1)
        )

    slow = [answer for names in slow_requests for answer in submit(names)]
    [quick, _] = submit("z")
    while harness.core.wait(0):
        pass
    harness.core.sequences.by_id[quick.seq_id].scheduling = SchedulingClass(tenant)
    for _ in range(500):
        if not quick.token_ids:
            harness.step()
    was_answered = bool(quick.token_ids)
    go_on.set()
    harness.finish()
    assert was_answered and all(answer.token_ids for answer in slow)


def test_a_document_is_asked_for_once_and_again_only_if_its_request_ends_unanswered(tiny_checkpoint, tmp_path):
    write_pdf(tmp_path / "shapes.pdf", [page.drawings[0] for page in pdf_pages(12, size=(56, 56))])
    harness, asked = Harness(tiny_checkpoint), []

    def prompt(pages):
        return harness.prompt([{"role": "user", "content": [{"file": tmp_path / "shapes.pdf", "pages": pages}]}])

    def submit(prompt, params):
        request = Request("", prompt, params, ())
        return harness.submit(request.without_files().prompt, params)[0], request

    def step_until(condition):
        for _ in range(3000):
            if condition():
                return
            harness.step()
        raise AssertionError("the core did not get there")

    harness.core = harness.make_core(lambda out: (asked.append if type(out) is FileRequest else harness._receive)(out))
    aborted, _ = submit(prompt("1-10"), greedy(1))
    step_until(lambda: asked)
    answer, request = submit(prompt("1-10"), greedy(200))
    harness.step()
    harness.core.post(Abort((aborted.seq_id,)))
    step_until(lambda: len(asked) == 2)
    harness.core.post(MediaFile(asked[1].key, request.file(asked[1].key)))
    step_until(lambda: answer.token_ids)
    later, _ = submit(prompt("11-12"), greedy(1))  # the engine is busy, so it has kept the file
    step_until(lambda: later.token_ids)
    harness.core.post(Abort((answer.seq_id,)))
    harness.finish()
    assert [each.seq_id for each in asked] == [aborted.seq_id, answer.seq_id]
    assert harness.core.counters.decoded_media == 12 and not harness.core._pixels._documents

    with_files = Harness(tiny_checkpoint)
    for given, pages in ((answer, "1-10"), (later, "11-12")):
        [expected] = with_files.submit(prompt(pages), greedy(1))
        with_files.finish()
        assert given.logprobs[0].chosen == pytest.approx(expected.logprobs[0].chosen, abs=1e-4)


def test_start_up_times_ever_larger_images_and_leaves_nothing_held(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(warmup, "_LONG_ENOUGH_S", 1e9)
    harness, cores = Harness(tiny_checkpoint, max_model_len=300), []
    rates = warmup.measure_rates(lambda send: cores.append(harness.make_core(send)) or cores[0], harness.limits)
    assert cores[0].counters.prompt_tokens == 2**2 + 8**2 + 16**2  # the next would not fit the context
    assert not harness.worker.encoder_runner.embeddings
    harness.core.rates.start_from(*rates)
    reported = harness.core.stats().rates
    assert (reported.step_s, reported.prefill_token_s, reported.patch_s) == rates and min(rates) > 0
