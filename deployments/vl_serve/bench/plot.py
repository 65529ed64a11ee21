"""Draws results side by side, as grouped bars."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vl_engine.errors import StartupError

Panel = Mapping[str, Mapping[str, float | None]]  # series -> group -> height

_FIGURES = {
    "output_throughput": "Output tokens/s (higher is better)",
    "median_ttft_ms": "Median time to first token, ms",
    "p99_ttft_ms": "P99 time to first token, ms",
    "median_tpot_ms": "Median time per output token, ms",
}


def read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path} as JSON: {error}") from None
    match result:
        case {"workload": str(), "runs": [{"load": _}, *_]}:
            return result | {"label": result.get("label") or path.stem}
    raise StartupError(f"{path} was not written by `vl-serve bench --output`.")


def compare(results: Sequence[dict[str, Any]], path: Path) -> None:
    """One colour for each label, and one group of bars for each workload and load."""
    workloads = list(dict.fromkeys(result["workload"] for result in results))
    runs: dict[str, dict[str, Any]] = {}
    for index, result in enumerate(results, 1):
        prefix = f"{result['workload']}\n" if len(workloads) > 1 else ""
        groups = {prefix + run["load"]: run for run in result["runs"]}
        label = result["label"]
        runs.setdefault(f"{label} ({index})" if groups.keys() & runs.get(label, {}).keys() else label, {}).update(
            groups
        )
    panels = {
        title: {label: {group: run[key] for group, run in groups.items()} for label, groups in runs.items()}
        for key, title in _FIGURES.items()
    }
    failed = {label: sum(run["failed"] for run in groups.values()) for label, groups in runs.items()}
    notes = [f"{label}: {count} requests failed" for label, count in failed.items() if count]
    draw(panels, "\n".join(workloads + notes if len(workloads) == 1 else notes), path)


def draw(panels: Mapping[str, Panel], title: str, path: Path, columns: int = 2) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = -(-len(panels) // columns)
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(11, 0.8 + 3 * rows), layout="constrained")
        for position, (name, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, position)
            groups = list(dict.fromkeys(group for heights in panel.values() for group in heights))
            width = 0.8 / len(panel)
            for index, heights in enumerate(panel.values()):
                known = {groups.index(group): height for group, height in heights.items() if height is not None}
                centres = [at - 0.4 + (index + 0.5) * width for at in known]
                bars = axes.bar(centres, list(known.values()), 0.92 * width, color=f"C{index}")
                axes.bar_label(
                    bars, [f"{height:,.0f}" if height >= 100 else f"{height:.3g}" for height in known.values()]
                )
            axes.set_xticks(range(len(groups)), groups)
            axes.set_title(name, fontsize=11)
            axes.margins(y=0.12)
        series = [Patch(color=f"C{index}") for index in range(len(panel))]
        figure.legend(series, list(panel), loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(title)
        figure.savefig(path, dpi=110)
