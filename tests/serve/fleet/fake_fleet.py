"""A real dispatcher in front of scripted replicas, on an event loop whose clock jumps instead of waiting."""

import asyncio
import contextlib
import functools
import math
import selectors

from vl_engine.protocol.request import Choice, Prompt, Report, Request, SchedulingClass, Timings, Update
from vl_engine.protocol.stats import Counters, EngineInfo
from vl_engine.sampling_params import SamplingParams
from vl_serve.fleet.dispatcher import Dispatcher
from vl_serve.fleet.replica.cost import ReplicaLoad
from vl_serve.fleet.replica.messages import AdapterUnavailable, EngineLost, LoadUpdate, ReplicaReport
from vl_serve.fleet.settings import FleetSettings
from vl_serve.fleet.state import FleetState
from vl_serve.telemetry.requests import Telemetry

INFO = EngineInfo("cpu", "float32", 4096, 256, 512, 10**6, (1,))
HOP_S = 0.01  # from the router's choice to the replica
STEP_S = 0.1  # for each token
TOKEN_S = 0.001  # to prefill one prompt token


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:  # no timer is pending, so only a thread can wake the loop
            events = super().select(10)
            assert events, "every task is waiting, and nothing will wake one"
            return events
        self.now += timeout
        assert self.now < 3600, "the test has run for a simulated hour"
        return super().select(0)


class FakeTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.selector = JumpingSelector()
        self._due = set()
        super().__init__(self.selector)

    def call_at(self, when, *args, **kwargs):
        """Timers that are due at one moment run in the order in which they were set."""
        while when in self._due:
            when = math.nextafter(when, math.inf)
        self._due.add(when)
        return super().call_at(when, *args, **kwargs)

    def time(self):
        return self.selector.now


class LoopClock:
    def monotonic(self):
        return asyncio.get_running_loop().time()

    def time(self):
        return 1e6 + self.monotonic()


CLOCK = LoopClock()


def in_fake_time(test):
    """Runs an async test. An exception in a callback, or one that no task retrieves, fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        errors = []
        with asyncio.Runner(loop_factory=FakeTimeLoop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(test(*args, **kwargs))
        assert errors == []

    return run


def request(seed=1, prompt_tokens=32, max_tokens=5, n=1, **scheduling):
    """Requests with different seeds share no prefix."""
    choices = tuple(Choice(index, 10 * seed + index) for index in range(n))
    params = SamplingParams(n=n, max_tokens=max_tokens)
    return Request(f"r{seed}", Prompt([seed] * prompt_tokens), params, choices, SchedulingClass(**scheduling))


def token(choice, position):
    """As in the engine, it depends on the seed and the position alone."""
    return 1000 * choice.seed + position


def answer(request):
    return {c.index: [token(c, position) for position in range(request.params.max_tokens)] for c in request.choices}


class FakeReplica:
    """Also its own token connection."""

    def __init__(self, fleet, name, backlog_s):
        self.name, self.backlog_s, self._fleet = name, backlog_s, fleet
        self.received, self.aborted = [], []  # requests, and attempt ids
        self.reachable = True  # or else the transport asks for another replica, as Serve does
        self.rejects = False  # it raises before it accepts a request
        self.lacks_adapters = False  # it accepts a request, and then passes it on
        self.failure = None  # what it answers in place of accepting a request
        self.stops_for = None  # the id of a request that kills it
        self._stopped = None
        self.replica, self.files, self.leaving = name, [], False
        self.hung = False  # what it says of its engine
        self.waiting_work = {}  # by scheduling class
        self.queue_s = 0.0  # the wait that it reports with a first token
        self._isolation, self._isolated = asyncio.Lock(), None

    def abort(self, attempt_id):
        self.aborted.append(attempt_id)

    def send_file(self, file):
        self.files.append(file)

    def load_update(self):
        return LoadUpdate(self.name, self.load(), self.waiting_work, self.leaving, self.hung)

    def load(self):
        return ReplicaLoad(CLOCK.time(), self.backlog_s, prefill_token_s=TOKEN_S)

    def report(self):
        state = self.waiting_work, self.leaving, self.hung
        return ReplicaReport(self.load(), True, INFO, Counters(), 0, 0, 0, b"", *state)

    def post(self, attempt_id, message):
        self._fleet.dispatcher.on_message(attempt_id, message, self)

    def stop(self, how):
        """`how` is "crash" (of the actor), "engine" (of its engine alone), "drain", "silence" (of its tokens) or
        "freeze"."""
        self._stopped = how
        if how == "drain":
            self._fleet.remove(self.name)

    async def generate(self, attempt_id, request, isolated):
        self.received.append(request)
        if self._stopped == "freeze":
            await asyncio.Event().wait()
        if self.rejects or self._stopped in ("crash", "engine"):
            raise ConnectionError(f"{self.name} takes no request")
        if self.failure:
            return self.post(attempt_id, self.failure)
        self.post(attempt_id, self.load_update())
        if self.lacks_adapters:
            return self.post(attempt_id, AdapterUnavailable("its disk is full"))
        async with self._isolation if isolated else contextlib.nullcontext():
            if isolated and not self._stopped:
                self._isolated = attempt_id
            if request.id == self.stops_for:
                self.stop("engine")
            await asyncio.sleep(STEP_S)
            if isolated and not self._stopped:
                self._isolated = None
        positions = {choice: len(choice.output_ids) for choice in request.choices}
        while positions and attempt_id not in self.aborted:
            if self._stopped == "engine":
                cause = self._isolated and ("this request" if self._isolated == attempt_id else "another request")
                return self.post(attempt_id, EngineLost("The engine died.", cause))
            if self._stopped == "freeze":
                await asyncio.Event().wait()
            if self._stopped == "silence":
                return
            if self._stopped:
                raise RuntimeError(f"Traceback\n{self.name} has gone")
            for choice, position in list(positions.items()):
                last = position + 1 == request.params.max_tokens
                report = Report(timings=Timings(self.queue_s)) if last or position == len(choice.output_ids) else None
                reason = "length" if last else None
                self.post(attempt_id, Update(choice.index, [token(choice, position)], "", None, reason, None, report))
                positions[choice] += 1
                if last:
                    del positions[choice]
            await asyncio.sleep(STEP_S if positions else 0)


class FakeFleet:
    """The dispatcher's transport. `backlogs` names the replicas, each with the seconds of work that it reports."""

    def __init__(self, backlogs, **settings):
        self.state, self.telemetry = FleetState(0, CLOCK), Telemetry("test", log_requests=False)
        self.metrics = self.telemetry.counts
        self.dispatcher = Dispatcher(self, self.state, FleetSettings(**settings), self.metrics, CLOCK)
        self.replicas, self._listed = {}, []
        self.open_sends = 0
        for name, backlog_s in backlogs.items():
            self.add(name, backlog_s)

    def __getitem__(self, name):
        return self.replicas[name]

    def add(self, name, backlog_s=0.0, replaces=None):
        self.replicas[name] = FakeReplica(self, name, backlog_s)
        self._listed = [*(each for each in self._listed if each != replaces), name]
        self.publish()

    def remove(self, name):
        self._listed.remove(name)
        self.publish()

    def publish(self):
        self.dispatcher.update_replicas({name: self[name].report() for name in self._listed})

    async def send(self, attempt_id, request, profile, isolated):
        self.open_sends += 1
        try:
            await self.deliver(attempt_id, request, isolated)
        finally:
            self.open_sends -= 1

    async def deliver(self, attempt_id, request, isolated):
        while True:
            name = await self.dispatcher.choose_replica(attempt_id)
            await asyncio.sleep(HOP_S)
            if name and self[name].reachable:
                return await self[name].generate(attempt_id, request, isolated)

    async def ask(self, request, record=None):
        """The tokens of each choice."""
        tokens = {}
        async for updates in self.dispatcher.stream(request, record):
            for update in updates:
                tokens.setdefault(update.index, []).extend(update.token_ids)
        return tokens

    def start(self, request, record=None):
        return asyncio.create_task(self.ask(request, record))

    def bookings(self):
        entries = self.state.table._replicas
        return {name: len(entry.bookings) for name, entry in entries.items() if entry.bookings}

    async def assert_nothing_is_held(self):
        await asyncio.sleep(2 * STEP_S)
        assert (self.bookings(), self.open_sends, self.metrics.held_requests, self.metrics.held_s) == ({}, 0, 0, 0)
        assert not (
            self.metrics.held_media_bytes or self.dispatcher._queue._queues or self.dispatcher._queue._in_transit
        )
        assert not (self.dispatcher._attempts or self.dispatcher._sends or self.dispatcher._queue._entries)
