"""Keeps a vendor's error from stopping the engine. cuDNN's attention fails now and then (pytorch/pytorch#190321)."""

import logging
from collections.abc import Callable
from typing import Any

import torch

logger = logging.getLogger(__name__)


class WithFallback:
    """Calls a kernel until it raises, and its fallback from then on. The kernel must leave its inputs as they were.

    If the error has broken the CUDA context, the fallback raises too.
    """

    def __init__(self, candidate_id: str, kernel: Callable[..., Any], fallback: Callable[..., Any]) -> None:
        self._candidate_id, self._kernel, self._fallback = candidate_id, kernel, fallback
        self._failed = False

    def __call__(self, *inputs: Any) -> Any:
        if not self._failed:
            try:
                return self._kernel(*inputs)
            except torch.OutOfMemoryError:  # no fault of the kernel's: the engine frees memory and tries again
                raise
            except RuntimeError as error:
                logger.warning("%s failed while serving, and is no longer used: %s", self._candidate_id, str(error))
                self._failed = True
        return self._fallback(*inputs)
