"""What an ingress and an engine replica send each other."""

import dataclasses
import pickle
import zlib
from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from vl_engine import sampling_params
from vl_engine.config.settings import EngineSettings
from vl_engine.protocol import messages, request
from vl_engine.protocol import stats as engine_stats
from vl_engine.protocol.request import Failure, Request, Update
from vl_engine.protocol.stats import Counters, EngineInfo, EngineStats
from vl_serve.fleet.replica import cost
from vl_serve.fleet.replica.cost import AdapterProfile, ReplicaLoad, RequestProfile, WorkByClass
from vl_serve.telemetry.metrics import ReplicaMetrics

NO_ATTEMPT = 0  # the attempt id of a message that concerns no request


def checkpoint_name(settings: EngineSettings) -> str:
    """An ingress uses only the replicas that agree with it on this, since an update runs old and new side by side."""
    return f"{settings.model}@{settings.revision}"


@dataclass(frozen=True)
class ListenerAddress:
    """Where an ingress accepts token connections, and the secret that opens one."""

    host: str
    port: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class ReplicaRequest:
    """The argument of `EngineReplica.generate`: one attempt to run a request."""

    request: Request  # without its files
    profile: RequestProfile
    reply_to: ListenerAddress
    attempt_id: int  # unique for `reply_to`
    isolated: bool = False  # an engine died before giving it a token, so it must not start beside another such request
    checkpoint: str | None = None  # the `checkpoint_name` that its tokens are for


class LoadUpdate(NamedTuple):
    """A replica's current load. Sent with an attempt's id, it also accepts that attempt, which the load includes."""

    replica: str
    load: ReplicaLoad
    waiting: WorkByClass
    leaving: bool = False
    hung: bool = False


class FileNeeded(NamedTuple):
    """The engine has no embedding of one of the attempt's images or videos."""

    key: bytes


class AdapterUnavailable(NamedTuple):
    """The replica has accepted the attempt, but cannot get its adapter. It is healthy, and another replica may."""

    reason: str


CrashCause = Literal["this request", "another request"]


class EngineLost(NamedTuple):
    """The engine has died. The cause is known if that happened during an isolated retry."""

    reason: str
    cause: CrashCause | None = None


class EngineHung(NamedTuple):
    """The attempt should move if there is another replica. It is repeated while the engine hangs."""

    silent_s: float


# From a replica, on a token connection.
ReplicaMessage = Update | LoadUpdate | FileNeeded | AdapterUnavailable | EngineLost | EngineHung | Failure


@dataclass(frozen=True)
class ReplicaReport:
    """A replica's periodic report to every ingress, carried by Serve's routing stats."""

    load: ReplicaLoad
    healthy: bool
    info: EngineInfo
    counters: Counters
    running: int
    waiting: int
    kv_used_tokens: int
    cached: bytes = field(
        repr=False
    )  # the fingerprints of cached prefixes, embeddings and adapters, as distinct uint64s
    waiting_work: WorkByClass = field(default_factory=dict)
    leaving: bool = False  # its node is about to go, so its streams should move
    hung: bool = False  # its engine has stopped working, and may yet come back
    start_s: float = 0.0  # from Serve's request for this replica until it was ready
    adapters_on_device: int = 0
    adapters_on_disk: int = 0
    checkpoint: str | None = None  # see `checkpoint_name`

    @classmethod
    def of(
        cls, info: EngineInfo, stats: EngineStats, load: ReplicaLoad, healthy: bool, copied: Collection[bytes] = ()
    ) -> Self:
        """`copied` holds the digests of the adapters whose files are on the replica's node."""
        adapters = {AdapterProfile.of(digest).slot_key for digest in stats.adapters}
        adapters |= {AdapterProfile.of(digest).file_key for digest in copied}
        cached = array("Q", stats.cached_prefixes | stats.cached_media | adapters).tobytes()
        report = cls(load, healthy, info, stats.counters, stats.running, stats.waiting, stats.kv_used_tokens, cached)
        return dataclasses.replace(report, adapters_on_device=len(stats.adapters), adapters_on_disk=len(copied))

    def routing_stats(self) -> dict[str, Any]:
        """Pickled here, so that an ingress of another release can leave it unread."""
        return {"protocol": PROTOCOL, "pickled_report": pickle.dumps(self)}

    @classmethod
    def from_routing_stats(cls, values: Mapping[str, Any] | None) -> Self | None:
        """None before a replica's first report. Raises ValueError if it runs another release."""
        if values and values.get("protocol") != PROTOCOL:
            raise ValueError("another release")
        return pickle.loads(values["pickled_report"]) if values else None

    def metrics(self) -> ReplicaMetrics:
        return ReplicaMetrics(
            healthy=self.healthy,
            counters=self.counters,
            backlog_seconds=float(cost.wait_s(self.load, choices=0)),
            kv_usage_ratio=self.kv_used_tokens / self.info.kv_tokens,
            running_sequences=self.running,
            waiting_sequences=self.waiting,
            start_seconds=self.start_s,
            adapters_on_device=self.adapters_on_device,
            adapters_on_disk=self.adapters_on_disk,
            kernel_fallbacks=self.info.kernel_fallbacks,
        )


def _layouts(*namespaces: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """The name and the fields of each dataclass and named tuple."""
    classes = [each for namespace in namespaces for each in namespace.values() if isinstance(each, type)]
    fields = {
        f"{each.__module__}.{each.__name__}": [item.name for item in dataclasses.fields(each)]
        if dataclasses.is_dataclass(each)
        else list(getattr(each, "_fields", ()))
        for each in classes
    }
    return sorted((name, names) for name, names in fields.items() if names)


# An ingress and a replica work together only if this is equal. It follows the messages' fields by itself; raise the
# first number when a field's meaning or a `PixelSource` changes.
_MODULES = (cost, messages, request, sampling_params, engine_stats)
PROTOCOL = zlib.crc32(repr((2, _layouts(globals(), *map(vars, _MODULES)))).encode())
