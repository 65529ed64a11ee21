"""The reference pages agree with the code. test_launcher.py runs their examples."""

import re
from pathlib import Path

from docs import generate_configuration
from vl_engine.config.input_settings import InputSettings
from vl_serve.cli.flags import spelled_default
from vl_serve.http.routes import ROUTES
from vl_serve.settings import ServiceSettings

DOCS = Path(__file__).parents[2] / "docs"


def test_the_configuration_page_is_current():
    assert generate_configuration.PAGE.read_text() == generate_configuration.page(), (
        "run python docs/generate_configuration.py"
    )


def test_the_migration_page_is_current():
    assert generate_configuration.MIGRATION_PAGE.read_text() == generate_configuration.migration_page(), (
        "run python docs/generate_configuration.py"
    )


def test_the_security_page_gives_every_limit_with_its_default():
    stated = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", (DOCS / "security.md").read_text(), re.MULTILINE))
    declarations = (*InputSettings.declarations(), *ServiceSettings.declarations())
    limits = {d.name: spelled_default(d) for d in declarations if re.search("^max_|^limit_|_timeout_s$", d.name)}
    assert {name: stated.get(name) for name in limits} == limits


def test_the_api_pages_name_every_route_and_field():
    page = "".join((DOCS / f"{name}.md").read_text() for name in ("api", "responses", "messages", "embeddings"))
    fields = {name for route in ROUTES.values() if route.request for name in route.request.model_fields}
    assert [name for name in (*ROUTES, *sorted(fields)) if f"{name}`" not in page] == []
