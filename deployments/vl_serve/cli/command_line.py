"""Splits a command line into its settings and peers' flags, which are sorted together, and the command's own flags.

argparse stops at the first mistake and knows no dotted flags, so it is given only the command's own.
"""

import argparse
import json
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vl_engine.config.arguments import ArgumentSorter, SortedArguments, as_flag
from vl_engine.config.declaration import suggestion
from vl_engine.config.peer_flags import SHORT_FLAGS
from vl_engine.errors import StartupError
from vl_serve.cli import flags

_TRUTH_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0")
_LMDEPLOY_COMMAND, _LMDEPLOY_PORT = "api_server", 23333


@dataclass
class _Words:
    arguments: list[tuple[str, Any]] = field(default_factory=list)  # settings and peers' flags
    own: list[tuple[argparse.Action, list[str]]] = field(default_factory=list)
    positional: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_command_line(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], SortedArguments]:
    """The words for `parser`, and all the others."""
    if not (declarations := flags.offered(parser)):
        rest = [_with_dashes(word) for word in words]
        return rest, SortedArguments(refusals=_unknown_flags(parser, rest))
    sorter = ArgumentSorter(declarations, as_flag, flags.server_settings())
    split = _split(parser, sorter, words)
    defaults: list[tuple[str, Any]] = []
    if split.positional[:1] == [_LMDEPLOY_COMMAND] and (len(split.positional) > 1 or _models(split.arguments)):
        del split.positional[0]
        if any(declared.name == "port" for declared in declarations):
            defaults.append(("port", _LMDEPLOY_PORT))
    if len(split.positional) > 1:
        split.problems.append("Too many arguments; a value with spaces needs quotes.")
    elif len(models := dict.fromkeys([*split.positional, *_models(split.arguments)])) > 1:
        split.problems.append(f"Two models are named: {' and '.join(models)}.")
    defaults += _config_arguments(parser, split)

    result = sorter.sort([*defaults, *split.arguments, *(("model", model) for model in split.positional[:1])])
    result.refusals[:0] = split.problems
    model = [result.settings["model"]] if "model" in result.settings else []
    return [*model, *(word for _, written in split.own for word in written)], result


def _split(parser: argparse.ArgumentParser, sorter: ArgumentSorter, words: Sequence[str]) -> _Words:
    split, remaining, lists = _Words(), deque(words), dict[str, list[str]]()
    actions = _own_actions(parser)
    while remaining:
        word = remaining.popleft()
        if not _is_flag(word):
            if word.strip() not in ("", "--"):  # a space after a line's backslash makes a blank word
                split.positional.append(word)
            continue
        written, equals, inline = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        head, dot, path = written.partition(".")
        if action := actions.get(_with_dashes(written)):
            arity = "none" if action.nargs == 0 else "one" if action.nargs is None else "many"
            split.own.append((action, [_with_dashes(word), *([] if equals else _values(remaining, arity))]))
            continue
        if (action := actions.get(word[:2])) and action.nargs is None:  # as in -oresults.jsonl
            split.own.append((action, [word]))
            continue
        name, negated = sorter.canonical(SHORT_FLAGS.get(head, head))
        if not sorter.arity(name) and head.startswith("--"):
            name = _completed(name, sorter)
        if not (known_arity := sorter.arity(name)):
            # Only the flag's name is repeated, since the word after a mistyped --api-key is a secret.
            own_names = [flag[2:].replace("-", "_") for flag in actions if flag.startswith("--")]
            split.problems.append(sorter.unknown(name, own_names).replace(as_flag(name), head, 1))
            _values(remaining, "none" if equals else "many")
            continue
        arity = "one" if dot else known_arity
        values = [inline] if equals else _values(remaining, arity)
        if arity == "switch" or (name == "hf_token" and not values):
            split.arguments.append((f"no_{name}" if negated else name, values[0] if values else True))
        elif not values:
            split.problems.append(f"{written} needs a value.")
        elif dot:
            split.arguments.append((f"{name}.{path.removesuffix('+')}", _typed(values[0], path.endswith("+"))))
        elif arity == "many":
            lists[name] = lists.get(name, []) + values
            split.arguments.append((name, lists[name]))
        else:
            split.arguments.append((name, values[0]))
    return split


def _values(remaining: deque[str], arity: str) -> list[str]:
    """Takes a flag's values from the words after it. A switch may be followed by true or false."""
    values: list[str] = []
    while remaining and not _is_flag(remaining[0]) and arity != "none" and (arity == "many" or not values):
        if arity == "switch" and remaining[0].lower() not in _TRUTH_VALUES:
            break
        values.append(remaining.popleft())
    return values


def _completed(name: str, sorter: ArgumentSorter) -> str:
    """vLLM and LMDeploy take any beginning of a flag that no other has, as in `--tensor-parallel 2`."""
    matches = {sorter.canonical(known)[0] for known in sorter.names if known.startswith(name)}
    return matches.pop() if len(matches) == 1 and "_" in name else name


def _typed(value: str, is_list: bool) -> Any:
    """The value of a dotted flag: JSON if it is, and otherwise text."""
    if is_list:
        return value.split(",")
    try:
        return json.loads(value)
    except ValueError:
        return value


def _config_arguments(parser: argparse.ArgumentParser, split: _Words) -> list[tuple[str, Any]]:
    """The file's settings. The command's own flags in it join `split`, unless the command line has them too."""
    from vl_serve.cli.config_file import read_config

    actions, typed = _own_actions(parser), {action for action, _ in split.own}
    arguments = []
    for written in [written for action, written in split.own if action.dest == "config"]:
        try:
            path = "=".join(written).partition("=")[2]
            entries = read_config(Path(path), bool(parser.get_default("reads_serve_config"))) if path else []
        except StartupError as error:
            split.problems.append(str(error))
            continue
        for key, value in entries:
            if not (action := actions.get(flag := as_flag(key.lstrip("-")))):
                arguments.append((key, value))
            elif action.dest in ("config", "help"):
                split.problems.append(f"{flag} cannot be given in {path}.")
            elif action not in typed and value is not None:
                if action.nargs != 0:
                    items = value if isinstance(value, list) else [value]
                    split.own += [(action, [f"{flag}={item}"]) for item in items]
                elif str(value).lower() in _TRUTH_VALUES[::2]:
                    split.own.append((action, [flag]))
    return arguments


def _own_actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    settings = {declared.name for declared in flags.offered(parser)}
    return {flag: action for flag, action in parser._option_string_actions.items() if action.dest not in settings}


def _unknown_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    known = parser._option_string_actions
    names = (word.partition("=")[0] for word in words if _is_flag(word) and word[:2] not in known)
    return [f"Unknown flag {name}. {suggestion(name, known)}".strip() for name in names if name not in known]


def _models(arguments: Sequence[tuple[str, Any]]) -> list[str]:
    return [value for name, value in arguments if name == "model"]


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)", word))


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
