"""Sorts the arguments of a command line, a config file or `LLM(...)` into settings, notices and problems."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from vl_engine.config.declaration import Declaration, json_object, suggestion, switch
from vl_engine.config.peer_flags import PEER_FLAGS
from vl_engine.config.peer_rules import PeerFlag, Rule
from vl_engine.config.peer_values import DEFAULT_SPELLINGS, OTHER_FORMS


@dataclass
class SortedArguments:
    """Every sentence names an argument, and none repeats the value of one that may be a secret."""

    settings: dict[str, Any] = field(default_factory=dict)  # parsed
    environment: dict[str, str] = field(default_factory=dict)
    unused: dict[str, list[str]] = field(default_factory=dict)  # by the reason why they change nothing
    refusals: list[str] = field(default_factory=list)  # of unknown and unsupported arguments
    bad_values: list[str] = field(default_factory=list)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class ArgumentSorter:
    """`spell` writes a name as the user does. `server_only` names settings that this caller has no use for."""

    def __init__(
        self,
        declarations: Iterable[Declaration],
        spell: Callable[[str], str] = str,
        server_only: Iterable[Declaration] = (),
    ) -> None:
        offered = {declared.name: declared for declared in declarations}
        self._declared = {declared.name: declared for declared in server_only} | offered
        self._offered, self._spell = offered.keys(), spell
        self._aliases = {_plain(alias): d.name for d in self._declared.values() for alias in d.aliases}

    @property
    def names(self) -> list[str]:
        return [*self._declared, *self._aliases, *PEER_FLAGS]

    def canonical(self, key: str) -> tuple[str, bool]:
        """The name that a key without dots stands for, and whether `no-` negates it."""
        name = _plain(key)
        if name not in self.names and name.startswith("no_") and self.arity(name[3:]) == "switch":
            return name[3:], True
        return self._aliases.get(name, name), False

    def arity(self, name: str) -> str | None:
        """None for an unknown name."""
        if declared := self._declared.get(name):
            return "switch" if declared.parse is switch else "many" if declared.default == () else "one"
        return PEER_FLAGS[name][0].arity if name in PEER_FLAGS else None

    def sort(self, arguments: Iterable[tuple[str, Any]]) -> SortedArguments:
        """A later argument replaces an earlier one of its name. `a.b` sets the key b of the table a."""
        result = SortedArguments()
        given = self._gather(arguments, result)
        for name in sorted(given, key=_turn):
            self._take(name, given[name], result)
        return result

    def _gather(self, arguments: Iterable[tuple[str, Any]], result: SortedArguments) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for key, value in arguments:
            head, *path = key.split(".")
            name, negated = self.canonical(head)
            if value is None and name in given:  # `EngineArgs` passes every name of a setting
                continue
            try:
                if negated:
                    value = not switch(value)
                for step in reversed(path):
                    value = {step: value}
                if path and given.get(name) is not None:
                    earlier = given[name]
                    if isinstance(earlier, str):
                        earlier = self._declared[name].parse(earlier) if name in self._declared else earlier
                    value = _merged(json_object(earlier), value)
                given.pop(name, None)  # the order is that of each name's last mention
                given[name] = value
            except ValueError as error:
                result.bad_values.append(f"{self._spell(name)} {error}.")
        return given

    def _take(self, name: str, value: Any, result: SortedArguments) -> None:
        try:
            if name in self._offered:
                self._take_setting(self._declared[name], value, result)
            elif name in self._declared:
                self._note("Only a server uses it.", name, result)
            elif name in PEER_FLAGS:
                self._take_peer_flag(*PEER_FLAGS[name], value, result)
            else:
                result.refusals.append(self.unknown(name))
        except ValueError as error:
            shown = name if name in self._declared else self._spell(name)
            result.bad_values.append(f"{shown} {error}{'' if name == 'hf_token' else f' (got {value!r})'}.")

    def unknown(self, name: str, others: Iterable[str] = ()) -> str:
        """`others` are further names to suggest."""
        kind = "setting" if self._spell(name) == name else "flag"
        advice = suggestion(name, [*others, *self.names], self._spell)
        return f"Unknown {kind} {self._spell(name)}. {advice}".strip()

    def _take_setting(self, declared: Declaration, value: Any, result: SortedArguments) -> None:
        name = declared.name
        spellings, reason = DEFAULT_SPELLINGS.get(name, ((), ""))
        if value is None or (declared.default is None and isinstance(value, str) and value == "None"):
            return
        if name == "allowed_local_media_path" and value == "":  # vLLM's default
            return
        if str(value).lower() in spellings:
            self._note(reason, name, result)
            return
        try:
            parsed = declared.parse(value)
        except ValueError as error:
            if name not in OTHER_FORMS:
                raise
            try:
                rewritten = OTHER_FORMS[name][1](value)
            except (ValueError, AttributeError):
                raise error from None
            parsed = declared.parse(rewritten.pop(name))
            for other, item in rewritten.items():
                self._take(other, item, result)
        result.settings = _merged(result.settings, {name: parsed})

    def _take_peer_flag(self, flag: PeerFlag, rule: Rule, value: Any, result: SortedArguments) -> None:
        if value is None or (isinstance(value, Sized) and not len(value)) or str(value) == "None":
            return
        if flag.arity == "switch":
            value = switch(value)
        if rule.outcome == "ignored":
            self._note(rule.sentence, flag.name, result)
        elif value is False:
            return
        elif rule.outcome == "translated":
            changes = rule.translate(value)
            if not changes:
                self._note(_ANYWAY, flag.name, result)
            for name, item in changes.items():
                if name.isupper():
                    result.environment[name] = item
                else:
                    self._take(name, item, result)
        elif _is_harmless(flag, value) or (rule.same_as and str(value) == result.settings.get(rule.same_as)):
            self._note(_ANYWAY, flag.name, result)
        else:
            allowed = [*flag.harmless, *([f"the {rule.same_as}"] if rule.same_as else [])]
            extent = f"is supported only as {' or '.join(allowed)}" if allowed else "is not supported"
            result.refusals.append(f"{self._spell(flag.name)} {extent}. {rule.sentence}")

    def _note(self, reason: str, name: str, result: SortedArguments) -> None:
        result.unused.setdefault(reason, []).append(self._spell(name))


_ANYWAY = "That is what happens anyway."


def _turn(name: str) -> int:
    """A folder's sampling defaults come before their overrides, and a flag after the setting that it may repeat."""
    return -1 if name == "generation_config" else int(name in PEER_FLAGS and PEER_FLAGS[name][1].same_as is not None)


def _plain(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _is_harmless(flag: PeerFlag, value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(str(item).lower().removesuffix(".0") in flag.harmless for item in items)


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(earlier)
    for key, value in later.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = _merged(result[key], value) if nested else value
    return result
