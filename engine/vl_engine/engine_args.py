"""The keywords of `LLM(...)`: the engine's settings, and vLLM's arguments."""

import dataclasses
import keyword
import logging
import os
from collections.abc import Mapping
from typing import Any

from vl_engine.config.arguments import ArgumentSorter
from vl_engine.config.declaration import all_problems
from vl_engine.config.peer_flags import PEER_FLAGS
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError

_NAMED_IN_NOTICE = 6  # vLLM's own EngineArgs passes about a hundred that change nothing here

_SETTINGS = [declared.name for declared in EngineSettings.declarations()]
_NAMES = dict.fromkeys([*_SETTINGS, *PEER_FLAGS, "override_pooler_config"])  # the last is vLLM's older name
_FIELDS = [(name, Any, None) for name in _NAMES if name != "model" and not keyword.iskeyword(name)]

EngineArgs: Any = dataclasses.make_dataclass(
    "EngineArgs",
    [("model", str), *_FIELDS],
    repr=False,  # it would show hf_token
    namespace={
        "__doc__": "The keywords of `LLM` as a dataclass, for `LLM(**asdict(EngineArgs(...)))`. None is the default.",
        "__module__": __name__,
    },
)


def engine_settings(keywords: Mapping[str, Any]) -> EngineSettings:
    """Raises StartupError with every problem, and logs the keywords that change nothing."""
    arguments = ArgumentSorter(EngineSettings.declarations()).sort(keywords.items())
    if problems := [*arguments.refusals, *arguments.bad_values]:
        raise StartupError(all_problems(problems))
    if unused := [name for names in arguments.unused.values() for name in names]:
        more = f" and {len(unused) - _NAMED_IN_NOTICE} more" if len(unused) > _NAMED_IN_NOTICE else ""
        names = ", ".join(unused[:_NAMED_IN_NOTICE]) + more
        logging.getLogger("vl_engine").warning("Ignoring %s, which cannot change an answer here.", names)
    os.environ.update(arguments.environment)
    return EngineSettings.from_mapping(arguments.settings)
