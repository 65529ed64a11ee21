"""Everything that one rank keeps on its device."""

import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.working_memory import collective_buffer_bytes
from vl_engine.worker.adapter_runner import AdapterRunner
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.cpu_threads import CpuThreads
from vl_engine.worker.encoder_runner import EncoderRunner
from vl_engine.worker.graphs import Capture
from vl_engine.worker.model_runner import ModelRunner


class Worker:
    def __init__(self, model: VisionLanguageModel, limits: EngineLimits, pages: int) -> None:
        self.model, self.limits = model, limits
        buffer = CollectiveBuffer(collective_buffer_bytes(model, limits), model.copier.device)
        self.adapters = AdapterRunner(model, limits)
        self.encoder_runner = EncoderRunner(model, limits, buffer, self.adapters.encoders)
        self.model_runner = ModelRunner(model, limits, pages, self.encoder_runner.embeddings, buffer, self.adapters)
        self.threads = CpuThreads()
        self._reserved: Tensor | None = None

    def capture_graphs(self, capture: Capture) -> None:
        self.encoder_runner.capture_graphs(capture)
        self.model_runner.capture_graphs(capture)

    def drop_graphs(self) -> None:
        self.encoder_runner.graphs = self.model_runner.graphs = self.model_runner.adapter_graphs = None

    def reserve(self, nbytes: int) -> bool:
        """Holds this much memory in place of what it held before. The warm-up stands in for a full cache with it."""
        self._reserved = None
        self._reserved = unless_out_of_memory(
            lambda: torch.empty(nbytes, dtype=torch.uint8, device=self.model.copier.device)
        )
        return self._reserved is not None
