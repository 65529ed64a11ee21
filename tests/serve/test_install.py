"""The distribution, installed outside the checkout. Its dependencies are borrowed from this environment."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from benchmarks.service import launched
from tests.serve.servers import Api
from vl_engine.demo.drawings import example

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    """Built by way of an sdist, from a copy, so that no build product lands in the checkout."""
    for name in ("kernels", "engine", "deployments"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, folder)
    run(sys.executable, "-m", "build", "--no-isolation", folder)
    return next(folder.glob("dist/*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_serves_the_demo(source, tmp_path):
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out of sight.
    Path(sysconfig.get_path("purelib", vars={"base": folder}), "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir")
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, source(tmp_path / "source"), cwd=tmp_path)
    code = "import vl_engine, vl_serve; print(vl_engine.__file__, vl_serve.__file__)"
    assert all(Path(path).is_relative_to(folder) for path in run(python, "-c", code, cwd=tmp_path).split())
    assert "Tag: py3-none-any" in next(folder.rglob("vl_serve-*.dist-info/WHEEL")).read_text()

    question = example(1, "shape")
    command = str(folder / "bin" / "vl-serve"), "serve"
    with launched("demo", command=command) as service, contextlib.closing(Api(service.url)) as api:
        assert api.text(question.messages()) == question.answer
        assert "vl-serve playground" in api.get("/").text
