"""What `vl_serve.app:build` decides for a whole fleet."""

import itertools

import pytest
from ray.serve._private.build_app import build_app

from testbed.adapter_files import random_adapter
from vl_engine import retry
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.errors import StartupError
from vl_serve.app import build
from vl_serve.cli import main


def engine_settings(**args):
    """Those of the ingress and those of the replicas."""
    built = build_app(build(args), name="a", make_deployment_handle=lambda *_: None)
    arguments = {each.name: each.init_args for each in built.deployments}
    return arguments["ingress"][1].engine, arguments["engine"][0]


def test_the_revision_is_resolved_once_through_an_outage_and_replicas_outlast_one_too(hub, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.002)
    faults = itertools.repeat(503, 3)
    hub.fault = lambda request: next(faults, None)
    ingress, replica = engine_settings(model="someone/model")
    assert [ingress.revision] == [replica.revision] == list(hub.commits)
    assert ingress.download_retry_s == replica.download_retry_s == 24 * 3600
    assert not any(each.path.endswith(".safetensors") for each in hub.requests)


def test_the_head_needs_neither_a_workers_folder_nor_its_offline_cache(hub, monkeypatch):
    with pytest.raises(StartupError, match="someone/else"):
        engine_settings(model="someone/else")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model in ("/only/on/the/workers", "someone/else"):
        assert [each.revision for each in engine_settings(model=model)] == [None, None]


def test_a_model_in_s3_is_pinned_and_planned_without_its_weights(bucket, capsys):
    ingress, replica = engine_settings(model="s3://models/demo")
    assert ingress.revision == replica.revision is not None
    assert main(["plan", "s3://models/demo", "--gpu", "l4"]) == 0
    assert "Recommended" in capsys.readouterr().out
    assert not any(each.path.endswith(".safetensors") for each in bucket.requests)


def test_replicas_get_slots_that_fit_the_listed_adapters_and_need_not_read_them(tmp_path):
    listed = f"wide={random_adapter(tmp_path, DEMO_FOLDER, seed=0, rank=32)}"
    for args, slots in (({}, 1), ({"allowed_lora_sources": "/more"}, 4), ({"max_loras": 2}, 2)):
        _, replica = engine_settings(model="demo", lora_modules=listed, **args)
        assert (replica.max_loras, replica.max_lora_rank) == (slots, 32)
        assert replica.serves_adapters and not replica.lora_modules
