"""The engine from outside: how answers end and resume, and what happens when its processes do."""

import asyncio
import dataclasses
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from testbed.harness import greedy, user
from testbed.standins import picture
from vl_engine import RequestError, SamplingParams, StartupError
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, EngineError
from vl_engine.inputs.media.spilled import SpilledFile, SpilledSource
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.protocol.request import Prompt

MESSAGES = [user(picture(1), "What is this?")]


def start(folder, **settings):
    return EngineClient(EngineSettings(model=str(folder), **settings))


def request_for(engine, params, name="r"):
    builder = PromptBuilder(EngineSettings(model="unused"), engine.checkpoint, engine.tokenizer, trusted=True)
    return builder.request(name, asyncio.run(builder.chat(MESSAGES)), params)


def updates_of(engine, request):
    arrived, updates = queue.SimpleQueue(), []
    engine.submit(request, arrived.put)
    while not updates or not updates[-1].finish_reason:
        updates.append(arrived.get(timeout=60))
    return updates


def whole(engine, params):
    first, *rest = updates_of(engine, request_for(engine, params))
    for update in rest:
        first.extend(update)
    return first


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


def gone(pids):
    living = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}
    return living.isdisjoint(pids)


@pytest.fixture(scope="module")
def engine(tiny_checkpoint):
    with start(tiny_checkpoint, async_scheduling=True) as engine:
        yield engine


def test_an_answer_ends_by_length_by_eos_or_by_a_stop_id(engine):
    plain, eos = whole(engine, greedy(6)), min(engine.checkpoint.eos_token_ids)
    assert (len(plain.token_ids), plain.finish_reason, plain.stop_reason) == (6, "length", None)

    ended = whole(engine, greedy(6, logit_bias={eos: 100}, ignore_eos=False))
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([eos], "", "stop", None)
    assert whole(engine, greedy(6, logit_bias={eos: 100})).token_ids == [eos] * 6
    assert whole(engine, greedy(6, logit_bias={eos: 100}, ignore_eos=False, min_tokens=3)).token_ids.index(eos) == 3

    stopped = whole(engine, greedy(6, stop_token_ids=[plain.token_ids[3]]))
    count = plain.token_ids.index(plain.token_ids[3])
    assert (stopped.token_ids, stopped.stop_reason) == (plain.token_ids[: count + 1], plain.token_ids[3])
    assert stopped.text == engine.tokenizer.decode(plain.token_ids[:count], None)


def test_a_stop_string_ends_the_answer_and_frees_its_pages(engine):
    (letter,) = engine.tokenizer.encode("x")
    answer = whole(engine, greedy(3000, logit_bias={letter: 100}, stop="xxx"))
    assert (answer.text, answer.token_ids, answer.stop_reason) == ("", [letter] * 3, "xxx")
    assert eventually(lambda: engine.stats.running == engine.stats.kv_used_tokens == 0)
    assert engine.stats.counters.output_tokens < 3000


def test_a_file_is_asked_for_only_on_a_miss_and_from_another_request_if_the_first_leaves(engine):
    builder = PromptBuilder(EngineSettings(model="unused"), engine.checkpoint, engine.tokenizer, trusted=True)
    request = builder.request("r", asyncio.run(builder.chat([user(picture(77), "And this?")])), greedy(1))
    asked, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def submit(name):
        engine.submit(dataclasses.replace(request.without_files(), id=name), answers.put, lambda _: asked.put(name))

    submit("first")
    assert asked.get(timeout=60) == "first"
    submit("second")
    engine.abort("first")
    assert asked.get(timeout=60) == "second"
    (media,) = request.prompt.media
    engine.provide(media.key, media.source)
    second = answers.get(timeout=60)
    submit("third")
    assert answers.get(timeout=60).token_ids == second.token_ids == updates_of(engine, request)[0].token_ids
    assert asked.empty()


def test_a_file_is_asked_for_even_if_the_core_answers_before_submit_returns(engine, monkeypatch):
    builder = PromptBuilder(EngineSettings(model="unused"), engine.checkpoint, engine.tokenizer, trusted=True)
    request = builder.request("early", asyncio.run(builder.chat([user(picture(78), "And this?")])), greedy(1))
    asked, send = threading.Event(), engine._supervisor.send
    monkeypatch.setattr(engine._supervisor, "send", lambda message: (send(message), asked.wait(10)))
    engine.submit(request.without_files(), print, lambda _: asked.set())
    engine.abort("early")
    assert asked.is_set()


def test_a_resumed_answer_continues_with_no_gap_and_no_repeat(engine):
    params = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, frequency_penalty=1, stop="e never")
    request = request_for(engine, params)
    updates = updates_of(engine, request)
    for cut in range(1, 24, 2):
        sent = tuple(update.token_ids[0] for update in updates[:cut])
        resumed = dataclasses.replace(request, choices=(dataclasses.replace(request.choices[0], output_ids=sent),))
        rest = updates_of(engine, resumed)
        assert [(each.token_ids, each.text) for each in rest] == [(each.token_ids, each.text) for each in updates[cut:]]


def test_leaving_a_stream_aborts_it(engine):
    async def leave(request):
        stream = engine.generate(request)
        await anext(stream)
        await stream.aclose()

    before = engine.stats.counters
    asyncio.run(leave(request_for(engine, greedy(4000))))
    assert eventually(lambda: engine.stats.counters.requests > before.requests and not engine.stats.kv_used_tokens)
    assert engine.stats.counters.output_tokens - before.output_tokens < 4000


@pytest.mark.parametrize("token_ids", [[], [-1], [10**6], [1] * 4096])
def test_a_request_that_would_harm_the_core_never_reaches_it(engine, token_ids):
    with pytest.raises(RequestError):
        engine.submit(dataclasses.replace(request_for(engine, greedy()), prompt=Prompt(token_ids)), print)
    assert len(whole(engine, greedy()).token_ids) == 8


def test_max_tokens_is_cut_to_the_context_that_this_engine_took(engine, monkeypatch):
    monkeypatch.setattr(engine, "info", dataclasses.replace(engine.info, max_model_len=13))
    updates = updates_of(engine, dataclasses.replace(request_for(engine, greedy()), prompt=Prompt([1] * 10)))
    assert [update.finish_reason for update in updates] == [None, None, "length"]


def test_a_failed_start_names_its_cause_and_leaves_no_process(tiny_checkpoint, tmp_path):
    folder, before = shutil.copytree(tiny_checkpoint, tmp_path / "copy"), psutil.Process().children()
    (folder / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        start(folder, tensor_parallel_size=2)
    assert not set(psutil.Process().children()) - set(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "fault", "busy", "cause"),
    [
        (2, signal.SIGKILL, True, "Rank 1 exited with status -9"),
        (2, signal.SIGSTOP, False, "no progress for 3 s"),
        (1, signal.SIGSTOP, True, "no progress for 3 s"),
    ],
)
def test_a_dead_or_hung_rank_fails_the_health_check_and_takes_the_others_along(
    tiny_checkpoint, ranks, fault, busy, cause
):
    with start(tiny_checkpoint, tensor_parallel_size=ranks, stall_timeout_s=3) as engine:
        arrived = []
        if busy:
            engine.submit(request_for(engine, greedy(4000)), arrived.append)
            assert eventually(lambda: arrived)
        engine.check_health()
        os.kill(engine.info.pids[-1], fault)
        assert eventually(lambda: gone(engine.info.pids))
        with pytest.raises(EngineDeadError, match=cause):
            engine.check_health()
        assert not busy or isinstance(arrived[-1], EngineDeadError)


def test_a_download_that_was_removed_from_disk_fails_only_its_own_request(engine, tmp_path):
    builder = PromptBuilder(EngineSettings(model="unused"), engine.checkpoint, engine.tokenizer, trusted=True)
    request = builder.request("lost", asyncio.run(builder.chat([user(picture(78), "And this?")])), greedy(1))
    lost, answers = SpilledFile(b"content"), queue.SimpleQueue()
    lost.path = tmp_path / "removed"
    engine.submit(request.without_files(), answers.put, lambda key: engine.provide(key, SpilledSource(lost, bytes)))
    assert type(answers.get(timeout=60)) is EngineError
    assert len(whole(engine, greedy(3)).token_ids) == 3


def test_the_ranks_end_when_their_parent_is_killed(tiny_checkpoint):
    script = (
        "import sys, time; from vl_engine.client.engine import EngineClient;"
        "from vl_engine.config.settings import EngineSettings;"
        "engine = EngineClient(EngineSettings(model=sys.argv[1], tensor_parallel_size=2));"
        "print('pids', 'torch' in sys.modules, *engine.info.pids, flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tiny_checkpoint], stdout=subprocess.PIPE, text=True) as parent:
        _, imported_torch, *pids = next(line for line in parent.stdout if line.startswith("pids")).split()
        parent.kill()
    assert (imported_torch, len(pids)) == ("False", 2)
    assert eventually(lambda: gone(map(int, pids)))
