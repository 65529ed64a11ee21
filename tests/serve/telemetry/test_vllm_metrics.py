"""vLLM's metric names. The expected names, types, labels and buckets are those of vLLM 0.32."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.telemetry.test_metrics import STATS, info
from vl_engine.protocol.request import Choice, Prompt, Report, Request, Timings, Update
from vl_engine.protocol.stats import Counters, EngineStats
from vl_engine.sampling_params import SamplingParams
from vl_serve.fleet.replica.cost import ReplicaLoad
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.telemetry.metrics import exposition
from vl_serve.telemetry.requests import Telemetry


@pytest.fixture(scope="module")
def families():
    """One choice stops after 1 token, and one reaches its length of 4. The client leaves a second prompt."""
    telemetry = Telemetry("in", log_requests=False)
    telemetry.counts.model_name, telemetry.counts.held_requests = 'org/"qwen"', 5
    record = telemetry.begin("id", "chat", "qwen", {})
    choices = tuple(Choice(index, 0) for index in range(2))
    prompt = record.add_prompt(Request("r", Prompt([1] * 40), SamplingParams(n=2, max_tokens=4), choices))
    record.add_prompt(Request("s", Prompt([1]), SamplingParams(), choices[:1]))
    report = Report(timings=Timings(queue=0.25, encoder=0.125, prefill=0.5))
    first = [Update(0, [5], finish_reason="stop", report=report), Update(1, [5], report=report)]
    prompt.observe(first, record.began + 1.0)
    prompt.observe([Update(1, [6, 7, 8], finish_reason="length", report=report)], record.began + 1.6)
    record.end(499)
    counters = Counters(prompt_tokens=40, cached_prompt_tokens=32, output_tokens=5, media=2, cached_media=1)
    counters.drafts, counters.draft_tokens, counters.accepted_draft_tokens = 2, 7, 3
    counters.accepted_by_position = (2, 1)
    stats = EngineStats(STATS.rates, counters, running=3, waiting=2, kv_tokens=1024, kv_used_tokens=256)
    text = exposition([telemetry.counts], {"a": ReplicaReport.of(info(), stats, ReplicaLoad(), True).metrics()})
    return {each.name[5:]: each for each in text_string_to_metric_families(text.decode()) if each.name[:5] == "vllm:"}


def values(family, suffix="", by="engine"):
    return {sample.labels[by]: sample.value for sample in family.samples if sample.name == family.name + suffix}


def test_every_series_has_the_models_name_and_an_engine(families):
    samples = [sample for family in families.values() for sample in family.samples]
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {
        ('org/"qwen"', "in"),
        ('org/"qwen"', "a"),
    }


def test_the_gauges_that_autoscalers_read_include_what_waits_in_the_ingress(families):
    assert {name: values(family) for name, family in families.items() if family.type == "gauge"} == {
        "num_requests_running": {"a": 3},
        "num_requests_waiting": {"a": 2, "in": 5},
        "kv_cache_usage_perc": {"a": 0.25},
        "gpu_cache_usage_perc": {"a": 0.25},
    }


def test_the_counters(families):
    totals = {"prompt_tokens": 40, "generation_tokens": 5, "prefix_cache_queries": 40, "prefix_cache_hits": 32}
    totals |= {"prompt_tokens_cached": 32, "mm_cache_queries": 2, "mm_cache_hits": 1, "num_preemptions": 0}
    assert {name: values(families[name], "_total")["a"] for name in totals} == totals
    drafted = {"spec_decode_num_drafts": 2, "spec_decode_num_draft_tokens": 7, "spec_decode_num_accepted_tokens": 3}
    assert {name: values(families[name], "_total")["a"] for name in drafted} == drafted
    assert values(families["spec_decode_num_accepted_tokens_per_pos"], "_total", by="position") == {"0": 2, "1": 1}
    ended = values(families["request_success"], "_total", by="finished_reason")
    assert ended == {"stop": 1, "length": 1, "abort": 1, "error": 0, "repetition": 0}


@pytest.mark.parametrize(
    ("name", "count", "total", "some_buckets"),
    [
        ("time_to_first_token_seconds", 2, 2.0, ("0.001", "0.06", "7.5", "2560.0")),
        ("inter_token_latency_seconds", 3, 0.6, ("0.01", "0.075", "80.0")),
        ("time_per_output_token_seconds", 3, 0.6, ("0.01", "0.075", "80.0")),
        ("request_time_per_output_token_seconds", 1, 0.2, ("0.025",)),
        ("e2e_request_latency_seconds", 2, 2.6, ("0.3", "1.0", "7680.0")),
        ("request_queue_time_seconds", 2, 0.5, ("0.8",)),
        ("request_prefill_time_seconds", 2, 1.25, ("0.8",)),
        ("request_decode_time_seconds", 2, 0.6, ("0.8",)),
        ("request_inference_time_seconds", 2, 1.85, ("0.8",)),
        ("request_prompt_tokens", 2, 80, ("1.0", "20000.0")),
        ("request_generation_tokens", 2, 5, ("500.0",)),
        ("request_params_max_tokens", 2, 8, ("500.0",)),
        ("request_max_num_generation_tokens", 1, 4, ("500.0",)),
        ("request_params_n", 1, 2, ("20.0",)),
    ],
)
def test_the_histograms(families, name, count, total, some_buckets):
    family = families[name]
    assert (values(family, "_count"), values(family, "_sum")) == ({"in": count}, {"in": pytest.approx(total)})
    assert values(family, "_bucket", by="le").keys() >= {*some_buckets, "+Inf"}
