"""configs/demo.yaml under Ray's own `serve run`. cluster/test_production_config.py deploys configs/prod.yaml."""

import concurrent.futures
import contextlib

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.service import serve_run
from testbed.clusters import read_config
from testbed.deployed import paused
from tests.serve.servers import CHAT, HELLO, Api
from vl_engine.demo.drawings import example

pytestmark = pytest.mark.slow


def by_replica(api, name):
    samples = [
        sample for family in text_string_to_metric_families(api.get("/metrics").text) for sample in family.samples
    ]
    return [sample.value for sample in samples if sample.name == name]


@pytest.fixture(scope="module")
def demo():
    with serve_run(read_config("demo.yaml")) as service, contextlib.closing(Api(service.url)) as api:
        service.wait_for(lambda: api.get("/health").json()["replicas"] == 2)
        yield service, api


def test_serve_run_of_the_demo_answers_32_streams_from_two_replicas(demo):
    def stream(question):
        chunks = api.openai.chat.completions.create(model="demo", messages=question.messages(), stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    examples = [example(seed, "colour") for seed in range(32)]
    service, api = demo
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert list(pool.map(stream, examples)) == [question.answer for question in examples]
    service.wait_for(lambda: sum(by_replica(api, "vl_media_total")) == 32, 30)
    assert min(by_replica(api, "vl_media_total")) > 0

    # A client that leaves frees its pages through Serve's proxy too.
    before = sum(by_replica(api, "vl_output_tokens_total"))
    with api.stream(
        "POST", CHAT, json={"messages": HELLO, "n": 64, "ignore_eos": True, "max_tokens": 900, "stream": True}
    ):
        pass
    service.wait_for(lambda: 'status="499"' in api.get("/metrics").text, 30)
    service.wait_for(lambda: sum(by_replica(api, "vl_output_tokens_total")) > before, 30)
    service.wait_for(lambda: not any(by_replica(api, "vl_kv_usage_ratio")), 30)
    assert sum(by_replica(api, "vl_output_tokens_total")) - before < 64 * 900 / 2


def test_a_replica_whose_engine_hangs_loses_its_requests_and_leaves_health_until_it_recovers(demo):
    service, api = demo
    ranks = [process for process in service.processes() if "vl-serve rank 0" in process.cmdline()]
    examples = [example(seed, "colour") for seed in range(100, 132)]
    with paused(ranks[:1]), concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda each: api.text(each.messages()), examples)) == [each.answer for each in examples]
        service.wait_for(lambda: api.get("/health").json()["replicas"] == 1, 60)
        moved = by_replica(api, "vl_failovers_total")
        assert list(pool.map(lambda each: api.text(each.messages()), examples)) == [each.answer for each in examples]
        assert by_replica(api, "vl_failovers_total") == moved
    service.wait_for(lambda: api.get("/health").json()["replicas"] == 2, 60)
