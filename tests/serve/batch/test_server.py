"""`vl-serve batch --server`."""

import dataclasses
import json
from pathlib import Path

import pytest

from benchmarks.pages import read_records
from testbed.answerers import chat_completion
from testbed.stores import LoopbackStore
from tests.serve.batch.jobs import FILES, LINES, PAGES, answers, line, text, texts, write
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, RESPONSES, serving
from vl_serve.batch import server
from vl_serve.fleet.backend import LocalBackend


@pytest.fixture
def fleet(command, engine, monkeypatch):
    monkeypatch.setenv("VL_SERVE_API_KEY", "secret")
    with serving(engine, keys=["secret"], backend=LocalBackend(engine, log_requests=False)) as api:
        yield ("--server", f"{api.url}/v1", "-o", "out.jsonl")


def test_pages_are_answered_at_a_low_priority_with_no_engine_of_the_jobs_own(command, fleet):
    write("in/a.pdf", PAGES[:3])
    write("in/b.png", PAGES[3:4])
    command(*FILES, *fleet)
    assert texts() == answers("in/a.pdf", PAGES[:3]) | answers("in/b.png", PAGES[3:4]) and not command.loads
    assert [request.scheduling.priority for request in command.requests] == [server.LOW_PRIORITY] * 4
    assert "Out of date" not in command(*FILES, *fleet) + command(*FILES, "-o", "out.jsonl") and not command.requests


def test_a_whole_document_is_one_request(command, fleet):
    write("in/a.pdf", PAGES[:3])
    command(*FILES, *fleet, "--per-document", "--pages", "2-", "--max-tokens", "1", status=None)
    [request] = command.requests
    assert [media.page for media in request.prompt.media] == [2, 3]


def test_lines_go_to_each_of_its_apis_and_a_refusal_is_that_lines_error(command, fleet):
    lines = [
        line("chat", messages=HELLO, max_tokens=1),
        line("completion", COMPLETIONS, prompt="a", guided_choice=["b"]),
        line("response", RESPONSES, input="Hello", max_output_tokens=16),
        line("message", "/v1/messages", messages=HELLO, max_tokens=1),
        line("bad", messages=HELLO, temperature=-1),
    ]
    Path("in.jsonl").write_text("\n".join(lines))
    assert "4 lines answered, with 1 error" in command(*LINES, *fleet)
    results = {each["custom_id"]: each for each in read_records(Path("out.jsonl"))}
    assert text(results["completion"]) == "b" and results["bad"]["error"]["param"] == "temperature"
    assert {request.scheduling.priority for request in command.requests} == {server.LOW_PRIORITY}


def test_a_job_that_the_server_cannot_run_is_refused_at_once(command, fleet):
    write("in/a.png", PAGES[:1])
    assert "Give its key" in command(*FILES, *fleet, "--api-key", "wrong", status=1)
    assert "does not serve other. Name one of demo" in command("other", *FILES[1:], *fleet, status=1)
    assert "dtype is the server's to set" in command(*FILES, *fleet, "--dtype", "float16", status=1)
    assert "sesame" not in command(*FILES, *fleet, "--server", fleet[1].replace("//", "//me:sesame@"), status=1)
    assert not Path("out.jsonl").exists()


class StandInServer(LoopbackStore):
    def answer(self, request, path, query):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        body = chat_completion("Hi") if path == CHAT else {"data": [{"id": "demo"}]}
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()


def test_a_job_waits_out_a_full_server_and_stops_without_errors_if_it_stays_down(command, monkeypatch):
    monkeypatch.setattr("vl_engine.retry.FIRST_PAUSE_S", 0.01)
    Path("in.jsonl").write_text(line("a", messages=HELLO))
    faults = [429, 503, "hang up"]
    with StandInServer() as stand_in:
        url = stand_in.url
        stand_in.fault = lambda request: faults.pop() if faults and request.command == "POST" else None
        command(*LINES, "--server", url, "-o", "out.jsonl")
        assert not faults and list(map(text, read_records(Path("out.jsonl")))) == ["Hi"]

        monkeypatch.setattr(server, "_RETRY", dataclasses.replace(server._RETRY, seconds=0.1))
        stand_in.fault = lambda request: 503 if request.command == "POST" else None
        assert "has stopped answering" in command(*LINES, "--server", url, "-o", "2.jsonl", status=1)
        assert not read_records(Path("2.jsonl"))


def test_a_model_that_leaves_the_server_is_no_fault_of_the_lines(command):
    Path("in.jsonl").write_text("\n".join(line(name, messages=HELLO) for name in "ab"))
    faults = [404]
    with StandInServer() as stand_in:
        stand_in.fault = lambda request: faults.pop() if faults and request.command == "POST" else None
        job = (*LINES, "--server", stand_in.url, "-o", "out.jsonl")
        assert "Run the command again" in command(*job, status=1)
        assert "2 lines answered" in command(*job)
