"""Turns samples into ratios, worst first. Above 1, vl-serve is the better one."""

import difflib
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.wide import workloads
from benchmarks.wide.results import Answer, Sample
from benchmarks.wide.workloads import BASELINE, OURS, VLLM

Rounds = dict[int, Sample]


@dataclass(frozen=True)
class Ratio:
    workload: str
    interface: str
    peer: str
    unit: str
    ours: float  # medians over the rounds that both finished
    theirs: float
    ratio: float
    round_ratios: list[float]
    target: str  # empty if there is none
    met: bool
    same_prompt_lengths: bool


def ratios(samples: Sequence[Sample]) -> list[Ratio]:
    found = []
    for systems in _by_case(samples).values():
        ours = systems.get(OURS, {})
        for name, theirs in systems.items():
            if name != OURS and (pairs := [(ours[number], theirs[number]) for number in ours if number in theirs]):
                found.append(_compare(pairs))
    return sorted(found, key=lambda each: each.ratio)


def tokens_a_step(answers: Sequence[Answer]) -> float:
    """Each step gives one token of its own, besides the draft tokens that it accepts."""
    tokens = sum(answer.output_tokens for answer in answers)
    return tokens / max(1, tokens - sum(answer.accepted_draft_tokens or 0 for answer in answers))


def render(samples: Sequence[Sample]) -> str:
    rows = ratios(samples)
    sections = ["\n".join(sorted({sample.machine for sample in samples}))]
    sections += [_ratio_table(peer, rows) for peer in dict.fromkeys(row.peer for row in rows)]
    cases, compared = _by_case(samples), {(row.workload, row.interface) for row in rows}
    if alone := {case: systems for case, systems in cases.items() if case not in compared}:
        sections.append(_figure_table(alone))
    for case, systems in cases.items():
        if any(answer.page for sample in systems.get(OURS, {}).values() for answer in sample.answers):
            sections.append(_page_table(", ".join(case), systems))
    failures = [f"{each.workload}, {each.interface}, {each.system}: {each.error}" for each in samples if each.error]
    sections += ["\n".join(["No figure", *dict.fromkeys(failures)])] if failures else []
    return "\n\n".join(sections)


def write(samples: Sequence[Sample], folder: Path) -> None:
    rows = ratios(samples)
    (folder / "report.txt").write_text(render(samples) + "\n")
    (folder / "ratios.json").write_text(json.dumps([asdict(row) for row in rows], indent=2) + "\n")
    if beside_vllm := [row for row in rows if row.peer == VLLM]:
        _draw(beside_vllm, samples[0].machine, folder / "ratios.png")


def _by_case(samples: Sequence[Sample]) -> dict[tuple[str, str], dict[str, Rounds]]:
    """By workload and interface, and then by system."""
    cases: dict[tuple[str, str], dict[str, Rounds]] = {}
    for sample in samples:
        if sample.value is not None:
            cases.setdefault((sample.workload, sample.interface), {}).setdefault(sample.system, {})[sample.round] = (
                sample
            )
    return cases


def _compare(pairs: Sequence[tuple[Sample, Sample]]) -> Ratio:
    peer = pairs[0][1]

    def ratio(ours: float, theirs: float) -> float:
        return ours / theirs if peer.unit.endswith("/s") else theirs / ours

    ours, theirs = (statistics.median(sample.value for sample in side) for side in zip(*pairs, strict=True))
    own_targets = next((each.targets for each in workloads.WORKLOADS if each.name == peer.workload), {})
    least = {**workloads.TARGETS, **own_targets}.get(peer.system)
    if peer.system == BASELINE and peer.unit == "s to start":
        target, met = f"{workloads.MAX_EXTRA_START_S:g} s more", ours - theirs <= workloads.MAX_EXTRA_START_S
    elif least and peer.unit != "MiB":
        target, met = f"{least:g}x", ratio(ours, theirs) >= least
    else:
        target, met = "", True
    answers = (each for one, other in pairs for each in zip(one.answers, other.answers, strict=False))
    return Ratio(
        workload=peer.workload,
        interface=peer.interface,
        peer=peer.system,
        unit=peer.unit,
        ours=ours,
        theirs=theirs,
        ratio=ratio(ours, theirs),
        round_ratios=[ratio(one.value, other.value) for one, other in pairs],
        target=target,
        met=met,
        # vLLM puts a line break between a picture and the text.
        same_prompt_lengths=all(abs(one.prompt_tokens - other.prompt_tokens) <= 1 for one, other in answers),
    )


def _ratio_table(peer: str, rows: Sequence[Ratio]) -> str:
    lines = [[f"Beside {peer}", "Interface", "Ratio", OURS, peer, "Unit", "Target", "Each round"]]
    for row in (row for row in rows if row.peer == peer):
        verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
        rounds = " ".join(f"{each:.2f}" for each in row.round_ratios)
        rounds += "" if row.same_prompt_lengths else " (the prompts differ in length)"
        figures = [f"{row.ratio:.2f}x", f"{row.ours:.4g}", f"{row.theirs:.4g}"]
        lines.append([row.workload, row.interface, *figures, row.unit, verdict, rounds])
    return _table(lines)


def _figure_table(cases: dict[tuple[str, str], dict[str, Rounds]]) -> str:
    lines = [["Not compared", "Interface", "System", "Figure"]]
    for case, systems in cases.items():
        for name, rounds in systems.items():
            values, unit = [sample.value for sample in rounds.values()], next(iter(rounds.values())).unit
            lines.append([*case, name, f"{statistics.median(values):.4g} {unit}"])
    return _table(lines)


def _page_table(title: str, systems: dict[str, Rounds]) -> str:
    answers = {name: [a for sample in rounds.values() for a in sample.answers] for name, rounds in systems.items()}
    ours = answers.pop(OURS)
    counts_drafts = ours[0].accepted_draft_tokens is not None
    lines = [[title, "Text layer", "Tokens", "Tokens a step", *(f"{name}'s answer" for name in answers)]]
    for page in dict.fromkeys(answer.page for answer in ours):
        own = [answer for answer in ours if answer.page == page]
        steps = f"{tokens_a_step(own):.2f}" if counts_drafts else ""
        agreements = (_agreement(own, [each for each in theirs if each.page == page]) for theirs in answers.values())
        lines.append([page, "yes" if own[0].has_text_layer else "no", str(own[0].output_tokens), steps, *agreements])
    if not (counts_drafts and (with_text := [answer for answer in ours if answer.has_text_layer])):
        return _table(lines)
    mean, least = tokens_a_step(with_text), workloads.MIN_TOKENS_A_STEP
    verdict = f"at least {least:g}: {'met' if mean >= least else 'MISSED'}"
    return f"{_table(lines)}\nWith a text layer: {mean:.2f} tokens a step, {verdict}"


def _agreement(ours: Sequence[Answer], theirs: Sequence[Answer]) -> str:
    """Of the round in which they differ the most."""
    pairs = {(one.text, other.text) for one, other in zip(ours, theirs, strict=False) if one.text != other.text}
    if not pairs:
        return "the same"
    alike = min(difflib.SequenceMatcher(None, one.split(), other.split()).ratio() for one, other in pairs)
    return f"differs: {alike:.1%} of the words alike, {theirs[0].output_tokens} tokens"


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _draw(rows: Sequence[Ratio], machine: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh([f"{row.workload}, {row.interface}" for row in rows], [row.ratio for row in rows])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{OURS} beside {VLLM}; above 1, {OURS} is better\n{machine}", fontsize=11)
    figure.savefig(path, dpi=110)
