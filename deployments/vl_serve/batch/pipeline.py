"""Lays the stages out on a Ray cluster, and runs a job through them."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset
from ray.exceptions import RayError

from vl_engine.checkpoints.checkpoint import EMBEDDED, Checkpoint, is_remote
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError, StartupError
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.planning.limits import check_split
from vl_serve.batch.answerer import JobModel
from vl_serve.batch.question import Question
from vl_serve.batch.runner import Task, Write
from vl_serve.batch.stages import WORK, EngineStage, RowPrompt, render_pages, split_files, unpack, with_work

_LARGEST_BATCH = 16  # pages; a batch's records appear together, when its slowest page has ended
_BATCHES_A_RENDER_TASK = 4
_TASKS_A_BLOCK = 64
# Ray fuses neighbouring stages that reserve the same, and one worker would then render every page of a long file.
_SPLIT_CPUS = 0.5
# An engine has this many pages for each of its batch slots, so it stays full while batches wait for their last page.
_PAGES_A_SLOT = 4
_RESTARTS = 16  # of each engine and each task; a page that always stops one would hold the cluster for ever

logger = logging.getLogger(__name__)


def add_stages(
    dataset: Dataset,
    model: JobModel,
    engines: int | None,
    pages: Question | None,
    column: str | None,
    question: Question | None = None,
    prompt: RowPrompt = None,
) -> Dataset:
    """With `pages`, the files in `column` are split and rendered first. The rest is for `EngineStage`."""
    settings = _with_absolute_paths(model.settings.engine)
    checkpoint = Checkpoint.from_settings(settings)
    check_split(checkpoint.config, settings)
    settings, engines, resources = _placement(settings.replace(revision=checkpoint.revision), engines)
    service = replace(model.settings.service, served_model_name=model.settings.base_names)
    model = replace(model, settings=replace(model.settings, engine=settings, service=service))
    batch_size = max(min(_LARGEST_BATCH, settings.max_num_seqs // 4), 1)
    if pages:
        options = MediaLoader(settings, checkpoint, trusted=True).defaults.image
        splitting = {"column": column, "question": pages}
        rendering = splitting | {"options": options, "batch_size": batch_size}
        common: dict[str, Any] = {"batch_format": "pyarrow", "max_retries": _RESTARTS}
        split, render = cast(Any, split_files), cast(Any, render_pages)  # Ray's annotations do not allow for fn_kwargs
        dataset = (
            dataset.map_batches(split, fn_kwargs=splitting, num_cpus=_SPLIT_CPUS, **common)
            .repartition(target_num_rows_per_block=batch_size * _BATCHES_A_RENDER_TASK)
            .map_batches(render, fn_kwargs=rendering, **common)
        )
    batches = _PAGES_A_SLOT * settings.max_num_seqs // batch_size
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        EngineStage,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=(model, question, prompt, None if pages else column),
        compute=ActorPoolStrategy(
            size=engines, max_concurrent_calls_per_actor=batches, max_tasks_in_flight_per_actor=batches
        ),
        max_restarts=_RESTARTS,
        **resources,
    )


def answer_on_ray(
    model: JobModel, engines: int | None, pages: Question | None, tasks: Iterator[Task], write: Write
) -> None:
    """This process alone writes, so no retry of a task can leave a record twice. It must be connected to a cluster."""
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False  # the job has a bar of its own
    context.execution_no_progress_timeout_s = -1  # a GPU node and the weights may take longer than Ray's half hour
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # an error is reported below, once
    groups = iter(lambda: list(enumerate(itertools.islice(tasks, _TASKS_A_BLOCK))), [])
    blocks: Any = [ray.put(with_work(pa.table({}), group)) for group in groups]  # Ray moves what does not fit to disk
    dataset = add_stages(ray.data.from_arrow_refs(blocks), model, engines, pages, WORK if pages else None)
    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for cell in cast(pa.Table, table)[WORK].to_pylist():
                write(unpack(cell)).result()
    except RayError as error:
        if found := re.findall(r"(?ms)^vl_engine\.errors\.StartupError: (.*?)(?=^$|^Failed to apply|\Z)", str(error)):
            raise StartupError(found[-1].strip()) from None
        raise EngineError(f"The job failed on Ray. Run it again to go on from here.\n{error}") from None


def _with_absolute_paths(settings: EngineSettings) -> EngineSettings:
    """A cluster's workers have a working folder of their own."""

    def absolute(source: str) -> str:
        return source if source in EMBEDDED or is_remote(source) else os.path.abspath(os.path.expanduser(source))

    template, media = settings.chat_template, settings.allowed_local_media_path
    return settings.replace(
        model=absolute(settings.model),
        lora_modules={name: absolute(source) for name, source in settings.lora_modules.items()},
        chat_template=os.path.abspath(template) if template and os.path.isfile(template) else template,
        allowed_local_media_path=media and os.path.abspath(os.path.expanduser(media)),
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
        return settings.replace(device="cuda"), engines or fitting, {"num_cpus": 0, "num_gpus": ranks}
    if settings.device == "auto":
        logger.warning("The cluster has no GPU, so the model runs on CPUs.")
    # An actor gets as many torch threads as it has CPUs. One CPU is left for rendering.
    engines = engines or 1
    cpus = min(max(node.get("CPU", 0) for node in nodes), (totals.get("CPU", 1) - 1) // engines)
    return settings.replace(device="cpu"), engines, {"num_cpus": int(cpus)}
