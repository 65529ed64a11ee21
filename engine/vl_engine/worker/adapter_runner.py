"""One rank's adapters: those that are ready in host memory, and those in the device's slots."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.lora.snapshot import AdapterSnapshot
from vl_engine.lora.vision import VisionChanges
from vl_engine.models.interfaces import VisionEncoder
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.step import AdapterResult, AdapterWork
from vl_kernels import LoraRows, LoraStack

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Staged:
    factors: Tensor  # a whole slot, so that one copy fills it and leaves nothing of the adapter before
    ranks: Tensor  # int32 [layers]
    vision: VisionChanges | None


class AdapterRunner:
    """The slots never move, so CUDA graphs serve whichever adapters they hold."""

    def __init__(self, model: VisionLanguageModel, limits: EngineLimits) -> None:
        self._model, self._rank, device = model, limits.adapter_rank, model.copier.device
        layers = model.decoder.lora_layers() if limits.adapter_slots else []
        self._layouts = [layer.lora_layout(device.type == "cuda") for layer in layers]
        self._sizes = [layout.values(self._rank) for layout in self._layouts]
        self.factors = torch.zeros((limits.adapter_slots, sum(self._sizes)), dtype=model.dtype, device=device)
        self.ranks = torch.zeros((len(layers), limits.adapter_slots), dtype=torch.int32, device=device)
        flats = self.factors.split(self._sizes, dim=1) if layers else ()
        for layer, layout, flat, ranks in zip(layers, self._layouts, flats, self.ranks, strict=True):
            starts = torch.tensor(layout.starts, device=device)
            layer.lora = LoraStack(*layout.split(flat, self._rank), ranks, starts, max(layout.widths))
        self.encoders: dict[int, VisionEncoder] = {}  # by slot, for the adapters that change it
        self._changes_head = np.zeros(limits.adapter_slots + 1, bool)  # by slot; the last entry is the base's
        self._staged: dict[bytes, Future[_Staged]] = {}
        self._reader = ThreadPoolExecutor(1, "adapter-reader")

    def run(self, work: AdapterWork) -> AdapterResult:
        installed = [self._install(digest, slot) for digest, slot in work.installs]
        for digest in work.dropped:
            self._staged.pop(digest).cancel()
        self._staged |= {adapter.digest: self._reader.submit(self._read, adapter) for adapter in work.staged}
        return AdapterResult(
            installed, {key: not read.exception() for key, read in self._staged.items() if read.done()}
        )

    def _install(self, digest: bytes, slot: int) -> bool:
        """Queues the copies behind the steps that still use the slot. Returns False if memory ran out."""
        staged = self._staged[digest].result()
        self.factors[slot].copy_(staged.factors, non_blocking=True)
        self._changes_head[slot] = staged.ranks.numpy()[-1]
        self.encoders.pop(slot, None)

        def allocate() -> bool:
            self.ranks[:, slot] = staged.ranks.to(self.ranks.device, non_blocking=True)
            if staged.vision:
                self.encoders[slot] = staged.vision.encoder()
            return True

        return bool(unless_out_of_memory(allocate))

    def head_rows(self, slots: np.ndarray | None) -> LoraRows | None:
        """For the output head, which few adapters change. `slots` has one for each of its rows."""
        if slots is None or not self._changes_head[slots].any():
            return None
        return LoraRows.of(self._model.copier.upload(slots)[0])

    def _read(self, adapter: Adapter) -> _Staged:
        model = self._model
        try:
            if adapter.rank > self._rank:
                raise ValueError(f"its rank of {adapter.rank} is above this engine's max_lora_rank")
            with torch.cuda.device(model.copier.device.index if model.copier.device.type == "cuda" else -1):
                snapshot = AdapterSnapshot.load(adapter.file)
                factors = torch.zeros(self.factors.shape[1], dtype=model.dtype)
                for layout, flat in zip(self._layouts, factors.split(self._sizes), strict=True):
                    layout.write(snapshot.low_rank, *layout.split(flat, self._rank))
                ranks = torch.tensor([each.rank_in(snapshot.low_rank) for each in self._layouts], dtype=torch.int32)
                vision = VisionChanges(snapshot, model) if adapter.changes_vision else None
                return _Staged(model.copier.pin(factors), model.copier.pin(ranks), vision)
        except Exception:
            logger.exception("The adapter %r could not be read", adapter.name)
            raise
