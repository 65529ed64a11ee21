"""`Processor`, the stage for a user's own Ray Data pipeline."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.data import Dataset

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.declaration import integer
from vl_engine.config.media_kwargs import page_ranges
from vl_engine.engine_args import engine_settings
from vl_engine.errors import StartupError
from vl_engine.lora.listed import check_adapters, with_one_adapter
from vl_engine.sampling_params import SamplingParams
from vl_serve.batch.answerer import JobModel
from vl_serve.batch.pipeline import add_stages
from vl_serve.batch.question import Question
from vl_serve.settings import Settings


class Processor:
    """Adds the model's answers to a data set: `ds = Processor(model, prompt)(ds)`.

    With a `prompt`, `column` holds a file in each row, as its path or URI, its bytes or an array of pixels, and the
    result has a row for each page. A prompt may be a function of the row. Without one, `column` holds messages. An
    embedding model needs no prompt, and reads messages only from a column of that name.

    `data_parallel_size` is the number of engines; by default there is one on each GPU. `settings` are those of `LLM`.
    """

    def __init__(
        self,
        model: str,
        prompt: str | Callable[[dict[str, Any]], str] | None = None,
        *,
        column: str | None = None,
        system_prompt: str | None = None,
        sampling_params: SamplingParams | None = None,
        pages: Any = None,
        lora: str | None = None,
        data_parallel_size: int | None = None,
        **settings: Any,
    ) -> None:
        engine = with_one_adapter(engine_settings({"model": model, **settings}), lora)
        params = sampling_params or SamplingParams(max_tokens=None)
        embeds = bool(Checkpoint.from_settings(engine).config.pooling)
        self._has_files = prompt is not None or (embeds and column != "messages")
        self._prompt, self._column = prompt if callable(prompt) else None, column
        self._engines = _parsed("data_parallel_size", integer(), data_parallel_size)
        if params.n != 1 or params.logprobs is not None or params.prompt_logprobs is not None:
            raise StartupError("A row has room for one answer, and none for logprobs. Use LLM for n and logprobs.")
        if not self._has_files and (pages is not None or system_prompt is not None):
            raise StartupError("pages and system_prompt go with a prompt. In messages, give them there.")
        served = replace(Settings.from_mapping({"model": engine.model}), engine=engine)
        self._model = JobModel(served, check_adapters(engine))
        text = prompt if isinstance(prompt, str) else ""
        pages = _parsed("pages", page_ranges, pages)
        self._question = Question(engine, params, text, system_prompt, pages, embeds=embeds).checked()

    def __call__(self, dataset: Dataset) -> Dataset:
        pages, column = (self._question, self._column) if self._has_files else (None, self._column or "messages")
        return add_stages(dataset, self._model, self._engines, pages, column, self._question, self._prompt)


def _parsed(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise StartupError(f"{name} {error} (got {value!r}).") from None
