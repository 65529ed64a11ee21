"""The distribution: what it declares, and what it does once it is installed outside the checkout."""

import contextlib
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from benchmarks.service import launched
from demo import spanish_answers
from testbed.environments import (
    PROJECT,
    REQUIREMENTS,
    ROOT,
    find_python,
    oldest_allowed,
    output_of,
    virtual_environment,
)
from tests.engine.inputs.media.files import saved, video_with_a_latin_1_tag
from tests.engine.inputs.shorthand import as_url, image_part, video_part
from tests.serve.servers import Api
from vl_engine.demo.drawings import example, pdf_pages, write_pdf
from vl_engine.models.registry import FAMILIES

PACKAGES = "kernels/vl_kernels", "engine/vl_engine", "deployments/vl_serve"


def test_every_dependency_has_a_lower_bound_and_admits_its_pinned_version():
    lines = (ROOT / "constraints.txt").read_text().lower().replace("_", "-").splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, REQUIREMENTS):
        assert ">=" in {each.operator for each in requirement.specifier}, requirement
        assert requirement.name == "triton" or pinned[requirement.name] in requirement.specifier, requirement


def test_the_description_names_every_family():
    assert [each.title for each in FAMILIES.values() if each.title not in PROJECT["description"]] == []


def test_the_changelog_is_that_of_this_version():
    assert f"\n## {PROJECT['version']}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of an sdist, from a copy of only those files that `docker build` sees."""
    folder = tmp_path_factory.mktemp("source")
    for name in [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    output_of(sys.executable, "-m", "build", "--no-isolation", folder)
    return folder / "dist" / f"vl_serve-{PROJECT['version']}-py3-none-any.whl"


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages(wheel):
    files = {
        str(path.relative_to((ROOT / package).parent))
        for package in PACKAGES
        for path in (ROOT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


@pytest.mark.slow
def test_pip_installs_from_a_git_url(tmp_path):
    """It takes the last commit. The dependencies are borrowed from this environment."""
    if subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True).returncode:
        pytest.skip("This is not a git checkout")
    venv.create(tmp_path, symlinks=True)
    # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out of sight.
    Path(sysconfig.get_path("purelib", vars={"base": tmp_path}), "lent.pth").write_text(sysconfig.get_path("purelib"))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"
    output_of(tmp_path / "bin" / "python", "-m", "pip", "install", *offline, f"git+{ROOT.as_uri()}")
    assert output_of(tmp_path / "bin" / "vl-serve", "--version") == f"{PROJECT['version']}\n"
    assert PROJECT["description"] in output_of(tmp_path / "bin" / "vl-serve", "--help", COLUMNS="500")


@pytest.fixture(scope="module")
def installed(wheel, request):
    """The future `bin` folder of each install, or None without its Python. They download while the first is tested."""

    def install(versions, python):
        pins = oldest_allowed(PROJECT["dependencies"]).values() if versions == "oldest" else ()
        found = find_python(python)
        return found and stack.enter_context(virtual_environment(found, [wheel, *pins]))

    selected = [item.callspec.params for item in request.session.items if "installed" in item.fixturenames]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        yield {(each["versions"], each["python"]): pool.submit(install, **each) for each in selected}


def asking(question, part):
    return [{"role": "user", "content": [part, {"type": "text", "text": question.question}]}]


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["oldest", "newest"])
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_an_installed_copy_answers_about_a_picture_a_pdf_and_a_video(installed, versions, python, tmp_path):
    if not (folder := installed[versions, python].result()):
        pytest.skip(f"needs Python {python}, or micromamba to install it")
    colour, [page] = example(1, "colour", (224, 224)), pdf_pages(1)
    picture = colour.drawings[0].image()
    write_pdf(tmp_path / "page.pdf", page.drawings)
    photo = image_part(saved(picture, "JPEG"))
    pdf = {"type": "file", "file": {"file_data": as_url((tmp_path / "page.pdf").read_bytes())}}
    video = video_part(video_with_a_latin_1_tag([np.asarray(picture)] * 2))
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": list(spanish_answers.COLOURS)}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    as_json = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    arguments = "demo", "--lora-modules", "spanish=demo/spanish"
    with (
        launched(*arguments, command=(folder / "vl-serve", "serve"), environment={"PYTHONPATH": ""}) as service,
        contextlib.closing(Api(service.url)) as api,
    ):
        assert api.text(asking(colour, photo)) == colour.answer
        assert api.text(asking(page, pdf)) == page.answer
        assert api.text(asking(colour, video)) == colour.answer
        assert api.text(colour.messages(), model="spanish") == spanish_answers.answer(colour)
        assert json.loads(api.text(colour.messages(), response_format=as_json))["colour"] in spanish_answers.COLOURS
        assert "vl-serve playground" in api.get("/").text
        assert "# TYPE" in api.get("/metrics").text
