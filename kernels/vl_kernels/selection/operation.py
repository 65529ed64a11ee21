"""The declaration of an operation: its reference kernel, its test cases and its candidates."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from vl_kernels.selection.candidates import CandidateSource, KernelCandidate, KernelTarget
from vl_kernels.selection.comparison import KernelCase, KernelCheck

KernelT = TypeVar("KernelT")

# The CUDA graphs of steps that only decode, of steps with prefill chunks, of either with adapters, and of the ViT.
GraphKind = Literal["decode", "mixed", "adapter", "vision"]
DECODER_GRAPHS: frozenset[GraphKind] = frozenset({"decode", "mixed", "adapter"})
VISION_GRAPHS: frozenset[GraphKind] = frozenset({"vision"})
ALL_GRAPHS = DECODER_GRAPHS | VISION_GRAPHS


class Case(Protocol):
    """Usually a `KernelCase`. An operation whose results cannot be compared by a tolerance brings its own."""

    def check_against(self, reference: Any, target: KernelTarget) -> KernelCheck: ...


@dataclass(frozen=True)
class Operation(Generic[KernelT]):
    """A class attribute of `Kernels`. On an instance, the attribute of the same name is the chosen kernel."""

    reference: KernelCandidate  # the judge of the candidates, and the last resort
    cases: Callable[[KernelTarget], Iterable[Case]]
    candidates: tuple[CandidateSource, ...]  # in order of preference
    _: KW_ONLY
    graphs: frozenset[GraphKind] = ALL_GRAPHS  # that hold it, and are off if its kernel cannot be captured
    # With these, the fastest candidate on a GPU is chosen, not the first. They are checked too.
    timing_cases: Callable[[KernelTarget], Iterable[KernelCase]] | None = None
    timed_in_graph: bool = False  # for a kernel so short that its launch is most of its time
    backends: tuple[str, ...] = ()  # the values of `attention_backend` that pin this operation
    needed: Callable[[KernelTarget], bool] = lambda target: True  # if not, the self-test leaves it out

    def candidates_for(self, target: KernelTarget) -> Iterator[KernelCandidate]:
        return (candidate for source in self.candidates for candidate in source(target))

    def __get__(self, kernels: object, owner: type | None = None) -> KernelT:
        """Reached only for an operation that was left out, which gets its reference kernel."""
        return self.reference.load()


@dataclass(frozen=True)
class ChosenKernel:
    candidate: KernelCandidate
    kernel: Any
    capturable: bool  # it and its fallback
