"""Admission control: when an ingress answers 429. A request's size plays no part, so large ones are not starved."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from vl_engine.inputs.media.budget import reporting_reads
from vl_engine.protocol.request import Request
from vl_serve.fleet.backend import OverloadedError
from vl_serve.fleet.fairness import has_room
from vl_serve.fleet.settings import FleetSettings
from vl_serve.telemetry.metrics import IngressMetrics

_MEMORY = 0.95  # of the correction, for each wait that it observes
_LEAST_RATIO, _MOST_RATIO = 0.5, 4.0
_TYPICAL_BOUND_S = 30.0  # the correction's scale where no bound is set, and it serves only `Retry-After`


class QueueState(NamedTuple):
    """The requests that one ingress holds until a replica has room, as a new request finds them."""

    requests: int
    work_s: float  # their total service time on one replica
    oldest_s: float  # how long the first of the new request's class has waited
    ahead: float = 1.0  # the share of all waiting work, the replicas' included, that goes before the new request
    own_requests: int = 0  # of its tenant
    tokens: int = 0  # in their prompts
    own_tokens: int = 0


def modelled_wait_s(queue: QueueState, replicas: int, least_wait_s: float) -> float:
    """How long a new request would wait for other requests' work. The wait for a first replica is not counted."""
    return queue.ahead * (least_wait_s + queue.work_s / replicas if replicas else queue.work_s)


def retry_after_s(
    queue: QueueState,
    replicas: int,
    least_wait_s: float,
    settings: FleetSettings,
    correction: float = 1.0,
    tenant: str = "",
) -> int | None:
    """None if the request is admitted, or else the seconds to give in its `Retry-After` header."""
    wait_s = correction * modelled_wait_s(queue, replicas, least_wait_s)
    if replicas and queue.oldest_s:
        # Other ingresses hold queues of their own, which show here only in how slowly this one moves.
        wait_s = max(wait_s, queue.ahead * least_wait_s + queue.oldest_s)
    fits = has_room(tenant, queue.own_requests + 1, queue.requests + 1, settings.max_waiting_requests)
    fits = fits and has_room(tenant, queue.own_tokens, queue.tokens, settings.max_waiting_tokens)
    bound_s = settings.max_queue_delay_s or math.inf
    if wait_s <= bound_s and fits:
        return None
    # By then half of the bound is free again, so that clients who retry do not meet a queue that is still full.
    return min(max(math.ceil(wait_s - min(wait_s, bound_s) / 2), 1), 60)


class WaitCorrection:
    """The ratio of recent requests' real waits to the modelled ones.

    The model counts device time alone, so it misses decoding, the host's work and whatever else shares the machine.
    """

    def __init__(self, bound_s: float) -> None:
        self._least_s = bound_s / 10  # shorter waits are mostly noise, and refuse no one
        self._modelled_s = self._observed_s = bound_s / 2

    @property
    def ratio(self) -> float:
        return self._observed_s / self._modelled_s

    def observe(self, modelled_s: float, observed_s: float) -> None:
        if modelled_s >= self._least_s:
            observed_s = min(max(observed_s, _LEAST_RATIO * modelled_s), _MOST_RATIO * modelled_s)
            self._modelled_s = _MEMORY * self._modelled_s + modelled_s
            self._observed_s = _MEMORY * self._observed_s + observed_s


class AdmissionController:
    """Applies one ingress's bounds: on the wait, on the requests held, and on their tokens and bytes of media."""

    def __init__(self, settings: FleetSettings, metrics: IngressMetrics) -> None:
        self.correction = WaitCorrection(settings.max_queue_delay_s or _TYPICAL_BOUND_S)
        self._settings, self._metrics = settings, metrics
        self._file_bytes: Counter[str] = Counter()  # by tenant
        self._lock = threading.RLock()  # for those bytes, since files are read in threads

    def admit(self, tenant: str, queue: QueueState, replicas: int, least_wait_s: float) -> float:
        """Returns the request's modelled wait, or 0 if there is no replica. Raises OverloadedError."""
        if seconds := retry_after_s(queue, replicas, least_wait_s, self._settings, self.correction.ratio, tenant):
            self._metrics.refusals += 1
            raise OverloadedError(seconds)
        return modelled_wait_s(queue, replicas, least_wait_s) if replicas else 0.0

    @contextlib.contextmanager
    def reading_files(self, tenant: str, uploaded: bool = False) -> Iterator[None]:
        """Counts the files of the prompts that are built in the block, as they arrive. See `Backend`."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            with self._lock:
                if not uploaded:
                    self._check_room(tenant, size, held)
                self._count(tenant, size)
                held += size

        try:
            with reporting_reads(hold):
                yield
        finally:
            self._count(tenant, -held)

    @contextlib.contextmanager
    def holding_files(self, request: Request) -> Iterator[None]:
        """The ingress keeps a request's files until it ends, since an engine may ask for them again."""
        tenant, size = request.scheduling.tenant, request.prompt.file_bytes
        self._count(tenant, size)
        try:
            yield
        finally:
            self._count(tenant, -size)

    def _check_room(self, tenant: str, size: int, held: int) -> None:
        """For a request that holds `held` bytes and wants `size` more. One that is alone always has room."""
        with self._lock:
            own, total = self._file_bytes[tenant], self._file_bytes.total()
        if (
            size
            and total > held
            and not has_room(tenant, own + size, total + size, self._settings.max_held_media_bytes)
        ):
            self._metrics.refusals += 1
            raise OverloadedError(5, "The server holds as many bytes of media as it may (max_held_media_bytes).")

    def _count(self, tenant: str, size: int) -> None:
        with self._lock:
            self._file_bytes[tenant] += size
            self._metrics.held_media_bytes += size
