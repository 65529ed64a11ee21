"""The programs that are compared, and the command line of each of their interfaces."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.wide.checkpoints import ADAPTER_RANK, Checkpoints
from benchmarks.wide.content import SERVED_NAME
from benchmarks.wide.workloads import HYBRID, Setup

THIS_CHECKOUT = Path(__file__).resolve().parents[2]
_LLM_SERVER = Path(__file__).with_name("llm_server.py")
_TRANSFORMERS_SERVER = Path(__file__).with_name("transformers_server.py")

_LIMITS = {"dtype": "float32", "max_model_len": 8192, "max_num_seqs": 64, "kv_cache_memory_bytes": 2**30}
_QWEN_MEDIA = {
    "limit_mm_per_prompt": {"image": 1, "video": 1},
    "mm_processor_kwargs": {"max_pixels": 1932 * 1092},  # 1080p, in whole tokens
}


@dataclass(frozen=True)
class Launch:
    """How one system runs one setup. `serve` and `llm` still need a `--port`, and `batch` needs `-i` and `-o`."""

    serve: list[str]
    llm: list[str]
    batch: list[str]
    environment: Mapping[str, str]
    png_model: str | None  # the model, if the system reads no PDF and needs its pages drawn
    adapters: Mapping[str, str]
    only_llm: bool = False  # it has no server and no batch jobs, so `llm` answers for the HTTP interfaces too


@dataclass(frozen=True)
class VlServe:
    """Trained models run with default settings."""

    checkout: Path = THIS_CHECKOUT
    overrides: Mapping[str, Any] = field(default_factory=dict)
    serve_flags: Sequence[str] = ()

    def launch(self, setup: Setup, checkpoints: Checkpoints) -> Launch:
        settings = _LIMITS | _QWEN_MEDIA if setup.random_weights else {}
        if setup.random_weights or setup.random_prompts:
            settings["enable_speculation"] = False  # the answers loop, and drafts would predict that
        model, adapters = checkpoints.model(setup), checkpoints.adapters(setup)
        settings = settings | _adapter_settings(adapters) | dict(setup.settings) | dict(self.overrides)
        program, flags = [sys.executable, "-m", "vl_serve"], _flags(settings, adapters)
        sources = ":".join(str(self.checkout / folder) for folder in ("kernels", "engine", "deployments"))
        return Launch(
            serve=[*program, "serve", model, *flags, *self.serve_flags],
            llm=_llm_command(sys.executable, "vl_engine", model, settings, adapters),
            batch=[*program, "batch", model, *flags],
            environment={"PYTHONPATH": sources},
            png_model=None,
            adapters=adapters,
        )


@dataclass(frozen=True)
class Vllm:
    python: str  # that of vLLM's environment
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def launch(self, setup: Setup, checkpoints: Checkpoints) -> Launch:
        model, adapters = checkpoints.model(setup), checkpoints.adapters(setup)
        settings = _LIMITS | (_QWEN_MEDIA if setup.random_weights else {"limit_mm_per_prompt": {"image": 1}})
        settings |= {"skip_mm_profiling": True}  # it only sizes the KV cache, whose size is given
        settings |= {"max_num_batched_tokens": 2048}  # its server's default; `LLM` then shares the compiled model
        settings |= _adapter_settings(adapters) | {**setup.settings, **setup.vllm_settings, **self.overrides}
        program = [self.python, "-m", "vllm.entrypoints.cli.main"]
        flags = [*_flags(settings, adapters), "--enable-prompt-tokens-details", "--trust-request-mm-kwargs"]
        return Launch(
            serve=[*program, "serve", model, *flags, "--host", "127.0.0.1", "--disable-uvicorn-access-log"],
            llm=_llm_command(self.python, "vllm", model, settings, adapters),
            batch=[*program, "run-batch", "--model", model, *flags],
            environment={},
            png_model=model,
            adapters=adapters,
        )


class Transformers:
    """`generate` in float32, on the hybrid model alone."""

    def launch(self, setup: Setup, checkpoints: Checkpoints) -> Launch | None:
        if setup is not HYBRID:
            return None
        command = [sys.executable, "-P", str(_TRANSFORMERS_SERVER), checkpoints.model(setup)]
        return Launch(command, command, [], {"PYTHONPATH": str(THIS_CHECKOUT)}, None, {}, only_llm=True)


System = VlServe | Vllm | Transformers


def _adapter_settings(adapters: Mapping[str, str]) -> dict[str, Any]:
    return {"enable_lora": True, "max_loras": len(adapters), "max_lora_rank": ADAPTER_RANK} if adapters else {}


def _flags(settings: Mapping[str, Any], adapters: Mapping[str, str]) -> list[str]:
    flags = ["--served-model-name", SERVED_NAME]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags += [f"--{flag}" if value else f"--no-{flag}"]
        else:
            flags += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return flags + (["--lora-modules", *map("=".join, adapters.items())] if adapters else [])


def _llm_command(
    python: str, package: str, model: str, settings: Mapping[str, Any], adapters: Mapping[str, str]
) -> list[str]:
    # -P keeps this folder's modules from hiding others of the same name.
    return [python, "-P", str(_LLM_SERVER), package, model, json.dumps(settings), json.dumps(adapters)]
