"""Compiles the quantised products and the experts' kernels, for GPUs that need not be present."""

import re

import pytest
import torch

from tests.kernels.test_compilation import (  # noqa: F401
    GENERATIONS,
    SHARED_MEMORY,
    Model,
    absent_gpu,
    stack_bytes,
    tensor_core_instruction,
)
from vl_kernels import QuantizedMatrix, WeightFormat, select_kernels
from vl_kernels.experts import Expert

pytestmark = pytest.mark.slow
INT4, FP8 = WeightFormat("int4", 128), WeightFormat("fp8", 128)
INT8, SMALL_GROUPS = WeightFormat("int8", 128), WeightFormat("int4", 32)
empty = Model().empty


@pytest.fixture
def card(absent_gpu, monkeypatch):  # noqa: F811
    def install(arch):
        monkeypatch.setattr("vl_kernels.gpu.quantized_linear.programs_to_fill", lambda device: 528)
        monkeypatch.setattr("vl_kernels.gpu.packed_weights.generation", lambda device: arch // 10)
        monkeypatch.setattr("vl_kernels.gpu.packed_weights.has_fp8", lambda device: arch >= 89)
        return absent_gpu(arch), select_kernels(torch.device("cuda"))

    return install


def matrix(weight_format, outputs, inputs):
    if weight_format is None:
        return empty(outputs, inputs)
    codes, zeros = (empty(outputs, n, dtype=torch.uint8) for n in (inputs, weight_format.groups(inputs)))
    return QuantizedMatrix(weight_format, codes, zeros.float(), zeros)


def assert_efficient(compiled, arch, folder):
    for kernel in compiled.values():
        ptx, which = kernel.asm["ptx"], (kernel.name, list(kernel.src.constants.values()))
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], which
        assert stack_bytes(kernel, folder) == 0, which
        if kernel.name.endswith("_product"):
            assert ("mma.sync" if kernel.metadata.num_warps == 2 else tensor_core_instruction(arch)) in ptx, which
            assert "cp.async" in ptx and not re.search(r"cvt\.rn\.b?f16\w*\.[su]\d", ptx), which


@pytest.mark.parametrize(
    ("arch", "weight_format"),
    [*((arch, INT4) for arch in GENERATIONS), (80, FP8), (90, FP8), (89, INT8), (90, SMALL_GROUPS)],
    ids=str,
)
def test_the_quantised_7b_compiles_once_for_tensor_cores_without_spills(card, arch, weight_format, tmp_path):
    compiled, kernels = card(arch)

    def multiply(outputs, inputs, token_counts):
        layer = kernels.prepare_quantized[weight_format.kind](matrix(weight_format, outputs, inputs), None)
        for tokens in token_counts:
            layer(empty(tokens, inputs))

    multiply(80, 3584, (1, 40, 70, 515))  # as the self-test does
    warm = set(compiled)
    for shape in (4608, 3584), (37888, 3584), (3584, 18944):
        multiply(*shape, (1, 2, 16, 17, 128, 256, 2048))
    assert set(compiled) == warm
    assert_efficient(compiled, arch, tmp_path)


def test_a_batch_of_128_unpacks_each_weight_once(card, monkeypatch):
    import triton

    _, kernels = card(90)
    grids = []
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, grid, **options: grids.append(grid))
    kernels.prepare_quantized["int4"](matrix(INT4, 37888, 3584), None)(empty(128, 3584))
    assert grids[0][0] == 1, "a program unpacks its weights for one tile of tokens"


@pytest.mark.parametrize(
    ("arch", "weight_format"), [*((arch, None) for arch in GENERATIONS), (90, FP8), (89, INT4)], ids=str
)
def test_the_experts_of_the_30b_compile_once_for_tensor_cores_without_spills(card, arch, weight_format, tmp_path):
    compiled, kernels = card(arch)
    expert = Expert(matrix(weight_format, 1536, 2048), matrix(weight_format, 2048, 768))
    layer = kernels.prepare_experts([expert], 128)

    def run(*token_counts):
        for tokens in token_counts:
            slots = empty(2 * tokens, dtype=torch.int64)[tokens:] if tokens % 3 else None
            layer(empty(tokens, 2048), kernels.route(empty(tokens, 128), slots, 8, range(128)))

    run(1, 8, 400, 2048)
    warm = set(compiled)
    run(2, 3, 16, 17, 256, 8192)
    assert set(compiled) == warm
    assert_efficient(compiled, arch, tmp_path)


@pytest.mark.parametrize("by_block", [False, True], ids=["by row", "by block"])
def test_rounding_to_fp8_compiles_once_without_spills(card, by_block, tmp_path):
    from vl_kernels.gpu import fp8_rows
    from vl_kernels.quantized import Fp8Layout

    compiled, kernels = card(90)
    for tokens in 7, 16, 2048:
        x, layout = empty(tokens, 3584), Fp8Layout(3584, by_block)
        fp8_rows.quantize_rows(x, layout)
        kernels.rms_norm_fp8(x, x, empty(3584), 1e-6, layout)
        kernels.swiglu_fp8(empty(tokens, 37888), Fp8Layout(18944, by_block))
    assert len(compiled) == 3 and all("cvt.rn.satfinite.e4m3x2" in each.asm["ptx"] for each in compiled.values())
    assert_efficient(compiled, 90, tmp_path)
