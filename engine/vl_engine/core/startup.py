"""Brings one rank up: claims its device, plans its memory, tests its kernels, loads the model and starts to serve."""

import dataclasses
import gc
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, load_model
from vl_engine.core.heap import reuse_large_buffers
from vl_engine.core.loop import EngineCore
from vl_engine.core.sequence_factory import SequenceFactory
from vl_engine.core.warmup import measure_rates, warm_up
from vl_engine.layers.device import HostDeviceCopier, unless_out_of_memory
from vl_engine.layers.parallel import TensorParallelGroup
from vl_engine.planning.context import shortened_context, with_fitting_context
from vl_engine.planning.limits import GIB, DeviceMemory, decide_limits
from vl_engine.planning.memory import (
    GPU_MARGIN,
    GPU_OVERHEAD,
    MemoryPlan,
    plan_memory,
    rank_of,
    sizes_cache_by_warm_up,
    unloaded_model,
)
from vl_engine.planning.refusals import out_of_memory, size_cache
from vl_engine.planning.working_memory import beyond_warm_up_bytes
from vl_engine.protocol.messages import Output, Ready
from vl_engine.protocol.prefix import PAGE_SIZE, pages_for
from vl_engine.protocol.startup import RankAssignment
from vl_engine.protocol.stats import EngineInfo
from vl_engine.scheduler.drafts.head import HeadDrafts
from vl_engine.scheduler.drafts.proposer import Proposer
from vl_engine.scheduler.drafts.speculator import Speculator
from vl_engine.scheduler.hybrid_cache import cache_manager
from vl_engine.scheduler.pages import PagePool
from vl_engine.worker import devices, graphs
from vl_engine.worker.all_reduce import PCIE_ADVICE, choose_all_reduce
from vl_engine.worker.executor import Executor, follow
from vl_engine.worker.sampling.sampler import Sampler
from vl_engine.worker.self_test import capturable_graphs, capture_and_check_graphs, choose_kernels, try_graphs
from vl_engine.worker.startup_channel import StartupChannel
from vl_engine.worker.worker import Worker
from vl_kernels import Kernels

T = TypeVar("T")


@torch.inference_mode()
def serve(assignment: RankAssignment, engine: Connection) -> None:
    peers = [Connection(fd) for fd in assignment.peer_fds]
    rank = RankStartup(assignment, StartupChannel(assignment.rank, engine, peers, assignment.excluded))
    worker = rank.start_worker(peers)
    if worker.model.copier.device.type == "cpu":
        reuse_large_buffers()
    gc.freeze()  # what exists now lives for good, so no collection need pause a step to look at it
    gc.enable()
    if assignment.rank:
        return follow(worker, peers[0])
    core, ready = rank.start_core(Executor(worker, peers), engine.send)
    engine.send(ready)
    threading.Thread(target=_listen, args=(engine, core), daemon=True).start()
    core.run()


class RankStartup:
    """Every rank takes the same steps, and they agree at each one. Construction refuses what cannot fit."""

    def __init__(self, assignment: RankAssignment, channel: StartupChannel) -> None:
        self._assignment, self._channel = assignment, channel
        settings = self._settings = assignment.settings
        self._checkpoint = Checkpoint.from_settings(settings)
        self._device = devices.claim_device(settings, assignment.rank)
        devices.try_allocator(self._device, channel)
        self._pids = tuple(channel.all_gather(os.getpid()))
        self._free_at_first = devices.device_memory(self._device, settings.tensor_parallel_size).free
        self._memory = self._least_memory()
        self._choose_context()
        self._dtype: torch.dtype = getattr(torch, self._limits.dtype)
        plan = plan_memory(self._checkpoint, self._settings, self._memory)
        self._report_plan(f"Memory plan for each rank, with {self._memory.free / GIB:.1f} GiB free", plan)
        self._pages = size_cache(self._checkpoint, self._settings, self._memory)

    def start_worker(self, peers: Sequence[Connection]) -> Worker:
        settings, checkpoint, channel, device = self._assignment.settings, self._checkpoint, self._channel, self._device
        tp, dummy = rank_of(settings, self._assignment.rank), settings.load_format == "dummy"
        # The self-test comes before the weights, so that a restart without a kernel is quick.
        kernels = choose_kernels(
            unloaded_model(checkpoint.config, tp), device, self._dtype, settings.attention_backend, channel
        )
        with channel.timed_stage(f"connecting the ranks. {PCIE_ADVICE}"):
            group = TensorParallelGroup.join(tp, device, self._assignment.rendezvous)
            choose_all_reduce(group, device, self._dtype, channel)
        if not dummy:
            channel.all_gather(None if tp.rank else checkpoint.weight_files())  # rank 0 downloads them, once

        copier = HostDeviceCopier(device)
        load = partial(load_model, checkpoint, copier, self._dtype, kernels.__getitem__, group, dummy=dummy)
        model = self._allocate("loading the weights", load)
        if device.type == "cuda":
            self._replan()
        if settings.max_model_len is None and self._settings.max_model_len:
            channel.report([], [shortened_context(checkpoint, self._settings)])
        if settings.speculative_config.get("method") == "mtp" and settings.enable_speculation and not model.decoder.mtp:
            channel.report([], ["The checkpoint has no MTP head, so drafts come only from matching text."])
        if pooling := checkpoint.config.pooling:
            channel.report([f"The model is served as {pooling.role}. --runner and --convert choose otherwise."])
        if sizes_cache_by_warm_up(settings, self._memory):
            self._size_cache_by_warm_up(model, kernels, peers)
        return self._make_worker(model, kernels, capture_and_check_graphs)

    def start_core(self, executor: Executor, send: Callable[[Output], None]) -> tuple[EngineCore, Ready]:
        """On rank 0, once the others follow it."""
        settings, limits, on_gpu = self._settings, self._limits, self._device.type == "cuda"
        factory = SequenceFactory(self._checkpoint, settings)
        make_core = self._core_maker(executor, factory)
        if on_gpu:  # a CPU's self-test has compiled its kernels, and it would take minutes over the largest image
            devices.reset_peak(self._device)
            self._warm_up(make_core)
            self._report_peak()
        rates = measure_rates(make_core, limits) if self._assignment.measure_rates else None
        if self._assignment.measure_rates:  # a replica asks for this; a script's engine starts sooner without it
            factory.prepare_for_grammars()
        executor.ping()
        proposer = None
        # Not in the warm-up, whose steps are timed as plain ones.
        if settings.enable_speculation and not self._checkpoint.config.pooling:
            eos_ids, vocab_size = self._checkpoint.eos_token_ids, self._checkpoint.config.vocab_size
            proposer = Speculator(settings, eos_ids, limits.max_logits, lambda: factory.tokenizer, vocab_size)
        core = make_core(send, proposer)
        if rates:
            core.rates.start_from(*rates)
        info = EngineInfo(
            device=torch.cuda.get_device_name(self._device) if on_gpu else "cpu",
            dtype=limits.dtype,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_seqs,
            max_num_batched_tokens=limits.step_tokens,
            kv_tokens=self._pages * PAGE_SIZE,
            pids=self._pids,
            max_loras=limits.adapter_slots,
            kernel_fallbacks=tuple(sorted(self._channel.failures)),
        )
        return core, Ready(info, core.stats(), limits.stall_timeout_s)

    def plan(self) -> MemoryPlan:
        """With the KV cache that the rank has."""
        plan = plan_memory(self._checkpoint, self._settings, self._memory)
        more = (self._pages - plan.pages) * PAGE_SIZE * plan.kv_token
        return dataclasses.replace(plan, extra_kv=plan.extra_kv + more)

    def _make_worker(
        self, model: VisionLanguageModel, kernels: dict[torch.dtype, Kernels], check_graphs: Callable[..., object]
    ) -> Worker:
        limits, sampler = self._limits, None
        if not self._assignment.rank and not model.config.pooling:
            sizes = model.config.vocab_size, limits.max_seqs, limits.max_model_len
            sampler = self._allocate(
                "making the sampler", partial(Sampler, kernels[self._dtype].sampling, model.copier, *sizes)
            )
        make = partial(Worker, model, limits, self._pages, sampler, self.plan().state_slots)
        worker = self._allocate("allocating the KV cache", make)
        if not self._settings.enforce_eager and (capture := graphs.capture_for(self._device)):
            capturable = capturable_graphs(kernels, self._dtype)
            self._allocate("capturing CUDA graphs", partial(check_graphs, worker, capture, capturable, self._channel))
        return worker

    def _core_maker(self, executor: Executor, factory: SequenceFactory) -> Callable[..., EngineCore]:
        def make_core(send: Callable[[Output], None], proposer: Proposer | None = None) -> EngineCore:
            settings, limits, model = self._settings, self._limits, executor.model
            cache = cache_manager(PagePool(self._pages, settings.enable_prefix_caching), self.plan().state_slots)
            head = HeadDrafts(model.config, settings, limits.max_logits) if proposer and model.decoder.mtp else None
            return EngineCore(executor, factory, cache, limits, send, proposer, head)

        return make_core

    def _warm_up(self, make_core: Callable[..., EngineCore]) -> None:
        with self._channel.timed_stage(stage := "warming up with the largest image and step"):
            self._allocate(stage, partial(warm_up, make_core, self._limits))

    def _size_cache_by_warm_up(
        self, model: VisionLanguageModel, kernels: dict[torch.dtype, Kernels], peers: Sequence[Connection]
    ) -> None:
        """Warms up beside a small cache. Graphs hold their cache's address, so that worker is then thrown away."""
        limits, plan = self._limits, self.plan()
        enough = pages_for(limits.max_model_len + limits.step_tokens) + 2 * limits.max_seqs
        self._pages = min(self._pages, enough)
        free = self._free_at_warm_up_peak(self._make_worker(model, kernels, try_graphs), peers)
        gc.collect()
        devices.reset_peak(self._device)
        spare = min(self._channel.all_gather(free)) - beyond_warm_up_bytes(model, limits) - GPU_MARGIN
        self._pages = max(self._pages + spare // (PAGE_SIZE * plan.kv_token), pages_for(limits.max_model_len))
        self._report_plan(f"The KV cache takes what the warm-up left free, less a margin of {GPU_MARGIN >> 20} MiB")

    def _free_at_warm_up_peak(self, worker: Worker, peers: Sequence[Connection]) -> int:
        devices.reset_peak(self._device)
        if self._assignment.rank:
            follow(worker, peers[0])
        else:
            executor = Executor(worker, peers)
            self._warm_up(self._core_maker(executor, SequenceFactory(self._checkpoint, self._settings)))
            executor.close()
        return devices.free_at_peak(self._device)

    def _choose_context(self) -> None:
        self._settings = with_fitting_context(self._checkpoint, self._assignment.settings, self._memory)
        self._limits = decide_limits(self._checkpoint, self._settings, self._memory)

    def _replan(self) -> None:
        """Shrinks the KV cache if loading took more memory than planned, or another process has taken some."""
        torch.cuda.empty_cache()
        plan = plan_memory(self._checkpoint, self._settings, self._memory)
        # By now all of the overhead has been spent but the graphs' executables and some workspaces.
        free = self._least_memory().free + plan.weights + plan.overhead - GPU_OVERHEAD // 2
        self._memory = dataclasses.replace(self._memory, free=min(free, self._memory.free))
        self._choose_context()
        if (pages := size_cache(self._checkpoint, self._settings, self._memory)) < self._pages:
            self._pages = pages
            if not sizes_cache_by_warm_up(self._settings, self._memory):
                self._report_plan("Less memory is free after loading than was planned. The new plan")

    def _report_peak(self) -> None:
        plan = self.plan()
        # What this process holds outside torch's allocator is all that has gone since the plan, less what torch holds.
        outside = self._free_at_first - torch.cuda.mem_get_info(self._device)[0] - torch.cuda.memory_reserved()
        peak, planned = (
            torch.cuda.max_memory_reserved() + outside,
            plan.weights + plan.working + plan.overhead + plan.cache,
        )
        line = f"The warm-up's peak was {peak / GIB:.2f} GiB, of {planned / GIB:.2f} planned."
        over = [f"{line} If another process shares the GPU, lower --gpu-memory-utilization."] if peak > planned else []
        self._channel.report([] if over else [line], over)

    def _least_memory(self) -> DeviceMemory:
        own = devices.device_memory(self._device, self._settings.tensor_parallel_size)
        return min(self._channel.all_gather(own), key=lambda memory: memory.free)

    def _report_plan(self, heading: str, plan: MemoryPlan | None = None) -> None:
        self._channel.report([f"{heading}: {plan or self.plan()}"])

    def _allocate(self, stage: str, run: Callable[[], T]) -> T:
        """`run` may raise an out-of-memory error, or return False for one."""
        if not (result := unless_out_of_memory(run)):
            raise out_of_memory(self._checkpoint, self._settings, self._memory, stage)
        return result


def _listen(engine: Connection, core: EngineCore) -> None:
    try:
        with open(engine.fileno(), "rb", closefd=False) as pickles:
            while True:
                core.post(pickle.load(pickles))
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # a core that no longer reads requests must not look healthy
