import logging

import pytest

from tests.serve.servers import serving, start_engine
from vl_serve.telemetry.requests import logger


@pytest.fixture
def request_log(caplog):
    """A function that gives the lines of the request log so far."""
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda: [record.getMessage() for record in dict.fromkeys(caplog.records) if record.name == logger.name]
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def demo_engine():
    with start_engine("demo") as engine:
        yield engine


@pytest.fixture(scope="module")
def api(demo_engine):
    with serving(demo_engine) as api:
        yield api


@pytest.fixture(scope="session")
def smollm(smollm_checkpoint):
    with (
        start_engine(smollm_checkpoint, max_model_len=1024) as engine,
        serving(engine, smollm_checkpoint, served_model_name="smol", max_model_len=1024) as api,
    ):
        yield api
