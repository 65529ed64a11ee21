"""The model's kernels: Triton and vendor kernels on a GPU, Numba on a CPU, and a torch reference of each.

The names that need torch are imported on first use, so that a process without torch can read a self-test's report.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vl_kernels.report import ATTENTION_BACKENDS, KernelError, KernelTrial, PoisonedContext, SelfTestReport
from vl_kernels.shapes import ModelShapes, WeightFormat, prefill_workspace_bytes, vision_workspace_bytes

if TYPE_CHECKING:
    from vl_kernels.batch import Int8Pages, PagedBatch, QKNorm, Segments, kv_cache_shape
    from vl_kernels.delta import StateBatch
    from vl_kernels.linear import Linear
    from vl_kernels.lora import LoraRows, LoraStack
    from vl_kernels.quantized import QuantizedMatrix
    from vl_kernels.selection.operation import ALL_GRAPHS, GraphKind
    from vl_kernels.selection.runner import select_kernels, self_test
    from vl_kernels.selection.table import Kernels

__all__ = [
    "ALL_GRAPHS",
    "ATTENTION_BACKENDS",
    "GraphKind",
    "Int8Pages",
    "KernelError",
    "KernelTrial",
    "Kernels",
    "Linear",
    "LoraRows",
    "LoraStack",
    "ModelShapes",
    "PagedBatch",
    "PoisonedContext",
    "QKNorm",
    "QuantizedMatrix",
    "Segments",
    "SelfTestReport",
    "StateBatch",
    "WeightFormat",
    "kv_cache_shape",
    "prefill_workspace_bytes",
    "select_kernels",
    "self_test",
    "vision_workspace_bytes",
]

_MODULES = {
    "ALL_GRAPHS": "selection.operation",
    "GraphKind": "selection.operation",
    "Int8Pages": "batch",
    "Kernels": "selection.table",
    "Linear": "linear",
    "LoraRows": "lora",
    "LoraStack": "lora",
    "PagedBatch": "batch",
    "QKNorm": "batch",
    "QuantizedMatrix": "quantized",
    "Segments": "batch",
    "StateBatch": "delta",
    "kv_cache_shape": "batch",
    "select_kernels": "selection.runner",
    "self_test": "selection.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
