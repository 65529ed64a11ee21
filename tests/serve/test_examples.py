"""Runs each example of the manual that is marked `tested`, with small models in place of the published ones."""

import contextlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from benchmarks.service import launched
from tests.serve.manual import PAGES, examples
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER

pytestmark = pytest.mark.slow

ADMIN = {"VL_SERVE_ADMIN_KEY": "open-sesame"}
PUBLISHED_MODEL = re.compile(r"\b(Qwen|HuggingFaceTB|ibm-granite)/[\w.-]+")
TESTED = {page: found for page in PAGES if (found := [each for each in examples(page) if each.comment == "tested"])}
# What a page's examples must print or write, and how often, about a red circle at the top left.
EXPECTED = {
    "README.md": {"red circle": 2},
    "api.md": {"It is red.": 2, '"coordinates"': 1, "colour=": 1, "name='record'": 1, "[64, 64]": 1},
    "inputs.md": {"box red circle": 1},
    "migrating.md": {"--swap-space": 1},
    "python.md": {"It is red.": 1, "top left": 1, "file that can be read": 1},
    "serving.md": {"Recommended:": 1},
}


@pytest.fixture(scope="module")
def urls(embedding_checkpoint):
    """The servers that the examples expect, by their ports in the manual."""
    servers = {"8000": ("demo", "--allowed-lora-sources", str(DEMO_FOLDER.parent)), "8001": (embedding_checkpoint,)}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(arguments):
            return stack.enter_context(launched(*map(str, arguments), "--device", "cpu", environment=ADMIN)).url

        yield dict(zip(servers, pool.map(start, servers.values()), strict=True))


def write_inputs(folder):
    picture = Image.new("RGB", (448, 448), "white")
    ImageDraw.Draw(picture).ellipse((30, 30, 190, 190), (220, 35, 35))
    picture.save(folder / "picture.png")
    picture.save(folder / "photo.jpg", quality=95)
    picture.save(folder / "report.pdf", resolution=144)


@pytest.mark.parametrize("page", TESTED, ids=lambda page: page.name)
def test_the_examples_run(page, urls, tmp_path):
    def localised(code):
        return re.sub(r"http://127\.0\.0\.1:(800[01])", lambda port: urls[port[1]], PUBLISHED_MODEL.sub("demo", code))

    write_inputs(tmp_path)
    commands = [["bash", "-euo", "pipefail", "-c", each.code] for each in TESTED[page] if each.language == "bash"]
    if program := "\n".join(each.code for each in TESTED[page] if each.language == "python"):
        commands.append([sys.executable, "-c", program])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ADMIN | {"PATH": path, "no_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    output = ""
    for *shell, code in commands:
        result = subprocess.run(
            [*shell, localised(code)], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
        output += result.stdout
    output += "".join(file.read_text() for file in tmp_path.rglob("*.md"))
    assert all(output.count(text) >= count for text, count in EXPECTED.get(page.name, {}).items()), output
