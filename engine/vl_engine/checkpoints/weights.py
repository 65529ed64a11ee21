"""Where a rank's tensors come from: weight files, or a random generator."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from vl_engine.checkpoints.peft_format.weights import AdapterWeights
from vl_engine.checkpoints.pickled_weights import is_pickled, map_tensors
from vl_engine.checkpoints.safetensors_header import first_cut_tensor
from vl_engine.errors import StartupError
from vl_engine.layers.module import Module
from vl_engine.layers.tensors import StoredTensor, TensorSpecs, WeightSource


class RandomWeights(WeightSource):
    """Scaled so that activations stay near 1. On the meta device they have shapes and no values."""

    def __init__(self, model: Module, device: torch.device) -> None:
        self._specs, self._device = model.tensors(), device

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    def read(self, name: str, model_dtype: torch.dtype) -> Tensor:
        spec = self._specs[name]
        tensor = torch.empty(spec.local_shape, device=self._device, dtype=spec.dtype or model_dtype)
        if tensor.is_meta:
            return tensor
        if spec.dummy_value is not None:
            return tensor.fill_(spec.dummy_value)
        if not tensor.is_floating_point():
            return tensor.random_(torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
        if tensor.dtype.itemsize == 1:  # FP8, for which torch has no generator
            limit = torch.finfo(tensor.dtype).max
            return tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).uniform_(-limit, limit))
        if tensor.ndim == 1 and name.endswith("weight"):
            return tensor.fill_(1)
        bound = math.sqrt(3 / math.prod(spec.shape[1 + spec.stacked :])) if tensor.ndim > 1 else 0.1
        return tensor.uniform_(-bound, bound)


class StoredWeights(WeightSource):
    """Checks every name, shape and type against the model's layers before it reads any tensor."""

    def __init__(
        self,
        model: Module,
        stored: Mapping[str, StoredTensor],
        device: torch.device,
        progress: bool,
        adapter: AdapterWeights | None = None,  # to merge in
    ) -> None:
        optional = model.optional_tensors()
        self._specs = model.tensors() | (optional if optional.keys() & stored else {})
        self._stored, self._device, self._adapter = stored, device, adapter
        check_names(self._specs, stored)
        for name, spec in self._specs.items():
            found = stored[name]
            if found.shape != spec.shape:
                raise StartupError(f"The tensor {name} has shape {found.shape}, but config.json implies {spec.shape}.")
            if not spec.accepts(found.dtype):
                implied = spec.dtype if spec.dtype not in (None, torch.float32) else "a float of 16 bits or more"
                raise StartupError(f"The tensor {name} is {found.dtype}, but config.json implies {implied}.")
        self._unread = {name for name, spec in self._specs.items() if spec.is_read}
        self._open_files: dict[Path, Any] | None = None
        self._pickled = lru_cache(maxsize=1)(map_tensors)  # unpickling a file for each tensor would be slow
        self._bar = tqdm(
            total=len(self._unread), desc="Loading weights", unit=" tensors", delay=1, disable=not progress
        )

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    def read(self, name: str, model_dtype: torch.dtype) -> Tensor:
        path, stored_name, spec = self._stored[name].path, self._stored[name].name, self._specs[name]
        if is_pickled(path):  # a copy, since its tensors may be views of one storage
            tensor = self._shard(name, self._pickled(path)[stored_name]).clone()
        else:
            # One mapping a tensor: a shard's pages then leave this process as soon as they are copied or repacked.
            files = {} if self._open_files is None else self._open_files
            if path not in files:
                files[path] = safe_open(path, "pt")
            tensor = self._shard(name, files[path].get_tensor(stored_name))
        if name in self._unread:
            self._unread.remove(name)
            self._bar.update()
            if not self._unread:
                self._bar.close()
        return tensor.to(self._device, spec.dtype or model_dtype).contiguous()

    @contextmanager
    def keeping_files_open(self) -> Iterator[None]:
        """Opening a file parses its whole header, which can list ten thousand tensors."""
        self._open_files = {}
        try:
            yield
        finally:
            self._open_files = None

    def _shard(self, name: str, whole: Tensor) -> Tensor:
        if self._adapter and self._adapter.changes(name):
            whole = self._adapter.merged(name, whole)
        return self._specs[name].shard(whole)


def read_headers(files: Sequence[Path], tensor_name: Callable[[str], str | None]) -> dict[str, StoredTensor]:
    """By the layers' names. The files are only mapped, so no tensor is read."""
    return {name: each for path in files for each in _read_header(path) if (name := tensor_name(each.name))}


def read_tensor(stored: StoredTensor) -> Tensor:
    """The whole tensor, mapped from its file."""
    if is_pickled(stored.path):
        return map_tensors(stored.path)[stored.name]
    with safe_open(stored.path, "pt") as file:
        return file.get_tensor(stored.name)


def check_names(specs: TensorSpecs, stored: Collection[str]) -> None:
    """Refuses a checkpoint that lacks a tensor or has one too many."""
    problems = [
        f"{label} {', '.join(sorted(names)[:8])}{f' and {len(names) - 8} more' if len(names) > 8 else ''}"
        for label, names in (("lacks", specs.keys() - stored), ("has the unexpected", set(stored) - specs.keys()))
        if names
    ]
    if problems:
        raise StartupError(f"The checkpoint does not match its config.json: it {'; it '.join(problems)}.")


def _read_header(path: Path) -> list[StoredTensor]:
    if is_pickled(path):
        return [StoredTensor(path, name, tuple(each.shape), each.dtype) for name, each in map_tensors(path).items()]
    try:
        with safe_open(path, "pt") as file:
            mapped = ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
            return [StoredTensor(path, name, tuple(each.shape), each.dtype) for name, each in mapped]
    except SafetensorError as error:
        cause = f"it ends before the tensor {name} does" if (name := first_cut_tensor(path)) else error
        raise StartupError(f"{path.name} is damaged or incomplete ({cause}). Download it again.") from None
