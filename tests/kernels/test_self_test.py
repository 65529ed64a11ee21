"""The self-test on real kernels, on kernels with planted faults, and on planted candidates with scripted times."""

import dataclasses
import itertools
import math
import os
import pickle
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

from vl_kernels import ALL_GRAPHS, KernelError, ModelShapes, PoisonedContext, select_kernels, self_test
from vl_kernels.cpu.library import why_unavailable
from vl_kernels.reference.vision_attention import vision_attention
from vl_kernels.selection import attention_cases, runner, table, timing
from vl_kernels.selection.candidates import KernelCandidate, KernelTarget

CPU = torch.device("cpu")
TINY = ModelShapes(
    heads=4,
    kv_heads=2,
    head_dim=16,
    hidden_size=128,
    intermediate_size=192,
    vision_heads=2,
    vision_head_dim=24,
    vision_hidden_size=48,
    vision_intermediate_size=112,
    vocab_size=512,
    page_size=16,
)
QWEN_7B = ModelShapes(
    heads=28,
    kv_heads=4,
    head_dim=128,
    hidden_size=3584,
    intermediate_size=18944,
    vision_heads=16,
    vision_head_dim=80,
    vision_hidden_size=1280,
    vision_intermediate_size=3424,
    vocab_size=152064,
    page_size=16,
)
FOR_QUANTIZATION = ["rope_and_quantize", "int4_linear", "int8_linear", "fp8_linear"]
needs_numba = pytest.mark.skipif(bool(why_unavailable()), reason="needs the Numba kernels")


def statuses(report, operation):
    return {trial.name: trial.status for trial in report.trials if trial.operation == operation}


@pytest.fixture
def plant(monkeypatch):
    """Makes the given kernels an operation's only candidates, and that operation the only one that is tested."""
    operations = dict(table.OPERATIONS)

    def install(operation, kernels, timing_cases=None, **fields):
        candidates = []
        for name, kernel in kernels.items():
            attribute = f"planted_{name.replace('-', '_')}"
            monkeypatch.setattr(table, attribute, kernel, raising=False)
            candidates.append(KernelCandidate(name, f"{table.__name__}:{attribute}", True, **fields.get(name, {})))
        row = dataclasses.replace(operations[operation], candidates=(lambda _: candidates,), timing_cases=timing_cases)
        monkeypatch.setattr(table, "OPERATIONS", {operation: row})

    return install


def test_every_real_kernel_passes(target, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "cache_folder", lambda _: tmp_path)
    shapes = TINY if target.name == "interpreter" else QWEN_7B
    kernels, report = self_test(target.device, target.dtype, shapes)
    assert report.failures == (), report.lines()
    needed = KernelTarget(target.device, target.dtype, shapes)
    assert list(report.chosen) == [name for name, operation in table.OPERATIONS.items() if operation.needed(needed)]
    assert (kernels.capturable == ALL_GRAPHS) == (target.name in ("interpreter", "gpu"))
    if kernels.capturable:
        assert "reference" not in report.chosen.values()
        assert kernels.sampling == target.kernels.sampling


def test_a_vit_without_swiglu_or_rms_norm_passes_and_torchs_generator_is_left_alone():
    state = torch.get_rng_state()
    _, report = self_test(CPU, torch.float32, dataclasses.replace(TINY, vision_intermediate_size=0))
    assert report.failures == ()
    assert torch.equal(torch.get_rng_state(), state)


@needs_numba
def test_the_untested_defaults_are_the_first_candidates():
    kernels, default = self_test(CPU, torch.float32, TINY)[0], select_kernels(CPU, torch.float32)
    assert kernels.chosen == {name: default.chosen[name] for name in kernels.chosen}


def shorter(batch):
    return dataclasses.replace(batch, seq_lens=batch.seq_lens - (batch.seq_lens > 64).long())


def whole_pages(batch):
    return dataclasses.replace(batch, seq_lens=(batch.seq_lens + 15) // 16 * 16)


def chunks_after_padding(batch):
    starts = batch.query_starts + batch.num_decodes - batch.query_starts[batch.num_decodes]
    return dataclasses.replace(batch, query_starts=starts)


def one_segment(segments):
    return dataclasses.replace(segments, starts=segments.starts[[0, -1]], padded=True)


def host_lengths(segments):
    return dataclasses.replace(segments, starts=segments.starts.clamp(max=segments.lengths[0]), padded=True)


# Each is the right kernel, called or followed up a little wrongly.
FAULTS = {
    "rms_norm: no eps": lambda right, x, weight, eps: right(x, weight, 0.0),
    "rms_norm: 2% too large": lambda right, x, weight, eps: right(x, weight, eps) * 1.02,
    "rms_norm: overwrites its input": lambda right, x, weight, eps: x.copy_(right(x, weight, eps)),
    "rms_norm: wrong type": lambda right, x, weight, eps: right(x, weight, eps).double(),
    "add_rms_norm: keeps the residual": lambda right, x, residual, *rest: right(x, residual.clone(), *rest),
    "swiglu: halves swapped": lambda right, x: right(x.roll(x.shape[1] // 2, 1)),
    "swiglu: misses the last column": lambda right, x: right(x).index_fill_(1, torch.tensor(-1), 0),
    "rope_and_cache: writes padding": lambda right, qkv, cos, sin, slots, *kv: right(qkv, cos, sin, slots.relu(), *kv),
    "rope_and_cache: writes no value": lambda right, *inputs: right(*inputs[:5], inputs[5].clone(), inputs[6]),
    "vision_rope: turns backwards": lambda right, qkv, cos, sin: right(qkv, cos, -sin),
    "prepare_linear: no bias": lambda right, weight, bias: right(weight, None),
    "decode_attention: misses a key": lambda right, *inputs: right(*inputs[:-1], shorter(inputs[-1])),
    "decode_attention: reads whole pages": lambda right, *inputs: right(*inputs[:-1], whole_pages(inputs[-1])),
    "decode_attention: wrong scale": lambda right, out, q, *rest: right(out, q * 1.03, *rest),
    "prefill_attention: mask off by one": lambda right, *inputs: right(*inputs[:-1], shorter(inputs[-1])),
    "prefill_attention: clears the decodes": lambda right, out, *rest: right(out.zero_(), *rest),
    "prefill_attention: wrong if padded": lambda right, *inputs: right(*inputs[:-1], chunks_after_padding(inputs[-1])),
    "window_attention: joins windows": lambda right, qkv, segments: right(qkv, one_segment(segments)),
    "full_attention: only the first image": lambda right, qkv, segments: right(qkv, host_lengths(segments)),
    "full_attention: a NaN": lambda right, *inputs: right(*inputs).index_fill_(0, torch.tensor(3), math.nan),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_subtly_wrong_kernel_is_replaced_by_the_next(plant, fault, dtype):
    operation = fault.partition(":")[0]
    right = resolve_name(table.OPERATIONS[operation].reference.path)
    plant(operation, {"wrong": lambda *inputs: FAULTS[fault](right, *inputs), "right": right})
    kernels, report = self_test(CPU, dtype, TINY)
    assert getattr(kernels, operation) is right
    assert statuses(report, operation) == {"wrong": "failed", "right": "chosen"}
    assert "Error" not in report.failures[0].reason  # it was found wrong, and did not merely crash


@needs_numba
def test_a_kernel_patched_in_its_module_is_caught_and_the_reference_serves(monkeypatch):
    monkeypatch.setattr("vl_kernels.cpu.rows.swiglu", lambda gate_up: gate_up.chunk(2, dim=1)[0])
    kernels, report = self_test(CPU, torch.float32, TINY)
    assert [trial.candidate_id for trial in report.failures] == ["swiglu/numba"]
    assert kernels.swiglu is resolve_name("vl_kernels.reference.activation:swiglu")
    assert any(
        line.startswith("  swiglu: numba failed: width 192: the largest relative error") for line in report.lines()
    )


def test_wrong_sampling_kernels_are_replaced(plant):
    right = select_kernels(CPU).sampling
    keeps_everything = dataclasses.replace(right, find_cutoffs=lambda *inputs: right.find_cutoffs(*inputs) - math.inf)
    plant("sampling", {"triton": keeps_everything})
    kernels, report = self_test(CPU, torch.float32, TINY)
    assert kernels.sampling == right
    assert "find_cutoffs kept too many tokens" in report.failures[0].reason


def test_a_kernel_whose_bits_differ_between_runs_is_replaced(plant):
    right, runs = resolve_name(table.OPERATIONS["swiglu"].reference.path), itertools.count()
    plant("swiglu", {"racy": lambda x: right(x) * (1 + 2**-22 * (next(runs) % 2)), "right": right})
    _, report = self_test(CPU, torch.float32, TINY)
    assert statuses(report, "swiglu") == {"racy": "failed", "right": "chosen"}
    assert "the output differs between two runs" in report.failures[0].reason


def broken(*inputs):
    raise RuntimeError("at line 3:\n" + "source " * 500 + "\nout of shared memory")


def test_a_kernel_that_raises_gives_one_short_line_and_the_reference_turns_only_its_own_graphs_off(plant):
    plant("full_attention", {"triton": broken})
    kernels, report = self_test(CPU, torch.float32, TINY)
    assert (kernels.full_attention, kernels.capturable) == (vision_attention, {"decode", "mixed", "adapter"})
    [failure] = report.failures
    assert failure.reason.startswith("RuntimeError: at line 3: source") and failure.reason.endswith("shared memory")
    assert len(failure.reason) < 400


def test_if_nothing_passes_the_error_names_the_operation_the_device_and_each_reason(plant, monkeypatch):
    plant("full_attention", {"triton": broken})

    def only_float32(qkv, segments):
        return vision_attention(qkv, segments) * (1 if qkv.dtype == torch.float32 else math.inf)

    monkeypatch.setattr("vl_kernels.reference.vision_attention.vision_attention", only_float32)
    with pytest.raises(KernelError, match=r"full_attention on CPU: triton failed.*reference failed.*not finite"):
        self_test(CPU, torch.float16, TINY)


def test_an_unavailable_candidate_is_no_failure(monkeypatch):
    monkeypatch.setattr("vl_kernels.selection.candidates.why_unavailable", lambda: "Numba is not installed")
    _, report = self_test(CPU, torch.float32, TINY)
    assert statuses(report, "swiglu") == {"numba": "unavailable", "reference": "chosen"}
    assert report.failures == ()


def test_a_candidate_that_poisons_the_context_is_named_and_is_not_run_after_the_restart(plant, monkeypatch):
    events = []

    def fault(*inputs):
        events.append("ran")
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    plant("full_attention", {"triton-a": fault, "triton-b": vision_attention})
    monkeypatch.setattr(runner, "is_usable", lambda device: False)
    with pytest.raises(PoisonedContext) as raised:
        self_test(CPU, torch.float32, TINY, announce=events.append)
    assert events == ["full_attention/triton-a", "ran"]

    error = pickle.loads(pickle.dumps(raised.value))
    _, report = self_test(CPU, torch.float32, TINY, excluded={error.candidate_id: error.reason}, announce=events.append)
    assert events[2:] == ["full_attention/triton-b"]
    assert statuses(report, "full_attention") == {"triton-a": "failed", "triton-b": "chosen"}
    assert "illegal memory access" in report.failures[0].reason


def test_the_report_is_read_without_torch():
    _, report = self_test(CPU, torch.float32, TINY)
    code = "import pickle, sys; sys.modules['torch'] = None; print(*pickle.load(sys.stdin.buffer).lines(), sep='\\n')"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(report), env=os.environ)
    assert printed.decode().splitlines() == report.lines()


@pytest.mark.parametrize("backend", ["triton", "flash", "cudnn"])
def test_a_gpus_backend_cannot_be_pinned_on_a_cpu(backend):
    with pytest.raises(KernelError, match=rf"pinned to {backend}, which cannot run \w+ on CPU: it needs a GPU"):
        self_test(CPU, torch.float32, TINY, attention_backend=backend)


@needs_numba
def test_pinning_the_reference_touches_only_attention():
    chosen = self_test(CPU, torch.float32, TINY, attention_backend="reference")[1].chosen
    assert (chosen["decode_attention"], chosen["swiglu"]) == ("reference", "numba")


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="one of auto, triton, flash, cudnn, reference, not 'xformers'"):
        self_test(CPU, torch.float32, TINY, attention_backend="xformers")


class ScriptedCard:
    """Two Triton tiles and two vendors for the ViT's full attention, each of which takes a scripted time."""

    def __init__(self, plant):
        self.seconds = {"triton-a": 4.0, "triton-b": 3.0, "flash": 2.0, "cudnn": 1.0, "reference": 9.0}
        self.wrong, self.wrong_if_large, self.unavailable, self.warm_up_fails = set(), set(), None, False
        self.plant, self.fallbacks = plant, {}

    def kernel(self, name):
        def run(*inputs):
            *fallback, qkv, segments = inputs
            self.ran.append(name)
            self.fallbacks[name] = fallback
            wrong = name in self.wrong or (name in self.wrong_if_large and len(qkv) == 200)
            return vision_attention(qkv, segments) + wrong

        run.__name__ = name
        return run

    def median_seconds(self, run):
        before = len(self.ran)
        run()
        self.timed.append(self.ran[-1] if len(self.ran) > before else "reference")
        return self.seconds[self.timed[-1]]

    def warm_up(self, device, dtype, shapes):
        self.warmed = True
        assert not self.warm_up_fails, "no plan"

    def start(self, shapes=TINY, dtype=torch.float32, **options):
        self.ran, self.timed, self.warmed = [], [], False
        self.plant(
            "full_attention",
            {name: self.kernel(name) for name in ("triton-a", "triton-b", "flash", "cudnn")},
            lambda target: [attention_cases.vision_case("large", target, (200,), large=True)],
            flash={"takes_fallback": True, "unavailable": self.unavailable},
            cudnn={"takes_fallback": True, "warm_up": f"{timing.__name__}:planted_warm_up"},
        )
        kernels, self.report = self_test(CPU, dtype, shapes, **options)
        self.capturable = "vision" in kernels.capturable
        return self.report.chosen["full_attention"]


@pytest.fixture
def card(plant, monkeypatch, tmp_path):
    card = ScriptedCard(plant)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(timing, "can_time", lambda device: True)
    monkeypatch.setattr(timing, "median_seconds", card.median_seconds)
    monkeypatch.setattr(timing, "planted_warm_up", card.warm_up, raising=False)
    return card


def test_the_fastest_is_chosen_and_warmed_up_and_falls_back_on_the_fastest_tile(card):
    assert card.start() == "cudnn"
    assert card.timed == ["triton-a", "triton-b", "flash", "cudnn"]
    assert [kernel.__name__ for kernel in card.fallbacks["cudnn"]] == ["triton-b"]
    assert card.warmed and card.capturable
    assert "  full_attention: flash passed, error 0.0e+00, 2000.000 ms" in card.report.lines()


def test_a_vendor_that_raises_while_serving_gives_way_to_its_fallback_but_not_for_lack_of_memory(plant, caplog):
    errors, calls = [], []

    def cudnn(fallback, qkv, segments):
        calls.append(len(qkv))
        if errors:
            raise errors.pop()
        return vision_attention(qkv, segments)

    plant("full_attention", {"triton": vision_attention, "cudnn": cudnn}, cudnn={"takes_fallback": True})
    kernels, _ = self_test(CPU, torch.float32, TINY, attention_backend="cudnn")
    inputs = attention_cases.vision_case("", KernelTarget(CPU, torch.float32, TINY), (100,)).inputs
    errors += RuntimeError("Expected mha_graph.execute(...).is_good() to be true"), torch.OutOfMemoryError()
    calls.clear()
    with pytest.raises(torch.OutOfMemoryError):
        kernels.full_attention(*inputs)
    for _ in range(2):
        assert torch.equal(kernels.full_attention(*inputs), vision_attention(*inputs))
    assert len(calls) == 2 and caplog.text.count("full_attention/cudnn failed while serving") == 1


def test_a_slower_vendor_is_neither_chosen_nor_warmed_up(card):
    card.seconds["triton-a"] = 0.5
    assert card.start() == "triton-a"
    assert not card.warmed


@pytest.mark.parametrize("fault", ["wrong", "wrong_if_large", "warm_up_fails"])
def test_the_fastest_is_not_chosen_if_it_fails(card, fault):
    setattr(card, fault, {"cudnn"})
    assert card.start() == "flash"
    assert [trial.name for trial in card.report.failures] == ["cudnn"]


def test_without_triton_a_vendor_falls_back_on_the_reference_and_graphs_are_off(card):
    card.wrong = {"triton-a", "triton-b"}
    assert card.start() == "cudnn"
    assert card.fallbacks["cudnn"] == [vision_attention]
    assert not card.capturable


def test_if_the_reference_cannot_run_the_timing_cases_the_first_candidate_serves(card):
    assert card.start(excluded={"full_attention/timing-reference": "it hung"}) == "triton-a"
    assert card.timed == []
    card.wrong = {"triton-a", "triton-b"}
    card.start(excluded={"full_attention/timing-reference": "it hung"})
    assert card.report.chosen["full_attention"] == "reference"


def test_a_cached_choice_is_checked_again_but_not_timed(card):
    card.start()
    card.seconds["flash"] = 0.1
    assert card.start() == "cudnn"
    assert (card.timed, set(card.ran)) == ([], {"triton-b", "cudnn"})
    assert all(trial.cached for trial in card.report.trials)
    card.wrong = {"cudnn"}
    assert card.start() == "flash"
    assert card.timed == []


@pytest.mark.parametrize("change", ["shapes", "dtype", "card", "torch", "source"])
def test_the_cache_is_not_used_after_a_change(card, change, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "SOURCE", tmp_path)
    card.start()
    if change == "card":
        monkeypatch.setattr(timing, "device_name", lambda device: "NVIDIA L4")
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "9.9")
    if change == "source":
        (tmp_path / "kernel.py").write_text("pass")
    options = {"shapes": dataclasses.replace(TINY, vision_heads=1), "dtype": torch.float16}
    card.start(**{name: value for name, value in options.items() if name == change})
    assert len(card.timed) == 4


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[1]", b'{"full_attention/flash": "0", "full_attention/cudnn": NaN}']
)
def test_a_damaged_cache_is_replaced(card, damage, tmp_path):
    card.start()
    [file] = (tmp_path / "vl-serve" / "kernel-times").iterdir()
    file.write_bytes(damage)
    assert (card.start(), len(card.timed)) == ("cudnn", 4)
    assert (card.start(), len(card.timed)) == ("cudnn", 0)


def test_a_cache_that_cannot_be_written_is_harmless(card, tmp_path):
    (tmp_path / "vl-serve").write_text("a file, where the folder should be")
    assert (card.start(), card.start(), len(card.timed)) == ("cudnn", "cudnn", 4)


@pytest.mark.parametrize(
    "backend, chosen, tried",
    [
        ("triton", "triton-b", {"triton-a", "triton-b"}),
        ("flash", "flash", {"triton-a", "triton-b", "flash"}),
        ("reference", "reference", set()),
    ],
)
def test_a_pinned_backend_is_chosen_though_another_is_faster(card, backend, chosen, tried):
    assert (card.start(attention_backend=backend), set(card.ran)) == (chosen, tried)


def test_a_pinned_backend_that_fails_or_is_unavailable_is_not_replaced(card):
    card.wrong, card.unavailable = {"triton-a", "triton-b"}, "this card is too old"
    with pytest.raises(KernelError, match=r"pinned to triton.*triton-a failed: ragged images"):
        card.start(attention_backend="triton")
    with pytest.raises(KernelError, match=r"pinned to flash.*flash unavailable: this card is too old"):
        card.start(attention_backend="flash")
