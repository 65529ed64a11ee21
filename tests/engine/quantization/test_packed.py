import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = "test_graphs[awq]", "test_graphs_with_act_order_and_the_8_bit_cache"


@pytest.mark.slow
def test_the_engine_on_interpreted_packed_kernels_and_recorded_graphs_gives_transformers_answers(request):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += [f"{Path(__file__).with_name('interpreted_engine.py')}::{case}" for case in CASES]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
