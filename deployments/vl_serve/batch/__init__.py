"""Batch jobs: the lines of a file or the pages of documents, answered on one engine, on Ray Data or by a server.

`Processor`, the stage for a Ray Data pipeline, is this package's whole public surface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vl_serve.batch.processor import Processor

__all__ = ["Processor"]


def __getattr__(name: str) -> Any:
    """Imports Ray on first use, since a local cluster must set its variables before that."""
    if name != "Processor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.processor").Processor
