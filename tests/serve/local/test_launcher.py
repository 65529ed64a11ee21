"""`vl-serve serve`, as a user runs it."""

import concurrent.futures
import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.service import VL_SERVE, launched, started
from testbed.clusters import wait_until
from tests.serve.certificates import Authority
from tests.serve.servers import Api
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import KINDS, SIZES, example

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def service(home):
    paths = [str(Path(__file__).parent / "watched"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "CONTACTS_FILE": str(home / "contacts")}
    with launched("demo", environment=environment | {"HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}) as service:
        yield service


@pytest.fixture(scope="module")
def api(service):
    with contextlib.closing(Api(service.url)) as api:
        yield api


def listening(service):
    connections = [connection for process in service.processes() for connection in process.net_connections()]
    return {(c.laddr.ip.removeprefix("::ffff:"), c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN}


def in_session(service):
    """The living processes that the command started, even those whose parents have died."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and os.getsid(process.pid) == service.process.pid:
                found.append(process)
    return found


def ask_all(ask, examples):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        return list(pool.map(ask, examples))


def test_the_demo_is_right_about_unseen_drawings_of_several_sizes(api):
    kinds = [kind for kind in KINDS if kind != "locate"]
    examples = [example(500_000 + seed, kinds[seed % len(kinds)], SIZES[seed // 6 % len(SIZES)]) for seed in range(324)]
    right = ask_all(lambda question: api.text(question.messages()) == question.answer, examples)
    print(f"{sum(right)} of {len(right)} right")
    assert sum(right) >= 0.95 * len(right)


def test_its_boxes_land_on_the_shape_in_the_pixels_of_drawings_larger_than_the_cap(api):
    def lands(question):
        answer = api.chat(question.messages(), return_regions=True)
        assert answer["media"][0]["resized_size"][0] < question.drawings[0].size[0] / 2
        boxes = [region["coordinates"] for region in answer["choices"][0]["regions"]]
        return len(boxes) == 1 and question.target.overlap(boxes[0]) >= 0.5

    sizes = ((448, 448), (640, 480), (800, 450), (1280, 960))
    landed = ask_all(lands, [example(600_000 + seed, "locate", sizes[seed % 4]) for seed in range(100)])
    print(f"{sum(landed)} of {len(landed)} landed")
    assert sum(landed) >= 0.9 * len(landed)


def test_it_says_that_it_uses_the_cpu_and_logs_each_request_without_its_prompt(service, api):
    id = api.chat([{"role": "user", "content": "my private words"}])["id"]
    wait_until(lambda: id in service.output(), 30)
    assert "runs on the CPU" in service.output()
    assert "private words" not in service.output() and "Traceback" not in service.output()


def test_start_up_says_what_was_decided_and_nothing_of_ray(service):
    start_up = service.output().partition("vl-serve is ready")[0]
    summary = r"Model: +demo\nDevice: +cpu\nDtype: +float32\nContext: +[\d,]+ tokens\nKV cache: +[\d,]+ tokens, or "
    assert re.search(summary, start_up)
    assert not re.search(r"\b[Rr]ay\b|Serve|INFO|WARNING|Warning", start_up), start_up


def test_it_keeps_to_loopback_and_out_of_the_home_folder(service, api, home):
    api.chat()
    assert {host for host, _ in listening(service)} == {"127.0.0.1"}
    peers = {c.raddr.ip for process in service.processes() for c in process.net_connections() if c.raddr}
    assert all(ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback for peer in peers)
    assert {"127.0.0.1"} <= set((home / "contacts").read_text().split()) <= {"127.0.0.1", "localhost", "None"}
    assert [path.name for path in home.iterdir()] == ["contacts"]


def test_only_the_engine_core_loads_torch(service):
    loaded = [any("libtorch" in part.path for part in process.memory_maps()) for process in service.processes()]
    assert sum(loaded) == 1


def test_the_demo_command_answers_exposes_one_port_hides_its_key_and_ends_on_sigint(tmp_path):
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    arguments = ("--host", "127.0.0.2", "--api-key", "open-sesame", "--data-parallel-size", "2")
    with launched(
        *arguments, "--device", "cpu", command=(sys.executable, "-m", "vl_serve.demo"), environment=no_hub
    ) as service:
        service.wait_for(lambda: "Ctrl-C" in service.output())
        assert "Serving the embedded model `demo` instead" in service.output()
        assert f"Answer:   {example(1, 'describe', (448, 448)).answer}\n" in service.output()
        assert {address for address in listening(service) if address[0] != "127.0.0.1"} == {
            ("127.0.0.2", httpx.URL(service.url).port)
        }
        assert httpx.get(f"{service.url}/v1/models", trust_env=False).status_code == 401
        service.wait_for(lambda: '"replicas":2' in service.get("/health"), 30)

        command_lines = " ".join(word for process in service.processes()[1:] for word in process.cmdline())
        folder = ray_folder(service)
        logs = [path.read_text(errors="replace") for path in folder.glob("session_latest/logs/**/*") if path.is_file()]
        assert logs and "open-sesame" not in "".join([*logs, command_lines, service.output()])

        os.killpg(service.process.pid, signal.SIGINT)  # as a terminal does
        assert service.process.wait(60) == 0
        assert in_session(service) == [] and not folder.exists()
        assert "Traceback" not in service.output()


def test_a_replica_that_cannot_start_ends_the_command_with_the_cause(tmp_path):
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with started([*VL_SERVE, "serve", str(model), "--port", "0"]) as service:
        assert service.process.wait(240) == 1
        assert service.output().splitlines()[-1].startswith("vl-serve serve: The checkpoint lacks model.safetensors")
        assert in_session(service) == []


def test_a_signal_during_start_up_leaves_no_process():
    with started([*VL_SERVE, "serve", "demo", "--port", "0"]) as service:
        service.wait_for(lambda: len(service.processes()) >= 6)
        service.process.terminate()
        assert service.process.wait(60) == 0
        assert in_session(service) == []


def ray_folder(service):
    command_lines = " ".join(word for process in service.processes()[1:] for word in process.cmdline())
    return Path(re.search(r"--temp_dir=(\S+)", command_lines)[1])


@contextlib.contextmanager
def held_stream(service, client):
    """Yields a stream that has begun, and its engine, which is paused so that the stream cannot end."""
    [core] = [p for p in service.processes() if any("libtorch" in part.path for part in p.memory_maps())]
    body = {"prompt": "Go on", "max_tokens": 900, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as stream:
        core.suspend()
        yield stream, core


def last_event(stream):
    return json.loads([line for line in stream.iter_lines() if line.startswith("data: {")][-1].removeprefix("data: "))


def test_it_serves_https_from_s3_and_a_second_sigterm_ends_streams_with_an_error_and_leaves_nothing(bucket, tmp_path):
    authority = Authority(tmp_path)
    flags = ("--ssl-certfile", authority.issue("server"), "--ssl-keyfile", str(tmp_path / "server.key"))
    with (
        launched("s3://models/demo", *flags, "--shutdown-timeout", "600", "--device", "cpu") as service,
        httpx.Client(base_url=service.url, verify=authority.client(), trust_env=False, timeout=60) as client,
    ):
        assert service.url.startswith("https://127.0.0.1:")
        question = example(1, "which")
        answer = client.post("/v1/chat/completions", json={"messages": question.messages()}).json()
        assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("s3://models/demo", question.answer)
        assert len([each for each in bucket.requests if each.path.endswith(".safetensors")]) == 1

        folder = ray_folder(service)
        with held_stream(service, client) as (stream, _):
            service.process.terminate()
            service.wait_for(lambda: "Stopping" in service.output(), 30)
            for _ in range(6000):  # one of them meets each stage of the clean-up
                service.process.terminate()
                if service.process.poll() is not None:
                    break
                time.sleep(0.01)
            assert last_event(stream)["error"]["code"] == "shutting_down"
        assert service.process.poll() == 0
        assert in_session(service) == [] and not folder.exists()


def test_sigterm_closes_the_port_lets_a_stream_finish_and_leaves_no_process(service, api):
    """It ends the shared service, and so comes last."""
    processes, folder = service.processes(), ray_folder(service)
    with held_stream(service, api) as (stream, core):
        service.process.terminate()
        service.wait_for(lambda: httpx.URL(service.url).port not in {port for _, port in listening(service)}, 15)
        core.resume()
        assert last_event(stream)["usage"]["completion_tokens"] == 900
    assert service.process.wait(60) == 0
    assert len(processes) > 5 and not any(process.is_running() for process in processes) and not folder.exists()
