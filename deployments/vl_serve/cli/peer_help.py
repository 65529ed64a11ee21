"""The part of `--help=all` that says what becomes of each flag of vLLM and LMDeploy."""

import textwrap

from vl_engine.config.arguments import as_flag
from vl_engine.config.peer_flags import RULES, SHORT_FLAGS
from vl_engine.config.peer_rules import PeerFlag, Rule
from vl_engine.config.peer_values import DEFAULT_SPELLINGS, OTHER_FORMS
from vl_engine.config.settings import EngineSettings
from vl_serve.cli.flags import server_settings

_TITLES = {"translated": "are translated", "refused": "are refused", "ignored": "are ignored, with a notice"}
_WIDTH = 100


def peer_help() -> str:
    declarations = (*EngineSettings.declarations(), *server_settings())
    settings = {flag for declared in declarations for flag in (as_flag(declared.name), *declared.aliases)}
    lines = []
    for outcome, title in _TITLES.items():
        lines += ["", f"Flags of vLLM and LMDeploy that {title}:"]
        for rule in (rule for rule in RULES if rule.outcome == outcome):
            flags = [flag for flag in rule.flags if as_flag(flag.name) not in settings and flag.name[0] != "_"]
            if flags:
                lines += _entry(", ".join(_spelled(flag, rule) for flag in flags), rule.sentence)
    lines += ["", "Other values that our own flags accept:"]
    for name, (forms, _) in OTHER_FORMS.items():
        lines += _entry(as_flag(name), forms)
    for name, (values, reason) in DEFAULT_SPELLINGS.items():
        lines += _entry(as_flag(name), f"{', '.join(values)}, with a notice. {reason}")
    return "\n".join(lines)


def _spelled(flag: PeerFlag, rule: Rule) -> str:
    names = " or ".join([as_flag(flag.name), *(short for short, name in SHORT_FLAGS.items() if name == flag.name)])
    harmless = [*flag.harmless, f"the {rule.same_as}"] if rule.same_as else flag.harmless
    return f"{names} (except {', '.join(harmless)})" if harmless else names


def _entry(flags: str, meaning: str) -> list[str]:
    def wrapped(text: str, indent: str) -> list[str]:
        return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)

    return [*wrapped(flags, "  "), *wrapped(meaning, "      ")]
