"""Compiling, caching and launching the Numba kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vl_kernels.cpu import host, library

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the Numba kernels")
SWIGLU = "rows:swiglu"


def run(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    compiled = []

    def compile_kernel(path, *_):
        compiled.append(path)
        return b"machine code"

    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("vl_kernels.cpu.jit.compiler.compile_kernel", compile_kernel)
    monkeypatch.setattr(library, "_fingerprint", library._fingerprint.__wrapped__)
    return compiled


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(compilations, tmp_path):
    assert [library._machine_code(SWIGLU, (), "float32") for _ in range(2)] == [b"machine code"] * 2
    assert compilations == [SWIGLU]
    (file,) = (tmp_path / "cache/vl-serve/cpu-kernels").iterdir()
    assert file.stat().st_mode & 0o777 == 0o644
    file.write_bytes(file.read_bytes()[:-1])
    assert [library._machine_code(SWIGLU, (), "float32") for _ in range(2)] == [b"machine code"] * 2
    assert compilations == [SWIGLU] * 2


def test_a_cache_that_cannot_be_written_costs_only_the_compilation(compilations, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert library._machine_code(SWIGLU, (), "float32") == b"machine code"


def test_a_change_in_any_source_that_a_kernel_imports_or_in_the_processor_compiles_it_again(
    compilations, monkeypatch, tmp_path
):
    source = shutil.copytree(Path(library.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(library, "__file__", str(source / "library.py"))
    library._machine_code(SWIGLU, (), "float32")
    names = "host", "jit/rows", "jit/compiler", "jit/vectors", "jit/tiles", "jit/functions"
    for name in names:
        (source / f"{name}.py").write_text("changed")
        library._machine_code(SWIGLU, (), "float32")
    monkeypatch.setattr(library, "_processor", lambda: ("another", "processor", ""))
    library._machine_code(SWIGLU, (), "float32")
    assert len(compilations) == len(names) + 2


def test_a_later_start_imports_no_numba_and_runs_on_torchs_threads():
    library.kernel(SWIGLU)
    code = """
import os, sys, torch
from vl_kernels.cpu import rows
torch.set_num_threads(3)
x = torch.ones(1000, 1000).exp()
before = set(os.listdir("/proc/self/task"))
assert rows.swiglu(x).allclose(torch.nn.functional.silu(x[:, :500]) * x[:, 500:])
assert set(os.listdir("/proc/self/task")) == before
assert "numba" not in sys.modules
"""
    run("-c", code)


def test_without_numba_the_engine_imports_and_the_reference_kernels_serve():
    code = """
import sys, torch
sys.modules["numba"] = sys.modules["llvmlite"] = None
import vl_engine.worker.self_test
from vl_kernels import select_kernels
chosen = select_kernels(torch.device("cpu"), torch.float32).chosen
assert {each.candidate.name for each in chosen.values()} == {"reference", "torch"}
"""
    run("-c", code)


@pytest.mark.slow
@pytest.mark.skipif(host.NAME != "AVX512", reason="needs a processor that can run the narrower vectors too")
@pytest.mark.parametrize("name", ["AVX2", "NEON"])
def test_the_kernels_are_right_with_the_vectors_of_other_processors(name):
    """NEON's tile sizes are compiled for this processor, which shows the indexing and not the instructions."""
    pretend = "import platform, torch; platform.machine = lambda: 'aarch64'; " if name == "NEON" else ""
    code = f"{pretend}import sys, pytest; from vl_kernels.cpu import host; assert host.NAME == {name!r}; "
    files = [str(Path(__file__).with_name(f"test_{each}.py")) for each in ("cpu", "lora")]
    # Each would be one more kernel to compile, or needs AVX-512.
    left_out = "stored0 or stored2 or narrowest or int8 or fp8 or 128-True or pairs"
    chosen = f"(test_cpu or numba) and not ({left_out})"
    output = run(
        "-c", code + "sys.exit(pytest.main(sys.argv[1:]))", "-q", "-k", chosen, *files, ATEN_CPU_CAPABILITY="avx2"
    )
    assert " passed" in output and "skipped" not in output
