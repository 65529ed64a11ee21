"""`vl-serve batch --files` on PDFs of drawn shapes: that kills lose and repeat no page, and how it scales.

python -m benchmarks.pages kills
python -m benchmarks.pages growth --pages 1000 10000
python -m benchmarks.pages runner --pages 1000 10000
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from benchmarks.machine import describe_machine
from benchmarks.service import VL_SERVE, RunningService, started
from vl_engine.demo.drawings import PAGE_QUESTION, Example, pdf_pages, write_pdf

PATHS = {"plain": [], "ray": ["--ray"], "ray-2": ["--data-parallel-size", "2"]}
# Small enough for 1,000 pages to fill them. A larger cache would go on filling, and be taken for growth of the job.
_CACHES = ["--kv-cache-memory-bytes", "64MiB", "--mm-embedding-cache-bytes", "4MiB"]
OUTPUTS = {"out.jsonl": [], "out.parquet": [], "out.csv": [], "markdown": ["--output-format", "markdown"]}
# The command, with a stand-in that gives every page 4 kB at once. It prints what it took, apart from its imports.
_WITHOUT_A_MODEL = """
import re, sys, time
from testbed.answerers import chat_completion, stand_in_model
from vl_serve.cli import main

with stand_in_model(lambda body, _: chat_completion(f"{body['seed']:019} " * 200)):
    began, status = time.monotonic(), main(sys.argv[1:])
print(time.monotonic() - began, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""
_PAGES_A_DOCUMENT = 10
_SAMPLE_S, _LIMIT_S = 1.0, 3600


def read_records(output: Path) -> list[dict[str, Any]]:
    """Of a file or a folder of parts, as a user would read them."""
    if output.suffix == ".parquet":
        return pq.read_table(output).to_pylist()
    files = sorted(output.iterdir()) if output.is_dir() else [output]
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def written(output: Path) -> int:
    return output.read_bytes().count(b"\n") if output.exists() else 0


def job_command(document: Path, output: Path, *flags: str) -> list[str]:
    job = ["--files", str(document), "--prompt", PAGE_QUESTION, "--temperature", "0", "-o", str(output)]
    return [*VL_SERVE, "batch", "demo", *job, *_CACHES, *flags]


def engine_workers(job: RunningService) -> list[psutil.Process]:
    """The job's Ray actors that hold an engine, the busiest first."""
    workers = []
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "EngineStage" in " ".join(process.cmdline()[:1]) and process.children():
                workers.append(process)
    return sorted(workers, key=lambda worker: ".submit" not in worker.cmdline()[0])


@dataclass
class Run:
    wall_s: float
    answering_s: float  # from the first record to the last
    cpu_s: float  # of all the job's processes
    answering_cpu_s: float
    peak_bytes: int  # their proportional set sizes together


def verdict(output: Path, pages: Sequence[Example]) -> str:
    records = read_records(output)
    once = sorted(record["page"] or 0 for record in records) == list(range(1, len(pages) + 1))
    if not once:
        raise SystemExit(f"{len(records)} records for {len(pages)} pages, and not every page exactly once.")
    right = sum(record["text"] == pages[record["page"] - 1].answer for record in records)
    return f"every page once, {right} of {len(pages)} right"


def finish(job: RunningService) -> None:
    if job.process.wait(_LIMIT_S):
        raise SystemExit(job.output())


def kills(folder: Path, pages: Sequence[Example], paths: Sequence[str]) -> None:
    write_pdf(document := folder / "shapes.pdf", [page.drawings[0] for page in pages])
    for path in paths:
        for victim in ("nothing", "the job", *["a worker"] * (path != "plain")):
            output = folder / f"{path} {victim}.jsonl"
            command, note = job_command(document, output, *PATHS[path], "--max-num-seqs", "4"), ""
            with started(command) as job:
                if victim != "nothing":
                    job.wait_for(lambda: written(output) >= len(pages) // 4)  # noqa: B023
                    processes = job.processes()
                    (engine_workers(job)[0] if victim == "a worker" else job.process).kill()
                    note = f" at {written(output)} records"
                if victim == "the job":
                    job.process.wait()
                    note += f", which left {survivors(processes[1:], 75) or 'no process'}"
                else:
                    finish(job)
            if victim == "the job":
                with started(command) as job:
                    finish(job)
            print(f"{path}, killing {victim}{note}: {verdict(output, pages)}", flush=True)


def survivors(processes: list[psutil.Process], seconds: float) -> list[str]:
    """Names those that outlive their job by that long, and ends them."""
    alive = []
    for process in psutil.wait_procs(processes, timeout=seconds)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(" ".join(process.cmdline())[:200])
                process.kill()
    return alive


def measure(command: Sequence[str], output: Path) -> Run:
    start, peak, cpu = time.monotonic(), 0, dict[int, float]()
    first: tuple[float, float] | None = None
    last, size, sampled_at = (0.0, 0.0), 0, 0.0
    with started(command) as job:
        while job.process.poll() is None and time.monotonic() - start < _LIMIT_S:
            with contextlib.suppress(psutil.NoSuchProcess):
                now, grown = time.monotonic(), output.exists() and output.stat().st_size > size
                if now - sampled_at >= _SAMPLE_S or (grown and not first):
                    processes, sampled_at = job.processes(), now
                    peak = max(peak, sum(process.memory_full_info().pss for process in processes))
                    cpu |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
                if grown:
                    size, last = output.stat().st_size, (now, sum(cpu.values()))
                    first = first or last
            time.sleep(0.1)
        wall_s = time.monotonic() - start
        finish(job)
    assert first
    return Run(wall_s, last[0] - first[0], sum(cpu.values()), last[1] - first[1], peak)


def growth(folder: Path, counts: Sequence[int], side: int, paths: Sequence[str], flags: Sequence[str]) -> None:
    runs: dict[tuple[str, int], Run] = {}
    for count in counts:
        pages = pdf_pages(count, size=(side, side))
        write_pdf(document := folder / f"{count}.pdf", [page.drawings[0] for page in pages])
        for path in paths:
            output = folder / f"{path} {count}.jsonl"
            run = runs[path, count] = measure(job_command(document, output, *PATHS[path], *flags), output)
            print(
                f"{path}, {count} pages: {run.wall_s:.1f} s, of which {run.answering_s:.1f} s answering; "
                f"CPU {run.cpu_s:.0f} s and {run.answering_cpu_s:.0f} s; peak {run.peak_bytes / 2**20:.0f} MiB; "
                f"{verdict(output, pages)}",
                flush=True,
            )
    for path in paths if len(counts) > 1 else ():
        small, large = runs[path, counts[0]], runs[path, counts[-1]]
        print(
            f"{path}, from {counts[0]} to {counts[-1]} pages: time x{large.wall_s / small.wall_s:.2f}, "
            f"CPU time x{large.cpu_s / small.cpu_s:.2f}, peak memory {large.peak_bytes / small.peak_bytes - 1:+.1%}"
        )
    if {"plain", "ray"} <= set(paths):
        plain, ray = runs["plain", counts[-1]], runs["ray", counts[-1]]
        print(
            f"Ray Data's rate over the plain path's, at {counts[-1]} pages: {plain.answering_s / ray.answering_s:.0%} "
            f"while answering, and {plain.wall_s / ray.wall_s:.0%} with start-up"
        )


def runner_growth(folder: Path, counts: Sequence[int], flags: Sequence[str]) -> None:
    """The job's own process, whose growth a model's time and memory would hide."""
    for count in counts:
        for number in range(count // _PAGES_A_DOCUMENT):
            (path := folder / f"{count}/{number // 50}/{number}.pdf").parent.mkdir(parents=True, exist_ok=True)
            write_pdf(path, [page.drawings[0] for page in pdf_pages(_PAGES_A_DOCUMENT, number)])
    for name, own_flags in OUTPUTS.items():
        runs = []
        for count in counts:
            words = job_command(folder / str(count), folder / f"{count}-{name}", *own_flags, *flags)[len(VL_SERVE) :]
            job = subprocess.run([sys.executable, "-c", _WITHOUT_A_MODEL, *words], capture_output=True, text=True)
            if f"\n{count} pages answered, with 0 errors" not in job.stderr:
                raise SystemExit(job.stderr)
            seconds, kibibytes = map(float, job.stdout.split())
            runs.append((seconds, kibibytes))
            print(f"{name}, {count} pages: {seconds:.2f} s, peak {kibibytes / 1024:.0f} MiB", flush=True)
        time_ratio, memory_ratio = (large / small for small, large in zip(runs[0], runs[-1], strict=True))
        print(f"{name}, from {counts[0]} to {counts[-1]} pages: time x{time_ratio:.2f}, memory {memory_ratio - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to the job.")
    parser.add_argument("check", choices=["kills", "growth", "runner"])
    parser.add_argument("--pages", type=int, nargs="+", help="Default: 200 for kills; else 1000 and 10000.")
    parser.add_argument("--side", type=int, default=224, help="Of a page, in pixels.")
    parser.add_argument("--paths", nargs="+", choices=PATHS)
    args, flags = parser.parse_known_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        if args.check == "kills":
            pages = pdf_pages((args.pages or [200])[0], size=(args.side, args.side))
            kills(Path(folder), pages, args.paths or ["plain", "ray-2"])
        elif args.check == "runner":
            runner_growth(Path(folder), args.pages or [1000, 10000], flags)
        else:
            growth(Path(folder), args.pages or [1000, 10000], args.side, args.paths or ["plain", "ray"], flags)


if __name__ == "__main__":
    main()
