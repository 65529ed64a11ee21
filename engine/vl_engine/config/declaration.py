"""How a setting is declared once, for YAML, the command line, `LLM(...)` and the reference alike.

A parser takes the value as YAML or Python gives it, or as the text of a flag, and raises ValueError with the
rest of the sentence "<name> ...". It also accepts its own result, so settings survive `Declared.replace`.
"""

import contextlib
import dataclasses
import difflib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vl_engine.errors import RequestError, StartupError
from vl_engine.sampling_params import RepetitionDetectionParams, SamplingParams

Parser = Callable[[Any], Any]


@dataclass(frozen=True)
class Declaration:
    name: str
    default: Any  # dataclasses.MISSING for a required setting
    parse: Parser  # `switch` marks a setting whose flag takes no value
    help: str
    aliases: tuple[str, ...]  # further command-line flags, dashes included


def setting(default: Any, parse: Parser, help: str, *aliases: str) -> Any:
    """A dataclass field of a `Declared` class. A default of None means "decided from the model or the device"."""
    metadata = {"declaration": (default, parse, help, aliases)}
    if default is dataclasses.MISSING:
        return dataclasses.field(metadata=metadata)
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A group of settings, parsed and checked on construction."""

    def __post_init__(self) -> None:
        problems = []
        for declared in self.declarations():
            value = getattr(self, declared.name)
            if value is None:
                value = declared.default
            if value is dataclasses.MISSING:
                problems.append(f"{declared.name} must be set.")
                continue
            try:
                object.__setattr__(self, declared.name, None if value is None else declared.parse(value))
            except ValueError as error:
                problems.append(f"{declared.name} {error} (got {value!r}).")
        if problems:
            raise StartupError(all_problems(problems))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    but = replace

    @classmethod
    def declarations(cls) -> list[Declaration]:
        return [Declaration(field.name, *field.metadata["declaration"]) for field in dataclasses.fields(cls)]

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds the settings from keys written with underscores or, like flags, with dashes."""
        known: dict[str, Any] = dict.fromkeys(declared.name for declared in cls.declarations())
        for key, value in values.items():
            name = str(key).replace("-", "_")
            if name not in known:
                raise StartupError(f"Unknown setting {key!r}. {suggestion(name, known)}".strip())
            known[name] = value
        return cls(**known)


def all_problems(sentences: Sequence[str]) -> str:
    """One message, with a line for each problem if there are several."""
    return sentences[0] if len(sentences) == 1 else "\n  ".join((f"{len(sentences)} problems:", *sentences))


def suggestion(name: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that names the known key that `name` seems to be a slip for. It is empty if none is close.

    A key is close if `name` omits one of its words, if few letters differ, or if only the last of three words does.
    """
    parts, keys = _words_of(name), {key: _words_of(key) for key in known}
    close = (
        [key for key, whole in keys.items() if 1 < len(parts) == len(whole) - 1 and set(parts) < set(whole)]
        or difflib.get_close_matches(name, keys, n=1, cutoff=0.8)
        or [key for key, whole in keys.items() if len(parts) > 2 and parts[:-1] == whole[:-1]]
    )
    return f"Did you mean {spell(close[0])!r}?" if close else ""


def _words_of(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name)


def text(value: Any) -> str:
    if isinstance(value, bool | Mapping | list | tuple) or not str(value).strip():
        raise ValueError("must be text")
    return str(value)


def switch(value: Any) -> bool:
    spelled = str(value).lower()
    if spelled not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return spelled in ("true", "yes", "on", "1")


def one_of(*choices: str, **synonyms: str) -> Parser:
    def parse(value: Any) -> str:
        spelled = str(value).lower().removeprefix("torch.")
        if spelled not in choices and spelled not in synonyms:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return synonyms.get(spelled, spelled)

    return parse


_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SUFFIXES |= {"kB": 10**3, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def integer(minimum: int = 1) -> Parser:
    """A whole number, with vLLM's suffixes (32k is 32,000 and 32K is 32,768) or a unit of bytes (4GiB)."""

    def parse(value: Any) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Za-z]*)", str(value).strip())
        if match and match[2] in _SUFFIXES:
            whole, _, fraction = match[1].partition(".")
            result, remainder = divmod(int(whole + fraction) * _SUFFIXES[match[2]], 10 ** len(fraction))
            if result >= minimum and not remainder:
                return result
        raise ValueError(f"must be a whole number of at least {minimum}")

    return parse


def number(above: float = 0.0, at_most: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        try:
            result = float(str(value))
        except ValueError:
            result = math.nan
        if not (math.isfinite(result) and above < result <= at_most):
            bound = f" and at most {at_most:g}" if math.isfinite(at_most) else ""
            raise ValueError(f"must be a number above {above:g}{bound}")
        return result

    return parse


def non_negative(value: Any) -> float:
    try:
        return number(above=math.nextafter(0.0, -1.0))(value)
    except ValueError:
        raise ValueError("must be a number of at least 0") from None


def sampling_default(name: str) -> Parser:
    """A value that a request could give for this sampling option."""

    def parse(value: Any) -> Any:
        try:
            value = json.loads(value) if isinstance(value, str) else value
            SamplingParams(**{name: value})
        except ValueError as error:
            rule = str(error).removeprefix(f"{name} ").removesuffix(".")
            raise ValueError(rule if isinstance(error, RequestError) else "must be a number") from None
        return value

    return parse


def loop_rule(value: Any) -> dict[str, int]:
    """A value that a request could give for repetition_detection, as a table of its fields."""
    if isinstance(value, RepetitionDetectionParams):
        return dataclasses.asdict(value)
    with contextlib.suppress(ValueError):
        value = switch(value)
    if not isinstance(value, bool):
        value = table(**{field.name: integer(0) for field in dataclasses.fields(RepetitionDetectionParams)})(value)
    try:
        return dataclasses.asdict(RepetitionDetectionParams.of(value))
    except RequestError as error:
        raise ValueError(str(error).replace("repetition_detection.", "key ").removesuffix(".")) from None


def words(value: Any) -> tuple[str, ...]:
    """A list, or one string of items that commas or spaces separate."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(word for item in items for word in text(item).replace(",", " ").split())


def json_object(value: Any) -> dict[str, Any]:
    """A mapping with any keys, or its JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, Mapping):
        raise ValueError("must be a JSON object")
    return dict(value)


def table(**parsers: Parser) -> Parser:
    """A mapping with the given keys, written as a mapping, as JSON or as `image=2,video=0`."""

    def parse(value: Any) -> dict[str, Any]:
        try:
            if isinstance(value, str) and value.lstrip().startswith("{"):
                value = json.loads(value)
            elif isinstance(value, str):
                value = [[word.strip() for word in pair.split("=")] for pair in value.split(",") if pair.strip()]
            items = dict(value).items()
        except (TypeError, ValueError):
            first = next(iter(parsers))
            raise ValueError(f'must be written as {{"{first}": 2}} or as {first}=2') from None
        result = {}
        for key, item in items:
            if key not in parsers:
                advice = suggestion(str(key), parsers) or f"Its keys are {', '.join(parsers)}"
                raise ValueError(f"has no key {key!r}. {advice}")
            try:
                if item is not None:
                    result[key] = parsers[key](item)
            except ValueError as error:
                raise ValueError(f"key {key!r} {error}") from None
        return result

    return parse
