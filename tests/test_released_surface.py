"""What the user docs of a release show, as one fact on each line of released_surface.txt.

A fact that no longer holds fails the test; a new fact does not. When a version is released, record its surface with
`python -m tests.test_released_surface > tests/released_surface.txt`.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import vl_engine
from tests.serve.servers import serving, start_engine
from vl_serve.cli import COMMANDS
from vl_serve.cli.peer_help import peer_help
from vl_serve.settings import LaunchSettings, Settings

RELEASED = Path(__file__).with_name("released_surface.txt")
ENTRY_POINTS = ("vl_serve.app:build", "vl_serve.fleet.autoscaler:policy", "vl_serve.cli:main")


def python_facts():
    for name in vl_engine.__all__:
        kind = getattr(vl_engine, name)
        yield f"{name} is exported"
        if issubclass(kind, Exception):
            yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
        for member, value in vars(kind).items():
            if inspect.isfunction(value) and re.match(r"[^_]|__(init|enter|exit)__", member):
                yield from signature_facts(f"{name}.{member}", value)
            elif isinstance(value, property) and not member.startswith("_"):
                yield f"{name}.{member} is a property"
        yield from dataclass_facts(name, kind)
    for name in ENTRY_POINTS:
        yield from signature_facts(name, pkgutil.resolve_name(name))


def signature_facts(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} requires {[each.name for each in named if each.default is each.empty]}"
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name} takes any keyword"
        elif each in named:
            yield f"{name} takes {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{name} takes {each.name} at position {position}"


def dataclass_facts(path, kind):
    """Fields are named by their path from an exported class, since the classes on the way are not exported."""
    if dataclasses.is_dataclass(kind):
        for name, hint in typing.get_type_hints(kind).items():
            yield f"{path}.{name} is a field"
            yield from dataclass_facts(f"{path}.{name}", hint)
    for argument in typing.get_args(kind):
        yield from dataclass_facts(path, argument)


def cli_facts():
    for command, (module, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(module).add_arguments(parser)
        spellings = {action: action.option_strings or [action.metavar or action.dest] for action in parser._actions}
        yield f"{command} requires {[names[-1] for action, names in spellings.items() if action.required]}"
        for action, names in spellings.items():
            for name in names:
                yield f"{command} {name} takes {1 if action.nargs is None else action.nargs} value(s)"
                yield from (f"{command} {name} accepts {choice}" for choice in action.choices or ())
                if action.default not in (None, argparse.SUPPRESS):
                    yield f"{command} {name} defaults to {action.default!r}"


def setting_facts():
    settings = Settings.from_mapping({"model": "demo"})
    for group in (*vars(settings).values(), LaunchSettings()):
        for name, default in vars(group).items():
            items = default.items() if isinstance(default, dict) else ()
            yield from [f"{name}.{key} defaults to {value!r}" for key, value in items] or [
                f"{name} defaults to {default!r}"
            ]


def route_facts(api):
    for path, operations in api.get("/openapi.json").json()["paths"].items():
        url = path.format(model="demo")
        for method in ("GET", "HEAD", "POST"):
            if api.request(method, url).status_code not in (404, 405):
                yield f"{method} {path} is served"
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield f"{route} needs {'a' if 'security' in operation else 'no'} key"
            for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
                yield from (f"{route} takes {media_type} {kind}" for kind in types_of(content["schema"]))
            for status, response in operation["responses"].items():
                for media_type, content in response["content"].items():
                    yield from (f"{route} {status} gives {media_type} {k}" for k in types_of(content.get("schema", {})))


def schema_facts(api):
    for name, schema in api.get("/openapi.json").json()["components"]["schemas"].items():
        required = sorted(schema.get("required", ()))
        if "additionalProperties" in schema:  # a request, to which a required field cannot be added
            yield f"{name} requires {required}"
        else:
            yield from (f"{name}.{field} is always present" for field in required)
        for field, value in schema["properties"].items():
            yield f"{name}.{field} is a field"
            if value.get("description") != "Not supported.":
                yield from (f"{name}.{field} may be {kind}" for kind in types_of(value) if kind != "anything")


def types_of(schema):
    """Each alternative stands apart, so that adding one changes none of the others."""
    if "anyOf" in schema:
        return [kind for alternative in schema["anyOf"] for kind in types_of(alternative)]
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "enum" in schema or "const" in schema:
        return [repr(value) for value in schema.get("enum") or [schema["const"]]]
    if isinstance(inner := schema.get("items", schema.get("additionalProperties")), dict):
        return [f"{schema['type']} of {kind}" for kind in types_of(inner)]
    return [schema.get("type", "anything")]


def metric_facts(api):
    for family in text_string_to_metric_families(api.get("/metrics").text):
        yield f"{family.name} is a {family.type}"
        yield from (f"{sample.name} has the label {label}" for sample in family.samples for label in sample.labels)


def surface():
    """The facts that hold now, by subject."""
    with start_engine("demo") as engine, serving(engine, keys=("secret",)) as api:
        subjects = {
            "python": python_facts(),
            "cli": cli_facts(),
            "setting": setting_facts(),
            "route": route_facts(api),
            "schema": schema_facts(api),
            "metric": metric_facts(api),
        }
        return {subject: {f"{subject}: {fact}" for fact in facts} for subject, facts in subjects.items()}


def holds(fact, facts):
    """An argument that was required may have become optional."""
    subject, requires, names = fact.partition(" requires ")
    if not requires:
        return fact in facts
    now = (each.removeprefix(subject + requires) for each in facts if each.startswith(subject + requires))
    return any(set(ast.literal_eval(each)) <= set(ast.literal_eval(names)) for each in now)


@pytest.fixture(scope="module")
def current():
    return surface()


@pytest.mark.parametrize("subject", ["python", "cli", "setting", "route", "schema", "metric"])
def test_nothing_that_was_released_is_removed_or_changed(current, subject):
    released = [fact for fact in RELEASED.read_text().splitlines() if fact.startswith(f"{subject}: ")]
    assert released
    assert [fact for fact in released if not holds(fact, current[subject])] == []


def test_less_may_be_required_but_not_more():
    assert holds("cli: a requires ['b', 'c']", {"cli: a requires ['c']"})
    assert not holds("cli: a requires ['c']", {"cli: a requires ['b', 'c']"})
    assert not holds("cli: a requires []", {"cli: b requires []"})


def is_documented(fact, words):
    """Routes, their fields and metrics are all documented, if only by /openapi.json and by reference to OpenAI's."""
    subject, name, *rest = fact.split()
    if subject == "python:":
        if re.match(r"\w+(Output|Error)\.__init__", name) or ("EngineArgs" in name and "position" in rest):
            return False  # users only read the first two, and give the third keywords
        names = [name.rpartition(".")[2], *re.findall(r" takes (?!any )(\w+)", fact)]
        return all(each in words or each.startswith("__") for each in names)
    is_flag = subject == "cli:" and rest[0].startswith("--")
    return not is_flag or rest[0].removeprefix("--no-").lstrip("-").replace("-", "_") in words


def documented_words():
    root = Path(__file__).parents[1]
    text = " ".join(path.read_text() for path in (root / "README.md", *root.glob("docs/*.md"))) + peer_help()
    return set(re.findall(r"[a-zA-Z]\w*", text.replace("-", "_")))


if __name__ == "__main__":
    words = documented_words()
    print(*(fact for facts in surface().values() for fact in sorted(facts) if is_documented(fact, words)), sep="\n")
