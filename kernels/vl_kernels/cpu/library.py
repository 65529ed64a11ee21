"""Loads the kernels' machine code, from the disk if Numba has compiled it before, and runs it on torch's threads.

A kernel computes one task, as a Triton kernel computes one program. A launch hands the tasks to whichever thread is
free, so a thread that the system has put aside does not hold up the others.

Numba's own cache would not do: it misses a change in any file but the function's own, and needs Numba imported and
initialised, which takes most of a second at every start.
"""

import ctypes
import hashlib
import os
import struct
import tempfile
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vl_kernels.cpu import host
from vl_kernels.folders import cache_folder

ENTRY = "run_tasks"  # takes int64 [the next task, the number of tasks, the kernel's arguments...]
_DIGEST_BYTES = 32
_LOADING = threading.Lock()
_libraries: list[Any] = []  # their code is unmapped when they are freed

# (tasks, *arguments). A tensor goes as its `address`, and a float as its `float_bits`.
Launch = Callable[..., None]


@cache
def why_unavailable() -> str | None:
    if find_spec("numba") is None:
        return "Numba is not installed"
    if host.NAME not in host.INSTRUCTION_SETS:
        return "this processor has neither AVX2 nor NEON"
    return None if hasattr(_torch_library(), "GOMP_parallel") else "this build of torch has no OpenMP"


def has_feature(name: str) -> bool:
    """Whether this processor has an extension of AVX-512, by LLVM's name for it."""
    return host.NAME == "AVX512" and f"+{name}" in _processor()[2].split(",")


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """The caller must hold the tensor until the launch returns."""
    if tensor.dtype is not dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        found = f"{tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
        raise TypeError(f"This kernel takes a contiguous {dtype} tensor on the CPU, not {found}")
    return tensor.data_ptr()


@cache
def float_bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]


@cache
def kernel(path: str, *options: str, dtype: torch.dtype = torch.float32) -> Launch:
    """`path` is "module:function" within jit/. With `options`, that function makes the kernel from them.

    `dtype` is the activations': float32 or bfloat16.
    """
    from llvmlite import binding as llvm

    with _LOADING:
        code = _machine_code(path, options, str(dtype).removeprefix("torch."))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        _libraries.append(builder.export_symbol(ENTRY).link(_linker(), f"kernel {len(_libraries)}"))
        entry = _libraries[-1][ENTRY]
    run_alone, run_on_threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry), _torch_library().GOMP_parallel
    run_on_threads.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    run_on_threads.restype = None

    def launch(*tasks_and_arguments: int) -> None:
        frame = array("q", (0, *tasks_and_arguments))
        if tasks_and_arguments[0] > 1:
            run_on_threads(entry, frame.buffer_info()[0], torch.get_num_threads(), 0)
        else:
            run_alone(frame.buffer_info()[0])

    return launch


def _machine_code(path: str, options: tuple[str, ...], dtype: str) -> bytes:
    """A file that is damaged or cannot be written costs a compilation and no more."""
    name = "-".join((path.replace(":", "."), *options, dtype, _fingerprint(path.partition(":")[0])))
    file = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder("cpu-kernels"), name)
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    from vl_kernels.cpu.jit.compiler import compile_kernel

    code = compile_kernel(path, options, dtype, ENTRY, *_processor())
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        os.chmod(draft.name, 0o644)  # an image may be built by another user than runs it
        os.replace(draft.name, file)
    return code


@cache
def _fingerprint(module: str) -> str:
    """Of all that the machine code depends on. A kernel's module imports no other kernel's."""
    folder = Path(__file__).parent
    files = "host", *(f"jit/{name}" for name in ("compiler", "vectors", "tiles", "functions", module))
    sources = [(folder / f"{name}.py").read_bytes() for name in files]
    facts = sources, _processor(), host.NAME, metadata.version("numba"), metadata.version("llvmlite")
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@cache
def _processor() -> tuple[str, str, str]:
    """LLVM's triple, processor name and features."""
    from llvmlite import binding as llvm

    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _linker() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps code and constants separately, and aborts if they land over 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _torch_library() -> ctypes.CDLL:
    """A symbol is looked up in the libraries that it links too, so OpenMP's are those of torch's own pool."""
    return ctypes.CDLL(torch._C.__file__)
