"""The manual agrees with the code, and its links lead somewhere. test_examples.py runs its examples."""

import json
import re
import shlex

import pytest

from docs import generate_configuration
from tests.serve.manual import DOCS, PAGES, ROOT, examples
from vl_engine.config.input_settings import InputSettings
from vl_serve.cli import parse
from vl_serve.http.routes import ROUTES
from vl_serve.settings import ServiceSettings

# terraform/tests runs the commands of the first, and the second has those of benchmarks.
UNMARKED_PAGES = ("deploying.md", "performance.md")
SOURCE_FOLDERS = ("benchmarks", "configs", "deployments", "engine", "kernels", "terraform", "testbed")
each_page = pytest.mark.parametrize("page", (*PAGES, ROOT / "CHANGELOG.md"), ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def resolves(link, folder):
    path, _, anchor = link.partition("#")
    if not (folder / path).exists():
        return False
    headings = re.findall(r"^#+ (.*)", prose(folder / path), re.MULTILINE) if anchor else []
    return not anchor or anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_every_link_resolves(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not resolves(page.name + link if link[0] == "#" else link, page.parent)] == []


def test_the_pages_that_the_source_names_exist():
    suffixes = (".py", ".tf", ".tfvars", ".yaml")
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    texts = [file.read_text() for file in files if ".terraform" not in file.parts]
    links = {link for text in texts for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert links and [link for link in links if not resolves(link, ROOT)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_every_example_is_run_or_says_what_it_needs(page):
    for example in examples(page):
        assert page.name in UNMARKED_PAGES or re.match(r"tested$|run by tests/|needs \w", example.comment), example.code
        assert [name for name in re.findall(r"tests/\S+\.py", example.comment) if not (ROOT / name).exists()] == []


def test_every_command_line_is_accepted_even_if_it_cannot_run_here():
    scripts = [each.code.replace("\\\n", " ") for page in PAGES for each in examples(page) if each.language == "bash"]
    lines = re.findall(r"\bvl-serve ((?:serve|batch|plan|bench|verify|doctor) .*)", "\n".join(scripts))
    assert lines
    for line in lines:
        if "--help" not in line:
            parse(shlex.split(line, comments=True))


def test_the_configuration_page_is_current():
    assert generate_configuration.PAGE.read_text() == generate_configuration.page(), (
        "run python docs/generate_configuration.py"
    )


def test_the_security_page_names_every_limit():
    page = (DOCS / "security.md").read_text()
    names = [declared.name for declared in (*InputSettings.declarations(), *ServiceSettings.declarations())]
    assert [name for name in names if re.search("^max_|^limit_|_timeout_s$", name) and f"`{name}`" not in page] == []


def test_every_route_and_field_is_named_in_the_manual_or_described_in_the_schema():
    text = "".join((DOCS / f"{name}.md").read_text() for name in ("api", "inputs", "operations", "migrating"))
    requests = {route.request for route in ROUTES.values() if route.request}
    schemas = [request.model_json_schema()["properties"] for request in requests]
    fields = {name for schema in schemas for name, field in schema.items() if '"description"' not in json.dumps(field)}
    assert [name for name in (*ROUTES, *sorted(fields)) if not re.search(f"{re.escape(name)}[`:]", text)] == []
