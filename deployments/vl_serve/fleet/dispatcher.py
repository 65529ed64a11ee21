"""The dispatcher: admits a request, sends it to a replica, and resumes it on another if that replica is lost."""

import asyncio
import contextvars
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Mapping

from vl_engine.protocol.messages import MediaFile
from vl_engine.protocol.request import Request, SchedulingClass, Update
from vl_serve.fleet.admission import AdmissionController
from vl_serve.fleet.attempt import Attempt, ReplicaLostError
from vl_serve.fleet.backend import UnavailableError
from vl_serve.fleet.failover import Quarantine, RetryBudget, StreamProgress
from vl_serve.fleet.health import ReplicaHealth
from vl_serve.fleet.interfaces import Clock, ReplicaTransport
from vl_serve.fleet.queue import RequestQueue
from vl_serve.fleet.replica.channel import ConnectionEvent, ReplicaConnection
from vl_serve.fleet.replica.cost import RequestProfile
from vl_serve.fleet.replica.messages import (
    NO_ATTEMPT,
    AdapterUnavailable,
    EngineHung,
    EngineLost,
    FileNeeded,
    LoadUpdate,
    ReplicaMessage,
    ReplicaReport,
)
from vl_serve.fleet.settings import FleetSettings
from vl_serve.fleet.state import FleetState
from vl_serve.telemetry.metrics import IngressMetrics
from vl_serve.telemetry.requests import RequestRecord

logger = logging.getLogger("ray.serve")

LAST_UPDATE_TIMEOUT_S = 10.0  # a send's end and its last updates travel separately, and either may come first
ACCEPT_TIMEOUT_S = 5.0  # for a replica to accept a request that was sent to it, which takes milliseconds
RETRY_PAUSE_S = 0.25  # after an attempt that no replica accepted
_HASH_INLINE_TOKENS = 4096  # hashing a longer prompt would block the event loop for over 5 ms


class Dispatcher:
    """Runs one ingress's requests on the fleet, from one event loop. It implements `ReplicaSelector`."""

    def __init__(
        self,
        transport: ReplicaTransport,
        fleet: FleetState,
        settings: FleetSettings,
        metrics: IngressMetrics,
        clock: Clock = time,
    ) -> None:
        self._transport, self._fleet = transport, fleet
        self._settings, self._metrics, self._clock = settings, metrics, clock
        self._queue = RequestQueue(fleet, metrics, clock)
        self._quarantine = Quarantine()
        self._attempt_ids = itertools.count(NO_ATTEMPT + 1)
        self._attempts: dict[int, Attempt] = {}
        self._sends: dict[int, asyncio.Task[None]] = {}  # by attempt id; a send may outlive its attempt
        self.health = ReplicaHealth(fleet, clock)
        self.admission = AdmissionController(settings, metrics)

    def admit(self, scheduling: SchedulingClass = SchedulingClass(), service_s: float = 0) -> float:
        """See `Backend.admit` and `AdmissionController.admit`."""
        queue, table = self._queue.state(scheduling, service_s), self._fleet.table
        least_wait_s = table.least_wait_s(self._clock.time())
        return self.admission.admit(scheduling.tenant, queue, len(table), least_wait_s)

    async def stream(self, request: Request, record: RequestRecord | None = None) -> AsyncGenerator[list[Update], None]:
        """See `Backend.stream`."""
        self._refuse_if_quarantined(request)
        prompt_record = record.add_prompt(request) if record else None
        inline = len(request.prompt.token_ids) <= _HASH_INLINE_TOKENS
        profile = RequestProfile.of(request) if inline else await asyncio.to_thread(RequestProfile.of, request)
        modelled_s = 0.0
        if not (record and record.admitted):
            modelled_s = self.admit(request.scheduling, self._queue.service_s(profile))
        if record:
            record.admitted = True

        progress, retries, remainder = StreamProgress(request), RetryBudget(), request
        avoid: set[str] = set()
        admitted_at = self._clock.monotonic()
        deadline = admitted_at + self._settings.replica_timeout_s
        with self.admission.holding_files(request):
            while True:
                if (now := self._clock.monotonic()) >= deadline:
                    raise self._late()
                attempt = Attempt(next(self._attempt_ids), remainder, prompt_record, deadline - now, now)
                self._queue.add(attempt.id, profile, avoid, resumed=remainder is not request)
                self._start_attempt(attempt, remainder.without_files(), profile, retries.isolated)
                progressed = False
                try:
                    while not progress.finished:
                        updates, now = await attempt.read(), self._clock.monotonic()
                        if not progressed and remainder is request and (report := updates[0].report):
                            waited_s = attempt.accepted_at - admitted_at + report.timings.queue
                            self.admission.correction.observe(modelled_s, waited_s)
                        progressed = True
                        for update in updates:
                            progress.add(update, now)
                        if prompt_record:
                            prompt_record.observe(updates, now)
                        yield updates
                    return
                except ReplicaLostError as error:
                    logger.warning("Request %s lost replica %s: %s", request.id, attempt.booked, error)
                finally:
                    avoid = self._end_attempt(attempt, abort=not progress.finished)

                if attempt.replica is None or attempt.passed_on:
                    avoid.update(filter(None, [attempt.replica]))
                    deadline = attempt.deadline
                    self._count_rejection(retries)
                    await asyncio.sleep(RETRY_PAUSE_S)
                else:
                    self._count_failover(request, attempt, retries, progressed)
                    avoid.add(attempt.replica)
                    remainder = progress.remainder()
                    profile = RequestProfile.of(remainder, profile.prefix_hashes)
                    deadline = self._clock.monotonic() + self._settings.replica_timeout_s
                self._refuse_if_quarantined(request)  # a copy of it may have crashed an engine meanwhile

    def update_replicas(self, reports: Mapping[str, ReplicaReport | None]) -> None:
        was_leaving = set(self._fleet.leaving)  # Serve unlists one in the very update that lists its replacement
        self._fleet.update(reports, self._clock.monotonic())
        self._move_off(was_leaving | self._fleet.leaving)

    def mark_dead(self, replica: str) -> None:
        self.health.mark_dead(replica)

    async def choose_replica(self, attempt_id: int) -> str | None:
        attempt = self._attempts.get(attempt_id)
        if attempt and attempt.booked and not attempt.connection:
            self._enqueue(attempt)
        replica = await self._queue.book(attempt_id)
        if replica is None:
            if attempt_id not in self._attempts and (send := self._sends.get(attempt_id)):
                send.cancel()  # or the transport would go on asking
        elif attempt and attempt_id in self._attempts and not attempt.connection:
            if not attempt.had_turn:  # its wait in line does not count
                attempt.deadline = self._clock.monotonic() + attempt.timeout_s
            attempt.booked, attempt.had_turn = replica, True
            attempt.set_timeout(ACCEPT_TIMEOUT_S, self._on_not_accepted)
        return replica

    def on_message(self, attempt_id: int, message: ReplicaMessage | ConnectionEvent, source: ReplicaConnection) -> None:
        """Takes a message from a token connection."""
        attempt = self._attempts.get(attempt_id)
        if isinstance(message, Update):
            if attempt and attempt.connection is source and not attempt.failure:
                attempt.add(message)
        elif isinstance(message, LoadUpdate):
            self._fleet.set_load(message)
            if attempt and not attempt.connection and not attempt.failure:
                self._on_accepted(attempt, source)
            elif attempt_id != NO_ATTEMPT:  # the client has left, or Serve resent the request after its replica died
                source.abort(attempt_id)
                self.health.resume(source.replica)  # if it was suspended for accepting this one late
                if attempt:
                    self._on_replica_lost(attempt, "the request was sent twice")
            if message.leaving:
                self._move_off(self._fleet.leaving)
        elif isinstance(message, ConnectionEvent):
            self._on_connection_event(message, source)
        elif attempt is None:
            return
        elif isinstance(message, FileNeeded):
            if attempt.request and (file := attempt.request.file(message.key)):
                source.send_file(MediaFile(message.key, file))
        elif isinstance(message, AdapterUnavailable):
            attempt.passed_on = not attempt.failure
            attempt.fail(ReplicaLostError(message.reason))
        elif isinstance(message, EngineLost):
            self.mark_dead(source.replica)
            attempt.engine_lost = message
            attempt.fail(ReplicaLostError(message.reason))
        elif isinstance(message, EngineHung):
            if self._fleet.table and source.replica not in self._fleet.table and not attempt.failure:
                attempt.drained = True  # its engine may only be slow, so this is no death
                attempt.fail(ReplicaLostError(f"its engine has been silent for {message.silent_s:g} s"))
        else:
            attempt.fail(message)

    def _refuse_if_quarantined(self, request: Request) -> None:
        if self._quarantine.holds(request, self._clock.monotonic()):
            raise UnavailableError("Two engines died while running this request, so it is not accepted again for now.")

    def _late(self) -> UnavailableError:
        return UnavailableError(f"No engine replica took the request within {self._settings.replica_timeout_s:g} s.")

    def _enqueue(self, attempt: Attempt) -> None:
        attempt.booked = None
        attempt.set_timeout(attempt.deadline - self._clock.monotonic(), self._on_deadline)

    def _on_deadline(self, attempt: Attempt) -> None:
        """The wait behind other requests has no limit, so the timeout counts from when a replica was last up."""
        up_at = self._clock.monotonic() if self._fleet.table else self._fleet.serving_until
        if attempt.had_turn or (deadline := up_at + self._settings.replica_timeout_s) <= attempt.deadline:
            attempt.fail(self._late())
        else:
            attempt.deadline = deadline
            self._enqueue(attempt)

    def _start_attempt(self, attempt: Attempt, request: Request, profile: RequestProfile, isolated: bool) -> None:
        self._attempts[attempt.id] = attempt
        self._enqueue(attempt)
        # In the HTTP request's context, Serve would give all its prompts one id, and route only the first of them.
        send = asyncio.create_task(self._send(attempt, request, profile, isolated), context=contextvars.Context())
        self._sends[attempt.id] = send
        send.add_done_callback(lambda _: self._sends.pop(attempt.id))

    def _end_attempt(self, attempt: Attempt, abort: bool) -> set[str]:
        """Frees all that the attempt holds, and returns the replicas that a retry should avoid."""
        del self._attempts[attempt.id]
        attempt.close()
        if attempt.connection and abort:
            attempt.connection.abort(attempt.id)
        # A replica that does not answer would never end the call, which the autoscaler counts.
        is_silent = not attempt.connection or self.health.is_suspended(attempt.replica)
        if is_silent and (send := self._sends.get(attempt.id)):
            send.cancel()
        return self._queue.remove(attempt.id)

    async def _send(self, attempt: Attempt, request: Request, profile: RequestProfile, isolated: bool) -> None:
        try:
            await self._transport.send(attempt.id, request, profile, isolated)
        except asyncio.CancelledError:
            self._on_replica_lost(attempt, "the send was cancelled")
            raise
        except UnavailableError as error:
            attempt.fail(error)
        except Exception as error:
            self._on_replica_lost(attempt, str(error).strip().rpartition("\n")[2])  # a traceback's last line
        else:
            if attempt.id in self._attempts:
                lost = ReplicaLostError("its last updates never came")
                attempt.set_timeout(LAST_UPDATE_TIMEOUT_S, lambda attempt: attempt.fail(lost))

    def _on_accepted(self, attempt: Attempt, source: ReplicaConnection) -> None:
        attempt.connection, attempt.accepted_at = source, self._clock.monotonic()
        attempt.clear_timeout()
        self._queue.release(attempt.id)
        if attempt.record:
            attempt.record.placed(source.replica)

    def _on_not_accepted(self, attempt: Attempt) -> None:
        if attempt.booked:
            self.health.suspend(attempt.booked)
        attempt.fail(ReplicaLostError(f"it did not accept the request within {ACCEPT_TIMEOUT_S:g} s"))

    def _on_connection_event(self, event: ConnectionEvent, source: ReplicaConnection) -> None:
        if event is ConnectionEvent.HEARD:
            self.health.resume(source.replica)
            return
        if event is ConnectionEvent.SILENT:
            self.health.suspend(source.replica)
        self.health.note_loss(source.replica)
        for attempt in self._attempts.values():
            on_its_way = event is ConnectionEvent.SILENT and not attempt.connection and attempt.booked == source.replica
            if attempt.connection is source or on_its_way:
                self._on_replica_lost(attempt, event.value)

    def _move_off(self, leaving: set[str]) -> None:
        if replaced := {name for name in leaving if self._fleet.table and name not in self._fleet.table}:
            for attempt in self._attempts.values():
                if attempt.replica in replaced:
                    self._on_replica_lost(attempt, "its node is about to go")

    def _on_replica_lost(self, attempt: Attempt, reason: str) -> None:
        if not attempt.failure:
            # Serve stops listing a replica before it drains it, but only some time after it dies.
            attempt.drained = attempt.replica not in self._fleet.listed or attempt.replica in self._fleet.leaving
            attempt.fail(ReplicaLostError(reason))

    def _count_rejection(self, retries: RetryBudget) -> None:
        """Raises UnavailableError if the request gets no further attempt."""
        retries.add_rejection()
        if not retries.allow_retry(self._settings.max_failovers):
            raise UnavailableError("No engine replica could take the request. The server's log says why.")

    def _count_failover(self, request: Request, attempt: Attempt, retries: RetryBudget, progressed: bool) -> None:
        """Raises UnavailableError if the request gets no further attempt."""
        retries.add_loss(attempt.drained, progressed, attempt.engine_lost)
        if retries.crashed_engine:
            self._quarantine.add(request, self._clock.monotonic())
        if not retries.allow_retry(self._settings.max_failovers):
            raise UnavailableError("The engine running this request stopped, and the request is out of retries.")
        self._metrics.failovers["drain" if attempt.drained else "death"] += 1
        if attempt.record:
            attempt.record.failed_over()
