"""The task is found from a checkpoint's files or vLLM's flags, and the published tensors map onto our layers."""

import json
import math
import shlex
import shutil
from dataclasses import asdict

import pytest

from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import plain_model
from vl_engine.config.settings import EngineSettings
from vl_engine.engine_args import EngineArgs, engine_settings
from vl_engine.models.pooling import PoolingConfig
from vl_engine.planning.plan import make_plan
from vl_serve.cli import flags, parse

OVERRIDES = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
EMBED, SCORE = PoolingConfig("embed"), PoolingConfig("score", (2152, 9693))


def opened(folder, line=""):
    args = parse(["serve", str(folder), *shlex.split(line)])
    return Checkpoint.from_settings(EngineSettings.from_mapping(flags.given(args, EngineSettings)))


@pytest.fixture
def copied(reference_files, tmp_path):
    def copy(published, name="model"):
        folder = shutil.copytree(
            reference_files / "checkpoints" / published, tmp_path / name, copy_function=shutil.copyfile
        )
        folder.chmod(0o755)
        return folder

    return copy


def test_the_published_embedding_8bs_index_maps_onto_our_layers(copied):
    checkpoint = opened(copied("Qwen3-VL-Embedding-8B"))
    index = checkpoint.read_json("model.safetensors.index.json")
    specs = plain_model(checkpoint.config).tensors()
    assert checkpoint.config.pooling == EMBED
    assert set(map(checkpoint.family.tensor_name, index["weight_map"])) == specs.keys()
    assert sum(2 * math.prod(spec.shape) for spec in specs.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("model", "", None),
        ("Qwen3-VL-Embedding-2B", "", EMBED),
        ("Qwen3-VL-Reranker-2B", "", SCORE),
        ("Qwen3-VL-Reranker-2B", "--runner generate", None),
        ("Qwen3-VL-Reranker-2B", "--runner pooling --trust-remote-code --dtype bfloat16", SCORE),
        ("model", "--runner pooling --max-model-len 8192", EMBED),
        ("model", """--runner pooling --convert embed --hf-overrides '{"is_matryoshka": true}'""", EMBED),
        ("model", """--task embed --override-pooler-config '{"pooling_type": "LAST", "normalize": true}'""", EMBED),
        ("model", "--task score", SCORE),
        ("model", f"--runner pooling --max-model-len 4096 --hf_overrides '{json.dumps(OVERRIDES)}'", SCORE),
    ],
)
def test_vllms_command_lines_choose_the_task(copied, name, line, expected):
    assert opened(copied("Qwen3-VL-2B-Instruct", name), line).config.pooling == expected


def test_what_would_give_wrong_vectors_is_refused(tiny_checkpoint, embedding_checkpoint, tmp_path):
    with pytest.raises(StartupError, match="Qwen3-VL models only"):
        opened(tiny_checkpoint, "--runner pooling")
    folder = shutil.copytree(embedding_checkpoint, tmp_path / "model")
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with pytest.raises(StartupError, match="pools by mean_tokens"):
        opened(folder)


def test_a_plan_counts_no_head_and_no_sampler(reference_files):
    def plan(name):
        settings = EngineSettings(model=str(reference_files / "checkpoints" / name), max_model_len=8192)
        return make_plan(settings.replace(mm_processor_kwargs={"max_pixels": 1800 * 1024}), "l40s")

    chat, embedding = plan("Qwen3-VL-8B-Instruct"), plan("Qwen3-VL-Embedding-8B")
    assert chat.options[0].memory.weights - embedding.options[0].memory.weights == 151936 * 4096 * 2


@pytest.mark.parametrize("name", ["pooler_config", "override_pooler_config"])
def test_engine_args_take_the_poolers_config_by_either_name(name):
    given = {"dimensions": 32}
    settings = engine_settings(asdict(EngineArgs("model", **{name: given})))
    assert settings.pooler_config == engine_settings({"model": "model", "pooler_config": given}).pooler_config
    assert settings.pooler_config != engine_settings({"model": "model"}).pooler_config
