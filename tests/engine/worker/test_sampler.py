"""Each sampling option, against transformers' logits processors or its definition."""

import contextlib
import dataclasses
import itertools
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from testbed.harness import Harness, user
from testbed.standins import Oracle, cached, tiny
from vl_engine import SamplingParams
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.planning.sampler_memory import sampler_bytes
from vl_engine.protocol.logprobs import Logprobs
from vl_engine.sampling_params import resolve
from vl_engine.structured.masks import masks_of
from vl_engine.structured.token_filter import TokenFilter, TokenRules
from vl_engine.worker.sampling import state
from vl_engine.worker.sampling.sampler import Sampler
from vl_kernels import select_kernels
from vl_kernels.reference.sampling import draw
from vl_kernels.sampling import REFERENCE_SAMPLING_KERNELS

VOCAB = 3000  # more than the shortlist, and no multiple of a group
COPIER = HostDeviceCopier(torch.device("cpu"))


def logits_of(rows, scale=3.0):
    return scale * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def sequence(seq_id, prompt=(1,), said=(), **options):
    return SimpleNamespace(
        seq_id=seq_id,
        params=resolve(SamplingParams(**{"temperature": 0, **options}), {}, VOCAB, room=32),
        seed=seq_id,
        tokens=[*prompt, *said],
        prompt_len=len(prompt),
        end_ids=frozenset({7, 8}),
        matcher=None,
    )


def sampler_of(max_seqs, kernels=REFERENCE_SAMPLING_KERNELS, copier=COPIER):
    return Sampler(kernels, copier, VOCAB, max_seqs, max_model_len=64)


def step(sampler, logits, sequences, slots=None, drafts=None):
    slots = np.arange(len(sequences))[::-1].copy() if slots is None else np.array(slots)
    lengths, drafts = np.array([len(each.tokens) for each in sequences]), drafts or {}
    constraints = {index: each.matcher for index, each in enumerate(sequences) if each.matcher}
    masks = {index: masks_of(each, drafts.get(index, ()), logits.shape[1]) for index, each in constraints.items()}
    return sampler.sample(logits, sequences, slots, lengths, drafts, masks)


def sample(logits, sequences):
    return step(sampler_of(len(sequences)), logits, sequences).read()


def scores_of(logits, sequences):
    """The scores that the tokens are picked from, with -inf for what truncation removes."""
    seen = []

    def pick_tokens(scores, cutoffs, batch):
        seen.append(
            scores.values.masked_fill(scores.values < (-math.inf if cutoffs is None else cutoffs[:, None]), -math.inf)
        )
        return REFERENCE_SAMPLING_KERNELS.pick_tokens(scores, cutoffs, batch)

    kernels = dataclasses.replace(REFERENCE_SAMPLING_KERNELS, pick_tokens=pick_tokens)
    step(sampler_of(len(sequences), kernels), logits, sequences)
    return seen[0]


@pytest.mark.parametrize("scale", [0.3, 4.0], ids=["flat", "peaked"])
def test_top_k_top_p_and_min_p_keep_what_transformers_keeps(scale):
    cases = [(k, p, m) for k in (5, 50, 2000, VOCAB) for p in (1e-3, 0.5, 0.9, 1.0) for m in (0.0, 0.3)]
    scores = logits_of(len(cases), scale)
    expected = [
        MinPLogitsWarper(m)(None, TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row[None].double())))
        for row, (k, p, m) in zip(scores, cases, strict=True)
    ]
    sequences = [sequence(row, temperature=1, top_k=k, top_p=p, min_p=m) for row, (k, p, m) in enumerate(cases)]
    scores = scores_of(scores, sequences)
    assert torch.equal(scores.isfinite(), torch.cat(expected).isfinite())


def test_only_a_row_that_needs_it_sorts_the_whole_vocabulary(monkeypatch):
    sorted_rows, sort = [], torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda self, **how: sorted_rows.append(len(self)) or sort(self, **how))
    options = [{}, {"min_p": 0.1}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.5}]
    sample(logits_of(4), [sequence(row, temperature=1, **each) for row, each in enumerate(options)])
    assert sum(sorted_rows) == 0
    sample(logits_of(4, scale=0.01), [sequence(row, temperature=1, **each) for row, each in enumerate(options)])
    assert sum(sorted_rows) == 1


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_softmax(varying):
    count, ids = 20000, torch.tensor([0, 1, 127, 128, 200, 299])
    scores = torch.full((300,), -math.inf).index_put((ids,), torch.tensor([0.0, 1.0, -1.0, 0.5, 2.0, -0.5]))
    numbers, fixed = torch.arange(count), torch.full((count,), 3)
    tokens = draw(scores.expand(count, -1), *((numbers, fixed) if varying == "seed" else (fixed, numbers)))
    observed, expected = tokens.bincount(minlength=300)[ids], scores.softmax(0)[ids] * count
    assert observed.sum() == count
    assert ((observed - expected) ** 2 / expected).sum() < 20.5  # chi-square with 5 degrees of freedom, p = 0.001


def test_temperature_divides_the_logits():
    hot = sample(logits_of(50), [sequence(row, temperature=4) for row in range(50)])[0]
    assert hot == sample(logits_of(50) / 4, [sequence(row, temperature=1) for row in range(50)])[0]
    assert hot != logits_of(50).argmax(-1).tolist()


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-6}, {"temperature": 2, "top_k": 1}])
def test_greedy_takes_the_first_maximum(options):
    logits = logits_of(20).round()
    assert sample(logits.clone(), [sequence(row, **options) for row in range(20)])[0] == logits.argmax(-1).tolist()


def test_penalties_and_bias_change_the_logits_as_defined():
    before, prompt, said = logits_of(5), [1, 2, 2, 3, 10, 11], [3, 4, 4, 4, 5]
    sequences = [
        sequence(0, prompt, said, repetition_penalty=1.3),
        sequence(1, prompt, said, presence_penalty=0.5, frequency_penalty=0.25),
        sequence(2, prompt[:2], presence_penalty=2, frequency_penalty=2),
        sequence(3, prompt, said[:2], presence_penalty=-1, frequency_penalty=1, logit_bias={9: -4.5, 20: 2}),
        sequence(4, prompt, said),
    ]
    expected = before.clone()
    expected[0] = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + said]), before[:1])[0]
    expected[1, [3, 4, 5]] -= torch.tensor([0.75, 1.25, 0.75])
    expected[3, [9, 20]] += torch.tensor([-4.5, 2])
    torch.testing.assert_close(scores_of(before, sequences), expected)


def test_min_tokens_holds_back_the_end_tokens_until_it_is_reached():
    logits = torch.zeros(2, VOCAB).index_fill(1, torch.tensor([7, 8]), 50).index_fill(1, torch.tensor([30]), 1)
    assert sample(logits, [sequence(0, said=[1], min_tokens=2), sequence(1, said=[1, 1], min_tokens=2)])[0] == [30, 7]


def test_logprobs_are_the_models_own_before_any_option():
    logits = logits_of(3)
    expected = logits.log_softmax(-1)
    sequences = [sequence(0, logprobs=0), sequence(1), sequence(2, logprobs=3, logit_bias={5: 100})]
    tokens, _, logprobs = sample(logits, sequences)
    assert logprobs.keys() == {0, 2} and tokens[2] == 5
    assert logprobs[0] == Logprobs.of(expected[0].max().item(), 1, [])
    assert logprobs[2][:2] == (expected[2, 5].item(), (expected[2] > expected[2, 5]).sum().item() + 1)
    assert [token for token, _ in logprobs[2].top] == expected[2].topk(3).indices.tolist()


@pytest.mark.parametrize("overlap", [False, True])
def test_defaults_come_from_generation_config_and_give_transformers_tokens(overlap):
    folder = cached(tiny, generation={"do_sample": True, "temperature": 1e-6, "repetition_penalty": 1.5})
    messages, oracle = [user("Tell me about the harbour.")], Oracle(folder)
    inputs = oracle.inputs(messages)
    expected = oracle.model.generate(**inputs, do_sample=False, max_new_tokens=40, min_new_tokens=40)
    answer = Harness(folder, async_scheduling=overlap).answer(messages, SamplingParams(max_tokens=40, min_tokens=40))
    assert answer.token_ids == expected[0, -40:].tolist() != oracle.answer(messages, 40, ignore_eos=True).token_ids


def test_logprobs_are_right_in_every_chunk_of_rows():
    logits = logits_of(70)
    tokens, _, logprobs = sample(logits, [sequence(row, temperature=2, logprobs=row % 3) for row in range(70)])
    for row, expected in enumerate(logits.log_softmax(-1)):
        chosen, best = expected[tokens[row]], expected.topk(row % 3)
        top = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        assert logprobs[row] == Logprobs.of(chosen.item(), (expected > chosen).sum().item() + 1, top)


def test_each_row_has_its_own_mode_and_named_tokens():
    logits, named = logits_of(4), [9, 2]
    processed = {"logprobs_mode": "processed_logprobs", "logprobs": 4, "logit_bias": {5: 100}}
    options = [
        {"logprobs_mode": "processed_logprobs", "logprobs": 4, "temperature": 0.5, "top_k": 3},
        {"logprob_token_ids": named},
        {"logprobs_mode": "raw_logits", "logprob_token_ids": named},
        processed | {"min_p": 0.5},  # greedy, so nothing is cut off
    ]
    before = logits.clone()
    _, _, logprobs = sample(logits, [sequence(row, **each) for row, each in enumerate(options)])
    kept = (logits[0] / 0.5).topk(3).values.log_softmax(-1).tolist()
    assert [value for _, value in logprobs[0].top] == pytest.approx([*kept, -math.inf], abs=1e-5)
    assert logprobs[1].top == list(zip(named, logits[1].log_softmax(-1)[named].tolist(), strict=True))
    assert logprobs[2].top == list(zip(named, logits[2, named].tolist(), strict=True))
    assert logprobs[3].top[0] == (5, 0) and -math.inf < logprobs[3].top[1][1] < -50 and torch.equal(logits, before)


def varied_sequences():
    """Every kind of option, on a model with so few likely tokens that each penalty matters."""
    return [
        sequence(0, [1, 2], repetition_penalty=3, logprobs=1),
        sequence(1, [3], temperature=1, top_p=0.9, presence_penalty=1, frequency_penalty=1.5),
        sequence(2, [4, 4, 5], min_tokens=6, logit_bias={7: 50}),
        sequence(3, [6], temperature=0.8, top_k=6, repetition_penalty=1.5, logit_bias={2: 1}, logprobs=2),
    ]


def next_logits(tokens):
    """A stand-in model, whose logits depend on the last token and on its position."""
    logits = torch.full((VOCAB,), -20.0)
    logits[:12] = 2 + torch.randn(12, generator=torch.Generator().manual_seed(100 * len(tokens) + tokens[-1]))
    return logits


def advance(sampler, sequences, slots=None):
    """Samples one position of each sequence, and appends its token."""
    logits = torch.stack([next_logits(each.tokens) for each in sequences])
    tokens, _, logprobs = step(sampler, logits, sequences, slots).read()
    for each, token in zip(sequences, tokens, strict=True):
        each.tokens.append(token)
    return logprobs


def one_at_a_time(steps):
    sampler, sequences = sampler_of(4), varied_sequences()
    logprobs = [advance(sampler, sequences) for _ in range(steps)]
    return sequences, logprobs


def test_drafts_give_the_answers_of_one_position_at_a_time_also_after_a_rejected_draft():
    expected, expected_logprobs = one_at_a_time(45)
    sampler, sequences, random, outcomes = sampler_of(4), varied_sequences(), np.random.default_rng(0), set()
    for _ in range(10):
        drafts, contexts = {}, []
        for index, (each, right) in enumerate(zip(sequences, expected, strict=True)):
            coming = right.tokens[len(each.tokens) :][: random.integers(4)]
            draft = [token if random.random() < 0.7 else (token + 1) % 12 for token in coming]
            drafts |= {index: draft} if draft else {}
            contexts += [each.tokens + draft[:count] for count in range(len(draft) + 1)]
        logits = torch.stack([next_logits(context) for context in contexts])
        tokens, finite, logprobs = step(sampler, logits, sequences, drafts=drafts).read()
        assert finite == [True] * len(contexts)
        first = 0
        for index, each in enumerate(sequences):
            draft = drafts.get(index, [])
            for row, guess in enumerate([*draft, None], first):
                assert logprobs.get(row) == expected_logprobs[len(each.tokens) - each.prompt_len].get(index)
                each.tokens.append(tokens[row])
                if tokens[row] != guess:
                    outcomes.add((row - first, len(draft)))
                    break
            first += len(draft) + 1
    assert {(0, 0), (0, 3), (1, 3), (3, 3)} <= outcomes  # accepted and proposed
    for each, right in zip(sequences, expected, strict=True):
        assert each.tokens == right.tokens[: len(each.tokens)]


def test_each_token_of_a_draft_gets_its_own_mask_as_far_as_the_constraint_allows_the_draft():
    free, constrained = sequence(0), sequence(1)
    constrained.matcher = TokenFilter(TokenRules(logits_of(1).shape[1], [34, 35], [[34, 34], [35, 35]]), [35])
    output = step(sampler_of(2), logits_of(7), [free, constrained], drafts={0: [5], 1: [34, 35, 35, 34]})
    assert output.read()[0][:5] == [*logits_of(7)[:2].argmax(-1).tolist(), 34, 35, 34]
    assert output.draft_limits == {1: 2}


def test_a_sequence_that_returns_to_an_earlier_slot_keeps_its_whole_history(monkeypatch):
    monkeypatch.setattr(state, "HISTORY_CHUNK_TOKENS", 5)
    sampler, sequences = sampler_of(8), varied_sequences()
    for slots in [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 6 + [[0, 1, 2, 3]] * 6 + [[3, 2, 1, 0]] * 6:
        advance(sampler, sequences, slots)
    assert [each.tokens for each in sequences] == [each.tokens for each in one_at_a_time(20)[0]]


class FailingOperator(TorchDispatchMode):
    """Runs out of memory at one of the operators."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise torch.OutOfMemoryError
        return operation(*args, **(kwargs or {}))


def test_a_step_that_ran_out_of_memory_anywhere_can_be_repeated():
    expected = [each.tokens for each in one_at_a_time(4)[0]]
    for number in itertools.chain(range(40), itertools.count(40, 15)):  # the state is written in the first forty
        sampler, sequences = sampler_of(4), varied_sequences()
        advance(sampler, [sequence(9, logit_bias={0: 9, 1: 9}), sequences[2]], [0, 1])
        logits = torch.stack([next_logits(each.tokens) for each in sequences])
        before = logits.clone()
        with FailingOperator(number) as mode, contextlib.suppress(torch.OutOfMemoryError):
            step(sampler, logits, sequences)
        if mode.left >= 0:
            break
        assert torch.equal(logits, before)
        advance(sampler, sequences[2:3], [1])  # as if the others had been put off for a step
        for _ in range(2):
            advance(sampler, sequences)
        assert all(each.tokens == right[: len(each.tokens)] for each, right in zip(sequences, expected, strict=True))
    assert number > 100


class MetaCopier(HostDeviceCopier):
    """For a device that holds no values, on which only the host's side of a step runs."""

    def __init__(self):
        super().__init__(torch.device("meta"))

    def download(self, *tensors):
        return [tensor.new_empty(0).clone() for tensor in tensors]  # one operator on the device each, like a real copy


class DeviceTrace(TorchDispatchMode):
    """Lists the work that is queued on the device, and follows the bytes that are allocated there.

    Every operator with a result on the device counts, except views and bare allocations, which queue nothing.
    """

    def __init__(self):
        super().__init__()
        self.operators, self.peak_bytes, self._storages = [], 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if tensors and not operation.is_view:
            self._storages.update(tensor.untyped_storage() for tensor in tensors)
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
            if "empty" not in str(operation):
                self.operators.append(str(operation))
        return result


@pytest.fixture
def trace(monkeypatch):
    triton, trace = pytest.importorskip("triton"), DeviceTrace()
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: trace.operators.append(kernel.__name__))
    return trace


def sampler_of_the_7b(max_seqs, max_model_len):
    return Sampler(select_kernels(torch.device("cuda")).sampling, MetaCopier(), 152064, max_seqs, max_model_len)


@pytest.mark.parametrize(
    ("options", "first_step"),
    [({}, 8), ({"repetition_penalty": 1.05}, 10), ({"frequency_penalty": 1, "top_k": 20, "min_tokens": 3}, 11)],
)
def test_a_top_p_step_launches_at_most_15_operators(trace, options, first_step):
    sampler, logits = sampler_of_the_7b(256, 64), torch.empty(256, 152064, dtype=torch.bfloat16, device="meta")
    sequences = [sequence(row, temperature=0.7, top_p=0.9, **options) for row in range(256)]
    with trace:
        step(sampler, logits, sequences)
        assert len(trace.operators) == first_step <= 15  # in which all 256 sequences take their slots
        trace.operators.clear()
        step(sampler, logits, sequences)
    kernels = ["_process_logits", "_find_cutoffs", "_group_logsumexp", "_pick_tokens"]
    assert trace.operators == ["aten._to_copy.default", *kernels, "aten.clone.default", "aten.clone.default"]


@pytest.mark.parametrize("rows", [1, 32, 256])
def test_the_planned_memory_covers_the_traced_peak_with_every_option(trace, rows):
    logits = torch.empty(rows, 152064, dtype=torch.bfloat16, device="meta")
    sequences = [sequence(row, temperature=1, top_p=0.9, repetition_penalty=1.05, logprobs=20) for row in range(rows)]
    for each in sequences:
        each.matcher = SimpleNamespace(fill=lambda mask: None)
    with trace:
        step(sampler_of_the_7b(rows, 32768), logits, sequences)
    assert trace.peak_bytes <= sampler_bytes(152064, rows, rows, 32768) <= 1.1 * trace.peak_bytes
