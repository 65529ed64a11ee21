"""What the ranks and their supervisor tell each other during start-up."""

from dataclasses import dataclass
from pathlib import Path

from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError

# The id of torch's expandable segments, which the ranks try as they try a kernel: some vGPU drivers refuse them.
EXPANDABLE_SEGMENTS = "allocator/expandable_segments"


@dataclass(frozen=True)
class RankAssignment:
    """What a rank reads from its standard input."""

    settings: EngineSettings
    rank: int
    rendezvous: Path
    engine_fd: int  # to the engine. Rank 0 serves it; the others only report on their start.
    peer_fds: tuple[int, ...]  # rank 0's to each follower, or a follower's to rank 0
    excluded: dict[str, str]  # the self-test's candidates that stopped an earlier start, and how
    measure_rates: bool = False  # time some made-up requests before serving


@dataclass(frozen=True)
class TrialStarted:
    """The self-test is about to run this candidate, which is to blame if the rank crashes or hangs. None: no more."""

    candidate_id: str | None


@dataclass(frozen=True)
class StageStarted:
    """The rank begins work that has no alternative, so start-up fails if it hangs. None: that work is over."""

    description: str | None  # completes "while ..."


@dataclass(frozen=True)
class StartupReport:
    """A part of what start-up found, for the log and for `vl-serve doctor`."""

    lines: tuple[str, ...]
    warnings: tuple[str, ...] = ()


class CandidateCrashed(StartupError):
    """A candidate left its rank unusable. The ranks must start again without it."""

    def __init__(self, candidate_id: str, reason: str) -> None:
        super().__init__(candidate_id, reason)
        self.candidate_id, self.reason = candidate_id, reason

    def __str__(self) -> str:
        return f"{self.candidate_id} stopped its rank during the self-test: {self.reason}"
