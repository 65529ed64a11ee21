import json
import re
import shlex
import socket
import subprocess

import pytest

from benchmarks.service import VL_SERVE
from vl_engine.config.arguments import as_flag
from vl_engine.config.peer_flags import RULES
from vl_engine.config.settings import EngineSettings
from vl_serve.cli import COMMANDS, flags, main, parse
from vl_serve.settings import LaunchSettings, ServiceSettings


def settings(line):
    args = parse(["serve", *shlex.split(line)])
    return [group.from_mapping(flags.given(args, group)) for group in (EngineSettings, ServiceSettings, LaunchSettings)]


def test_vllms_flags_reach_the_settings():
    engine, service, launch = settings(
        "org/a_model --host ::1 --port 9 --served-model-name a b --dtype half --max-model-len 8K --max-num-seqs 4 "
        "--max-num-batched-tokens 512 --gpu-memory-utilization 0.5 --data-parallel-size 2 --no-enable-prefix-caching "
        """--limit-mm-per-prompt '{"image": 2, "video": 0}' --mm-processor-kwargs '{"max_pixels": 7840}' """
        "--load-format dummy --api-key secret --trust-remote-code"
    )
    assert engine == EngineSettings(
        model="org/a_model",
        dtype="float16",
        max_model_len=8192,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.5,
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 2, "video": 0},
        mm_processor_kwargs={"max_pixels": 7840},
        load_format="dummy",
        trust_remote_code=True,
    )
    assert (service.served_model_name, launch) == (("a", "b"), LaunchSettings(host="::1", port=9, data_parallel_size=2))


@pytest.mark.parametrize(
    "line",
    [
        "a_b --server-name 10.0.0.1 --server-port 9 --tp 2 --max-batch-size 4 --session-len 64 --model-name c_d",
        "--model a_b --host=10.0.0.1 --port=9 -tp 2 --max_num_seqs 4 --max_model_len=64 --served_model_name=c_d",
    ],
)
def test_lmdeploys_flags_and_underscores_mean_the_same(line):
    plain = "a_b --host 10.0.0.1 --port 9 --tensor-parallel-size 2 --max-num-seqs 4 --max-model-len 64"
    assert settings(line) == settings(f"{plain} --served-model-name c_d")


def test_without_flags_the_server_is_on_loopback():
    assert settings("demo")[2].host == "127.0.0.1"


def test_a_mistyped_flag_names_the_nearest_and_not_its_value(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "demo", "--apikey", "secret"])
    assert capsys.readouterr().err == "vl-serve serve: Unknown flag --apikey. Did you mean '--api-key'?\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: vl-serve {command}")


def test_the_full_help_says_what_becomes_of_every_flag_of_the_peers(capsys):
    def help(flag):
        with pytest.raises(SystemExit, match="0"):
            main(["serve", flag])
        return capsys.readouterr().out

    short, full = help("--help"), help("--help=all")
    assert "--help=all" in short and "--swap-space" not in short and "](" not in short
    names = {as_flag(flag.name) for rule in RULES for flag in rule.flags if not flag.name.startswith("_")}
    assert names - set(re.findall(r"--[\w-]+", full)) == set()
    assert "--pipeline-parallel-size or -pp (except 1)" in full


def test_plan_reports_on_a_published_config(reference_files, capsys):
    from vl_engine.planning.gpus import GPUS
    from vl_engine.planning.plan import report

    model, gpu = str(reference_files / "checkpoints" / "Qwen2.5-VL-7B-Instruct"), next(iter(GPUS))
    assert main(["plan", model, "--gpu", gpu, "--gpus", "2", "--max-model-len", "8K"]) == 0
    assert capsys.readouterr().out == report(model, gpu, 2, 8192) + "\n"


@pytest.mark.parametrize(("gpu", "status"), [("NVIDIA GeForce RTX 5090", 0), ("B200", 0), ("16GB", 1)])
def test_plan_reads_a_serve_config_and_answers_a_script(reference_files, request, capsys, gpu, status):
    model, config = (
        reference_files / "checkpoints/Qwen2.5-VL-7B-Instruct",
        request.config.rootpath / "configs/prod.yaml",
    )
    assert main(["plan", str(model), "--config", str(config), "--gpu", gpu, "--json"]) == status
    plan = json.loads(capsys.readouterr().out)
    assert plan["options"][0]["max_model_len"] == 32768
    assert plan["fits"] == bool(plan["recommended"]) == (not plan["remedies"]) == (status == 0)
    assert parse(["plan", "--config", str(config), "--gpu", gpu]).model == "Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "model must be set"),
        ("./absent --port 0", "./absent is not a folder"),
        ("demo --max-model-len many", "max_model_len must be a whole number"),
        ("demo --limit-mm-per-prompt images=2", "Did you mean 'image'?"),
        ("demo --port 0 --api-key ''", "The API key is empty"),
        ("demo --port {taken}", "Address already in use"),
    ],
)
def test_what_cannot_start_exits_with_one_line_that_gives_the_cause(line, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = shlex.split(line.format(taken=taken.getsockname()[1]))
        result = subprocess.run([*VL_SERVE, "serve", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert cause in result.stderr and result.stderr.count("\n") == 1
