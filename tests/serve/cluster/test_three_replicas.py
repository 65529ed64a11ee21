"""Two ingresses in front of three engines. The tests run in order: the later ones take replicas away."""

import asyncio
import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve

from benchmarks.cache_routing import converse
from testbed.clusters import free_port, wait_until
from testbed.deployed import MODEL, NAME, is_gone, paused
from testbed.standins import data_url, picture
from tests.engine.inputs.media import pdfs
from tests.serve.cluster import admin
from tests.serve.cluster.streams import answers
from tests.serve.telemetry.collector import attributes, collector
from vl_engine.protocol.request import Choice, Grid, Media, Prompt, Request, Span
from vl_engine.sampling_params import NEUTRAL, SamplingParams
from vl_serve.fleet.backend import UnavailableError
from vl_serve.fleet.serve_backend import ServeBackend
from vl_serve.fleet.settings import FleetSettings

MONITORING = Path(__file__).parents[3] / "deployments" / "monitoring"
PATTERN = r"([a-z]{3}[0-9]{2},){70}"


def image_message(seed):
    image = {"type": "image_url", "image_url": {"url": data_url(picture(seed))}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]


def seeded_request(seed):
    """Half have a picture or a PDF. Some are constrained, reason, or have two choices, penalties or an adapter."""
    messages = image_message(seed) if seed % 2 else [{"role": "user", "content": f"Tell story {seed}."}]
    if seed % 8 == 7:
        messages = [{"role": "user", "content": [pdfs.file_part(pdfs.greys(seed), pages="1-6", dpi=36), "Read."]}]
    request = {"messages": messages, "seed": seed, "temperature": 1.0, "top_p": 1.0, "max_tokens": 300}
    request |= {"model": "tuned"} if seed % 3 else {}
    if seed % 4 == 0:
        return request | {"max_tokens": 600, "extra_body": {"top_k": 0, "structured_outputs": {"regex": PATTERN}}}
    scored = {"prompt_logprobs": 1, "bad_words": ["a", "the end"]} if seed % 4 == 1 else {}
    request |= {"extra_body": {"top_k": 0, "ignore_eos": True, **scored}}
    if seed % 8 == 6:  # it reasons, as its turn leaves <think> open, until its budget ends that
        messages.append({"role": "assistant", "content": "<think>\n"})
        request["extra_body"] |= {"continue_final_message": True, "thinking_token_budget": 150}
    return request | {1: {"n": 2}, 2: {"frequency_penalty": 0.5}}.get(seed % 8, {})


REQUESTS = [seeded_request(seed) for seed in range(16)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="module", autouse=True)
def spans(fleet, sources, tiny_checkpoint):
    with collector() as (endpoint, received):
        fleet.deploy(
            {"num_replicas": 3, "graceful_shutdown_timeout_s": 1},
            ingresses=2,
            environment={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "200"} | admin.ENVIRONMENT,
            allowed_lora_sources=str(sources),
            max_loras=2,
            limit_mm_per_prompt={"image": 6},
        )
        admin.load(fleet, sources / "tuned", tiny_checkpoint, seed=0)
        fleet.wait_for(3)
        yield received


@pytest.fixture(scope="module")
def undisturbed(fleet):
    result = asyncio.run(answers(fleet, REQUESTS))
    assert len({answer.texts[0] for answer in result}) == len(REQUESTS)
    assert all(re.fullmatch(PATTERN, answer.texts[0]) for answer in result[::4])
    assert all(answer.scored_tokens == answer.prompt_tokens for answer in result[1::4])
    return result


def post(fleet, path="/v1/chat/completions", headers=None, **body):
    response = httpx.post(fleet.url + path, json={"model": MODEL, **body}, headers=headers, timeout=60, trust_env=False)
    assert response.status_code == 200, response.text
    return response.json()


def test_follow_up_turns_find_their_image_cached_while_conversations_spread(fleet):
    """The other ingress learns of an image from a replica's next report, so a turn waits for that."""
    follow_ups = asyncio.run(converse(fleet.url, conversations=15, turns=4, at_once=4, seed=100, least_pause_s=1.0))
    assert sum(turn.cached for turn in follow_ups) >= 0.9 * 45
    assert all(replica.report.counters.encoded_media for replica in fleet.replicas().values())


def test_a_large_response_passes_the_proxy_with_the_callers_request_id_once(fleet):
    body = {"prompt": "Hello", "n": 4, "max_tokens": 60, "ignore_eos": True, "logprobs": 20}
    options = {"headers": {"x-request-id": "job-7"}, "timeout": 60, "trust_env": False}
    response = httpx.post(f"{fleet.url}/v1/completions", json=body, **options)
    assert response.headers.get_list("x-request-id") == ["job-7"] and "content-length" not in response.headers
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in response.json()["choices"]] == [60] * 4


def test_the_prompts_of_one_request_are_all_answered(fleet):
    answer = post(fleet, "/v1/completions", prompt=[f"Prompt {number}" for number in range(12)], max_tokens=2)
    assert [choice["index"] for choice in answer["choices"]] == list(range(12))


def test_a_request_makes_one_trace_under_the_callers_span(fleet, spans):
    trace_id, caller = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"traceparent": f"00-{trace_id}-{caller}-01"}
    answer = post(fleet, headers=headers, messages=image_message(200), max_tokens=5, ignore_eos=True)

    def trace():
        found = {span.name: span for span in spans if span.trace_id.hex() == trace_id}
        return found if f"chat {MODEL}" in found else None

    children = wait_until(trace, 30)
    root = children.pop(f"chat {MODEL}")
    assert root.parent_span_id.hex() == caller
    assert set(children) == {"fetch", "route", "queue", "preprocess", "encode", "prefill", "decode"}
    for child in children.values():
        assert child.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= child.start_time_unix_nano <= child.end_time_unix_nano
        assert child.end_time_unix_nano <= root.end_time_unix_nano
    assert attributes(children["route"])["vl_serve.replica"] in fleet.replicas()
    expected = {
        "gen_ai.response.id": answer["id"],
        "gen_ai.usage.input_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 5,
    }
    assert {key: attributes(root)[key] for key in expected} == expected


def test_every_scrape_counts_the_requests_of_both_ingresses(fleet):
    before = fleet.metric("vl_requests_total", status="200")
    for _ in range(20):
        post(fleet, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    for _ in range(6):
        counts = [sample.value for sample in fleet.samples("vl_requests_total") if sample.labels["status"] == "200"]
        assert len(counts) == 2
        assert min(counts) > 0
        assert sum(counts) == before + 20


def test_every_replica_reports_that_no_kernel_failed_its_self_test(fleet):
    samples = fleet.samples("vl_kernel_fallbacks")
    assert {sample.labels["replica"]: sample.value for sample in samples} == dict.fromkeys(fleet.replicas(), 0)


def test_prometheus_has_data_for_every_dashboard_query_and_every_metric_of_an_alert(fleet, tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not on PATH")
    address, target = f"127.0.0.1:{free_port()}", fleet.url.removeprefix("http://")
    # The same target twice, as when every pod is scraped: the queries must not count twice.
    copies = [{"targets": [target], "labels": {"pod": pod}} for pod in "ab"]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": NAME, "static_configs": copies}],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def ask(path, **parameters):
        return httpx.get(f"http://{address}/api/v1/{path}", params=parameters, trust_env=False).json()["data"]

    def query(expression):
        expression = expression.replace("$job", NAME).replace("$__rate_interval", "1m")
        return [float(series["value"][1]) for series in ask("query", query=expression)["result"]]

    def scraped_twice():
        try:
            return query("count_over_time(vl_replicas[1m]) > bool 1") == [1, 1]
        except (httpx.TransportError, ValueError):
            assert server.poll() is None, (tmp_path / "log").read_text()

    command = [
        "prometheus",
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        address,
    ]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as server:
        try:
            wait_until(scraped_twice, 60)
            panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
            queries = [target["expr"] for panel in panels for target in panel["targets"]]
            assert [expression for expression in queries if not query(expression)] == []
            assert query(next(panel for panel in panels if panel["title"] == "Replicas")["targets"][0]["expr"]) == [3]
            rules = ask("rules")["groups"][0]["rules"]
            assert [rule["health"] for rule in rules] == ["ok"] * len(rules)
            named = [re.findall(r"vl_\w+(?:\{.*?\})?", rule["query"]) for rule in rules]
            assert all(named)
            assert [name for names in named for name in names if not query(name)] == []
        finally:
            server.terminate()


def test_more_adapters_than_slots_answer_together_as_they_do_alone_and_outlast_the_catalog(
    fleet, sources, tiny_checkpoint
):
    def ask(model):
        return post(fleet, model=model, messages=image_message(300), temperature=0, max_tokens=12)["choices"]

    alone = {}
    for seed in range(1, 9):
        admin.load(fleet, sources / f"adapter-{seed}", tiny_checkpoint, seed)
        [alone[f"adapter-{seed}"]] = {json.dumps(ask(f"adapter-{seed}")) for _ in range(3)}  # at either ingress
        shutil.rmtree(sources / f"adapter-{seed}")
    assert len({*alone.values(), json.dumps(ask(MODEL))}) == 9

    os.kill(fleet.details("adapters")["replicas"][0]["pid"], 9)
    with ThreadPoolExecutor(24) as pool:
        assert list(map(json.dumps, pool.map(ask, [*alone] * 3))) == [*alone.values()] * 3
    for name in alone:
        admin.change(fleet, "unload", lora_name=name)
    assert [model["id"] for model in fleet.get("/v1/models").json()["data"]] == [MODEL, "tuned"]
    assert fleet.metric("vl_failovers_total") == 0


def test_a_disconnect_ends_the_request_in_its_engine(fleet):
    def counts():
        reports = [replica.report for replica in fleet.replicas().values()]
        busy = sum(report.load.sequences + report.kv_used_tokens for report in reports)
        return busy, sum(report.counters.output_tokens for report in reports)

    wait_until(lambda: not counts()[0])
    before = counts()[1]
    body = {"model": MODEL, "prompt": "Go on", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{fleet.url}/v1/completions", json=body, trust_env=False) as response:
        next(response.iter_lines())
    wait_until(lambda: not counts()[0] and counts()[1] > before)
    assert counts()[1] - before < 4000


def test_streams_leave_a_frozen_replica_and_get_nothing_twice_when_it_wakes(fleet, undisturbed):
    before = fleet.metric("vl_failovers_total", cause="death")

    def freeze(replicas):
        victim = next(iter(replicas.values()))
        streams = victim.report.load.sequences / 2  # some have two choices

        def moved():
            return fleet.metric("vl_failovers_total", cause="death") - before >= streams

        with paused([psutil.Process(victim.pid)]):  # the ranks are paused already
            wait_until(moved, 15)
            assert fleet.get("/health").status_code == 200

    replicas = fleet.wait_for(3)
    assert asyncio.run(answers(fleet, REQUESTS, freeze)) == undisturbed
    assert set(fleet.wait_for(3)) == set(replicas)
    wait_until(lambda: not any(replica.report.kv_used_tokens for replica in fleet.replicas().values()))


@pytest.mark.parametrize("part", ["engine", "replica"])
def test_streams_go_on_unchanged_when_it_is_killed_and_their_adapter_replaced(
    fleet, undisturbed, part, sources, tiny_checkpoint
):
    fleet.wait_for(3)
    before, victims = fleet.metric("vl_failovers_total", cause="death"), []

    def kill(replicas):
        admin.load(fleet, sources / "tuned", tiny_checkpoint, seed=100)
        victim = next(iter(replicas.values()))
        victims.append((victim.report.load.sequences, victim.ranks))
        os.kill(victim.pid if part == "replica" else victim.report.info.pids[0], 9)

    assert asyncio.run(answers(fleet, REQUESTS, kill)) == undisturbed
    [(sequences, ranks)] = victims
    assert sequences / 2 <= fleet.metric("vl_failovers_total", cause="death") - before <= sequences
    assert sequences >= 3
    wait_until(lambda: all(map(is_gone, ranks)), 30)
    assert asyncio.run(answers(fleet, REQUESTS[2:3])) != undisturbed[2:3]
    admin.load(fleet, sources / "tuned", tiny_checkpoint, seed=0)


def test_a_request_that_kills_engines_kills_two_and_its_retry_none(fleet, tiny_checkpoint):
    replicas = fleet.wait_for(3)
    placeholder = json.loads((tiny_checkpoint / "config.json").read_text())["image_token_id"]
    fatal = Media(b"fatal" * 8, "image", Grid(1, 4, 4), (56, 56), SimpleNamespace(load=functools.partial(os._exit, 1)))
    params = SamplingParams(**NEUTRAL, max_tokens=4, ignore_eos=True)
    request = Request("fatal", Prompt([1, *[placeholder] * 4, 1], (Span(1, fatal),)), params, (Choice(0, 0),))

    async def send():
        backend = await ServeBackend.start(serve.get_deployment_handle("engine", NAME), FleetSettings(max_failovers=9))
        for message in ("out of retries", "not accepted again"):
            with pytest.raises(UnavailableError, match=message):
                await anext(backend.stream(request))
        harmless = dataclasses.replace(request, prompt=Prompt([1, 2, 3]))
        tokens = [token async for updates in backend.stream(harmless) for token in updates[0].token_ids]
        await backend.close()
        return tokens

    assert len(asyncio.run(send())) == 4
    assert len(set(replicas) & set(fleet.replicas())) == 1


def test_streams_go_on_unchanged_through_a_scale_down(fleet, undisturbed):
    fleet.wait_for(3)
    deaths = fleet.metric("vl_failovers_total", cause="death")

    def shrink(replicas):
        fleet.resize(1)
        wait_until(lambda: len(fleet.states()) == 1)

    assert asyncio.run(answers(fleet, REQUESTS, shrink)) == undisturbed
    assert fleet.metric("vl_failovers_total", cause="drain") >= 3
    assert fleet.metric("vl_failovers_total", cause="death") == deaths


def test_no_node_keeps_a_file_of_an_adapter_once_all_are_unloaded(fleet):
    def files(kind):
        folder = Path(ray.get_runtime_context().get_temp_dir(), "session_latest", "adapters")
        return list(folder.glob(f"{kind}/*.safetensors"))

    [replica] = fleet.wait_for(1).values()
    assert files("snapshots/*") and files(f"copies/{replica.pid}")
    admin.change(fleet, "unload", lora_name="tuned")
    wait_until(lambda: not files("snapshots/*") and not files(f"copies/{replica.pid}"))
    wait_until(lambda: not fleet.metric("vl_adapters_on_disk"))
