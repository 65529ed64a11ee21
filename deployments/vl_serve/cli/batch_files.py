"""`vl-serve batch --files`: asks one prompt about every page of some files, on one engine or on Ray Data."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vl_engine.config.declaration import integer
from vl_engine.config.media_kwargs import PART_OPTIONS
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError, StartupError
from vl_engine.sampling_params import SamplingParams, StructuredOutputsParams
from vl_serve.cli import flags
from vl_serve.settings import LaunchSettings

if TYPE_CHECKING:
    from vl_serve.batch.files_job import FilesJob, WriteRecord
    from vl_serve.batch.ledger import Ledger
    from vl_serve.batch.pages import FileTask

_OWN_FLAGS = (
    "prompt",
    "system_prompt",
    "schema",
    "pages",
    "dpi",
    "max_tokens",
    "temperature",
    "lora",
    "ray",
    "ray_address",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("With --files")
    group.add_argument("--prompt", metavar="TEXT", help="What is asked about each page.")
    group.add_argument("--system-prompt", metavar="TEXT", help="Default: the chat template's own.")
    group.add_argument("--schema", type=Path, metavar="FILE", help="A JSON schema that each answer must follow.")
    group.add_argument("--pages", type=_typed(PART_OPTIONS["pages"]), help="Those of each file, such as 1-3,7,10-.")
    group.add_argument("--dpi", type=_typed(PART_OPTIONS["dpi"]), help="Short for mm_processor_kwargs' dpi.")
    group.add_argument("--max-tokens", type=_typed(integer()), metavar="N", help="Default: the rest of the context.")
    group.add_argument("--temperature", type=float, metavar="T", help="Default: the checkpoint's.")
    group.add_argument("--lora", metavar="NAME", help="The adapter to use, if --lora-modules lists several.")
    group.add_argument("--ray", action="store_const", const=True, help="Runs on Ray Data, on this machine's GPUs.")
    group.add_argument("--ray-address", metavar="ADDRESS", help="Runs on that cluster. `auto` is this node's.")
    [engines] = (declared for declared in LaunchSettings.declarations() if declared.name == "data_parallel_size")
    help = "The number of engines. More than one implies --ray. Default on Ray: as many as the GPUs hold."
    flags.add_settings(parser, "Engines, with --files", [dataclasses.replace(engines, default=None, help=help)])


def check_unused(args: argparse.Namespace) -> None:
    """For a job on a file of requests."""
    if given := [name for name in _OWN_FLAGS if getattr(args, name) is not None]:
        raise StartupError(f"--{given[0].replace('_', '-')} goes with --files. With -i, each line is a whole request.")
    if "data_parallel_size" in args:
        _say(["vl-serve batch: Ignoring --data-parallel-size. A file of requests runs on one engine."])


def run(args: argparse.Namespace, settings: EngineSettings) -> int:
    """A bad file is a record like any other: the status is 0 once every page has one."""
    from vl_serve.batch.ledger import Ledger
    from vl_serve.batch.provenance import Provenance
    from vl_serve.batch.sources import find_files
    from vl_serve.batch.summary import counted, printable

    job, options = _job(args, settings)
    listing = find_files(args.files)
    job.check()
    skipped = f"{counted(listing.skipped, 'file')} with another suffix, such as {printable(listing.first_skipped)}"
    with Ledger(args.output_file, listing, job.pages, Provenance(job.model.settings, options)) as ledger:
        if tasks := list(ledger.tasks(args.retry_failed, args.redo_changed)):
            _say(ledger.notice(args.redo_changed))  # now, while the user can still stop the job
            with _ended_by_sigterm(), _progress(ledger, tasks, job.pages) as write:
                _answer(args, job, iter(tasks), write)
        if unfinished := ledger.unfinished():
            raise EngineError(f"{printable(unfinished[0])} lacks some records. Run the command again to finish it.")
        told = [*ledger.outcome(), *ledger.notice(redo=False)]
    _say([*told, *[f"Only PDFs and images were read, and not {skipped}."] * bool(listing.skipped)])
    return 0


def _job(args: argparse.Namespace, settings: EngineSettings) -> "tuple[FilesJob, dict[str, Any]]":
    """The job, and those of its own options that change an answer."""
    from vl_serve.batch.adapters import check_adapters, with_one_adapter
    from vl_serve.batch.answerer import JobModel, Question
    from vl_serve.batch.files_job import FilesJob

    if args.prompt is None:
        raise StartupError('--files needs a prompt, as in --prompt "Transcribe this page."')
    settings = with_one_adapter(settings, args.lora)
    if args.dpi:
        settings = settings.but(mm_processor_kwargs=settings.mm_processor_kwargs | {"dpi": args.dpi})
    schema = _read_schema(args.schema) if args.schema else None
    constraint = StructuredOutputsParams(json=schema) if schema else None
    # The checkpoint's top_k and top_p were chosen for its own temperature, not for the user's.
    sampling = {"temperature": args.temperature, "top_k": 0, "top_p": 1.0} if args.temperature else {}
    overridden = {name: value for name, value in sampling.items() if name not in settings.override_generation_config}
    params = SamplingParams(
        **overridden | {"temperature": args.temperature}, max_tokens=args.max_tokens, structured_outputs=constraint
    )
    options = {name: getattr(args, name) for name in ("prompt", "system_prompt", "max_tokens", "temperature")}
    model = JobModel(settings, params, check_adapters(settings))
    job = FilesJob(model, Question(args.prompt, args.system_prompt), args.pages)
    return job, options | {"schema": schema, "adapter": next(iter(model.adapters.values()), None)}


def _read_schema(path: Path) -> str:
    """In one spelling, however it was saved. It may be wrapped as in OpenAI's response_format."""
    try:
        schema = json.loads(path.expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise StartupError(f"{path} must hold a JSON schema, which is an object.")
    return json.dumps(schema)


def _answer(args: argparse.Namespace, job: "FilesJob", tasks: "Iterator[FileTask]", write: "WriteRecord") -> None:
    engines = getattr(args, "data_parallel_size", None)
    if args.ray or args.ray_address or (engines or 1) > 1:
        with _joined_cluster(args.ray_address) if args.ray_address else _own_cluster(job.model.settings, engines):
            from vl_serve.batch.pipeline import run_on_ray

            run_on_ray(job, engines, tasks, write)
    else:
        from vl_engine.client.engine import EngineClient
        from vl_serve.batch.files_job import run_on_one_engine

        with EngineClient(job.model.settings.for_single_owner()) as engine:
            run_on_one_engine(job, engine, tasks, write)


@contextlib.contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    with ray.init(address):
        yield


@contextlib.contextmanager
def _own_cluster(settings: EngineSettings, engines: int | None) -> Iterator[None]:
    import psutil

    from vl_serve.local.cluster import local_cluster

    # On a CPU the engines take all of these but one, which renders. A second thread on a core would only slow them.
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    with local_cluster(num_cpus=cores + 1):
        import ray

        gpus, needed = int(ray.cluster_resources().get("GPU", 0)), (engines or 1) * settings.tensor_parallel_size
        if needed > gpus and (settings.device == "cuda" or (settings.device == "auto" and gpus)):
            raise StartupError(f"{engines or 1} engine(s) need {needed} GPU(s); {gpus} were found.")
        yield


@contextlib.contextmanager
def _progress(ledger: "Ledger", tasks: "list[FileTask]", pages: str | None) -> "Iterator[WriteRecord]":
    """A file that has not been opened yet counts as many pages as those so far have had on average."""
    from tqdm import tqdm

    from vl_engine.inputs.media.documents import pages_within

    unopened = sum(task.page_count is None for task in tasks)
    done, left, errors = ledger.states().total(), sum(len(task.left) for task in tasks), 0
    opened = opened_pages = 0

    def write(record: dict[str, Any]) -> None:
        nonlocal unopened, opened, opened_pages, errors
        is_new = unopened and ledger.page_count(record["source"]) is None
        ledger.append(record)
        if is_new:
            unopened, opened = unopened - 1, opened + 1
            opened_pages += len(pages_within(pages, record["page_count"] or 0)) or 1
            bar.total = done + left + opened_pages + round(unopened * opened_pages / opened)
        if record["error"] is not None:
            errors += 1
            bar.set_postfix(errors=errors, refresh=False)
        bar.update()

    # A log gets a line now and then, where a terminal's is redrawn.
    interval_s = 0.1 if sys.stderr.isatty() else 10.0
    with tqdm(total=done + left + unopened, initial=done, unit="page", mininterval=interval_s, smoothing=0.05) as bar:
        yield write


@contextlib.contextmanager
def _ended_by_sigterm() -> Iterator[None]:
    """As by Ctrl-C, so that the records in hand are written and the engines stopped."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _typed(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    def typed(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return typed


def _say(lines: list[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)
