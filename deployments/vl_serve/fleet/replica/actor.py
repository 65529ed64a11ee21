"""An engine replica: the Serve actor around one engine, which starts its own ranks on the actor's GPUs."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.core.heap import map_large_buffers
from vl_engine.errors import EngineDeadError, EngineError, RequestError, StartupError
from vl_engine.protocol.request import Failure, Request, Update
from vl_engine.protocol.stats import EngineStats
from vl_serve.adapters.copies import AdapterCopies
from vl_serve.adapters.deployment import CatalogClient, folder_for_copies
from vl_serve.fleet.autoscaler import START_KEY
from vl_serve.fleet.replica.channel import TokenSender
from vl_serve.fleet.replica.messages import (
    NO_ATTEMPT,
    AdapterUnavailable,
    CrashCause,
    EngineHung,
    EngineLost,
    FileNeeded,
    ListenerAddress,
    LoadUpdate,
    ReplicaReport,
    ReplicaRequest,
    checkpoint_name,
)
from vl_serve.fleet.replica.meter import LoadMeter
from vl_serve.fleet.replica.node import start_duration_s, wait_for_node_drain
from vl_serve.fleet.replica.watchdog import TICK_S, Watchdog, cpu_seconds
from vl_serve.ray_internals import bind_replica_port_to_node_address

_FIRST = -(2**63)  # the priority of an isolated retry, since the others wait for its first token


@dataclass(eq=False)
class _IngressConnection:
    """The token connection to one ingress, and the requests that answer on it."""

    connecting: "asyncio.Task[TokenSender]"
    requests: dict[int, "_OpenRequest"] = field(default_factory=dict)  # by attempt id


@dataclass(eq=False, slots=True)
class _OpenRequest:
    """A request that the replica has accepted and not finished."""

    id: str  # in the engine
    attempt_id: int
    sender: TokenSender
    unfinished: int  # choices
    ended: "asyncio.Future[None]"
    submitted: bool = False  # to the engine
    output_tokens: int = 0
    began: "asyncio.Future[None] | None" = None  # of an isolated retry: done at its first token
    came_in_silence: bool = False  # it was submitted to an engine that has not been heard since it fell silent

    @property
    def may_have_caused_stall(self) -> bool:
        """Such a request stays on a silent engine, since it would take as long on the next, or hang that too."""
        return self.submitted and not self.output_tokens and not self.came_in_silence

    def end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


def _show_engine_log() -> None:
    """The memory plan and the self-test's choices are logged as INFO, which Python would not print."""
    logger = logging.getLogger("vl_engine")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


class EngineReplica:
    """The class of the engine deployment. Every method but `_on_output` runs on the replica's event loop."""

    def __init__(
        self,
        engine_settings: EngineSettings,
        scaling: dict[str, float],
        hang_timeout_s: float,
        catalog: DeploymentHandle | None = None,
    ) -> None:
        """`scaling` holds the settings that the autoscaling policy reads from this replica's metrics."""
        bind_replica_port_to_node_address()
        map_large_buffers()
        gpus, ranks = len(ray.get_gpu_ids()), engine_settings.tensor_parallel_size
        # A replica that was given GPUs uses them or fails. For one that was not, any GPU in sight is another actor's.
        if engine_settings.device == "auto":
            engine_settings = engine_settings.replace(device="cuda" if gpus else "cpu")
        if engine_settings.device != "cpu" and gpus != ranks:
            raise StartupError(
                f"tensor_parallel_size is {ranks}, but the engine deployment's ray_actor_options.num_gpus is {gpus}. "
                "Make them equal, or set device to cpu."
            )
        self._name = serve.get_replica_context().replica_id.unique_id
        self._checkpoint = checkpoint_name(engine_settings)
        _show_engine_log()
        self._engine = EngineClient(engine_settings, measure_rates=True)
        self._meter = LoadMeter(self._engine.info.max_num_seqs, self._engine.info.max_loras)
        self._copies = AdapterCopies(CatalogClient(catalog), folder_for_copies()) if catalog else None
        self._ingresses: dict[ListenerAddress, _IngressConnection] = {}
        self._senders: dict[TokenSender, asyncio.Task[None]] = {}  # each with the task that reads its aborts
        self._outputs: deque[tuple[_OpenRequest, Update | Failure]] = deque()  # from the engine's reader thread
        self._forward_scheduled = False
        self._submitted = 0
        self._isolation = asyncio.Lock()
        self._isolated: _OpenRequest | None = None  # it stays set if the engine dies
        self._leaving = False
        self._sampled_at = time.monotonic()
        self._reported: tuple[EngineStats, ReplicaReport, dict[str, Any]] | None = None
        self._watchdog = Watchdog(hang_timeout_s, on_gpu=engine_settings.device != "cpu")
        self._watches: list[asyncio.Task[None]] = []
        self._start_s = start_duration_s()
        self._scaling = scaling | {START_KEY: self._start_s}

    async def generate(self, attempt: ReplicaRequest) -> AsyncIterator[None]:
        """Runs a request, and sends its output to `attempt.reply_to`.

        The call lasts as long as the request, so that Serve counts and drains it. It is an empty stream because, over
        gRPC, Serve retries a unary call whose replica dies, without limit.
        """
        await self._generate(attempt)
        return
        yield

    async def _generate(self, attempt: ReplicaRequest) -> None:
        if attempt.checkpoint not in (None, self._checkpoint):  # the ingress has not had its first report yet
            raise EngineError("it serves another model or revision")
        self._loop = asyncio.get_running_loop()
        if attempt.reply_to not in self._ingresses:
            self._ingresses[attempt.reply_to] = _IngressConnection(asyncio.create_task(self._connect(attempt.reply_to)))
        ingress = self._ingresses[attempt.reply_to]
        sender = await asyncio.shield(ingress.connecting)
        self._engine.check_health()
        if sender not in self._senders:
            raise ConnectionError("The connection to the ingress has closed.")

        self._submitted += 1
        request = dataclasses.replace(attempt.request, id=f"{attempt.request.id}/{self._submitted}")
        opened = _OpenRequest(request.id, attempt.attempt_id, sender, len(request.choices), self._loop.create_future())
        ingress.requests[opened.attempt_id] = opened
        self._meter.add(opened.id, attempt.profile, self._engine.stats)
        try:
            self._send_load(accepted=opened)
            async with self._adapter_on_this_node(request, opened) as request:
                if attempt.isolated:
                    await self._try(request, opened)
                elif not opened.ended.done():
                    self._submit(request, opened)
                await opened.ended
        finally:
            ingress.requests.pop(opened.attempt_id, None)
            if not opened.submitted:
                self._meter.withdraw(opened.id)
            elif opened.unfinished:
                self._engine.abort(opened.id)
            self._meter.remove(opened.id, None if opened.unfinished else opened.output_tokens)
            self._send_load()

    @contextlib.asynccontextmanager
    async def _adapter_on_this_node(self, request: Request, opened: _OpenRequest) -> AsyncIterator[Request]:
        """Gives the request with a local copy of its adapter's file, unless it has ended before that is here."""

        def pass_on(reason: str) -> None:
            opened.sender.post(opened.attempt_id, AdapterUnavailable(reason))
            opened.end()

        if not (adapter := request.prompt.adapter):
            yield request
        elif not self._copies or adapter.rank > (self._engine.settings.max_lora_rank or 0):
            pass_on(f"it has no slot of rank {adapter.rank}")  # during an update, the newer replicas have
            yield request
        else:
            with self._copies.use(adapter) as fetched:
                if not fetched.done():
                    either: list[asyncio.Future[Any]] = [fetched, opened.ended]
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not opened.ended.done():
                    if isinstance(local := fetched.result(), EngineError):
                        pass_on(str(local))
                    else:
                        request = dataclasses.replace(
                            request, prompt=dataclasses.replace(request.prompt, adapter=local)
                        )
                yield request

    def _submit(self, request: Request, opened: _OpenRequest) -> None:
        def fetch(key: bytes) -> None:
            self._loop.call_soon_threadsafe(opened.sender.post, opened.attempt_id, FileNeeded(key))

        try:
            self._engine.submit(request, functools.partial(self._on_output, opened), fetch)
        except (RequestError, EngineError) as failure:
            self._fail(opened, failure)
        else:
            opened.submitted = True
            opened.came_in_silence = self._watchdog.late_s > 0

    async def _try(self, request: Request, opened: _OpenRequest) -> None:
        """Runs a request to its first token with no other such request beside it, so that a death has one suspect."""
        async with self._isolation:
            if opened.ended.done():
                return
            opened.began = self._loop.create_future()
            urgent = request.scheduling._replace(priority=_FIRST, tenant_priority=_FIRST)
            self._submit(dataclasses.replace(request, scheduling=urgent), opened)
            if not opened.ended.done():
                self._isolated = opened
                try:
                    await asyncio.wait([opened.began, opened.ended], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    if opened.began.done() or self._is_healthy():
                        self._isolated = None

    async def announce_leaving(self) -> None:
        """Tells every ingress that this node is about to go. They move its streams as soon as another replica runs."""
        self._leaving = True
        self._broadcast(self._load_update())

    async def _leave_with_node(self) -> None:
        await wait_for_node_drain()
        await self.announce_leaving()

    async def _watch_engine(self) -> None:
        """Tells every ingress of an engine that falls silent, long before `stall_timeout_s` ends it."""
        stats = self._engine.stats
        while self._is_healthy():
            await asyncio.sleep(TICK_S)
            was_late, last, stats = self._watchdog.late_s, stats, self._engine.stats
            step_s = self._meter.longest_step_s(stats, self._engine.info.max_num_batched_tokens)
            self._watchdog.tick(stats is not last, cpu_seconds(self._engine.info.pids), step_s)
            if was_late and not self._watchdog.late_s:
                for opened in self._open_requests():
                    opened.came_in_silence = False
            if was_late or self._watchdog.late_s:
                self._broadcast(self._load_update())
            for opened in self._open_requests() if self._watchdog.hung else ():
                if self._watchdog.stopped or not opened.may_have_caused_stall:
                    opened.sender.post(opened.attempt_id, EngineHung(self._watchdog.late_s))

    def _open_requests(self) -> list[_OpenRequest]:
        return [opened for ingress in self._ingresses.values() for opened in ingress.requests.values()]

    async def check_health(self) -> None:
        if not self._watches:  # the constructor has no event loop, and Serve calls this right after it
            self._watches = [asyncio.create_task(self._leave_with_node()), asyncio.create_task(self._watch_engine())]
        self._engine.check_health()

    async def record_routing_stats(self) -> dict[str, Any]:
        stats, update, healthy = self._engine.stats, self._load_update(), self._is_healthy()
        copied = self._copies.digests if self._copies else frozenset()
        if self._reported:
            # Serve tells every ingress of each report that differs from the last, so an idle replica repeats itself.
            last_stats, last, values = self._reported
            idle = not any(load.sequences or load.backlog_s for load in (update.load, last.load))
            if (
                idle
                and healthy
                and stats == last_stats
                and (last.leaving, last.adapters_on_disk) == (self._leaving, len(copied))
            ):
                return values
        report = ReplicaReport.of(self._engine.info, stats, update.load, healthy, copied)
        report = dataclasses.replace(
            report, waiting_work=update.waiting, leaving=update.leaving, hung=update.hung, start_s=self._start_s
        )
        report = dataclasses.replace(report, checkpoint=self._checkpoint)
        self._reported = stats, report, report.routing_stats()
        return self._reported[2]

    async def record_autoscaling_stats(self) -> dict[str, float]:
        last, self._sampled_at = self._sampled_at, time.monotonic()
        stats = self._engine.stats
        demand = self._meter.demand(self._meter.load(stats, time.time()), self._sampled_at - last, stats)
        return {**demand._asdict(), **self._scaling}

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            engine.close()

    async def _connect(self, address: ListenerAddress) -> TokenSender:
        try:
            sender = await TokenSender.connect(address, self._name)
        except OSError as error:
            del self._ingresses[address]
            raise ConnectionError(f"Cannot reach the ingress at {address.host}:{address.port}: {error!r}") from None
        self._senders[sender] = asyncio.create_task(self._listen(address, sender))
        return sender

    async def _listen(self, address: ListenerAddress, sender: TokenSender) -> None:
        requests = self._ingresses[address].requests

        def abort(attempt_id: int) -> None:
            if opened := requests.get(attempt_id):
                opened.end()

        try:
            await sender.listen(abort, lambda file: self._engine.provide(file.key, file.source))
        finally:
            del self._ingresses[address], self._senders[sender]
            for opened in requests.values():
                if not opened.ended.done():
                    opened.ended.set_exception(ConnectionError("The connection to the ingress has closed."))

    def _on_output(self, opened: _OpenRequest, item: Update | Failure) -> None:
        """Runs on the engine's reader thread, and wakes the event loop once for a whole step's outputs."""
        self._outputs.append((opened, item))
        if not self._forward_scheduled:
            self._forward_scheduled = True
            self._loop.call_soon_threadsafe(self._forward)

    def _forward(self) -> None:
        self._forward_scheduled = False
        prefill_ended = False
        while self._outputs:
            opened, item = self._outputs.popleft()
            if opened.ended.done():
                continue
            if not isinstance(item, Update):
                self._fail(opened, item)
                continue
            opened.sender.post(opened.attempt_id, item)
            if not opened.output_tokens:
                if opened.began:
                    opened.began.set_result(None)
                self._meter.first_token(opened.id)
                prefill_ended = True
            opened.output_tokens += len(item.token_ids)
            if item.finish_reason:
                opened.unfinished -= 1
                if not opened.unfinished:
                    opened.end()
        if prefill_ended:
            self._send_load()

    def _fail(self, opened: _OpenRequest, failure: Failure) -> None:
        if isinstance(failure, EngineDeadError):
            opened.sender.post(opened.attempt_id, EngineLost(str(failure), self._crash_cause(opened)))
        else:
            opened.sender.post(opened.attempt_id, failure)
        opened.end()

    def _crash_cause(self, opened: _OpenRequest) -> CrashCause | None:
        if self._isolated is None:
            return None
        return "this request" if opened is self._isolated else "another request"

    def _is_healthy(self) -> bool:
        try:
            self._engine.check_health()
        except EngineDeadError:
            return False
        return True

    def _load_update(self) -> LoadUpdate:
        load = self._meter.load(self._engine.stats, time.time())
        # A step that is overdue is likely to take as long again.
        load = load._replace(backlog_s=load.backlog_s + self._watchdog.late_s)
        return LoadUpdate(self._name, load, self._meter.waiting_work(), self._leaving, self._watchdog.hung)

    def _send_load(self, accepted: _OpenRequest | None = None) -> None:
        """Acknowledges `accepted`, and tells every ingress of a change in load that they could not predict.

        Serve's routing stats take a second or more to arrive, in which several large images could be misrouted.
        """
        update = self._load_update()
        if accepted:
            accepted.sender.post(accepted.attempt_id, update)
        if self._meter.should_broadcast(update.load):
            self._broadcast(update)

    def _broadcast(self, update: LoadUpdate) -> None:
        for sender in self._senders:
            sender.post(NO_ATTEMPT, update)
