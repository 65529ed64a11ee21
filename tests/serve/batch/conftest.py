import contextlib
import os

import pytest

from tests.serve.batch.object_store import WritableBucket
from tests.serve.servers import start_engine
from vl_serve.batch import storage
from vl_serve.cli import main


@pytest.fixture(scope="session")
def engine():
    with start_engine("demo", enable_lora=True) as engine:
        yield engine


@pytest.fixture
def command(engine, tmp_path, monkeypatch, capsys):
    """`vl-serve batch`, in `tmp_path` and on the shared engine. It returns what the user reads.

    `requests` are those that reached the engine, and `loads` counts its starts.
    """

    def command(*words, status=0):
        command.requests, command.loads = [], 0
        command.status = main(["batch", *words])
        told = capsys.readouterr().err
        assert status in (None, command.status), told
        return told

    def load(_):
        command.loads += 1
        return contextlib.nullcontext(engine)

    command.requests, generate = [], engine.generate
    monkeypatch.setattr("vl_engine.client.engine.EngineClient", load)
    monkeypatch.setattr(engine, "generate", lambda request: command.requests.append(request) or generate(request))
    monkeypatch.chdir(tmp_path)
    return command


@pytest.fixture
def aws(monkeypatch):
    """Points pyarrow at a store, given its variables."""

    def use(environment):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        storage._open_bucket.cache_clear()

    yield use
    storage._open_bucket.cache_clear()


@pytest.fixture
def bucket(aws):
    with WritableBucket({}) as bucket:
        aws(bucket.environment)
        yield bucket
