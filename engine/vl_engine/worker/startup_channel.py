"""A rank's connections while it starts: to its supervisor, and to the other ranks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection

from vl_engine.errors import StartupError
from vl_engine.protocol.startup import CandidateCrashed, StageStarted, StartupReport, TrialStarted
from vl_engine.worker.peers import Peers
from vl_kernels import KernelTrial


class StartupChannel:
    def __init__(
        self, rank: int, supervisor: Connection, peers: Sequence[Connection], excluded: Mapping[str, str]
    ) -> None:
        """`peers` are rank 0's connections to the others, or another rank's one to rank 0."""
        self.excluded = excluded  # the candidates that stopped an earlier start, and how
        self.failures: set[tuple[str, str]] = set()  # operation and candidate, on any rank
        self._rank, self._supervisor = rank, supervisor
        self.all_gather = Peers(rank, peers).all_gather

    def report(self, lines: Sequence[str], warnings: Sequence[str] = ()) -> None:
        """Rank 0 speaks for all."""
        if not self._rank:
            self._supervisor.send(StartupReport(tuple(lines), tuple(warnings)))

    def report_trials(self, lines: Sequence[str], trials: Sequence[KernelTrial], device: str) -> None:
        """Reports rank 0's `lines`, with a warning for each candidate that failed on any rank."""
        warnings = []
        for rank, failed in enumerate(self.all_gather([trial for trial in trials if trial.status == "failed"])):
            self.failures |= {(trial.operation, trial.name) for trial in failed}
            warnings += [
                f"{trial.candidate_id} failed the self-test on rank {rank} ({device}), and is not used: {trial.reason}"
                for trial in failed
            ]
        self.report(lines, warnings)

    def announce(self, candidate_id: str | None) -> None:
        self._supervisor.send(TrialStarted(candidate_id))

    @contextlib.contextmanager
    def timed_stage(self, description: str) -> Iterator[None]:
        self._supervisor.send(StageStarted(description))
        yield
        self._supervisor.send(StageStarted(None))

    @contextlib.contextmanager
    def risky_trial(self, candidate_id: str) -> Iterator[None]:
        """For work after whose failure neither the device nor the other ranks can be trusted."""
        self.announce(candidate_id)
        try:
            yield
        except (StartupError, EOFError, ConnectionError):
            raise
        except Exception as error:
            raise CandidateCrashed(candidate_id, " ".join(f"{type(error).__name__}: {error}".split())[:300]) from error
        self.announce(None)
