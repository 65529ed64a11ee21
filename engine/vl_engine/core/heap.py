"""Tunes when glibc's allocator gives memory back to the system. With another C library these calls do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BYTES = 288 * 2**10  # just over the buffer that asyncio allocates for each read of a socket


def map_large_buffers() -> None:
    """Gives each large buffer a mapping of its own, which is returned when the buffer is freed.

    By default that threshold rises to 32 MiB, and freed pictures then stay in the heap between small live objects.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)


def reuse_large_buffers() -> None:
    """Keeps freed memory until `trim_heap`. On a CPU, each layer's activations would otherwise be faulted in anew."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)


def trim_heap() -> None:
    """Returns the heap's free pages."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
