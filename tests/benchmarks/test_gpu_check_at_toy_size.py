"""The whole GPU check on a CPU, and the kernels' compilation, with the oldest versions, which stock GPU images hold."""

import json
import os
import subprocess

import pytest

from benchmarks.gpu_check.runner import ROOT
from benchmarks.gpu_check.stages import STAGES
from testbed.environments import REQUIREMENTS, find_python, oldest_allowed, virtual_environment

PACKAGES = "torch", "torchvision", "triton", "transformers", "peft"  # none of the service's libraries, nor Numba
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oldest_python():
    """Its packages are links to the same files as those of the oldest install in test_install.py."""
    if not (python := find_python("3.12")):
        pytest.skip("needs Python 3.12, or micromamba to install it")
    pins = oldest_allowed(REQUIREMENTS)
    with virtual_environment(python, [*(pins[name] for name in PACKAGES), "pytest", "hypothesis"]) as folder:
        yield folder / "python"


def run_in_checkout(*command, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_oldest_triton_compiles_the_7b_for_an_h100_without_serialising_wgmma(oldest_python):
    files = (f"tests/kernels/test_{kind}compilation.py" for kind in ("", "attention_"))
    selection = "(the_7b_compiles and 90) or 90-28-128"
    arguments = "-q", "-p", "no:cacheprovider", *files, "-k", selection
    run_in_checkout(oldest_python, "-m", "pytest", *arguments, path=["engine", "kernels"])


def test_every_stage_passes(oldest_python, tmp_path):
    run_in_checkout(oldest_python, "-m", "benchmarks.gpu_check", "--toy", "--output", tmp_path / "check.json")

    report = json.loads((tmp_path / "check.json").read_bytes())
    assert (report["machine"]["torch"], report["machine"]["triton"]) == ("2.11.0", "3.6.0")
    assert {name: stage["status"] for name, stage in report["stages"].items()} == dict.fromkeys(STAGES, "passed")
    results = {name: stage["results"] for name, stage in report["stages"].items()}
    assert results["kernel_tests"]["reference-bfloat16"]["passed"] > 50
    checked = ("float32", "bfloat16", "float16", "default_penalty")
    assert results["parity"].keys() >= {"graphs_against_eager", *(f"{each}_against_transformers" for each in checked)}
    assert results["parity"]["default_penalty_against_transformers"]["answers_changed_by_it"]
    assert results["demo"]["auto/replays"].keys() >= {"decode", "mixed", "vision"}
    assert results["self_test"]["step/cuda_graphs"]["status"] == "chosen"
    assert results["tensor_parallel"]["one_shot_all_reduce"]["seconds_by_bytes"]["8192"].keys() == {"one_shot", "gloo"}
    assert results["l4"]["budget"]["settings"]["limit_mm_per_prompt"] == {"image": 2, "video": 0}
    assert "ran out of memory" in results["out_of_memory"]["image_fails_alone"]["message"]
    assert results["shared_reads"].keys() == {"shared_prefix", "draft", "one_long_context"}
    assert results["pieces"].keys() == {"grown_clip", "sliding_window"}
    everyone = {"floors", "engine", "generate"}
    assert {workload: set(seconds) for workload, seconds in report["figures"].items()} == {
        "time_per_token": everyone,
        "image_first_token": everyone,
        "short_batch": everyone,
        "long_batch": {"floors", "engine"},
    }
