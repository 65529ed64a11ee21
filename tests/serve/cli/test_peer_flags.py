"""vLLM's and LMDeploy's command lines, config files and Python arguments are honoured, noted or refused by name."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from benchmarks.command_lines import public_lines
from vl_engine import EngineArgs, StartupError
from vl_engine.config.peer_flags import RULES
from vl_engine.config.settings import EngineSettings
from vl_engine.engine_args import engine_settings
from vl_serve.cli import flags, main, parse
from vl_serve.fleet.settings import FleetSettings
from vl_serve.settings import LaunchSettings, ServiceSettings, Settings

GROUPS = (EngineSettings, ServiceSettings, FleetSettings, LaunchSettings)


def settings(line):
    return flags.given(parse(["serve", *shlex.split(line)]), *GROUPS)


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        settings(line)
    return capsys.readouterr().err.removeprefix("vl-serve serve: ").splitlines()


def test_no_flag_of_either_peer_is_unknown(capsys):
    lines = Path(__file__).with_name("peer_flags.txt").read_text().splitlines()
    every = [flag for line in lines if not line.startswith("#") for flag in line.split()]
    problems = refusal(f"demo {' '.join(f'{flag}=1' for flag in every)} --zzz", capsys)
    assert len(every) > 400 and [line for line in problems if "Unknown" in line] == ["  Unknown flag --zzz."]


def test_no_flag_has_two_rows():
    names = [flag.name for rule in RULES for flag in rule.flags]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("line", public_lines("demo"), ids=lambda line: line.address)
def test_a_public_command_line_is_accepted(line):
    assert Settings.from_mapping(flags.given(parse(line.arguments), *GROUPS[:3])).engine.model == "demo"


@pytest.mark.parametrize(
    "words",
    [
        "--disable-log-requests",
        "--disable-log-stats",
        "--enable-auto-tool-choice",
        "--enable-chunked-prefill",
        "--enable-chunked-prefill False",
        "--no-enable-chunked-prefill",
        "--tool-call-parser hermes",
        "--reasoning-parser qwen3",
        "--swap-space 4",
        "--kv-cache-dtype bfloat16",
        "--pipeline-parallel-size 1",
        "--backend pytorch",
        "--scheduling-policy priority",
        "--max-model-len -1",
        "--attention-backend FLASHINFER",
        "--tokenizer demo",
        "--max-logprobs 0",
        "--guided-decoding-backend xgrammar",
        "--compilation-config.pass_config.fuse true",
        "--allow-methods '*' --model demo",
    ],
)
def test_a_harmless_flag_changes_nothing_and_gets_one_line(words, capsys):
    assert settings(f"{words} demo") == {"model": "demo"}
    [notice] = capsys.readouterr().err.splitlines()
    assert notice.startswith(f"vl-serve serve: Ignoring {words.split()[0].partition('.')[0].replace('--no-', '--')}. ")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--limit-mm-per-prompt.image 5 --limit_mm_per_prompt.video=0", "--limit-mm-per-prompt image=5,video=0"),
        ("--limit-mm-per-prompt image=5 --limit-mm-per-prompt.video 0", "--limit-mm-per-prompt image=5,video=0"),
        ("--limit-mm-per-prompt.image.count 5 --limit-mm-per-prompt.image.width 9", "--limit-mm-per-prompt image=5"),
        ("--limit-mm-per-prompt image=5,audio=0", "--limit-mm-per-prompt image=5"),
        ("--guided-decoding-disable-any-whitespace", "--structured-outputs-config.disable_any_whitespace true"),
        ("--media-io-kwargs.video.num_frames 8", """--media-io-kwargs '{"video": {"num_frames": 8}}'"""),
        ("--speculative-model [ngram] --num-speculative-tokens 5", "-sc method=ngram,num_speculative_tokens=5"),
        ("--speculative-config.method suffix", """--speculative-config '{"method": "suffix"}'"""),
        ("--repetition-detection true", "--repetition-detection max_pattern_size=1024,min_count=4,min_loop_tokens=4K"),
        (
            "--repetition-detection.max_pattern_size 20 --repetition-detection.min_count 4",
            """--repetition-detection '{"max_pattern_size": 20, "min_count": 4}'""",
        ),
        ("--model-format awq --quant-policy 8", "-q awq_marlin --kv-cache-dtype fp8"),
        ("--language-model-only", "--limit-mm-per-prompt image=0,video=0"),
        ("--mm-processor-kwargs.max_pixels 1M", "--mm-processor-kwargs max_pixels=1048576"),
        (
            """--mm-processor-kwargs '{"size": {"longest_edge": 9}}'""",
            "--mm-processor-kwargs.size.longest_edge 9",
        ),
        ("--enforce_eager true --enable-prefix-caching=False", "--enforce-eager --no-enable-prefix-caching"),
        ("--eager-mode --async 0", "--enforce-eager --no-async-scheduling"),
        ("--tensor-parallel 2 --gpu-memory-util 0.5 -O3 -pp 1", "-tp 2 --gpu-memory-utilization 0.5"),
        ("--kv-cache-memory=1G --max-prefill-token-num 64", "--kv-cache-memory-bytes 1GiB --max-num-batched-tokens 64"),
        ("--generation-config lmdeploy --model-format hf --max-model-len None", "--generation-config neutral"),
        ("--allow-origins a b", """--allowed-origins '["a", "b"]'"""),
        (
            """--rope-scaling '{"type": "yarn"}' --hf-overrides.rope_scaling.factor 4 --rope-theta 1e6""",
            """--hf-overrides '{"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 1000000}'""",
        ),
    ],
)
def test_another_spelling_means_the_same(theirs, ours):
    assert settings(f"demo {theirs}") == settings(f"demo {ours}") != {"model": "demo"}


def test_flags_that_are_settings_here_are_applied_without_a_notice(monkeypatch, capsys):
    given = settings("demo --kv-cache-dtype auto --download-dir d --ssl-keyfile k --ssl-certfile c --root-path /r")
    assert list(given.values()) == ["demo", "d", "auto", "/r", "c", "k"] and not capsys.readouterr().err
    monkeypatch.setenv("SSL_KEYFILE", "k")
    monkeypatch.setenv("SSL_CERTFILE", "c")
    assert settings("demo --ssl") == settings("demo --ssl-keyfile k --ssl-certfile c")


def test_lmdeploys_command_keeps_its_port():
    assert settings("api_server demo") == {"model": "demo", "port": 23333}
    assert settings("api_server demo --server-port 9")["port"] == 9


def test_a_generation_config_is_read_from_a_folder(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "do_sample": false, "bos_token_id": 1}')
    given = settings(f"demo --override-generation-config.top_k 5 --generation-config {tmp_path}")
    assert given["generation_config"] == "neutral"
    assert given["override_generation_config"] == {"top_k": 5, "temperature": 0}


def test_flags_that_stand_for_environment_variables_set_them():
    args = parse(["serve", "demo", "--hf-token", "secret", "--otlp-traces-endpoint", "http://127.0.0.1:4317"])
    assert args.environment == {
        "HF_TOKEN": "secret",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4317",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
    }


def test_all_problems_come_in_one_message_and_only_a_close_name_is_suggested(capsys):
    line = "demo --enable-prompt-adapter -pp 2 --max-model-length 9 --frobnicate 3 --dtype int3 --swap-space 4 --seed"
    assert refusal(line, capsys) == [
        "6 problems:",
        "  Unknown flag --max-model-length. Did you mean '--max-model-len'?",
        "  Unknown flag --frobnicate.",
        "  --seed needs a value.",
        "  --enable-prompt-adapter is not supported. List LoRA adapters with --lora-modules, and name one as a "
        "request's model.",
        "  --pipeline-parallel-size is supported only as 1. Spread the model with --tensor-parallel-size, and add "
        "replicas with --data-parallel-size.",
        "  dtype must be one of auto, bfloat16, float16, float32 (got 'int3').",
    ]


@pytest.mark.parametrize(
    "words",
    [
        "--tokenizer other",
        "--tool-call-parser mistral",
        "--reasoning-config.reasoning_end_str done",
        "--speculative-algorithm eagle",
        "--chat-template-content-format string",
        "--rope-scaling-factor 2.0",
    ],
)
def test_a_flag_that_could_change_an_answer_is_refused_by_name(words, capsys):
    [message] = refusal(f"demo {words}", capsys)
    assert message.startswith(f"{words.split()[0].partition('.')[0]} is ")


def test_minerus_logits_processor_is_accepted_and_no_other():
    assert settings("demo --logits-processors mineru_vl_utils:MinerULogitsProcessor") == settings("demo")
    with pytest.raises(StartupError, match="no plug-in code is loaded"):
        settings("demo --logits-processors other:Processor")


CONFIG = """\
# A comment
model: demo
port: 9
max_model_len: 8K
revision: 0123
enforce-eager: yes
enable-prefix-caching: false
seed:
swap-space: 4
served-model-name: [a, b]
api-key: secret
limit-mm-per-prompt:
  image: 2
mm-processor-kwargs: '{"fps": 1}'
"""
AS_FLAGS = (
    "demo --port 9 --max-model-len 8192 --revision 0123 --enforce-eager --no-enable-prefix-caching "
    "--served-model-name a b --limit-mm-per-prompt image=2 --mm-processor-kwargs fps=1"
)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_means_its_flags_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    assert settings(f"--config {tmp_path}/c.yaml") == settings(AS_FLAGS)
    assert parse(["serve", f"--config={tmp_path}/c.yaml"]).api_key == ["secret"]


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    line = f"other --served-model-name c --config {tmp_path}/c.yaml --no-enforce-eager --api-key new"
    changes = {"model": "other", "served_model_name": ("c",), "enforce_eager": False}
    assert settings(line) == settings(AS_FLAGS) | changes
    assert parse(["serve", *line.split()]).api_key == ["new"]


def test_the_later_of_two_spellings_wins():
    assert settings("demo --max-prefill-token-num 64 --max-num-batched-tokens 32")["max_num_batched_tokens"] == 32
    assert settings("demo --max-num-batched-tokens 32 --max-prefill-token-num 64")["max_num_batched_tokens"] == 64


def test_a_servers_config_file_serves_a_batch_job(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(CONFIG)
    args = parse(["run-batch", "-i", "in", "-oout", "--config", f"{tmp_path}/c.yaml"])
    assert (args.subcommand, args.model, args.max_model_len, Path(args.output_file).name) == (
        "batch",
        "demo",
        8192,
        "out",
    )
    assert "Ignoring --port. Only a server uses it." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"api-key: secret\nhf-overrides:\n\ta: 1", "at line 3: .* Indent with spaces"),
        (b"api-key: 'secret", "not valid YAML, at line 1"),
        (b"port:\xc2\xa09\nseed: 1", "no-break space"),
        (b"port: 1\nport: 2", "at line 2: port is given twice"),
        (b"--port 9", "must hold one mapping"),
        (b"- port: 9", "must hold one mapping"),
        (b"applications: []", "is a Serve config"),
        (b"%PDF\xff\x00", "not a YAML file"),
        (b"max-model-length: 9", "Did you mean '--max-model-len'"),
    ],
)
def test_a_config_file_that_cannot_be_used_gets_its_cause(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "c.yaml").write_bytes(content)
    [message] = refusal(f"demo --config {tmp_path}/c.yaml", capsys)
    assert re.search(cause, message) and "secret" not in message


def test_llm_takes_engine_args_and_vllms_defaults(caplog):
    ours = dataclasses.asdict(
        EngineArgs(model="demo", max_model_len=64, swap_space=4, limit_mm_per_prompt={"image": 1})
    )
    expected = EngineSettings(model="demo", max_model_len=64, limit_mm_per_prompt={"image": 1})
    assert engine_settings(ours) == expected
    assert caplog.messages == ["Ignoring swap_space, which cannot change an answer here."]
    theirs = {
        "allowed_local_media_path": "",
        "cpu_offload_params": set(),
        "_api_process_count": 1,
        "enable_lora": False,
    }
    theirs["structured_outputs_config"] = {"reasoning_parser": "", "enable_in_reasoning": False}
    assert engine_settings(ours | theirs | {"cpu_offload_gb": 0.0, "kv_cache_dtype": "auto", "nnodes": 1}) == expected


def test_llm_reports_all_problems_at_once():
    with pytest.raises(StartupError, match=r"3 problems:\n.*prompt_adapter.*\n.*'max_model_len'\?\n  dtype must"):
        engine_settings({"model": "demo", "enable_prompt_adapter": True, "max_len": 5, "dtype": "int3"})


def test_a_serve_config_explains_a_key_of_vllms():
    with pytest.raises(StartupError, match=r"Unknown setting 'swap_space'\. Leave it out\. KV pages"):
        Settings.from_mapping({"model": "demo", "swap_space": 4})


@pytest.fixture
def plan(reference_files, capsys):
    def plan(size, line):
        model = reference_files / "checkpoints" / f"Qwen2.5-VL-{size}B-Instruct"
        status, text = main(["plan", "--model", str(model), *shlex.split(line)]), capsys.readouterr().out
        assert status == ("No split fits" in text or " does not fit." in text)
        return text

    return plan


def test_plan_takes_the_flags_of_serve(plan):
    text = plan(32, "--gpu 80GB --host 0.0.0.0 --api-key k --served-model-name a --swap-space 4 -tp 2 -dp 2")
    assert " on 4 x 80GB (78.8 GiB usable)" in text
    assert "As given, --tensor-parallel-size 2 --data-parallel-size 2 fits." in text


def test_a_size_as_sold_has_the_memory_of_the_known_cards_of_that_size():
    from vl_engine.planning.gpus import GPUS, find_gpu

    for size, name in (("24GB", "l4"), ("48 gb", "l40s"), ("80G", "h100"), ("141GB", "h200"), ("22500MiB", "l4")):
        assert find_gpu(size).memory == pytest.approx(GPUS[name].memory, rel=0.01)


@pytest.mark.parametrize(
    ("size", "cards"), [(7, "--gpu 16GB"), (7, "--gpu 24GB"), (72, "--gpu 48GB --gpus 2"), (72, "--gpu 4GB")]
)
def test_when_nothing_fits_each_remedy_that_plan_names_does(plan, size, cards):
    cards += " --max-model-len 128000"  # without it, the context is cut to what fits
    remedies = plan(size, cards).partition("No split fits. What would:\n")[2].splitlines()
    kinds = {remedy.partition(":")[0].strip() for remedy in remedies}
    assert kinds >= ({"Other hardware"} if "--gpu 4GB" in cards else {"Other settings", "More GPUs", "A larger card"})
    for remedy in remedies:
        text = plan(size, f"{cards} {remedy.partition(':')[2]}")
        assert "Recommended:" in text and "does not fit." not in text


@pytest.mark.parametrize(("value", "environment"), [("true", {}), ("False", {}), ("hf_a", {"HF_TOKEN": "hf_a"})])
def test_a_truth_value_in_a_config_file_is_not_taken_for_a_hub_token(tmp_path, value, environment):
    (tmp_path / "config.yaml").write_text(f"hf-token: {value}")
    assert parse(["serve", "demo", "--config", str(tmp_path / "config.yaml")]).environment == environment


def test_lmdeploys_older_flag_for_serving_text_alone_is_honoured():
    assert settings("demo --disable-vision-encoder")["limit_mm_per_prompt"] == {"image": 0, "video": 0}
