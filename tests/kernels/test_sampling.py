"""The sampling kernels, against transformers' warpers, the reference, and tokens that the first release drew."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from tests.kernels.conftest import targets
from vl_kernels import select_kernels
from vl_kernels.sampling import (
    REFERENCE_SAMPLING_KERNELS,
    SamplingMismatch,
    check_sampling_kernels,
)
from vl_kernels.sampling_interface import SLOT_OPTIONS, SamplingBatch

VOCAB = 5000  # two blocks of the kernels, and no multiple of a group or of a mask's word
CPU = torch.device("cpu")
PLACES = {each.name: each.device for each in targets() if each.name != "numba"}


@pytest.fixture(params=PLACES, ids="{}-sampling".format)
def device(request):
    return PLACES[request.param]


def logits_of(rows, scale=3.0, vocab=VOCAB):
    return torch.from_numpy(np.random.RandomState(0).standard_normal((rows, vocab)) * scale).float()


def batch_of(device, options, positions=None, vocab=VOCAB, **tensors):
    """A batch whose row i is in slot i."""
    count = len(options)
    table = np.zeros(count, SLOT_OPTIONS)
    for slot, changes in enumerate(options):
        for name, value in ({"temperature": 1, "top_k": vocab, "top_p": 1, "repetition_penalty": 1} | changes).items():
            table[name][slot] = value
    rows = np.int32([np.arange(count), positions or [5] * count, [-1] * count]).T.copy()
    tensors = {
        "options": torch.from_numpy(table.view(np.int32).reshape(count, -1)),
        "rows": torch.from_numpy(rows),
        "history": torch.zeros(count, 8, dtype=torch.int32),
        "bias_ids": torch.zeros(0, dtype=torch.int32),
        "bias_amounts": torch.zeros(0, 2),
        "grammar_masks": torch.zeros(0, 1, dtype=torch.int32),
    } | tensors
    return SamplingBatch(**{k: v.to(device) for k, v in tensors.items()}, host_options=table, host_rows=rows)


def kept(device, logits, options):
    kernels, batch = select_kernels(device).sampling, batch_of(device, options, vocab=logits.shape[1])
    scores = kernels.process_logits(logits.to(device), batch)
    return ((scores.values >= kernels.find_cutoffs(scores, batch)[:, None]) & scores.values.isfinite()).cpu()


def sample(device, logits, options, positions=None):
    kernels, batch = select_kernels(device).sampling, batch_of(device, options, positions, logits.shape[1])
    scores = kernels.process_logits(logits.to(device), batch)
    return [each.tolist() for each in kernels.pick_tokens(scores, kernels.find_cutoffs(scores, batch), batch)]


def test_the_kernels_pass_their_check(target):
    check_sampling_kernels(select_kernels(target.device).sampling, target.device, 300, target.dtype)


def test_the_kernels_pass_their_check_at_the_7bs_vocabulary(gpu_target):
    check_sampling_kernels(select_kernels(gpu_target.device).sampling, gpu_target.device, 152064, gpu_target.dtype)


@pytest.mark.parametrize("scale", [0.3, 4.0], ids=["flat", "peaked"])
def test_top_k_top_p_and_min_p_keep_what_transformers_keeps(device, scale):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    cases = [(k, p, 0) for k in (5, 2000, VOCAB) for p in (0, 0.9, 1)] + [(40, 0.5, 0), (41, 1, 0), (VOCAB, 0.99, 0.3)]
    logits = logits_of(len(cases), scale) - 2 * scale  # so that cutoffs fall on both sides of zero
    expected = [
        MinPLogitsWarper(m)(None, TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row[None].double())))
        for row, (k, p, m) in zip(logits, cases, strict=True)
    ]
    options = [{"top_k": k, "top_p": p, "min_p": m} for k, p, m in cases]
    assert torch.equal(kept(device, logits, options), torch.cat(expected).isfinite())


def test_equal_scores_stay_together_and_neighbouring_floats_do_not(device):
    logits = torch.full((6, VOCAB), -math.inf)
    logits[:2, [3, 700, 4100, 4999]] = torch.tensor([1.0, 0.0, -0.0, -1.0])
    logits[2] = 7
    logits[3, :3] = torch.tensor([1 + 2**-22, 1 + 2**-23, 1])
    logits[4, [9, 2000]] = -1e30  # an end token that min_tokens holds back, and a grammar forces
    logits[5, ::512] = -torch.arange(10.0)  # all in one lane of the Triton kernel, which overflows
    options = [{"top_k": 2}, {"top_p": 0.6}, {"top_p": 0.1}, {"top_k": 2}, {"top_k": 5, "top_p": 0.9}, {"top_k": 9}]
    assert kept(device, logits, options).sum(-1).tolist() == [3, 3, VOCAB, 2, 2, 9]


GOLDEN_OPTIONS = [{}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 50}, {"temperature": 2, "min_p": 0.02}] * 2
GOLDEN_SEEDS = [0, 1, -1, 42, 2**63 - 1, -(2**63), 123456789012345, -987654321]
GOLDEN_POSITIONS = [1, 2, 100, 7, 32767, 127999, 2_000_000, 5]
GOLDEN_TOKENS = {VOCAB: [455, 2350, 3600, 1964, 2455, 908, 236, 1457], 152064: [48516, 117895]}


@pytest.mark.parametrize(("vocab", "rows"), [(VOCAB, 8), (152064, 2)])
def test_a_seed_draws_the_tokens_that_it_drew_in_the_first_release(device, vocab, rows):
    options = [each | {"seed": seed} for each, seed in zip(GOLDEN_OPTIONS, GOLDEN_SEEDS, strict=True)][:rows]
    logits = logits_of(rows, vocab=vocab).bfloat16()
    assert sample(device, logits, options, GOLDEN_POSITIONS[:rows])[0] == GOLDEN_TOKENS[vocab]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3, "top_p": 0.5}], ids=["greedy", "random"])
def test_a_row_that_is_not_finite_is_flagged_and_gets_a_valid_token(device, options):
    logits = logits_of(5)
    logits[0, -1], logits[1, 130], logits[2], logits[3], logits[4, :-1] = math.nan, math.inf, -math.inf, math.nan, -1e30
    tokens, finite = sample(device, logits, [options] * 5)
    assert finite == [False] * 4 + [True]
    assert all(0 <= token < VOCAB for token in tokens) and tokens[4] == VOCAB - 1


def test_long_histories_and_biases_change_the_logits_as_defined(device):
    random, logits = np.random.default_rng(0), logits_of(2)
    history, ids = random.integers(0, VOCAB, (2, 3000)), random.permutation(VOCAB)[:1500]
    amounts = torch.from_numpy(random.uniform(-3, 3, (1500, 2))).float()
    penalties = {"penalised": 1, "repetition_penalty": 1.2, "presence_penalty": -0.5, "frequency_penalty": 0.25}
    options = penalties | {"temperature": 0.5, "prompt_len": 1100, "min_len": 2500, "bias_start": 7, "bias_end": 1500}
    tensors = {"history": torch.tensor(history).int(), "bias_ids": torch.tensor(ids).int(), "bias_amounts": amounts}
    on_device, positions = logits.to(device, copy=True), [2500, 2499]
    batch = batch_of(device, [options] * 2, positions, **tensors)
    actual = select_kernels(device).sampling.process_logits(on_device, batch).values.cpu()
    assert torch.equal(on_device.cpu(), logits)
    for row, (x, position) in enumerate(zip(logits, positions, strict=True)):
        x[ids[7:]] += amounts[7:, row]
        seen, counts = (torch.tensor(history[row, start:position]).bincount(minlength=VOCAB) for start in (0, 1100))
        x = torch.where(seen > 0, torch.where(x > 0, x / 1.2, x * 1.2), x)
        torch.testing.assert_close(actual[row], (x + 0.5 * (counts > 0) - 0.25 * counts) / 0.5)


def with_option(stage, name, change):
    """The reference kernels, of which one misreads an option."""

    def wrong(*arguments):
        options = arguments[-1].host_options.copy()
        options[name] = change(options[name])
        batch = dataclasses.replace(arguments[-1], host_options=options)
        return getattr(REFERENCE_SAMPLING_KERNELS, stage)(*arguments[:-1], batch)

    return dataclasses.replace(REFERENCE_SAMPLING_KERNELS, **{stage: wrong})


@pytest.mark.parametrize(
    ("stage", "option", "change", "reason"),
    [
        ("process_logits", "presence_penalty", lambda x: 0, "wrong scores.*penalties"),
        ("process_logits", "min_len", lambda x: 0, "wrong scores.*min_tokens"),
        ("find_cutoffs", "top_k", lambda k: k + (k == 3), "too many.*top-k"),
        ("find_cutoffs", "top_p", lambda p: np.where(p < 1, p - 0.01, p), "too few.*top-p"),
        ("find_cutoffs", "min_p", lambda x: 0, "too many.*min-p"),
        ("pick_tokens", "seed", lambda seed: seed ^ 1, "drew a wrong token"),
        ("pick_tokens", "penalised", lambda x: 0, "wrong history"),
    ],
)
def test_the_check_names_a_planted_fault(stage, option, change, reason):
    with pytest.raises(SamplingMismatch, match=f"{stage} .*{reason}"):
        check_sampling_kernels(with_option(stage, option, change), CPU, VOCAB)


def test_the_check_allows_rounding_that_moves_a_cutoff():
    kernels = with_option("find_cutoffs", "top_p", lambda p: np.where(p < 1, p + 5e-5, p))  # several flat tokens
    check_sampling_kernels(kernels, CPU, 152064)
