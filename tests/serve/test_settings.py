import subprocess
import sys

import pytest
import yaml
from pydantic import BaseModel

from testbed.clusters import CONFIGS, read_config
from vl_engine.config.declaration import suggestion
from vl_engine.errors import StartupError
from vl_serve.local.cluster import SERVE_ENVIRONMENT
from vl_serve.settings import Settings

NAMES = sorted(path.name for path in CONFIGS.glob("*.yaml"))


def test_one_flat_mapping_is_dealt_out_to_the_groups():
    settings = Settings.from_mapping({"model": "demo", "max-body-bytes": "1MiB", "max_failovers": 0})
    assert (settings.engine.model, settings.service.max_body_bytes, settings.fleet.max_failovers) == ("demo", 2**20, 0)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max_model_length", "'max_model_len'"),
        ("max_body_size", "'max_body_bytes'"),
        ("target_queue_delay", "'target_queue_delay_s'"),
        ("api_key", "VL_SERVE_API_KEY"),
        ("port", "http_options"),
    ],
)
def test_an_unknown_key_names_the_nearest_or_where_it_belongs(key, hint):
    with pytest.raises(StartupError, match=hint) as caught:
        Settings.from_mapping({"model": "demo", key: "secret"})
    assert "secret" not in str(caught.value)


def check_keys(values, schema: type[BaseModel]):
    known = [field.alias or name for name, field in schema.model_fields.items()]
    for key in values:
        assert key in known, f"{key}: {suggestion(key, known)}"


@pytest.mark.parametrize("name", NAMES)
def test_our_configs_hold_no_key_that_serve_would_ignore(name):
    from ray.serve import config as options
    from ray.serve import schema

    config = read_config(name)
    schema.ServeDeploySchema.model_validate(config)
    [application] = config["applications"]
    check_keys(config, schema.ServeDeploySchema)
    check_keys(config["http_options"], schema.HTTPOptionsSchema)
    check_keys(application, schema.ServeApplicationSchema)
    assert [deployment["name"] for deployment in application["deployments"]] == ["ingress", "engine"]
    for deployment in application["deployments"]:
        check_keys(deployment, schema.DeploymentSchema)
        check_keys(deployment["ray_actor_options"], schema.RayActorOptionsSchema)
        check_keys(deployment.get("autoscaling_config", {}), options.AutoscalingConfig)
    engine = Settings.from_mapping(application["args"]).engine
    gpus = application["deployments"][1]["ray_actor_options"]["num_gpus"]
    assert gpus == (0 if engine.device == "cpu" else engine.tensor_parallel_size)
    assert application["runtime_env"] == config["controller_options"]["runtime_env"] == {"env_vars": SERVE_ENVIRONMENT}


def test_a_config_as_windows_saves_it_gives_the_same_settings(tmp_path):
    text = (CONFIGS / "prod.yaml").read_text().replace('{"image": 2, "video": 0}', "image=2,video=0")
    (tmp_path / "prod.yaml").write_text(text.replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n")
    with (tmp_path / "prod.yaml").open() as file:  # as `serve run` opens it
        saved = Settings.from_mapping(yaml.safe_load(file)["applications"][0]["args"])
    assert saved == Settings.from_mapping(read_config("prod.yaml")["applications"][0]["args"])
    assert saved.engine.limit_mm_per_prompt == {"image": 2, "video": 0}


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import vl_serve.app", {"torch", "transformers"}),
        ("import vl_serve.http.app, vl_serve.batch.runner", {"torch", "transformers", "ray"}),
        ("from vl_serve.cli import parse; parse(['serve', 'demo'])", {"torch", "transformers", "ray", "pydantic"}),
    ],
)
def test_each_part_imports_only_what_it_needs(code, heavy):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not heavy & set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
