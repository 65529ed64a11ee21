"""Starts each setup once on every system, and lets the systems take turns at each round."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.machine import describe_machine
from benchmarks.service import RunningService
from benchmarks.wide import content, interfaces, results
from benchmarks.wide.checkpoints import Checkpoints
from benchmarks.wide.interfaces import NoAnswerError, Timed
from benchmarks.wide.results import Answer, Sample
from benchmarks.wide.systems import Launch, System
from benchmarks.wide.workloads import OURS, Setup, Workload
from vl_serve.bench.workloads import Body

Case = tuple[Workload, str]  # and its interface

_SAME_PROCESS = {"responses": "chat"}  # one server has both APIs
_TEMPLATE_TOKENS = 32  # the prompts of one call to `LLM` share a salt, and so their first tokens
_IDLE_PERCENT = 20  # of all cores
_SETTLE_S = 1.2  # vLLM's worker spins for a second after its last step


@dataclass(frozen=True)
class Runner:
    systems: Mapping[str, System]
    checkpoints: Checkpoints
    output: Path
    pages: Sequence[Path] = ()
    rounds: int = 3
    starts: int = 1  # the rounds of what needs a new process: start-up and batch jobs
    workload_seconds: float = math.inf  # no round of a workload begins after it has taken this long

    def run(self, cases: Sequence[Case]) -> None:
        groups: dict[tuple[Setup, str], list[Case]] = {}
        for workload, interface in cases:
            process = _SAME_PROCESS.get(interface, interface)
            groups.setdefault((workload.setup, process), []).append((workload, interface))
        launches = {setup: self._launches(setup) for setup, _ in groups}  # writes checkpoints before anything is timed
        for (setup, process), group in groups.items():
            if process == "batch":
                for workload, _ in group:
                    self._time_batch_jobs(workload, launches[setup])
            else:
                self._time_servers(group, process, launches[setup])

    def _launches(self, setup: Setup) -> dict[str, Launch]:
        launches = {name: system.launch(setup, self.checkpoints) for name, system in self.systems.items()}
        if setup.control and OURS in self.systems:
            name, control = setup.control
            launches[name] = self.systems[OURS].launch(control, self.checkpoints)
        return {name: launch for name, launch in launches.items() if launch}

    def _time_batch_jobs(self, workload: Workload, launches: Mapping[str, Launch]) -> None:
        for number, (name, launch) in itertools.product(range(1, self.starts + 1), launches.items()):
            if launch.only_llm:
                continue
            try:
                bodies = self._requests(workload, f"batch {number}", launch)
                timed = interfaces.run_batch_job(launch, bodies, self._log(name))
                self._record_answers(workload, "batch", name, number, timed)
            except NoAnswerError as error:
                self._record(Sample(workload.name, "batch", name, number, workload.figure, error=str(error)))

    def _time_servers(self, cases: Sequence[Case], process: str, launches: Mapping[str, Launch]) -> None:
        start_ups = [case for case in cases if case[0].figure == "s to start"]
        starts = self.starts if start_ups else 1
        for number in range(1, starts + 1):
            with ExitStack() as stack:
                services = {}
                for name, launch in launches.items():
                    try:
                        services[name] = self._start(stack, name, launch, process, start_ups[:1], number)
                    except NoAnswerError as error:
                        for workload, interface in cases:
                            self._record(Sample(workload.name, interface, name, number, "", error=str(error)))
                if number == starts:
                    for workload, interface in cases:
                        if workload.figure != "s to start":
                            self._time_rounds(workload, interface, launches, services)
                    self._record_memory(cases[0][0].setup, process, services)

    def _start(
        self, stack: ExitStack, name: str, launch: Launch, process: str, start_ups: Sequence[Case], number: int
    ) -> RunningService:
        """Start-up lasts until the first answer, since a server may put work off until then."""
        first = [(*case, self._requests(case[0], f"start {number}", launch)) for case in start_ups]
        _wait_until_idle()
        start = time.perf_counter()
        service = stack.enter_context(interfaces.running(launch, process, self._log(name)))
        for workload, interface, bodies in first:
            _, answers = interfaces.ask(service.url, "llm" if launch.only_llm else interface, bodies, None)
            self._record_answers(workload, interface, name, number, (time.perf_counter() - start, answers))
        return service

    def _time_rounds(
        self, workload: Workload, interface: str, launches: Mapping[str, Launch], services: Mapping[str, RunningService]
    ) -> None:
        """Round 0 is the warm-up. A system that fails leaves the workload."""
        names, deadline = list(services), math.inf
        for number in range(self.rounds + 1):
            if number == 1:
                deadline = time.monotonic() + self.workload_seconds
            elif time.monotonic() > deadline:
                break
            for name in names[:: 1 if number % 2 else -1]:  # so that a steady drift favours none
                asked = workload if number else workload.warm_up()
                bodies = self._requests(asked, f"{interface} {number}", launches[name])
                url, through = services[name].url, "llm" if launches[name].only_llm else interface
                try:
                    if number and workload.grown:
                        earlier = self._requests(workload.before_growing(), f"{interface} {number}", launches[name])
                        interfaces.ask(url, through, earlier, workload.concurrency)
                    if number:
                        _wait_until_idle()
                        timed = interfaces.ask(url, through, bodies, workload.concurrency)
                        self._record_answers(workload, interface, name, number, timed)
                    else:
                        interfaces.ask(url, through, bodies[: asked.requests], workload.concurrency)
                except NoAnswerError as error:
                    self._record(Sample(workload.name, interface, name, number, workload.figure, error=str(error)))
                    names.remove(name)

    def _requests(self, workload: Workload, round_name: str, launch: Launch) -> list[Body]:
        workload = replace(workload, setup=replace(workload.setup, adapters=len(launch.adapters)))  # a control has none
        return content.requests(workload, round_name, self.pages, launch.png_model)

    def _record_answers(self, workload: Workload, interface: str, name: str, number: int, timed: Timed) -> None:
        seconds, answers = timed
        if workload.reads_pages:
            answers = [
                replace(answer, page=page.stem, has_text_layer=content.has_text_layer(page))
                for answer, page in zip(answers, self.pages, strict=True)
            ]
        check_work(workload, answers)
        value = {
            "tokens/s": sum(answer.output_tokens for answer in answers) / seconds,
            "pages/s": len(answers) / seconds,
            "s a request": seconds / len(answers),
            "s to start": seconds,
        }[workload.figure]
        self._record(Sample(workload.name, interface, name, number, workload.figure, value, answers=answers))

    def _record_memory(self, setup: Setup, process: str, services: Mapping[str, RunningService]) -> None:
        title = f"memory: {setup.model.split('/')[-1]}{' with adapters' if setup.adapters else ''}"
        title += " without drafts" if setup.random_prompts else ""
        for name, service in services.items():
            if service.process.poll() is None:
                self._record(Sample(title, process, name, 1, "MiB", interfaces.memory_mib(service)))

    def _record(self, sample: Sample) -> None:
        results.append(self.output, replace(sample, machine=describe_machine()))
        outcome = sample.error or f"{sample.value:.4g} {sample.unit}"
        turn = f"{sample.workload}, {sample.interface}, round {sample.round}, {sample.system}"
        print(f"{time.strftime('%X')} {turn}: {outcome}", flush=True)

    def _log(self, name: str) -> Path:
        return self.output / f"{name.replace(' ', '-')}.log"


def check_work(workload: Workload, answers: Sequence[Answer]) -> None:
    """A system gets no figure for a round that was easier than it was meant to be."""
    for answer in answers:
        if not workload.ignore_eos and answer.output_tokens >= workload.output_tokens:
            raise NoAnswerError(f"The answer for {answer.page} hit the length limit. Drafts would predict its loop.")
        if workload.ignore_eos and answer.output_tokens != workload.output_tokens:
            raise NoAnswerError(f"An answer had {answer.output_tokens} tokens, not {workload.output_tokens}.")
        if not (workload.cached or workload.grown or workload.documents) and answer.cached_tokens > _TEMPLATE_TOKENS:
            raise NoAnswerError(f"{answer.cached_tokens} tokens of a new prompt came from a cache.")


def _wait_until_idle() -> None:
    deadline = time.monotonic() + _SETTLE_S
    while psutil.cpu_percent(0.1) > _IDLE_PERCENT and time.monotonic() < deadline:
        pass
