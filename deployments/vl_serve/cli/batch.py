"""`vl-serve batch`: answers a file of requests, or one prompt about every page of some files."""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vl_engine.config.settings import EngineSettings
from vl_engine.cores import usable_cores
from vl_engine.errors import StartupError
from vl_serve.cli import batch_files, batch_report, flags
from vl_serve.scratch import temporary_files_in_scratch
from vl_serve.settings import LaunchSettings, ServiceSettings, Settings

if TYPE_CHECKING:
    from vl_serve.batch.answerer import JobModel
    from vl_serve.batch.ledger import Source
    from vl_serve.batch.question import Question
    from vl_serve.batch.runner import Task, Write

_HTTP_ONLY = ("allow_unauthenticated", "allowed_origins", "share_cache_between_keys")
_RERUN_FLAGS = {
    "retry_failed": "Runs again what has an error, though nothing has changed.",
    "redo_changed": "Runs again what was answered with another model, prompt or settings.",
    "keep_changed": "Keeps those answers, and answers only the rest.",
    "prune": "Drops the records of files, pages and lines that this job does not name.",
}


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
        help="It ends in .jsonl, .parquet or .csv, or is a folder for Markdown, and may be a URI. If it exists, the "
        "job resumes.",
    )
    parser.add_argument("--output-format", choices=["markdown"], help="Writes a file for each document or line.")
    for name, help in _RERUN_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=help)
    parser.add_argument(
        "--schema",
        type=Path,
        metavar="FILE",
        help="A JSON schema, whose fields become columns of Parquet and CSV. With --files, each answer follows it.",
    )
    batch_files.add_arguments(parser)
    where = parser.add_argument_group("Where it runs").add_mutually_exclusive_group()
    where.add_argument("--ray", action="store_true", help="On Ray Data, on this machine's GPUs.")
    where.add_argument("--ray-address", metavar="ADDRESS", help="On that cluster. `auto` is this node's.")
    where.add_argument("--server", metavar="URL", help="On a running server, at a low priority. MODEL is a name there.")
    flags.add_api_key(parser, "The key for --server. Prefer VL_SERVE_API_KEY, which stays out of the shell's history.")
    [engines] = (declared for declared in LaunchSettings.declarations() if declared.name == "data_parallel_size")
    help = "The number of engines. More than one implies --ray. Default on Ray: as many as the GPUs hold."
    flags.add_settings(parser, "Engines", [dataclasses.replace(engines, default=None, help=help)])
    flags.add_settings(parser, "Model, prompts and media", EngineSettings.declarations())
    flags.add_settings(parser, "Requests", (d for d in ServiceSettings.declarations() if d.name not in _HTTP_ONLY))


@temporary_files_in_scratch()
def run(args: argparse.Namespace) -> int:
    """A bad file or line is a record like any other. The status is 1 if nothing was answered, or more is left to do."""
    from vl_engine.lora.listed import check_adapters, with_one_adapter
    from vl_serve.batch.answerer import Answerer, JobModel
    from vl_serve.batch.lines import LineSource
    from vl_serve.batch.provenance import Provenance
    from vl_serve.batch.runner import answer_with

    if args.redo_changed and args.keep_changed:
        raise StartupError("Choose one of --redo-changed and --keep-changed.")
    settings = Settings.from_mapping(given := flags.given(args, EngineSettings, ServiceSettings))
    if args.files:
        question = batch_files.question(args, with_one_adapter(settings.engine, args.lora))
        settings = dataclasses.replace(settings, engine=question.settings)
    else:
        question = None
        batch_files.check_unused(args)
    engine = settings.engine
    if args.server:
        server = _server(args, engine)
        adapters, served = {}, server.card.get("root") or engine.model
        answer = functools.partial(answer_with, Answerer(server.post, engine.seed, is_remote=True), engine)
        engine = engine.replace(max_model_len=server.card.get("max_model_len"))
    else:
        adapters, served = check_adapters(engine), None
        answer = functools.partial(_answer, args, JobModel(settings, adapters, trusted=bool(question)), question)
    if question:
        provenance = Provenance(engine, batch_files.options(args, question, adapters), {}, served, repr(given))
        return _run(args, batch_files.source(args, question, provenance), provenance, answer)
    provenance = Provenance(engine, {}, adapters, served, repr(given))
    return _run(args, LineSource(args.input_file, settings.service, provenance), provenance, answer)


def _run(args: argparse.Namespace, source: "Source", provenance: Any, answer: Any) -> int:
    from vl_serve.batch.exports import CsvFile, Export, MarkdownFolder
    from vl_serve.batch.ledger import Ledger
    from vl_serve.batch.runner import run_job
    from vl_serve.batch.storage import source_name
    from vl_serve.batch.stores import open_store
    from vl_serve.batch.table import Table

    output = os.path.expanduser(args.output_file.removeprefix("file://"))
    suffix = os.path.splitext(output.rstrip("/"))[1].lower()
    if args.files and not args.output_format and suffix not in ("", ".jsonl", ".ndjson", ".json", ".parquet", ".csv"):
        raise StartupError(f"The output must end in .jsonl, .parquet or .csv, or have --output-format (got {output}).")
    schema = args.schema and batch_files.read_schema(args.schema)
    try:
        table = Table(source.columns, source.outcome, schema)
    except (AttributeError, TypeError):
        raise StartupError(f"{args.schema} is not a JSON schema: a keyword's value has the wrong type.") from None
    export = (MarkdownFolder if args.output_format else CsvFile if suffix == ".csv" else Export)(output, table)
    with open_store(export.records, source.opening, table) as store:
        ledger = Ledger(store, source, provenance, args)
        if ledger.outdated and not (args.redo_changed or args.keep_changed):
            batch_report.other_inputs(ledger)
            raise StartupError(
                f"{batch_report.out_of_date(ledger)} Add --redo-changed to answer again, or --keep-changed to keep "
                "them and answer only the rest, or name another output."
            )
        if ledger.left:
            batch_report.notice(ledger)  # now, while the user can still stop the job
        run_job(ledger, export, answer)
    succeeded = batch_report.summary(ledger)
    batch_report.notice(ledger)
    batch_report.say(f"Saved to {source_name(output)}.")
    return 0 if succeeded else 1


def _server(args: argparse.Namespace, settings: EngineSettings) -> Any:
    from vl_serve.batch.server import Server

    if settings.lora_modules or "data_parallel_size" in args:
        raise StartupError("With --server, the engines and adapters are the server's. Give an adapter's name as MODEL.")
    [key, *_] = args.api_key or os.environ.get("VL_SERVE_API_KEY", "").split(",")
    return Server(args.server if "://" in args.server else f"http://{args.server}", key.strip(), settings)


def _answer(
    args: argparse.Namespace, model: "JobModel", question: "Question | None", tasks: "Iterator[Task]", write: "Write"
) -> None:
    engines, settings = getattr(args, "data_parallel_size", None), model.settings.engine
    if args.ray or args.ray_address or (engines or 1) > 1:
        with _joined_cluster(args.ray_address) if args.ray_address else _own_cluster(settings, engines):
            from vl_serve.batch.pipeline import answer_on_ray

            answer_on_ray(model, engines, None if args.per_document else question, tasks, write)
    else:
        from vl_engine.client.engine import EngineClient
        from vl_serve.batch.runner import answer_with

        with EngineClient(settings.for_single_owner()) as engine:
            answer_with(model.answerer(engine), settings, tasks, write)


@contextlib.contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    """Ray Data runs only on a node of its cluster. Elsewhere Ray would wait a minute, and blame the cluster."""
    import psutil

    if "://" in address or not any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"])):
        raise StartupError(
            "--ray-address takes `auto` or HOST:PORT, on a machine that is a node of that cluster. From another, use "
            "`ray job submit -- vl-serve batch ... --ray-address auto`, or --server."
        )
    import ray

    with ray.init(address):
        yield


@contextlib.contextmanager
def _own_cluster(settings: EngineSettings, engines: int | None) -> Iterator[None]:
    import psutil

    from vl_serve.local.cluster import local_cluster

    # On a CPU the engines take all of these but one, which renders. A second thread on a core would only slow them.
    cores = min(usable_cores(), psutil.cpu_count(logical=False) or sys.maxsize)
    with local_cluster(num_cpus=cores + 1):
        import ray

        gpus, needed = int(ray.cluster_resources().get("GPU", 0)), (engines or 1) * settings.tensor_parallel_size
        if needed > gpus and (settings.device == "cuda" or (settings.device == "auto" and gpus)):
            raise StartupError(f"{engines or 1} engine(s) need {needed} GPU(s); {gpus} were found.")
        yield
