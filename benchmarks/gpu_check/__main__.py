"""Checks and times the kernels and the engine on a GPU, within 9 minutes, and writes the results."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.runner import StageRunner
from benchmarks.gpu_check.sizes import SIZES
from benchmarks.gpu_check.stages import COLD_START_S, DEFAULT_GROUP, STAGES, TIME_LIMIT_S
from benchmarks.machine import describe_machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="run at toy size on the CPU, to test the check itself")
    part, groups = parser.add_mutually_exclusive_group(), dict.fromkeys(stage.group for stage in STAGES.values())
    part.add_argument("--group", choices=groups, help=f"default: {DEFAULT_GROUP}, or with --toy all of them")
    part.add_argument("--stages", nargs="+", choices=STAGES, metavar="STAGE", help="run only these, of: %(choices)s")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT_S, metavar="S", help="default: %(default)s")
    args = parser.parse_args()
    deadline = time.monotonic() + args.time_limit
    machine = describe(args.toy)
    if not args.toy and not machine["gpus"]:
        parser.error("torch sees no CUDA device. --toy runs at toy size on the CPU.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    size = "toy" if args.toy else "7b"
    group = args.group or (None if args.toy else DEFAULT_GROUP)
    wanted = args.stages or [name for name, stage in STAGES.items() if group in (None, stage.group)]
    names = [name for name in STAGES if name in wanted]
    stages: dict[str, Any] = {name: {"status": "not run", "results": {}} for name in names}
    report = {"size": size, "machine": machine, "stages": stages}

    def save() -> None:
        report["figures"] = side_by_side(stages, SIZES[size].h100_targets)
        draft = args.output.with_name(f"{args.output.name}.draft")
        draft.write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(args.output)  # in one step, so that a kill leaves a whole file

    args.output.parent.mkdir(parents=True, exist_ok=True)
    save()
    with closing(StageRunner(size)) as runner:
        for name in names:
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            stage = STAGES[name]
            own_limit_s = (2 * stage.estimate_s + COLD_START_S) * max(args.time_limit / TIME_LIMIT_S, 1)
            # A new process frees the GPU's memory. On a CPU it would only import torch again.
            process = "toy" if args.toy else stage.process or name
            run_stage(runner, name, process, min(own_limit_s, left_s), stages[name], save)

    print(summary(report), f"Wrote {args.output}", sep="\n")
    return int(any(stage["status"] not in ("passed", "skipped") for stage in stages.values()))


def run_stage(
    runner: StageRunner, name: str, process: str, limit_s: float, record: dict[str, Any], save: Callable[[], None]
) -> None:
    """Fills in the stage's record, and saves it after every result."""

    def keep(key: str, result: dict[str, Any]) -> None:
        record["results"][key] = result
        save()
        print(key, json.dumps(result), flush=True)

    print(f"== {name}", flush=True)
    started, record["status"] = time.monotonic(), "unfinished"
    save()
    record["status"] = runner.run(f"{__package__}.{name}", process, limit_s, keep)
    record["seconds"] = round(time.monotonic() - started, 1)
    save()
    print(f"== {name} {record['status']} after {record['seconds']:.0f} s", flush=True)


def describe(toy: bool) -> dict[str, Any]:
    versions = {package.name: package.version for package in distributions()}
    return {
        "gpus": [] if toy else _gpu_names(),
        "cpu": describe_machine(),
        **{name: versions.get(name) for name in ("torch", "triton", "transformers")},
    }


def _gpu_names() -> list[str]:
    """Makes no CUDA context, which would count in the stages' memory figures."""
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def side_by_side(stages: dict[str, Any], targets: dict[str, float]) -> dict[str, dict[str, float]]:
    """The seconds of each workload, from every stage that reported it."""
    figures: dict[str, dict[str, float]] = {}
    for stage in ("floors", "engine", "generate"):
        for workload, result in stages.get(stage, {}).get("results", {}).items():
            if "seconds" in result:
                figures.setdefault(workload, {})[stage] = result["seconds"]
    for workload in figures.keys() & targets:
        figures[workload]["h100_target"] = targets[workload]
    return figures


def summary(report: dict[str, Any]) -> str:
    columns = ("floors", "engine", "generate", "h100_target")
    lines = ["", f"{'seconds':<20}" + "".join(f"{column:>13}" for column in columns)]
    for workload, seconds in report["figures"].items():
        cells = (f"{seconds[column]:.4g}" if column in seconds else "-" for column in columns)
        lines.append(f"{workload:<20}" + "".join(f"{cell:>13}" for cell in cells))
    lines.append("")
    for name, stage in report["stages"].items():
        failed = [key for key, result in stage["results"].items() if not result.get("ok", True)]
        lines.append(f"{name:<20}{stage['status']}" + f": {', '.join(failed)}" * bool(failed))
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
