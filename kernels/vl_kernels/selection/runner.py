"""Chooses each operation's kernel: the best candidate that passes the self-test, or without one, the first."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any

import torch

from vl_kernels.device import device_name, is_usable
from vl_kernels.report import ATTENTION_BACKENDS, KernelError, KernelTrial, PoisonedContext, SelfTestReport
from vl_kernels.selection import table, timing
from vl_kernels.selection.candidates import ANY_SHAPES, KernelCandidate, KernelTarget
from vl_kernels.selection.comparison import KernelCase, KernelCheck, WrongResult
from vl_kernels.selection.fallback import WithFallback
from vl_kernels.selection.operation import ChosenKernel, Operation
from vl_kernels.selection.table import Kernels
from vl_kernels.shapes import ModelShapes

MAX_REASON = 300  # characters. A compiler's error can quote a whole kernel
# How often a case is run again, to give the same bits. The interpreter runs one program at a time, so it has no races.
REPEATS = {"cuda": 3, "cpu": 1, "interpreter": 0}


def select_kernels(device: torch.device, dtype: torch.dtype | None = None) -> Kernels:
    """Each operation's first candidate, untested, for tests and benchmarks. Without `dtype`, one for every type."""
    target = KernelTarget(device, dtype or torch.float16, ANY_SHAPES)  # no candidate is for float16 alone
    chosen = {}
    for name, operation in table.OPERATIONS.items():
        usable = (each for each in operation.candidates_for(target) if not (each.unavailable or each.takes_fallback))
        first = next(usable, operation.reference)
        chosen[name] = ChosenKernel(first, first.load(), first.capturable)
    return Kernels(chosen)


def self_test(
    device: torch.device,
    dtype: torch.dtype,
    shapes: ModelShapes,
    *,
    attention_backend: str = "auto",
    excluded: Mapping[str, str] = MappingProxyType({}),
    announce: Callable[[str], None] = lambda candidate_id: None,
) -> tuple[Kernels, SelfTestReport]:
    """Chooses kernels that are right on this device at these shapes. Call it on the thread that will run them.

    `announce` gets a candidate's id before that candidate runs, so that a supervisor knows which one crashed or hung.
    `excluded` maps the ids of such candidates to the reason; they are reported as failed, and are not run.

    Raises KernelError if an operation has no working kernel or a pinned backend does not work, and PoisonedContext
    if a candidate leaves the GPU unusable by this process.
    """
    if attention_backend not in ATTENTION_BACKENDS:
        raise ValueError(f"attention_backend must be one of {', '.join(ATTENTION_BACKENDS)}, not {attention_backend!r}")
    started, target = time.perf_counter(), KernelTarget(device, dtype, shapes)
    times = timing.TimingCache(target)
    chosen: dict[str, ChosenKernel] = {}
    trials: list[KernelTrial] = []
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        for name, operation in table.OPERATIONS.items():
            if not operation.needed(target):
                continue
            selector = _KernelSelector(name, operation, target, times, excluded, announce)
            chosen[name] = selector.choose(attention_backend if attention_backend in operation.backends else None)
            trials += selector.trials.values()
            del selector  # and its cases, which on a GPU are large
    if device.type == "cuda":
        torch.cuda.empty_cache()
    dtype_name = str(dtype).removeprefix("torch.")
    report = SelfTestReport(device_name(device), dtype_name, tuple(trials), time.perf_counter() - started)
    return Kernels(chosen), report


class _KernelSelector:
    """Chooses one operation's kernel."""

    def __init__(
        self,
        name: str,
        operation: Operation[Any],
        target: KernelTarget,
        times: timing.TimingCache,
        excluded: Mapping[str, str],
        announce: Callable[[str], None],
    ) -> None:
        self.trials: dict[str, KernelTrial] = {}  # by the candidate's name
        self._name, self._operation, self._target = name, operation, target
        self._times, self._excluded, self._announce = times, excluded, announce
        self._passed: dict[str, ChosenKernel] = {}
        self._checks: list[KernelCheck] = []
        self._timing_cases: list[KernelCase] = []
        self._large_cases_failed = False

    def choose(self, pinned: str | None) -> ChosenKernel:
        operation = self._operation
        candidates = list(operation.candidates_for(self._target))
        if pinned:  # a vendor's kernel still needs Triton's as its fallback
            candidates = [each for each in candidates if pinned != "reference" and each.backend in (pinned, "triton")]
        self._prepare_cases(timed=sum(not candidate.unavailable for candidate in candidates) > 1)

        if self._large_cases_failed:  # a vendor's kernel leaves small cases to its fallback, so nothing would check it
            reason = "the cases that reach it could not be run"
            candidates = [dataclasses.replace(c, unavailable=reason) if c.takes_fallback else c for c in candidates]

        standalone = [candidate for candidate in candidates if not candidate.takes_fallback]
        best = self._best(standalone) or self._best([operation.reference])
        if fallback := best:
            finalists = [fallback.candidate, *(candidate for candidate in candidates if candidate.takes_fallback)]
            best = self._best([each for each in finalists if pinned in (None, each.backend)], fallback)
            if best and best.candidate.takes_fallback:
                guarded = WithFallback(self._id(best.candidate), best.kernel, fallback.kernel)
                best = dataclasses.replace(best, kernel=guarded)
        if best is None:
            raise KernelError(self._refusal(pinned))
        self._record(best.candidate, status="chosen")
        return best

    def _prepare_cases(self, timed: bool) -> None:
        operation, reference, target = self._operation, self._operation.reference, self._target

        def add_timing_cases() -> None:
            assert operation.timing_cases
            cases = list(operation.timing_cases(target))
            self._checks += [case.check_against(reference.load(), target) for case in cases]
            self._timing_cases = cases

        try:
            self._checks = [case.check_against(reference.load(), target) for case in operation.cases(target)]
        except Exception as error:
            raise KernelError(f"The reference kernel for {self._name} fails on the CPU: {_describe(error)}") from error
        # For these the reference runs on the GPU. If it fails there, as for lack of memory, it is still the last
        # resort, and the candidates keep their order of preference.
        if timed and operation.timing_cases and timing.can_time(target.device):
            judge = dataclasses.replace(reference, name="timing-reference")
            self._large_cases_failed = not self._attempt(judge, add_timing_cases)

    def _best(self, candidates: list[KernelCandidate], fallback: ChosenKernel | None = None) -> ChosenKernel | None:
        """The fastest that passes, or the first that passes if there is nothing to time."""
        if self._timing_cases and len(candidates) > 1:
            seconds = {candidate.name: self._seconds(candidate, fallback) for candidate in candidates}
            candidates = sorted(candidates, key=lambda candidate: seconds[candidate.name])
        for candidate in candidates:
            if (loaded := self._check(candidate, fallback)) and self._warm_up(candidate):
                return loaded
        return None

    def _check(self, candidate: KernelCandidate, fallback: ChosenKernel | None) -> ChosenKernel | None:
        def run_cases() -> None:
            kernel = candidate.load(fallback and fallback.kernel)
            # The last resort need only be right: some of torch's operators sum in no fixed order on a GPU.
            repeats = 0 if candidate is self._operation.reference else REPEATS[self._target.platform]
            errors = [error for check in self._checks if (error := check(kernel, repeats)) is not None]
            delegate = fallback if candidate.takes_fallback else None
            capturable = candidate.capturable and (delegate is None or delegate.capturable)
            self._passed[candidate.name] = ChosenKernel(candidate, kernel, capturable)
            self._record(candidate, status="passed", error=max(errors, default=None))

        if candidate.name not in self._passed:
            self._attempt(candidate, run_cases)
        return self._passed.get(candidate.name)

    def _seconds(self, candidate: KernelCandidate, fallback: ChosenKernel | None) -> float:
        """Infinite for a candidate that is out. One whose time is cached is not run until it comes first."""

        def measure(kernel: Any) -> None:
            runs = (partial(case.call, kernel, *case.inputs_on(self._target.device)) for case in self._timing_cases)
            seconds = sum(
                map(timing.replayed_seconds if self._operation.timed_in_graph else timing.median_seconds, runs)
            )
            self._times.put(self._id(candidate), seconds)
            self._record(candidate, seconds=seconds)

        if self._is_out(candidate):
            return math.inf
        if candidate.name not in self.trials or self.trials[candidate.name].seconds is None:
            if cached := self._times.get(self._id(candidate)):
                self._record(candidate, seconds=cached, cached=True)
            elif loaded := self._check(candidate, fallback):
                self._attempt(candidate, partial(measure, loaded.kernel))
        return self.trials[candidate.name].seconds or math.inf

    def _warm_up(self, candidate: KernelCandidate) -> bool:
        def warm_up(path: str) -> None:
            resolve_name(path)(self._target.device, self._target.dtype, self._target.shapes)

        return candidate.warm_up is None or self._attempt(candidate, partial(warm_up, candidate.warm_up))

    def _attempt(self, candidate: KernelCandidate, action: Callable[[], None]) -> bool:
        """Runs `action`, unless the candidate is out already. If that raises, the candidate has failed."""
        if self._is_out(candidate):
            return False
        self._announce(self._id(candidate))
        try:
            action()
            if self._target.device.type == "cuda":
                torch.cuda.synchronize()  # so that a fault is not blamed on the next candidate
        except Exception as error:
            if not is_usable(self._target.device):
                raise PoisonedContext(self._id(candidate), _describe(error)) from error
            self._passed.pop(candidate.name, None)
            self._record(candidate, status="failed", reason=_describe(error), error=None, seconds=None, cached=False)
            return False
        return True

    def _is_out(self, candidate: KernelCandidate) -> bool:
        if candidate.unavailable:
            self._record(candidate, status="unavailable", reason=candidate.unavailable)
        elif self._id(candidate) in self._excluded:
            self._record(candidate, status="failed", reason=self._excluded[self._id(candidate)])
        return candidate.name in self.trials and self.trials[candidate.name].status in ("failed", "unavailable")

    def _record(self, candidate: KernelCandidate, **facts: Any) -> None:
        earlier = self.trials.get(candidate.name) or KernelTrial(self._name, candidate.name, "passed")
        self.trials[candidate.name] = dataclasses.replace(earlier, **facts)

    def _id(self, candidate: KernelCandidate) -> str:
        return f"{self._name}/{candidate.name}"

    def _refusal(self, pinned: str | None) -> str:
        where = f"{self._name} on {device_name(self._target.device)}"
        out = [trial for trial in self.trials.values() if trial.status in ("failed", "unavailable")]
        reasons = "; ".join(f"{trial.name} {trial.status}: {trial.reason}" for trial in out)
        if pinned is None:
            return f"No kernel works for {where}: {reasons}"
        return f"The attention backend is pinned to {pinned}, which cannot run {where}: {reasons or 'it needs a GPU'}"


def _describe(error: Exception) -> str:
    """One line. A long one keeps both ends, since Triton puts the cause last and CUDA puts it first."""
    text = " ".join(str(error).split())
    if len(text) > MAX_REASON:
        text = f"{text[: MAX_REASON // 2]} ... {text[-MAX_REASON // 2 :]}"
    return text if isinstance(error, WrongResult) else f"{type(error).__name__}: {text}"
