"""Times each feature through each interface, and prints the ratios to vLLM and to another checkout, worst first."""

import argparse
import json
import math
import signal
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.wide import report, results
from benchmarks.wide.checkpoints import Checkpoints
from benchmarks.wide.runner import Case, Runner
from benchmarks.wide.systems import System, Transformers, Vllm, VlServe
from benchmarks.wide.workloads import BASELINE, INTERFACES, OURS, TRANSFORMERS, VLLM, WORKLOADS

# A baseline's default may refuse four images at once on a few cores.
_PATIENT_QUEUE = ("--max-queue-delay-s", "3600")


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()  # not resolved, since a virtual environment's Python is a link


def checkout(text: str) -> Path:
    existing(f"{text}/engine/vl_engine")  # without it, the installed package would run in its place
    return existing(text)


def pattern(text: str) -> str:
    if not any(fnmatch(workload.name, text) for workload in WORKLOADS):
        raise argparse.ArgumentTypeError(f"{text} matches none of {', '.join(each.name for each in WORKLOADS)}")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    add = parser.add_argument_group("systems").add_argument
    add("--vllm", type=existing, metavar="PYTHON", help="the Python of an environment that has vLLM")
    add("--transformers", action="store_true", help="also time transformers, on the hybrid model's workloads")
    add("--baseline", type=checkout, metavar="FOLDER", help="another checkout of vl-serve, which this Python runs")
    add("--only", choices=(OURS, BASELINE, VLLM, TRANSFORMERS), help="run one alone, as to fill its cache of kernels")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="further engine settings for vl-serve")
    add("--vllm-settings", type=json.loads, default={}, metavar="JSON", help="the same for vLLM")
    add = parser.add_argument_group("work").add_argument
    add("--workloads", type=pattern, nargs="+", default=["*"], metavar="NAME", help="names or globs (default: all)")
    add("--skip", type=pattern, nargs="+", default=[], metavar="NAME", help="workloads to leave out")
    add("--interfaces", nargs="+", choices=INTERFACES, help="in place of each workload's own")
    add("--pages", type=existing, nargs="+", default=[], metavar="PDF", help="the first page of each is read")
    add("--rounds", type=positive, default=3, help="figures are medians over this many (default: 3)")
    add("--starts", type=positive, default=1, help="the rounds of start-up and of batch jobs (default: 1)")
    add("--workload-seconds", type=float, default=math.inf, metavar="S", help="begin no round of a workload after this")
    add("--toy", action="store_true", help="shrink every workload, to see that it runs")
    add = parser.add_argument_group("files").add_argument
    add("--models", type=Path, default=Path("build/models"), help="keeps the random models (default: %(default)s)")
    add("--reference-files", type=existing, help="holds Qwen's vocab.json and merges.txt in checkpoints/tokenizer/")
    add("--output", type=Path, help="a new folder (default: build/wide/DATE)")
    add("--report", type=existing, nargs="+", metavar="FOLDER", help="only report these runs; a later one wins")
    return parser


def select(args: argparse.Namespace) -> list[Case]:
    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch(name, each) for each in patterns)

    return [
        (workload.toy() if args.toy else workload, interface)
        for workload in WORKLOADS
        if matches(workload.name, args.workloads) and not matches(workload.name, args.skip)
        if args.pages or not workload.reads_pages
        for interface in (workload.interfaces if workload.pools else args.interfaces or workload.interfaces)
        if not (interface == "batch" and (workload.cached or workload.grown))  # a job begins with empty caches
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    """The status is 1 if vl-serve failed at a workload."""
    parser = make_parser()
    args = parser.parse_args(arguments)
    output = (args.output or Path("build/wide", time.strftime("%Y-%m-%d-%H%M%S"))).absolute()
    if (output / results.FILE_NAME).exists():
        parser.error(f"{output} holds an earlier run")
    if not (args.report or (cases := select(args))):
        parser.error("no workload is left; those of pages need --pages")
    output.mkdir(parents=True, exist_ok=True)
    if not args.report:
        systems: dict[str, System] = {OURS: VlServe(overrides=args.settings)}
        systems |= {BASELINE: VlServe(args.baseline, args.settings, _PATIENT_QUEUE)} if args.baseline else {}
        systems |= {VLLM: Vllm(str(args.vllm), args.vllm_settings)} if args.vllm else {}
        systems |= {TRANSFORMERS: Transformers()} if args.transformers else {}
        systems = {name: system for name, system in systems.items() if args.only in (None, name)}
        checkpoints = Checkpoints(args.models.absolute(), args.reference_files)
        runner = Runner(systems, checkpoints, output, args.pages, args.rounds, args.starts, args.workload_seconds)
        (output / results.FILE_NAME).touch()
        try:
            runner.run(cases)
        except KeyboardInterrupt:
            print("Interrupted. These are the rounds that had ended.")
    samples = results.read(args.report or [output])
    report.write(samples, output)
    print(f"\n{report.render(samples)}\n\nThe report is in {output}.")
    return int(any(sample.error for sample in samples if sample.system == OURS))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    sys.exit(main())
