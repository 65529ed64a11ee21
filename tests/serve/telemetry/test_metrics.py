"""The metric of kernels that failed their self-test, from an engine's start-up report to its alert."""

import asyncio
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from vl_engine.protocol.stats import EngineInfo, EngineStats, Rates
from vl_serve.fleet.backend import LocalBackend
from vl_serve.fleet.replica.cost import ReplicaLoad
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.telemetry.metrics import exposition

ALERTS = Path(__file__).parents[3] / "deployments" / "monitoring" / "alerts.yaml"
STATS = EngineStats(Rates(0.01, 1e-4, 1e-3, 1e-3), kv_tokens=1024)


def info(*kernel_fallbacks):
    return EngineInfo("cpu", "float32", 512, 8, 512, 1024, (1,), kernel_fallbacks=kernel_fallbacks)


def fleet_metrics(**infos):
    reports = {name: ReplicaReport.of(each, STATS, ReplicaLoad(), True) for name, each in infos.items()}
    return exposition([], {name: report.metrics() for name, report in reports.items()})


def fallbacks(text):
    [family] = [each for each in text_string_to_metric_families(text.decode()) if each.name == "vl_kernel_fallbacks"]
    assert family.type == "gauge"
    return [(s.labels["replica"], s.labels["kernel"], s.labels["candidate"], s.value) for s in family.samples]


def test_each_rejected_kernel_is_one_series_of_its_replica_and_a_replica_with_none_reports_zero():
    rejected = info(("attention", "triton"), ("attention", "cudnn"), ("rms_norm", "triton"), ("attention", "triton"))
    assert fallbacks(fleet_metrics(a=rejected, b=info())) == [
        ("a", "attention", "triton", 1),
        ("a", "attention", "cudnn", 1),
        ("a", "rms_norm", "triton", 1),
        ("b", "", "", 0),
    ]


def test_a_local_backend_reports_its_engines_rejected_kernels():
    engine = SimpleNamespace(info=info(("rms_norm", "triton")), stats=STATS, check_health=lambda: None)
    text = asyncio.run(LocalBackend(engine, log_requests=False).metrics())
    assert fallbacks(text) == [("local", "rms_norm", "triton", 1)]


def test_the_alert_fires_once_for_a_rejected_kernel_however_many_ingresses_are_scraped(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH")
    lines = fleet_metrics(a=info(("attention", "triton")), b=info()).decode().splitlines()
    samples = [line.split("} ") for line in lines if line.startswith("vl_kernel_fallbacks{")]
    series = [{"series": f'{name},job="j",pod="{pod}"}}', "values": value} for name, value in samples for pod in "xy"]
    alert = {
        "exp_labels": {"job": "j", "replica": "a", "kernel": "attention", "candidate": "triton", "severity": "warning"},
        "exp_annotations": {
            "summary": "triton failed its self-test as the attention kernel, and was replaced.",
            "description": "The replica runs the next candidate, which may be slower. Its start-up log has the cause.",
        },
    }
    expected = {"eval_time": "1m", "alertname": "VlServeKernelFallback", "exp_alerts": [alert]}
    test = {"interval": "1m", "input_series": series, "alert_rule_test": [expected]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
