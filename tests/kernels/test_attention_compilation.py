"""Compiles every tile of the attention kernels, and looks for what Triton and ptxas are known to get wrong."""

import subprocess

import pytest
import torch

from tests.kernels.test_compilation import absent_gpu, stack_bytes  # noqa: F401
from tests.kernels.test_dots import risky_dots
from vl_kernels import Int8Pages, PagedBatch, Segments, kv_cache_shape
from vl_kernels.sharing import FIELDS

triton = pytest.importorskip("triton")

SHARED_KIB = {89: 99, 90: 227, 100: 227}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_every_paged_tile(heads, head_dim, int8):
    from vl_kernels.gpu import paged_attention, tiles

    short_lists = tiles.tiles_for(torch.device("meta"), torch.bfloat16, int8, head_dim)
    cache, indices = empty(*kv_cache_shape(9, 16, 4, head_dim)), empty(11, dtype=torch.int64)
    cache, sharing = Int8Pages.of(cache) if int8 else cache, empty(9, FIELDS, dtype=torch.int64)
    for kernel in "prefill", "decode":
        for tile in getattr(short_lists, kernel):
            batch = PagedBatch(empty(10, 4, dtype=torch.int32), indices[:10], indices, 9, 5, sharing=sharing)
            step = empty(14, heads * head_dim), empty(14, heads + 8, head_dim)[:, :heads], cache, cache, batch
            getattr(paged_attention, f"{kernel}_attention")(*step, tile)


def launch_every_vision_tile(head_dim):
    from vl_kernels.gpu import tiles, vision_attention

    qkv, starts = empty(100, 3, 16, head_dim), empty(2, dtype=torch.int64)
    vision_attention.window_attention(qkv, Segments(starts, (64,)))
    for tile in tiles.tiles_for(torch.device("meta"), torch.bfloat16).image:
        vision_attention.full_attention(qkv, Segments(starts, (100,)), tile)


def faults(kernel, arch, folder):
    if kernel.metadata.shared > SHARED_KIB[arch] * 1024:
        yield "too much shared memory"
    if stack_bytes(kernel, folder):
        yield "spills"
    if arch == 100:
        yield from risky_dots(kernel.asm["ttir"], kernel.metadata.num_warps)
    if "wgmma" in kernel.asm["ptx"]:
        (folder / "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "--gpu-name=sm_90a", "kernel.ptx"]
        if "serialized" in subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr:
            yield "serialised wgmma"


def assert_sound(compiled, arch, folder):
    found = [
        f"{kernel.name} {list(kernel.src.constants.values())[-4:]}: {fault}"
        for kernel in compiled.values()
        for fault in faults(kernel, arch, folder)
    ]
    assert compiled and not found


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch, heads, head_dim, int8",
    [
        (89, 28, 128, False),
        (89, 28, 128, True),
        (90, 28, 128, False),
        (100, 28, 128, False),
        (100, 28, 128, True),
        (89, 16, 256, False),
        (90, 16, 256, False),
        (100, 16, 256, True),
    ],
)
def test_paged_attention_fits_the_card_and_avoids_the_compilers_faults(
    absent_gpu,  # noqa: F811
    arch,
    heads,
    head_dim,
    int8,
    tmp_path,
):
    compiled = absent_gpu(arch)
    launch_every_paged_tile(heads, head_dim, int8)
    assert_sound(compiled, arch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arch, head_dim", [(100, 80), (100, 64)])
def test_vision_attention_fits_the_card_and_avoids_the_compilers_faults(absent_gpu, arch, head_dim, tmp_path):  # noqa: F811
    compiled = absent_gpu(arch)
    launch_every_vision_tile(head_dim)
    assert_sound(compiled, arch, tmp_path)
