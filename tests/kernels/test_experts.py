"""The kernels of a mixture of experts, against a sum in float64 over each token's experts."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.test_self_test import TINY
from vl_kernels import QuantizedMatrix, WeightFormat, self_test
from vl_kernels.cpu.library import why_unavailable
from vl_kernels.experts import Expert, Routing
from vl_kernels.reference import experts as reference
from vl_kernels.selection import table
from vl_kernels.selection.comparison import RandomInputs, compare_rounded
from vl_kernels.selection.expert_cases import random_expert
from vl_kernels.shapes import ExpertShapes

WIDTH, INNER, COUNT, CHOSEN = 160, 40, 9, 2
FORMATS = [
    None,
    WeightFormat("int4", 128),
    WeightFormat("int4", 32),
    WeightFormat("int8", 64),
    WeightFormat("fp8", 128),
]


def kernels(target):
    return reference if target.name == "reference" else target.kernels


def on(device, matrix):
    if isinstance(matrix, torch.Tensor):
        return matrix.to(device)
    return QuantizedMatrix(matrix.format, *(each.to(device) for each in (matrix.codes, matrix.scales, matrix.zeros)))


def layer_of(prepare, experts, device):
    return prepare((Expert(on(device, each.gate_up), on(device, each.down)) for each in experts), len(experts))


def exact(experts, x, routing):
    def wide(matrix):
        return (matrix if isinstance(matrix, torch.Tensor) else matrix.dequantized()).to(x.device).double()

    total = 0
    for index, expert in enumerate(experts):
        gate, up = F.linear(x.double(), wide(expert.gate_up)).chunk(2, dim=1)
        share = torch.where(routing.experts == index, routing.weights, 0).sum(1, keepdim=True)
        total += F.linear(F.silu(gate) * up, wide(expert.down)) * share
    return total


def assert_close(target, actual, expected):
    """By the self-test's limits: two products in a row round more often than `target.assert_close` allows for."""
    compare_rounded({"the result": actual}, {"the result": expected.float()}, target.dtype)


def some_routing(target, tokens, count):
    """The last expert gets no token, and the pairs of one more expert are another rank's."""
    logits = target.random(tokens, count + 1)
    logits[:, -1], logits[0, 1] = -9, 9
    return reference.route(logits, None, CHOSEN, range(1, count + 1))


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_each_token_gets_the_weighted_sum_of_its_experts(target, weight_format):
    random = RandomInputs(target.dtype)
    experts = [random_expert(weight_format, WIDTH, INNER, random) for _ in range(COUNT)]
    for count, tokens in (COUNT, 1), (COUNT, 5), (3, 40), (3, 230):  # unsorted, and each size of tile
        x, routing = target.random(tokens, WIDTH), some_routing(target, tokens, count)
        layer = layer_of(kernels(target).prepare_experts, experts[:count], target.device)
        assert_close(target, layer(x, routing), exact(experts[:count], x, routing))


@pytest.mark.parametrize("tokens", [1, 7])
def test_no_expert_is_read_that_no_token_chose(target, tokens):
    experts = [random_expert(None, WIDTH, INNER, RandomInputs(target.dtype)) for _ in range(COUNT)]
    x, routing = target.random(tokens, WIDTH), some_routing(target, tokens, COUNT)
    expected = exact(experts, x, routing)
    for index in set(range(COUNT)) - set(routing.experts.flatten().tolist()):
        experts[index] = Expert(experts[index].gate_up * torch.nan, experts[index].down * torch.nan)
    layer = layer_of(kernels(target).prepare_experts, experts, target.device)
    assert_close(target, layer(x, routing), expected)
    padding = Routing(torch.full_like(routing.experts, -1), routing.weights * torch.nan)
    assert not layer(x * torch.nan, padding).any()


def test_experts_that_only_partly_fit_16_bits_keep_their_values(target):
    experts = [random_expert(None, WIDTH, INNER, RandomInputs(target.dtype)) for _ in range(4)]
    for index, dtype in enumerate((torch.bfloat16, torch.float16)):
        experts[index] = dataclasses.replace(experts[index], down=experts[index].down.to(dtype).to(target.dtype))
    x, routing = target.random(9, WIDTH), some_routing(target, 9, 4)
    layer = layer_of(kernels(target).prepare_experts, experts, target.device)
    assert_close(target, layer(x, routing), exact(experts, x, routing))


@pytest.mark.parametrize(("count", "chosen"), [(12, 3), (128, 8), (512, 10)])
def test_routing_equals_a_softmax_over_all_experts_that_is_cut_and_rescaled(target, count, chosen):
    logits = (torch.rand(6, count + 3).argsort(1) / 256).to(target.device, target.dtype)[:, :count]
    order = logits.float().argsort(dim=1, descending=True, stable=True)[:, :chosen]
    shares = logits.double().softmax(1).gather(1, order)
    routing = kernels(target).route(logits, None, chosen, range(count))
    assert torch.equal(routing.experts.long(), order)
    torch.testing.assert_close(routing.weights, (shares / shares.sum(1, keepdim=True)).float())

    slots, held = torch.tensor([3, 0, -1, 9, 2, -1], device=target.device), range(count // 4, count // 2)
    kept = (order >= held.start) & (order < held.stop) & (slots[:, None] >= 0)
    own = kernels(target).route(logits, slots, chosen, held).experts
    assert torch.equal(own.long(), torch.where(kept, order - held.start, -1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_name_no_expert_out_of_range(target):
    logits = target.random(3, 12)
    logits[0], logits[1, ::2], logits[2] = torch.nan, torch.nan, -torch.inf
    experts = kernels(target).route(logits, None, 3, range(12)).experts
    assert ((experts >= -1) & (experts < 12)).all()


def test_the_real_kernels_pass_the_self_test(target, monkeypatch, tmp_path):
    if target.name == "reference" and (reason := why_unavailable()):
        pytest.skip(reason)
    monkeypatch.setattr("vl_kernels.selection.timing.cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(table, "OPERATIONS", {name: table.OPERATIONS[name] for name in ("route", "prepare_experts")})
    shapes = dataclasses.replace(TINY, experts=ExpertShapes(12, 3, INNER, (WeightFormat("int4", 32),)))
    kernels, report = self_test(target.device, target.dtype, shapes)
    assert report.failures == () and "reference" not in report.chosen.values(), report.lines()
    assert ("decode" in kernels.capturable) == (target.name in ("interpreter", "gpu"))


def test_grouped_mm_takes_many_tokens(target, monkeypatch):
    if target.name != "interpreter" and (target.name, target.dtype) != ("gpu", torch.bfloat16):
        pytest.skip("it shares Triton's sort and sum")
    from vl_kernels.gpu.grouped_experts import GroupedExperts

    calls, grouped_mm = [], F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *args, **options: calls.append(1) or grouped_mm(*args, **options))
    experts = [random_expert(None, WIDTH, INNER, RandomInputs(target.dtype)) for _ in range(3)]
    x, routing = target.random(200, WIDTH), some_routing(target, 200, 3)
    assert_close(target, layer_of(GroupedExperts, experts, target.device)(x, routing), exact(experts, x, routing))
    assert len(calls) == 2
