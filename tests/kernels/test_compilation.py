"""Compiles what the launchers really launch, for GPUs that need not be present."""

import re
import subprocess
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.test_self_test import QWEN_7B
from vl_kernels import (
    Int8Pages,
    LoraRows,
    LoraStack,
    PagedBatch,
    QKNorm,
    Segments,
    kv_cache_shape,
    select_kernels,
)
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.table import OPERATIONS

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The most that one block may ask for.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
GENERATIONS = 89, 90, 100, 120  # sm_80 gets sm_89's instructions but for FP8, and has more shared memory
ATTENTION = {"_prefill", "_decode", "_windows", "_images"}
EVERY_KERNEL = ATTENTION | {"_plan_decodes", "_decode_merge", "_rope_and_cache", "_vision_rope", "_rms_norm", "_swiglu"}


@dataclass(frozen=True)
class Model:
    """The launches of one layer of the 7B and one block of its ViT, on tensors that hold no memory."""

    dtype: torch.dtype = torch.bfloat16

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")

    def rowwise(self, kernels, tokens, width, mlp):
        x = self.empty(tokens, width)
        kernels.rms_norm(x, self.empty(width), 1e-6)
        kernels.add_rms_norm(x, x, self.empty(width), 1e-6)
        kernels.swiglu(self.empty(tokens, 2 * mlp))

    def step(self, decodes, chunks, table_width, pages=70000):
        kernels = select_kernels(torch.device("cuda"))
        tokens, seqs = decodes + sum(chunks), decodes + len(chunks)
        cache, cos = self.empty(*kv_cache_shape(pages, 16, 4, 128)), self.empty(tokens, 64, dtype=torch.float32)
        # The index tensors start at odd places, as slices of one buffer do.
        slots, lengths, starts = (self.empty(n + tokens, dtype=torch.int64)[tokens:] for n in (tokens, seqs, seqs + 1))
        table = self.empty(seqs, table_width, dtype=torch.int32)
        q = kernels.rope_and_cache(self.empty(tokens, 36 * 128), cos, cos, slots, cache, cache)
        kernels.paged_attention(q, cache, cache, PagedBatch(table, lengths, starts, decodes, max(chunks, default=0)))
        self.rowwise(kernels, tokens, 3584, 18944)

    def encode(self, *lengths):
        kernels = select_kernels(torch.device("cuda"))
        qkv, cos = self.empty(sum(lengths), 3, 16, 80), self.empty(sum(lengths), 40, dtype=torch.float32)
        kernels.vision_rope(qkv, cos, cos)
        kernels.vision_attention(qkv, Segments(torch.tensor([0, *accumulate(lengths)], device="meta"), lengths))
        self.rowwise(kernels, sum(lengths), 1280, 3424)

    def warm_up(self):
        self.step(0, [5], 1)
        self.step(1, [], 1)
        self.encode(4)
        self.encode(100)


@pytest.fixture
def absent_gpu(monkeypatch):
    """Gives Triton a driver for a GPU of the given architecture, and turns each launch into a compilation alone."""
    from triton.backends.compiler import GPUTarget

    from vl_kernels.gpu import paged_attention, tiles

    def install(arch):
        compiled = {}
        driver = SimpleNamespace(
            get_current_device=lambda: f"absent sm_{arch}",
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        run = triton.JITFunction.run

        def compile_only(function, *args, grid, warmup, **options):
            kernel = run(function, *args, grid=grid, warmup=True, **options)
            compiled[kernel.hash] = kernel

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        monkeypatch.setattr(tiles, "generation", lambda device: arch // 10)
        monkeypatch.setattr(paged_attention, "programs_to_fill", lambda device: 528)
        return compiled

    return install


def stack_bytes(kernel, folder):
    """Registers that do not fit are spilled to the stack."""
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"], text=True
    )
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def tensor_core_instruction(arch):
    """For a tile of 64 rows or more."""
    return {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(arch, "mma.sync")


def assert_efficient(compiled, arch, tmp_path):
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
        assert stack_bytes(kernel, tmp_path) == 0, kernel.name
        if kernel.name in ATTENTION:
            instruction = "mma.sync" if kernel.name == "_decode" else tensor_core_instruction(arch)  # it has 16 rows
            assert instruction in kernel.asm["ptx"], kernel.name
        assert not re.search(r"ld\.global\S*\.b16", kernel.asm["ptx"]), f"{kernel.name} loads one element at a time"


@pytest.mark.parametrize("arch", GENERATIONS)
def test_the_7b_compiles_for_tensor_cores_within_shared_memory_and_without_spills(absent_gpu, arch, tmp_path):
    compiled = absent_gpu(arch)
    Model().warm_up()
    assert {kernel.name for kernel in compiled.values()} == EVERY_KERNEL
    assert_efficient(compiled, arch, tmp_path)


@pytest.mark.parametrize("arch, head_dim", [*((arch, 80) for arch in GENERATIONS), (90, 72)])
def test_windows_rotate_as_they_read_without_spills(absent_gpu, arch, head_dim, tmp_path):
    from vl_kernels.gpu.vision_attention import window_attention

    compiled, empty = absent_gpu(arch), Model().empty
    cos = empty(64, head_dim // 2, dtype=torch.float32)
    window_attention(empty(64, 3, 16, head_dim), Segments(empty(2, dtype=torch.int64), (64,)), cos, cos)
    assert len(compiled) == 1
    assert_efficient(compiled, arch, tmp_path)


@pytest.mark.parametrize("arch", [90, 120])
def test_a_dependent_launch_touches_no_memory_before_it_waits(absent_gpu, arch, monkeypatch):
    compiled = absent_gpu(arch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(arch, 10))
    target = KernelTarget(torch.device("cuda"), torch.bfloat16, QWEN_7B)
    for name in "rms_norm", "add_rms_norm", "swiglu", "rope_and_cache":
        (candidate,) = (each for each in OPERATIONS[name].candidates_for(target) if each.name == "triton-pdl")
        case = next(iter(OPERATIONS[name].cases(target)))
        case.call(candidate.load(), *case.inputs_on(torch.device("meta")))
    assert len(compiled) == 4
    for kernel in compiled.values():
        before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert kernel.metadata.launch_pdl and waits and not re.search(r"(ld|st)\.global", before), kernel.name


def test_layer_norm_compiles_without_spills(absent_gpu, tmp_path):
    compiled, empty = absent_gpu(90), Model().empty
    select_kernels(torch.device("cuda")).add_layer_norm(empty(9, 1152), empty(9, 1152), empty(1152), empty(1152), 1e-6)
    assert len(compiled) == 1
    assert_efficient(compiled, 90, tmp_path)


def test_float32_fits_the_smallest_shared_memory_and_is_not_rounded_to_tf32(absent_gpu):
    compiled = absent_gpu(89)
    Model(torch.float32).warm_up()
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_MEMORY[89], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name


def test_nothing_compiles_after_warm_up(absent_gpu):
    compiled = absent_gpu(90)
    model = Model()
    model.warm_up()
    warm = set(compiled)
    # Triton specialises an integer that is 1 or a multiple of 16, unless it is told not to.
    for count in (1, 2, 15, 16, 17, 64, 256):
        for table_width in (1, 3, 16, 2048):
            model.step(count, [], table_width, pages=count)
            model.step(0, [count], table_width, pages=count)
            model.step(count, [16] * count, table_width)
        model.encode(*[64] * count)
        model.encode(*[10764] * count)
        model.encode(count)
    assert set(compiled) == warm


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_8_bit_cache_compiles_without_spills(absent_gpu, arch, tmp_path):
    compiled, empty, kernels = absent_gpu(arch), Model().empty, select_kernels(torch.device("cuda"))
    tables = empty(3, 4, dtype=torch.int32), empty(3, dtype=torch.int64), empty(4, dtype=torch.int64)
    cache = Int8Pages.of(empty(*kv_cache_shape(9, 16, 4, 128)))
    cos, ranges = empty(6, 64, dtype=torch.float32), empty(2, 4, 128, dtype=torch.float32)
    q = kernels.rope_and_quantize(empty(6, 36 * 128), cos, cos, empty(6, dtype=torch.int64), cache, cache, ranges)
    kernels.paged_attention(q, cache, cache, PagedBatch(*tables, 1, 5))
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
        assert stack_bytes(kernel, tmp_path) == 0, kernel.name


@pytest.mark.parametrize("arch", GENERATIONS)
def test_lora_compiles_once_for_the_7b_without_spills(absent_gpu, arch, tmp_path):
    compiled, empty, kernels = absent_gpu(arch), Model().empty, select_kernels(torch.device("cuda"))

    def add(inputs, widths, rank, token_counts):
        a, b = empty(3, len(widths) * rank, inputs), empty(3, rank, sum(widths))
        stack = LoraStack(a, b, empty(4, dtype=torch.int32)[1:], empty(len(widths) + 1, dtype=torch.int64), max(widths))
        for tokens in token_counts:
            rows = LoraRows(empty(tokens, dtype=torch.int64), empty(tokens, dtype=torch.int64))
            kernels.add_lora(empty(tokens, sum(widths)), empty(tokens, inputs), stack, rows)

    add(3584, (144, 16, 32), 32, (21, 259))  # as the self-test does
    warm = set(compiled)
    for inputs, widths in (3584, (3584, 512, 512)), (3584, (18944, 18944)), (18944, (3584,)), (3584, (152064,)):
        add(inputs, widths, 16, (1, 16, 256, 8192))
    assert set(compiled) == warm and len(warm) == (3 if arch == 100 else 4)
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SHARED_MEMORY[arch] and "mma" in kernel.asm["ptx"], kernel.name
        assert stack_bytes(kernel, tmp_path) == 0, kernel.name


@pytest.mark.parametrize("arch", [89, 90])
def test_qwen3_vl_8b_compiles_for_tensor_cores_within_shared_memory_and_without_spills(absent_gpu, arch, tmp_path):
    """The kernels whose shapes are new: the QK norm for both caches, groups of four heads, and ViT heads of 72."""
    compiled, model, kernels = absent_gpu(arch), Model(), select_kernels(torch.device("cuda"))
    empty, norm = model.empty, QKNorm(model.empty(2, 128), 1e-6)
    tables = empty(2, 4, dtype=torch.int32), empty(2, dtype=torch.int64), empty(3, dtype=torch.int64)
    cache, cos = empty(*kv_cache_shape(9, 16, 8, 128)), empty(6, 64, dtype=torch.float32)
    step = empty(6, 48 * 128), cos, cos, empty(6, dtype=torch.int64)
    kernels.rope_and_quantize(*step, *[Int8Pages.of(cache)] * 2, empty(2, 8, 128, dtype=torch.float32), norm)
    kernels.paged_attention(kernels.rope_and_cache(*step, cache, cache, norm), cache, cache, PagedBatch(*tables, 1, 5))
    model.rowwise(kernels, 6, 4096, 12288)
    for patches in 4, 100:
        qkv, cos = empty(patches, 3, 16, 72), empty(patches, 36, dtype=torch.float32)
        kernels.vision_rope(qkv, cos, cos)
        kernels.vision_attention(qkv, Segments(tables[1], (patches,)))
    assert {kernel.name for kernel in compiled.values()} == EVERY_KERNEL | {"_rope_and_quantize"}
    assert_efficient(compiled, arch, tmp_path)
    assert all("rsqrt" in kernel.asm["ptx"] for kernel in compiled.values() if kernel.name.startswith("_rope"))
