import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests",
    [["tests/kernels", "-k", "interpreter-"], ["tests/kernels/interpreted_reads.py"]],
    ids=["results", "reads"],
)
def test_the_triton_kernels_pass_the_kernel_tests_interpreted(tests):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_cpu_path_does_not_import_triton():
    code = (
        "import sys, torch, vl_kernels; vl_kernels.select_kernels(torch.device('cpu')); print('triton' in sys.modules)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "False"
