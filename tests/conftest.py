import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from testbed import standins
from testbed.standins.pooling import as_embedding_model, as_reranker
from testbed.stores import LoopbackBucket, LoopbackHub, files_in
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_kernels.folders import cache_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Or each test that starts an engine with an empty cache or home folder would compile the CPU kernels again.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder("cpu-kernels")))
# A shell's background job ignores SIGINT, and so would the servers that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # a full collection of all that the tests import would stall the servers in this process for a second


@pytest.fixture(scope="session")
def reference_files():
    """The folder that holds `checkpoints/` (the published configs and vocabulary) and `kuberay/` (its schema)."""
    folder = os.environ.get("VL_SERVE_REFERENCE_FILES")
    if not folder:
        pytest.skip("VL_SERVE_REFERENCE_FILES does not name a folder of published configs and schemas")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_checkpoint():
    return standins.cached(standins.tiny)


@pytest.fixture(scope="session")
def tiny_qwen2_checkpoint():
    return standins.cached(standins.tiny, family="qwen2_vl")


@pytest.fixture(scope="session")
def tiny_qwen3_checkpoint():
    return standins.cached(standins.tiny_qwen3)


@pytest.fixture(scope="session")
def embedding_checkpoint(tiny_qwen3_checkpoint, tmp_path_factory):
    return as_embedding_model(tiny_qwen3_checkpoint, tmp_path_factory.mktemp("standin") / "model")


@pytest.fixture(scope="session")
def reranker_checkpoint(tiny_qwen3_checkpoint, tmp_path_factory):
    return as_reranker(tiny_qwen3_checkpoint, tmp_path_factory.mktemp("standin") / "model")


@pytest.fixture(scope="session")
def smollm_checkpoint():
    try:
        return standins.cached(standins.smollm)
    except OSError as error:
        pytest.skip(f"SmolLM2's weights are not available: {error}")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """s3://models/demo holds the demo model, for this process and those that it starts. The cache is empty."""
    with LoopbackBucket(files_in(DEMO_FOLDER, "demo/")) as bucket:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in (bucket.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        yield bucket


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """someone/model holds the demo model, for this process. The cache is empty."""
    from huggingface_hub import constants

    with LoopbackHub() as hub:
        hub.publish(files_in(DEMO_FOLDER))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
