"""Checkpoints as people change and publish them: YaRN, overrides of config.json, and pytorch_model.bin."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from testbed.harness import Harness, assert_matches, logprob_gap, user
from testbed.standins import Oracle, cached, picture, tiny
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.planning.limits import check_split

MESSAGES = [user(picture(1, 250, 200), "What is this?")]
YARN = {"factor": 4, "original_max_position_embeddings": 2048}


def changed(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"mrope_section": config["rope_scaling"]["mrope_section"]} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def flat():
    return cached(tiny, config_layout="flat")


@pytest.fixture(scope="module")
def yarn_reference(flat, tmp_path_factory):
    return Oracle(changed(flat, tmp_path_factory.mktemp("yarn"), type="yarn", **YARN)).answer(MESSAGES, ignore_eos=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2},
        {"mscale": 2, "mscale_all_dim": 1, "truncate": False},
    ],
    ids=str,
)
def test_yarn_gives_transformers_answer(flat, tmp_path, options):
    folder = changed(flat, tmp_path, type="yarn", **YARN, **options)
    reference = Oracle(folder).answer(MESSAGES, ignore_eos=True)
    assert_matches(Harness(folder).answer(MESSAGES), reference)
    assert logprob_gap(Harness(flat).answer(MESSAGES), reference) > 0.01


@pytest.mark.parametrize("layout", ["flat", "nested", "both"])
@pytest.mark.parametrize(
    "overrides",
    [{"rope_scaling": {"type": "yarn", **YARN}}, {"text_config": {"rope_parameters": {"rope_type": "yarn", **YARN}}}],
    ids=["top", "text_config"],
)
def test_an_override_in_either_layout_turns_yarn_on_in_every_layout(layout, overrides, yarn_reference):
    harness = Harness(cached(tiny, config_layout=layout), hf_overrides=json.dumps(overrides))
    assert_matches(harness.answer(MESSAGES), yarn_reference)


def test_yarn_lengthens_the_context(flat):
    settings = EngineSettings(model=str(flat), hf_overrides={"rope_scaling": {"rope_type": "yarn", **YARN}})
    config = Checkpoint.from_settings(settings).config
    check_split(config, settings.replace(max_model_len=8192))
    with pytest.raises(StartupError, match="at most 8192"):
        check_split(config, settings.replace(max_model_len=8193))
    assert Checkpoint(str(flat), overrides={"max_position_embeddings": 5000}).config.max_positions == 5000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalling": {}}, "sets 'rope_scalling', .* Did you mean 'rope_scaling'"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"type": "yarn", "factor": "four"}}, "factor must be a number"),
        ({"rope_scaling": {"type": "yarn", "rope_type": "default"}}, "rope_type, beside the type 'yarn', is 'default'"),
        ({"architectures": ["Qwen2VLForSequenceClassification"]}, "only models that generate"),
    ],
)
def test_an_override_that_would_not_count_is_refused(flat, overrides, message):
    with pytest.raises(StartupError, match=message):
        Checkpoint(str(flat), overrides=overrides)


def pickled(source, folder, shards):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])  # torch.save keeps a tied head
    files = [f"pytorch_model-{index + 1:05}-of-{shards:05}.bin" for index in range(shards)]
    places = {name: files[index % shards] if shards > 1 else "pytorch_model.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


@pytest.mark.parametrize(("shards", "tied"), [(1, True), (3, False)])
def test_pickled_weights_give_transformers_answer(tmp_path, shards, tied):
    folder = pickled(cached(tiny, tied=tied), tmp_path, shards)
    assert_matches(Harness(folder).answer(MESSAGES), Oracle(folder).answer(MESSAGES, ignore_eos=True))


def test_a_pickle_that_is_cut_off_or_would_run_code_is_refused(tiny_checkpoint, tmp_path):
    weights, made = pickled(tiny_checkpoint, tmp_path, 1) / "pytorch_model.bin", tmp_path / "made"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(made), "w")

    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is damaged or incomplete"):
        Harness(tmp_path)
    torch.save({"weight": MakesAFile()}, weights)
    with pytest.raises(StartupError, match="could run code"):
        Harness(tmp_path)
    assert not made.exists()


def test_the_download_dir_takes_the_place_of_the_hubs_cache(tiny_checkpoint, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--someone--tiny"
    snapshot = pickled(tiny_checkpoint, repository / "snapshots" / commit, 1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint.from_settings(EngineSettings(model="someone/tiny", download_dir=tmp_path))
    assert checkpoint.weight_files() == [snapshot / "pytorch_model.bin"]
