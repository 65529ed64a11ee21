"""`vl-serve batch`: answers a file of requests, or one prompt about every page of some files."""

import argparse
import asyncio
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_serve.cli import batch_files, flags
from vl_serve.settings import ServiceSettings, Settings

if TYPE_CHECKING:
    from vl_serve.batch.provenance import Provenance
    from vl_serve.batch.results import ResultFile

_HTTP_ONLY = ("allow_unauthenticated", "allowed_origins", "share_cache_between_keys")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL -i REQUESTS.jsonl -o RESULTS.jsonl [flags]\n"
        "       %(prog)s MODEL --files DIR_OR_GLOB --prompt TEXT [--schema FILE] -o OUT [flags]"
    )
    flags.add_model(parser)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("-i", "--input-file", type=Path, help="One request on each line, or a JSON array of them.")
    inputs.add_argument(
        "--files",
        nargs="+",
        action="extend",
        metavar="DIR_OR_GLOB",
        help="PDFs, TIFFs and images, on disk or under a URI such as s3://bucket/scans. Subfolders count too.",
    )
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        help="If it exists, the job resumes. With --files it ends in .jsonl or .parquet, and may be a URI.",
    )
    parser.add_argument("--retry-failed", action="store_true", help="Runs again what has an error as its result.")
    parser.add_argument(
        "--redo-changed",
        action="store_true",
        help="Runs again what was answered with another model, other settings or other files.",
    )
    batch_files.add_arguments(parser)
    flags.add_api_key(parser)
    flags.add_settings(parser, "Model, prompts and media", EngineSettings.declarations())
    flags.add_settings(parser, "Requests", (d for d in ServiceSettings.declarations() if d.name not in _HTTP_ONLY))


def run(args: argparse.Namespace) -> int:
    """A failed line is a result like any other: the status is 0 once every line has one."""
    from vl_serve.batch.adapters import check_adapters
    from vl_serve.batch.files import read_lines
    from vl_serve.batch.provenance import Provenance
    from vl_serve.batch.results import ResultFile
    from vl_serve.batch.summary import EarlierAnswers, outcome

    settings = Settings.from_mapping(flags.given(args, EngineSettings, ServiceSettings))
    if args.files:
        return batch_files.run(args, settings.engine)
    batch_files.check_unused(args)
    if not args.input_file.is_file():
        raise StartupError(f"{args.input_file} is not a file.")
    numbers = {line.id: line.number for line in read_lines(args.input_file, settings.service)}
    if not numbers:
        raise StartupError(f"{args.input_file} holds no request.")
    provenance = Provenance(settings.engine, adapters=check_adapters(settings.engine))
    with ResultFile(Path(args.output_file)) as results:
        earlier = EarlierAnswers.compare(numbers, results, provenance)
        if args.redo_changed:
            results.redo(earlier.outdated)
        if args.retry_failed:
            results.redo(id for id, result in results.done.items() if result.error is not None)
        if left := sum(map(results.needs, numbers)):
            _say(earlier.notice(args.redo_changed))  # now, while the user can still stop the job
            _answer(settings, args.input_file, results, provenance, len(numbers), left)
        _say(outcome(numbers, results, args.output_file))
        if not (left and args.redo_changed):
            _say(earlier.notice(redo=False))
    return 0


def _answer(
    settings: Settings, path: Path, results: "ResultFile", provenance: "Provenance", total: int, left: int
) -> None:
    from tqdm import tqdm

    from vl_engine.client.engine import EngineClient
    from vl_serve.api.service import Service
    from vl_serve.batch.files import read_lines
    from vl_serve.batch.job import run_job
    from vl_serve.fleet.backend import LocalBackend

    with (
        EngineClient(settings.engine.for_single_owner()) as engine,
        tqdm(total=total, initial=total - left, unit="line") as progress,
    ):
        decided = dataclasses.replace(settings, engine=settings.engine.but(max_model_len=engine.info.max_model_len))
        service = Service(decided, engine.checkpoint, engine.tokenizer, LocalBackend(engine, False))
        asyncio.run(run_job(service, read_lines(path, settings.service), results, provenance, progress.update))


def _say(lines: list[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)
