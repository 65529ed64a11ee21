"""Lays the stages out on a Ray cluster, and runs a job on files through them."""

import dataclasses
import itertools
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset
from ray.exceptions import RayError

from vl_engine.checkpoints.checkpoint import Checkpoint, is_remote
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError, StartupError
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.planning.limits import check_split
from vl_serve.batch.answerer import JobModel, Question
from vl_serve.batch.files_job import FilesJob, WriteRecord
from vl_serve.batch.pages import FileTask
from vl_serve.batch.sources import source_name
from vl_serve.batch.stages import WORK, EngineStage, render_pages, split_files

_LARGEST_BATCH = 16  # pages; a batch's records appear together, when its slowest page has ended
_BATCHES_A_RENDER_TASK = 4
_FILES_A_SPLIT_TASK = 64
# Ray fuses neighbouring stages that reserve the same, and one worker would then render every page of a long file.
_SPLIT_CPUS = 0.5
# An engine has this many pages for each of its batch slots, so it stays full while batches wait for their last page.
_PAGES_A_SLOT = 4
_RESTARTS = 16  # of each engine; a page that always stops one would otherwise hold the cluster for ever

logger = logging.getLogger(__name__)


def add_stages(
    dataset: Dataset,
    model: JobModel,
    question: Callable[[dict[str, Any]], Question] | None,
    column: str | None,
    pages: str | None,
    engines: int | None,
) -> Dataset:
    """`column` holds files, which `question` asks about, or without a question each row's messages."""
    settings = _with_absolute_paths(model.settings)
    checkpoint = Checkpoint.from_settings(settings)
    check_split(checkpoint.config, settings)
    settings, engines, resources = _placement(settings.but(revision=checkpoint.revision), engines)
    batch_size = max(min(_LARGEST_BATCH, settings.max_num_seqs // 4), 1)
    if question:
        reading = {"column": column, "settings": settings, "pages": pages}
        options = MediaLoader(settings, checkpoint, trusted=True).defaults.image
        split: Any = split_files  # Ray's annotations do not allow for fn_kwargs
        render: Any = render_pages
        dataset = (
            dataset.map_batches(split, batch_format="pyarrow", fn_kwargs=reading, num_cpus=_SPLIT_CPUS)
            .repartition(target_num_rows_per_block=batch_size * _BATCHES_A_RENDER_TASK)
            .map_batches(
                render, batch_format="pyarrow", fn_kwargs=reading | {"options": options, "batch_size": batch_size}
            )
        )
    batches = _PAGES_A_SLOT * settings.max_num_seqs // batch_size
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        EngineStage,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=(dataclasses.replace(model, settings=settings), question, column),
        compute=ActorPoolStrategy(
            size=engines, max_concurrent_calls_per_actor=batches, max_tasks_in_flight_per_actor=batches
        ),
        max_restarts=_RESTARTS,
        **resources,
    )


def run_on_ray(job: FilesJob, engines: int | None, tasks: Iterator[FileTask], write: WriteRecord) -> None:
    """This process alone writes, so no retry of a task can leave a record twice. It must be connected to a cluster."""
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False  # the job has a bar of its own
    context.execution_no_progress_timeout_s = -1  # a GPU node and the weights may take longer than Ray's half hour
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # an error is reported below, once
    tables = [
        pa.table({"source": [source_name(task.location) for task in some], WORK: list(map(pickle.dumps, some))})
        for some in iter(lambda: list(itertools.islice(tasks, _FILES_A_SPLIT_TASK)), [])
    ]
    question = job.question
    dataset = add_stages(ray.data.from_arrow(tables), job.model, lambda _: question, WORK, job.pages, engines)
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            assert isinstance(table, pa.Table)
            for record in table.to_pylist():
                write(record)
    except RayError as error:
        if found := re.findall(r"^vl_engine\.errors\.StartupError: (.*?)(?=\n\n|\Z)", str(error), re.M | re.S):
            raise StartupError(found[-1].strip()) from None
        raise EngineError(f"The job failed on Ray. Run it again to go on from here.\n{error}") from None


def _with_absolute_paths(settings: EngineSettings) -> EngineSettings:
    """A cluster's workers have a working folder of their own."""

    def absolute(source: str) -> str:
        return source if source == "demo" or is_remote(source) else os.path.abspath(os.path.expanduser(source))

    template = settings.chat_template
    return settings.but(
        model=absolute(settings.model),
        lora_modules={name: absolute(source) for name, source in settings.lora_modules.items()},
        chat_template=os.path.abspath(template) if template and os.path.isfile(template) else template,
    )


def _placement(settings: EngineSettings, engines: int | None) -> tuple[EngineSettings, int, dict[str, Any]]:
    """The settings with their device decided, how many engines run, and what each reserves."""
    totals, ranks = ray.cluster_resources(), settings.tensor_parallel_size
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if settings.device == "cuda" or (settings.device == "auto" and totals.get("GPU")):
        fitting = sum(int(node.get("GPU", 0)) // ranks for node in nodes)
        if not (engines or fitting):
            raise StartupError(
                f"No node of the cluster has {ranks} GPU(s). If it adds nodes on demand, set data_parallel_size."
            )
        if engines and engines > fitting:
            logger.warning("The cluster has GPUs for %d of %d engines. The rest wait for nodes.", fitting, engines)
        # An engine's work is on its GPUs. With no CPU reserved, the renderers can never be left without one.
        return settings.but(device="cuda"), engines or fitting, {"num_cpus": 0, "num_gpus": ranks}
    if settings.device == "auto":
        logger.warning("The cluster has no GPU, so the model runs on CPUs.")
    # An actor gets as many torch threads as it has CPUs. One CPU is left for rendering.
    engines = engines or 1
    cpus = min(max(node.get("CPU", 0) for node in nodes), (totals.get("CPU", 1) - 1) // engines)
    return settings.but(device="cpu"), engines, {"num_cpus": int(cpus)}
