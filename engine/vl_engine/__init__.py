"""The inference engine. The names exported here are its whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vl_engine.errors import EngineError, RequestError, StartupError
from vl_engine.pooling_params import PoolingParams
from vl_engine.sampling_params import (
    GuidedDecodingParams,
    RepetitionDetectionParams,
    SamplingParams,
    StructuredOutputsParams,
)

if TYPE_CHECKING:
    from vl_engine.engine_args import EngineArgs
    from vl_engine.llm import LLM
    from vl_engine.lora_request import LoRARequest
    from vl_engine.outputs import CompletionOutput, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "GuidedDecodingParams",
    "LoRARequest",
    "PoolingParams",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
]

# Imported on first use, since every process of an engine or a service imports this package, and few need these.
_LAZY = {
    "LLM": "llm",
    "LoRARequest": "lora_request",
    "EngineArgs": "engine_args",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
