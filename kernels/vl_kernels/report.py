"""What the kernel self-test reports or raises. It imports no torch, and everything here can be pickled."""

from dataclasses import dataclass
from typing import Literal

ATTENTION_BACKENDS = ("auto", "triton", "flash", "cudnn", "reference")

TrialStatus = Literal["chosen", "passed", "failed", "unavailable"]


class KernelError(RuntimeError):
    """An operation has no kernel that works on this device, or the pinned attention backend does not."""


class PoisonedContext(RuntimeError):
    """A candidate broke the CUDA context. The process must restart, with the candidate excluded."""

    def __init__(self, candidate_id: str, reason: str) -> None:
        super().__init__(candidate_id, reason)
        self.candidate_id, self.reason = candidate_id, reason

    def __str__(self) -> str:
        return f"The kernel {self.candidate_id} broke the CUDA context: {self.reason}"


@dataclass(frozen=True)
class KernelTrial:
    """How one candidate for one operation fared."""

    operation: str
    name: str
    status: TrialStatus
    error: float | None = None  # its largest error against the reference, relative to the values' size
    reason: str = ""  # why it failed or is unavailable
    seconds: float | None = None  # its time on the timing cases, if the operation's candidates were timed
    cached: bool = False  # whether that time comes from an earlier start

    @property
    def candidate_id(self) -> str:
        return f"{self.operation}/{self.name}"

    def __str__(self) -> str:
        facts = [f"{self.operation}: {self.name} {self.status}"]
        if self.error is not None:
            facts.append(f"error {self.error:.1e}")
        if self.seconds is not None:
            facts.append(f"{self.seconds * 1000:.3f} ms" + (" (cached)" if self.cached else ""))
        return ", ".join(facts) + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class SelfTestReport:
    """The candidates that were considered. One that was never needed, such as an unused fallback, is not listed."""

    device: str  # the card's name, or "CPU"
    dtype: str
    trials: tuple[KernelTrial, ...]
    seconds: float  # of the whole self-test

    @property
    def chosen(self) -> dict[str, str]:
        """Each operation's kernel, by name."""
        return {trial.operation: trial.name for trial in self.trials if trial.status == "chosen"}

    @property
    def failures(self) -> tuple[KernelTrial, ...]:
        """What deserves a warning. An unavailable candidate does not."""
        return tuple(trial for trial in self.trials if trial.status == "failed")

    def lines(self) -> list[str]:
        heading = (
            f"Kernel self-test on {self.device} in {self.dtype}: {len(self.failures)} failed, {self.seconds:.2f} s"
        )
        return [heading, *(f"  {trial}" for trial in self.trials)]
