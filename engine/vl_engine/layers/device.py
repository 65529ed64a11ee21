"""The host's dealings with a device: copies, events, and running out of memory. Only `DeviceEvent.wait` blocks."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

# The CPU's allocator, cuBLAS and the CUDA driver have no error class of their own for it.
_OUT_OF_MEMORY = ("can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")
# Triton compiles a kernel again for a pointer that is not a multiple of this.
_ALIGNMENT = 16
# torch rounds a pinned buffer up to a power of two and keeps it for good, so pixels go through pieces of one size.
PIXEL_PIECE_BYTES = 2**20
_DTYPES = {"int64": torch.int64, "int32": torch.int32, "float32": torch.float32}
_TORCH_DTYPES = {np.dtype(name): dtype for name, dtype in _DTYPES.items()}


class DeviceEvent:
    """A CUDA event, or a timestamp on a CPU."""

    def __init__(self, event: "torch.cuda.Event | None") -> None:
        self._event, self._made = event, time.perf_counter()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both events must have happened."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._made - earlier._made


class HostDeviceCopier:
    """Copies that do not make the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"

    def upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """Sends the arrays in one copy, from a pinned buffer that torch reuses only after the copy has run."""
        if len(arrays) == 1 and arrays[0].size:  # a step's usual upload, with the fewest operators
            (array,) = arrays
            staged, window = self.host_buffer(array.nbytes)
            window[:] = array.ravel().view(np.uint8)
            flat = staged.to(self.device, non_blocking=True).view(_TORCH_DTYPES[array.dtype])
            return [flat if array.ndim == 1 else flat.view(array.shape)]
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + array.nbytes + -array.nbytes % _ALIGNMENT)
        staged, window = self.host_buffer(starts[-1])
        for array, start in zip(arrays, starts, strict=False):
            window[start : start + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        sent = staged.to(self.device, non_blocking=True)
        return [
            sent[start : start + array.nbytes].view(_TORCH_DTYPES[array.dtype]).view(array.shape)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def upload_pixels(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Sends uint8 tensors of any sizes. The pinned pieces that it takes are used again once the copy has run."""
        if not self._on_gpu:
            return list(clips)
        flat = clips[0].flatten() if len(clips) == 1 else torch.cat([clip.flatten() for clip in clips])
        sent = torch.empty(len(flat), dtype=torch.uint8, device=self.device)
        for source, target in zip(flat.split(PIXEL_PIECE_BYTES), sent.split(PIXEL_PIECE_BYTES), strict=True):
            staged = self.host_buffer(PIXEL_PIECE_BYTES)[0].narrow(0, 0, len(source))
            target.copy_(staged.copy_(source), non_blocking=True)
        parts = sent.split([clip.numel() for clip in clips])
        return [part.view(clip.shape) for part, clip in zip(parts, clips, strict=True)]

    def host_buffer(self, size: int) -> tuple[Tensor, np.ndarray]:
        """Bytes that the device can read by itself, and numpy's view of them."""
        staged = torch.empty(size, dtype=torch.uint8, pin_memory=self._on_gpu)
        return staged, staged.numpy()

    def pin(self, tensor: Tensor) -> Tensor:
        """Makes a lasting host tensor, such as an adapter, ready for copies that do not block."""
        return tensor.pin_memory() if self._on_gpu else tensor

    def download(self, *tensors: Tensor) -> list[Tensor]:
        """Host copies, which hold their values once a later event has happened."""
        return [tensor.to("cpu", non_blocking=True) for tensor in tensors]

    def record_event(self) -> DeviceEvent:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else None
        if event:
            event.record()
        return DeviceEvent(event)


def unless_out_of_memory(run: Callable[[], T]) -> T | None:
    """The result, or None if memory ran out. By then the tensors that `run` held have been freed."""
    try:
        return run()
    except (torch.OutOfMemoryError, MemoryError):
        return None
    except RuntimeError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            return None
        raise
