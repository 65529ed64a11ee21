"""What the Numba kernels promise beyond the contracts that the other files test on every set of kernels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vl_kernels import Int8Pages, Kernels, PagedBatch, Segments, WeightFormat, select_kernels
from vl_kernels.cpu import library, linear, packing
from vl_kernels.cpu.host import BLOCK_ROWS
from vl_kernels.selection import candidates
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.quantized_cases import random_matrix
from vl_kernels.sharing import Group, sharing_table

CPU = torch.device("cpu")
KERNELS, REFERENCE = select_kernels(CPU, torch.float32), Kernels({})
IN_BFLOAT16 = select_kernels(CPU, torch.bfloat16)
FORMATS = [
    WeightFormat("int4", 128),
    WeightFormat("int4"),
    WeightFormat("int4", 96),
    WeightFormat("int8", 32),
    WeightFormat("fp8", 128),
]
pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the Numba kernels")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_they_serve_float32_and_bfloat16():
    assert KERNELS.chosen["swiglu"].candidate.name == IN_BFLOAT16.chosen["swiglu"].candidate.name == "numba"
    assert select_kernels(CPU, torch.float16).swiglu is REFERENCE.swiglu


def test_products_in_bfloat16_are_left_to_torch_on_a_processor_with_matrix_units(monkeypatch):
    monkeypatch.setattr(candidates, "has_feature", lambda name: name == "amx-bf16")
    chosen = [select_kernels(CPU, each).chosen["prepare_linear"] for each in (torch.float32, torch.bfloat16)]
    assert [each.candidate.name for each in chosen] == ["numba", "torch"]


def test_a_result_in_bfloat16_is_rounded_as_torch_rounds():
    """The addends are every bfloat16 of a normal size, the infinities and NaN, so there are ties and overflows."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    every = every[~(every.abs() < 2**-100)][None]
    for added in every * 2**-8, every.roll(1), every.flip(1):
        _, total = IN_BFLOAT16.add_rms_norm(added, every.clone(), torch.ones(every.shape[1]), 1e-6)
        torch.testing.assert_close(total, every + added, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("paired", [False, True], ids=["widened", "pairs"])
@pytest.mark.parametrize("outputs, inputs", [(1, 1), (17, 513), (300, 3080)])
def test_a_product_in_bfloat16_is_rounded_once_and_a_row_does_not_depend_on_its_batch(
    monkeypatch, paired, outputs, inputs
):
    if paired and not library.has_feature("avx512bf16"):
        pytest.skip("needs AVX-512 BF16")
    monkeypatch.setattr(linear, "has_feature", lambda name: paired)
    weight, bias, x = (
        torch.randint(-9, 10, size).bfloat16() for size in [(outputs, inputs), (outputs,), (200, inputs)]
    )
    layer, expected = linear.prepare_linear(weight, bias), F.linear(x.float(), weight.float(), bias.float()).bfloat16()
    for count in (*range(16), BLOCK_ROWS, BLOCK_ROWS + 1, 200):
        assert torch.equal(layer(x[:count]), expected[:count])
    at_an_odd_place = F.pad(x.flatten(), (1, 0))[1:].view_as(x)
    assert torch.equal(layer(at_an_odd_place), expected)


def test_a_tensor_of_another_type_is_refused_and_not_read():
    with pytest.raises(TypeError, match=r"contiguous torch\.float32 tensor on the CPU, not torch\.bfloat16"):
        KERNELS.add_rms_norm(torch.ones(2, 8), torch.ones(2, 8, dtype=torch.bfloat16), torch.ones(8), 1e-6)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("outputs, inputs", [(1, 1), (17, 513), (300, 1537)])
def test_a_product_is_right_across_blocks_and_a_row_does_not_depend_on_its_batch(stored, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).to(stored).float(), torch.randn(outputs), torch.randn(200, inputs)
    layer = KERNELS.prepare_linear(weight, bias)
    whole = layer(x)
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(whole.double(), expected, rtol=0, atol=1e-5 * inputs**0.5)
    for count in (*range(16), BLOCK_ROWS, BLOCK_ROWS + 1):
        assert torch.equal(layer(x[:count]), whole[:count])


def test_a_product_is_right_when_even_a_few_rows_take_several_blocks_of_inputs():
    weight, x = torch.randint(-4, 5, (40, 29_569)).float(), torch.randint(-4, 5, (7, 29_569)).float()
    assert torch.equal(KERNELS.prepare_linear(weight, None)(x), x @ weight.T)


@pytest.mark.parametrize("step, stored_as", [(2**-7, "bfloat16"), (2**-10, "float16"), (2**-20, "float32")])
def test_weights_are_kept_in_the_narrowest_type_that_holds_every_one(step, stored_as):
    weight = torch.ones(32, 8)
    weight[31, 7] += step
    assert packing.pack_dense(weight).stored_as == stored_as
    assert torch.equal(KERNELS.prepare_linear(weight, None)(torch.eye(8)), weight.T)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_a_product_with_packed_weights_is_right_and_a_row_does_not_depend_on_its_batch(weight_format):
    matrix = random_matrix(weight_format, 100, 1567, RandomInputs(torch.float32))
    bias, x = torch.randn(100), torch.randn(150, 1567)
    layer = KERNELS.prepare_quantized[weight_format.kind](matrix, bias)
    whole, exact = layer(x), x.double() @ matrix.dequantized().double().T + bias
    torch.testing.assert_close(whole.double(), exact, rtol=0, atol=2e-6 * exact.abs().max().item())
    for count in range(9):
        assert torch.equal(layer(x[:count]), whole[:count])


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_packed_weights_take_the_planned_bytes_and_one_more_for_each_group(weight_format):
    packed = packing.pack_quantized(random_matrix(weight_format, 128, 1024, RandomInputs(torch.float32)))
    planned = weight_format.packed_bytes(128, 1024)
    assert packed.weights.nbytes + packed.groups.nbytes == planned + 128 * weight_format.groups(1024)


def test_a_large_results_memory_is_used_again_only_when_no_view_of_it_is_left():
    layer, x = KERNELS.prepare_linear(torch.ones(1024, 1), None), torch.ones(1024, 1)
    view = layer(x)[5:]
    place = view.untyped_storage().data_ptr()
    others = [layer(2 * x) for _ in range(5)]
    assert (view == 1).all()
    del view
    assert layer(x).data_ptr() == place and all((each == 2).all() for each in others)


def test_the_activations_are_as_exact_as_float32_over_their_range_and_keep_a_nan():
    gate = torch.linspace(-80, 80, 100_001)[None]
    result = KERNELS.swiglu(torch.cat([gate, torch.ones_like(gate)], dim=1))
    torch.testing.assert_close(result.double(), F.silu(gate.double()), rtol=4e-7, atol=0)
    expected = F.gelu(gate.double(), approximate="tanh")
    torch.testing.assert_close(KERNELS.gelu_tanh(gate).double(), expected, rtol=4e-7, atol=1e-7)
    assert KERNELS.swiglu(torch.tensor([[torch.nan, 1.0]])).isnan().all()
    assert KERNELS.gelu_tanh(torch.tensor([[torch.nan]])).isnan().all()


@pytest.mark.parametrize("length", [1, 47, 64, 131, 300])
def test_image_attention_takes_any_length_and_keeps_a_nan(length):
    qkv = torch.randn(length, 3, 2, 24)
    qkv[:, 0] *= 5
    segments = Segments(torch.tensor([0, length]), (length,))
    expected = REFERENCE.vision_attention(qkv.double(), segments).float()
    torch.testing.assert_close(KERNELS.vision_attention(qkv, segments), expected)
    qkv[-1, 1, 0, 3] = torch.nan
    assert KERNELS.vision_attention(qkv, segments).isnan().all(0).tolist() == [True] * 24 + [False] * 24


def decodes(table, lengths, runs=None, groups=()):
    sharing = runs and torch.from_numpy(sharing_table(np.array(runs), groups))
    return PagedBatch(table, torch.tensor(lengths), torch.arange(len(lengths) + 1), len(lengths), 0, sharing=sharing)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("head_dim, int8", [(64, False), (24, False), (128, True)])
def test_a_token_attends_alike_in_a_chunk_in_a_draft_and_alone(set_threads, threads, head_dim, int8):
    """The 12 tokens cross the end of a span. Several threads split the context, and one does not."""
    length, tokens = 518, 12
    caches, q = torch.randn(2, 2, 40, 16, head_dim), 2 * torch.randn(length, 6, head_dim)
    caches, table = [Int8Pages.of(each) if int8 else each for each in caches], torch.randperm(40).int()[None]
    set_threads(1)
    whole = PagedBatch(table, torch.tensor([length]), torch.tensor([0, length]), 0, length)
    expected = KERNELS.paged_attention(q, *caches, whole)
    torch.testing.assert_close(expected, REFERENCE.paged_attention(q, *caches, whole))

    set_threads(threads)
    lengths = list(range(length - tokens + 1, length + 1))
    chunk = PagedBatch(table, torch.tensor([length]), torch.tensor([0, tokens]), 0, tokens)
    for batch in chunk, decodes(table.repeat(tokens, 1), lengths, [tokens]):
        assert torch.equal(KERNELS.paged_attention(q[-tokens:], *caches, batch), expected[-tokens:])
    for own in lengths:
        alone = KERNELS.paged_attention(q[own - 1 : own], *caches, decodes(table, [own]))
        assert torch.equal(alone, expected[own - 1 : own])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("heads", [6, 128], ids=["one job", "cut into jobs"])
def test_a_decode_gives_the_same_bits_with_a_shared_prefix_as_alone(set_threads, threads, heads):
    lengths, runs, groups = [531, 7, *range(766, 771), 529, 800], [1, 1, 5, 1, 1], [Group(528, [4, 0, 2, 3])]
    caches, q = torch.randn(2, 2, 250, 16, 64), 2 * torch.randn(len(lengths), heads, 64)
    table = torch.randperm(250).int().view(5, 50)
    table[2:, :33] = table[0, :33]
    table = table.repeat_interleave(torch.tensor(runs), 0)
    set_threads(threads)
    together = KERNELS.paged_attention(q, *caches, decodes(table, lengths, runs, groups))
    assert torch.equal(together, KERNELS.paged_attention(q, *caches, decodes(table, lengths)))
