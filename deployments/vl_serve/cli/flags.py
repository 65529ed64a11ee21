"""Command-line flags, generated from the declarations of settings."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import MISSING
from typing import Any

from vl_engine.config.arguments import as_flag
from vl_engine.config.declaration import Declaration, Declared, switch
from vl_serve.fleet.settings import FleetSettings
from vl_serve.settings import LaunchSettings, ServiceSettings


def spelled_default(declared: Declaration) -> str:
    """The default as a user would type it. It is empty where the help text explains the default."""
    value = declared.default
    if value is MISSING or value is None or value in ((), {}):
        return ""
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if declared.name.endswith("_bytes"):
        for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
            if value >= size and value % size == 0:
                return f"{value // size}{unit}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def add_settings(parser: argparse.ArgumentParser, title: str, declarations: Iterable[Declaration]) -> None:
    """argparse only lists these flags in the help: `read_command_line` reads them, and sets those that are given."""
    declarations = list(declarations)
    if not offered(parser):
        parser.add_argument("--config", metavar="FILE", help="A YAML file of flags and values. The command line wins.")
    parser.set_defaults(offered_settings=[*offered(parser), *declarations])
    group = parser.add_argument_group(title)
    for declared in declarations:
        default = spelled_default(declared)
        meaning = re.sub(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)", r"\1 (docs/\2)", declared.help)  # a Markdown link
        help = f"{meaning} Default: {default}." if default else meaning
        options: dict[str, Any] = {"metavar": "VALUE"}
        if declared.parse is switch:
            options = {"action": argparse.BooleanOptionalAction}
        elif declared.default == ():
            options |= {"nargs": "+", "action": "extend"}
        names = (as_flag(declared.name), *declared.aliases)
        group.add_argument(
            *names, dest=declared.name, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **options
        )


def offered(parser: argparse.ArgumentParser) -> list[Declaration]:
    return parser.get_default("offered_settings") or []


def server_settings() -> list[Declaration]:
    """Those beyond the engine's. Another command ignores the ones it does not offer, so one config file serves all."""
    return [declared for group in (LaunchSettings, ServiceSettings, FleetSettings) for declared in group.declarations()]


def add_api_key(parser: argparse.ArgumentParser, help: str = argparse.SUPPRESS) -> None:
    """Only `serve` uses the keys. The other commands take them unlisted, so that its config file serves them too."""
    parser.add_argument("--api-key", "--api-keys", nargs="+", action="extend", metavar="KEY", help=help)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="A hub id, a folder, an S3 URL or `demo`.")


def given(args: argparse.Namespace, *groups: type[Declared]) -> dict[str, Any]:
    """The settings of these groups that the command line sets."""
    values = vars(args)
    return {d.name: values[d.name] for group in groups for d in group.declarations() if d.name in values}
