"""Reads `pytorch_model.bin` files, without running any code that they hold."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from vl_engine.errors import StartupError


def is_pickled(path: Path) -> bool:
    return path.suffix == ".bin"


def map_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, memory-mapped: none is read until it is used."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise StartupError(
            f"{path.name} holds Python objects other than tensors, and reading those could run code. "
            "Save the weights as safetensors."
        ) from None
    except (RuntimeError, OSError):
        raise StartupError(f"{path.name} is damaged or incomplete. Download it again.") from None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise StartupError(f"{path.name} is not a model's state dict: it must map names to tensors.")
    return {name: tensor.detach() for name, tensor in content.items()}
