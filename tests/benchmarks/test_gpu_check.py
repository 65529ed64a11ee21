import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import answers, memory, self_test, tensor_parallel
from benchmarks.gpu_check.floors import floors
from benchmarks.gpu_check.runner import ROOT, StageRunner
from benchmarks.gpu_check.sizes import SIZES
from benchmarks.gpu_check.stages import COLD_START_S, DEFAULT_GROUP, STAGES, TIME_LIMIT_S, CheckStage
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_kernels import KernelTrial


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a stage, in the package `scripted`, that reports one result and then does as it is told."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "scripted").mkdir()

    def write(name, then):
        first = "yield 'first', {'seconds': 1, 'pid': os.getpid()}"
        source = f"import os, subprocess, time\ndef run(size):\n    {first}\n    {then}\n"
        (tmp_path / "scripted" / f"{name}.py").write_text(source)

    return write


@pytest.fixture
def stage(script):
    """Runs one scripted stage, and returns its status and results."""

    def run(then, limit_s=60):
        script("only", then)
        results = {}
        with closing(StageRunner("toy")) as runner:
            return runner.run("scripted.only", "group", limit_s, results.__setitem__), results

    return run


@pytest.fixture
def whole_check(tmp_path, monkeypatch):
    """Runs the check on scripted stages, and returns its exit status and its stages."""

    def run(names, *options):
        monkeypatch.setattr(check, "STAGES", dict.fromkeys(names, CheckStage("headline", 60)))
        monkeypatch.setattr(check, "__package__", "scripted")
        monkeypatch.setattr(check.signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--output", str(tmp_path / "check.json"), *options])
        return check.main(), json.loads((tmp_path / "check.json").read_bytes())["stages"]

    return run


HANG = "yield 'child', {'pid': subprocess.Popen(['sleep', '60']).pid}; time.sleep(60)"


def assert_ended(results):
    pids = {result["pid"] for result in results.values()}
    _, alive = psutil.wait_procs([process for process in psutil.process_iter() if process.pid in pids], timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize("then", ["1 / 0", "os._exit(3)", "yield 'second', {'ok': False}", "yield 'bad', {'os': os}"])
def test_a_failing_stage_keeps_what_it_reported(stage, then):
    status, results = stage(then)
    assert (status, results["first"]["seconds"]) == ("failed", 1)


def test_a_stage_that_hangs_is_ended_with_its_children(stage):
    status, results = stage(HANG, limit_s=3)
    assert status == "timed out" and "child" in results
    assert_ended(results)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_killing_the_check_loses_no_result_and_leaves_no_process(script, tmp_path, how):
    script("quick", "pass")
    script("slow", HANG)
    output = tmp_path / "check.json"
    program = (
        "from benchmarks.gpu_check import __main__ as check; check.__package__ = 'scripted';"
        "from benchmarks.gpu_check.stages import CheckStage;"
        "check.STAGES = dict.fromkeys(['quick', 'slow', 'last'], CheckStage('headline', 60)); check.main()"
    )
    command, environment = [sys.executable, "-c", program, "--toy", "--output", output], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        assert any(line.startswith(b"child ") for line in process.stdout)
        process.send_signal(how)
    stages = json.loads(output.read_bytes())["stages"]
    assert [stage["status"] for stage in stages.values()] == ["passed", "unfinished", "not run"]
    assert list(stages["slow"]["results"]) == ["first", "child"]
    assert_ended(stages["slow"]["results"])


def test_a_failing_stage_does_not_stop_the_next(script, whole_check):
    script("following", "pass")
    code, stages = whole_check(["no_such_stage", "following"])
    assert code == 1
    assert "ModuleNotFoundError" in stages["no_such_stage"]["results"]["error"]["message"]
    assert stages["following"]["status"] == "passed"


def test_the_time_limit_ends_the_check(script, whole_check):
    script("slow", HANG)
    started = time.monotonic()
    code, stages = whole_check(["slow", "last"], "--time-limit", "1")
    assert (code, stages["slow"]["status"], stages["last"]["status"]) == (1, "timed out", "not run")
    assert time.monotonic() - started < 60, "it waited for the stage"


def test_a_skipped_stage_does_not_fail_the_check(script, whole_check):
    script("absent", "yield 'skipped', {'reason': 'no such card'}")
    code, stages = whole_check(["absent", "unwanted"], "--stages", "absent")
    assert (code, {name: stage["status"] for name, stage in stages.items()}) == (0, {"absent": "skipped"})


def test_stages_share_a_process_until_one_raises(script):
    script("wrong", "yield 'second', {'ok': False}")
    script("raising", "1 / 0")
    pids = []
    with closing(StageRunner("toy")) as runner:
        for name, group in ("wrong", "a"), ("raising", "a"), ("wrong", "a"), ("wrong", "b"):
            runner.run(f"scripted.{name}", group, 60, lambda key, result: key == "first" and pids.append(result["pid"]))
    assert pids[0] == pids[1] and len(set(pids)) == 3


def test_one_card_skips_tensor_parallelism_with_the_reason(monkeypatch):
    monkeypatch.setattr(tensor_parallel.torch.cuda, "device_count", lambda: 1)
    assert dict(tensor_parallel.run(SIZES["7b"])) == {"skipped": {"reason": "NCCL needs two GPUs, and torch sees 1."}}


def test_every_kind_of_fallback_is_found():
    graphs = KernelTrial("step", "cuda_graphs", "chosen")
    tuned = [KernelTrial("swiglu", "triton", "chosen"), KernelTrial("full_attention", "cudnn", "unavailable"), graphs]
    assert not self_test.fallbacks(tuned, [], on_gpu=True)
    for trials, rejected, words in [
        ([*tuned, KernelTrial("swiglu", "other", "failed", reason="NaN")], [("swiglu", "other")], "other failed: NaN"),
        (tuned, [("swiglu", "triton")], "another rank"),
        ([KernelTrial("swiglu", "reference", "chosen"), graphs], [], "reference kernel"),
        ([replace(graphs, status="unavailable")], [], "without graphs"),
    ]:
        (found,) = self_test.fallbacks(trials, rejected, on_gpu=True)
        assert words in found


def test_a_peak_above_the_plan_fails():
    assert [memory.beside_plan(peak, 100, on_gpu=True)["ok"] for peak in (100, 101)] == [True, False]


@pytest.mark.parametrize(
    ("step", "in_float32", "in_bfloat16"),
    [
        ((1, {1: -1.0, 2: -1.0002, 3: -2.0}), True, True),
        ((2, {1: -1.0002, 2: -1.0, 3: -2.0}), True, True),
        ((1, {1: -1.02, 2: -1.03, 3: -2.0}), False, True),
        ((1, {1: -0.7, 2: -1.3, 3: -2.0}), False, False),
        ((3, {1: -1.0, 2: -1.0002, 3: -2.0}), False, False),
        ((7, {7: -1.0, 8: -2.0}), False, False),
        ((1, {1: -1.0, 2: float("nan")}), False, False),
    ],
)
def test_answers_may_differ_by_rounding_and_part_only_at_a_tie(step, in_float32, in_bfloat16):
    reference = [[(1, {1: -1.0, 2: -1.0002, 3: -2.0})]]
    verdicts = [answers.equal_but_for_ties([[step]], reference, dtype)["ok"] for dtype in ("float32", "bfloat16")]
    assert verdicts == [in_float32, in_bfloat16]


def test_every_stage_is_in_a_group_that_the_docs_name():
    files = (ROOT / "benchmarks" / "gpu_check").glob("*.py")
    assert {file.stem for file in files if "\ndef run(size" in file.read_text()} == set(STAGES)
    page = (ROOT / "docs" / "contributing.md").read_text()
    assert [stage.group for stage in STAGES.values() if f"`{stage.group}`" not in page] == []


@pytest.mark.parametrize("group", sorted({stage.group for stage in STAGES.values()}))
def test_each_group_fits_in_nine_minutes(group):
    estimate_s = sum(stage.estimate_s for stage in STAGES.values() if stage.group == group)
    assert COLD_START_S + estimate_s <= TIME_LIMIT_S <= 9 * 60 - 30


def test_the_headline_figures_come_even_if_the_stages_up_to_them_take_half_as_long_again():
    names = [name for name, stage in STAGES.items() if stage.group == DEFAULT_GROUP]
    needed = names[: names.index("engine") + 1]
    assert {"demo", "parity", "self_test"} < set(needed)
    assert 1.5 * (COLD_START_S + sum(STAGES[name].estimate_s for name in needed)) <= TIME_LIMIT_S


def test_the_floors_of_an_h100():
    seconds = floors(SIZES["7b"], bytes_per_s=3.0e12, flops_per_s=798e12)
    expected = {"time_per_token": 0.0047, "image_first_token": 0.066, "long_batch": 44}
    assert {name: seconds[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_the_timed_shape_is_the_published_7bs(reference_files, tmp_path):
    ours = Checkpoint(str(SIZES["7b"].write_checkpoint(tmp_path))).config
    published = Checkpoint(str(Path(reference_files, "checkpoints", "Qwen2.5-VL-7B-Instruct"))).config
    free = ("image_token_id", "video_token_id", "max_positions")
    assert replace(ours, **{name: getattr(published, name) for name in free}) == published
