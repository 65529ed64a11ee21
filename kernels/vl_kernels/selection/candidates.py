"""A candidate kernel, and where each backend's candidates can run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from vl_kernels.cpu.library import has_feature, why_unavailable
from vl_kernels.device import Platform, platform_of
from vl_kernels.shapes import CUDNN_MASK_DIMS, ModelShapes

# Stands in where kernels are chosen without a model. They then pick their own tiles at each launch.
ANY_SHAPES = ModelShapes(
    heads=1,
    kv_heads=1,
    head_dim=64,
    hidden_size=64,
    intermediate_size=64,
    vision_heads=1,
    vision_head_dim=64,
    vision_hidden_size=64,
    vision_intermediate_size=64,
    vocab_size=64,
    page_size=16,
)


@dataclass(frozen=True)
class KernelTarget:
    """What the kernels are chosen for."""

    device: torch.device
    dtype: torch.dtype
    shapes: ModelShapes

    @property
    def platform(self) -> Platform:
        return platform_of(self.device)


@dataclass(frozen=True)
class KernelCandidate:
    name: str  # its backend, and after a hyphen what tells it from that backend's other candidates
    path: str  # "module:attribute", imported only when the candidate is tried
    capturable: bool  # by a CUDA graph
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments
    unavailable: str | None = None  # why it cannot run on the target
    takes_fallback: bool = False  # as its first argument: the best kernel that takes none
    warm_up: str | None = None  # the path of a function of (device, dtype, shapes), called once it is chosen

    @property
    def backend(self) -> str:
        return self.name.partition("-")[0]

    def load(self, fallback: Any = None) -> Any:
        kernel = resolve_name(self.path)
        if self.takes_fallback:
            kernel = partial(kernel, fallback)
        return partial(kernel, **self.options) if self.options else kernel


# The candidates of one backend for one operation: none, if the backend is for another platform.
CandidateSource = Callable[[KernelTarget], Iterable[KernelCandidate]]


def reference(path: str, capturable: bool = True) -> KernelCandidate:
    return KernelCandidate("reference", f"vl_kernels.{path}", capturable)


def triton(path: str, tiles: str | None = None) -> CandidateSource:
    """`tiles` names a short list in gpu/tiles.py. Each tile of it is a candidate."""
    path = f"vl_kernels.{path}"

    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        if target.platform == "cpu":
            return []
        if find_spec("triton") is None:
            return [KernelCandidate("triton", path, True, unavailable="Triton is not installed")]
        if tiles is None or target.platform == "interpreter" or target.shapes is ANY_SHAPES:
            return [KernelCandidate("triton", path, True)]
        from vl_kernels.gpu.tiles import tiles_for

        shapes = target.shapes
        short_list = getattr(tiles_for(target.device, target.dtype, shapes.int8_kv_cache, shapes.head_dim), tiles)
        return [KernelCandidate(f"triton-{tile}", path, True, {"tile": tile}) for tile in short_list]

    return candidates


def triton_with_pdl(path: str) -> CandidateSource:
    """A kernel that takes `pdl`: see gpu/dependent_launch.py. From Hopper on, it is a candidate both ways."""

    def candidates(target: KernelTarget) -> Iterator[KernelCandidate]:
        for plain in triton(path)(target):
            yield plain
            if target.platform == "cuda" and torch.cuda.get_device_capability(target.device) >= (9, 0):
                yield replace(plain, name="triton-pdl", options={"pdl": True})

    return candidates


def numba(path: str, dtypes: Sequence[torch.dtype] | None = (torch.float32, torch.bfloat16)) -> CandidateSource:
    """`dtypes` are the activations' types that it takes, or None for all."""

    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        on_cpu = target.platform == target.device.type == "cpu"  # and not on the meta device
        if not on_cpu or (dtypes and target.dtype not in dtypes):
            return []
        return [KernelCandidate("numba", f"vl_kernels.{path}", False, unavailable=why_unavailable())]

    return candidates


def numba_product(path: str) -> CandidateSource:
    """In bfloat16 it leaves a processor with matrix units (AMX) to oneDNN, which uses them."""

    def candidates(target: KernelTarget) -> Iterator[KernelCandidate]:
        for each in numba(path)(target):
            if each.unavailable or target.dtype == torch.float32 or not has_feature("amx-bf16"):
                yield each

    return candidates


def torch_library(path: str) -> CandidateSource:
    """A kernel made of torch's operators, which runs on every platform."""
    return lambda target: [KernelCandidate("torch", f"vl_kernels.{path}", True)]


def torch_on_cpu(path: str) -> CandidateSource:
    return lambda target: torch_library(path)(target) if target.platform == "cpu" else []


def in_bfloat16_from(capability: tuple[int, int], name: str, path: str) -> CandidateSource:
    """One of torch's products with quantised weights, which GPUs have from some compute capability on."""

    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        if target.platform != "cuda":
            return []
        usable = target.dtype == torch.bfloat16 and torch.cuda.get_device_capability(target.device) >= capability
        reason = None if usable else "it needs bfloat16 and compute capability {}.{}".format(*capability)
        return [KernelCandidate(name, f"vl_kernels.{path}", True, unavailable=reason)]

    return candidates


def on_data_centre_gpus(name: str, path: str) -> CandidateSource:
    """One of torch's products that only Hopper and data-centre Blackwell have a kernel for, in bfloat16."""

    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        if target.platform != "cuda":
            return []
        usable = target.dtype == torch.bfloat16 and torch.cuda.get_device_capability(target.device)[0] in (9, 10)
        reason = None if usable else "it needs bfloat16 and compute capability 9 or 10"
        return [KernelCandidate(name, f"vl_kernels.{path}", True, unavailable=reason)]

    return candidates


def flash_linear_attention(path: str) -> CandidateSource:
    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        if target.platform != "cuda":
            return []
        reason = "its products round float32 to 10 bits" if target.dtype == torch.float32 else None
        reason = reason if find_spec("fla") else "fla-core is not installed"
        return [KernelCandidate("fla", f"vl_kernels.{path}", True, unavailable=reason, takes_fallback=True)]

    return candidates


def vendor(path: str, vision: bool = False, warm_up: str | None = None) -> CandidateSource:
    """An attention kernel in vendor/, for the decoder's heads or the ViT's."""
    module = f"vl_kernels.{path}".partition(":")[0]
    backend = module.rpartition(".")[2]

    def candidates(target: KernelTarget) -> list[KernelCandidate]:
        if target.platform != "cuda":
            return []
        shapes = target.shapes
        heads = shapes.heads, shapes.kv_heads, shapes.head_dim
        if vision:
            head_dim = shapes.vision_head_dim + CUDNN_MASK_DIMS * (backend == "cudnn")
            heads = shapes.vision_heads, shapes.vision_heads, head_dim
        try:
            reason = import_module(module).why_unavailable(target.device, target.dtype, *heads)
        except (ImportError, RuntimeError) as error:  # such as a cuDNN library of another version than torch's
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if shapes.int8_kv_cache and not vision:
            reason = "it does not read an 8-bit KV cache"
        return [
            KernelCandidate(
                backend,
                f"vl_kernels.{path}",
                capturable=True,
                unavailable=reason,
                takes_fallback=True,
                warm_up=warm_up and f"{module}:{warm_up}",
            )
        ]

    return candidates
