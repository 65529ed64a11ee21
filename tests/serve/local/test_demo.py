"""`make demo`, with SmolVLM in the hub's cache. test_launcher.py runs it without."""

import re
import sys

import pytest

from benchmarks.service import launched
from testbed.standins import SMOLVLM, downloaded


@pytest.mark.slow
def test_the_demo_describes_its_photo_and_stays_up():
    try:
        downloaded(SMOLVLM)
    except OSError as error:
        pytest.skip(f"{SMOLVLM} is not available: {error}")
    with launched(command=(sys.executable, "-m", "vl_serve.demo"), environment={"HF_HUB_OFFLINE": "1"}) as service:
        service.wait_for(lambda: "Ctrl-C" in service.output())
        assert re.search(r"Answer: .*\bcup\b", service.output()), service.output()
        assert SMOLVLM in service.get("/v1/models") and "<html" in service.get("/")
