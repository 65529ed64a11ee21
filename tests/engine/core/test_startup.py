"""Start-up in real rank processes, with faults planted in them; and the warm-up."""

import logging
import math

import pytest
import torch

from testbed import plants
from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine import LLM, StartupError
from vl_engine.client import supervisor
from vl_engine.config.settings import EngineSettings
from vl_engine.core.warmup import warm_up
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.planning.memory import GPU_MARGIN, unloaded_model
from vl_engine.planning.working_memory import beyond_warm_up_bytes
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.worker.devices import claim_device

MESSAGES = [user(picture(1, 140, 84), "What is this?")]


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.syspath_prepend(plants.FOLDER)
    return lambda *names: monkeypatch.setenv("PLANT", " ".join(names))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "ranks", "kernel", "reason"),
    [
        ("crashing_kernel", 2, "abort", "the process died of SIGABRT"),
        ("poisoning_kernel", 1, "illegal_address", "an illegal memory access"),
        ("hanging_kernel", 1, "hang", "it did not finish"),
    ],
)
def test_the_ranks_start_again_without_a_kernel_that_stops_one(
    tiny_checkpoint, plant, monkeypatch, caplog, fault, ranks, kernel, reason
):
    plant(fault)
    receive = supervisor.Supervisor._recv

    def impatient_with_the_hang(self, rank):
        message = receive(self, rank)
        if not self._stall_timeout_s:  # other tests' engines are ready, and come through here too
            monkeypatch.setattr(supervisor, "TRIAL_TIMEOUT_S", 0 if self._trials.get(rank) == "swiglu/hang" else 300)
        return message

    monkeypatch.setattr(supervisor.Supervisor, "_recv", impatient_with_the_hang)
    with caplog.at_level(logging.WARNING), LLM(str(tiny_checkpoint), device="cpu", tensor_parallel_size=ranks) as llm:
        (result,) = llm.chat([MESSAGES], greedy(), use_tqdm=False)
        assert llm._engine.info.kernel_fallbacks == (("swiglu", kernel),)
        assert llm._engine._supervisor._folder.is_dir(), "NCCL may need the rendezvous file at any time"
    assert not llm._engine._supervisor._folder.exists()
    assert f"swiglu/{kernel} failed the self-test on rank {ranks - 1} (CPU)" in caplog.text and reason in caplog.text
    assert result.outputs[0].token_ids == Harness(tiny_checkpoint).answer(MESSAGES).token_ids


def test_start_up_fails_naming_the_operation_and_the_device_if_no_kernel_works(tiny_checkpoint, plant):
    plant("no_working_kernel")
    with pytest.raises(StartupError, match="No kernel works for swiglu on CPU"):
        LLM(str(tiny_checkpoint), device="cpu")


def test_ranks_that_cannot_connect_fail_the_start_with_advice(tiny_checkpoint, plant, monkeypatch):
    plant("hanging_collective")
    receive = supervisor.Supervisor._recv

    def impatient_once_connecting(self, rank):
        message = receive(self, rank)
        if not self._stall_timeout_s:
            monkeypatch.setattr(supervisor, "TRIAL_TIMEOUT_S", 0 if self._stages else 300)
        return message

    monkeypatch.setattr(supervisor.Supervisor, "_recv", impatient_once_connecting)
    with pytest.raises(StartupError, match=r"while connecting the ranks\. With PCIe cards, try NCCL_P2P_DISABLE=1\."):
        LLM(str(tiny_checkpoint), device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
def test_asking_for_a_gpu_that_torch_cannot_use_names_the_build():
    with pytest.raises(StartupError, match=r"torch \S+ \(built for CUDA \S+\) cannot use a GPU here: \w"):
        claim_device(EngineSettings(model="unused", device="cuda"), 0)


def test_segments_are_expandable_unless_under_wsl_or_the_user_configures_the_allocator(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert supervisor.rank_environment()["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    assert supervisor.rank_environment()["NCCL_GRAPH_REGISTER"] == "0"
    with monkeypatch.context() as wsl:
        wsl.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
        assert "PYTORCH_ALLOC_CONF" not in supervisor.rank_environment()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    assert "PYTORCH_ALLOC_CONF" not in supervisor.rank_environment()


@pytest.mark.slow
def test_the_ranks_start_again_without_expandable_segments_if_the_driver_refuses_them(tiny_checkpoint, plant):
    plant("refused_segments")
    with LLM(str(tiny_checkpoint), device="cpu") as llm:
        assert llm._engine.info.kernel_fallbacks == (("allocator", "expandable_segments"),)


@pytest.mark.slow
def test_the_cache_takes_what_the_warm_up_leaves_on_the_fullest_rank_less_the_margin(tiny_checkpoint, plant):
    plant("measured_card")
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_num_batched_patches": 256, "max_model_len": 256}
    with LLM(str(tiny_checkpoint), device="cpu", tensor_parallel_size=2, **sizes) as llm:
        (result,) = llm.chat([MESSAGES], greedy(), use_tqdm=False)
        tokens = llm._engine.info.kv_tokens
    alone = Harness(tiny_checkpoint, **sizes)
    assert result.outputs[0].token_ids == alone.answer(MESSAGES).token_ids
    rank = unloaded_model(alone.checkpoint.config, TensorParallelRank(0, 2))
    room = plants.CACHE_ROOM - GPU_MARGIN - beyond_warm_up_bytes(rank, alone.limits)
    assert 0 <= room // rank.decoder.kv_token_bytes(torch.float32) - tokens < PAGE_SIZE


def test_the_attention_backend_takes_vllms_spellings():
    spelled = [EngineSettings(model="m", attention_backend=name).attention_backend for name in ("FLASH_ATTN", "cudnn")]
    assert spelled == ["flash", "cudnn"]


@pytest.fixture
def small(tiny_checkpoint):
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_num_batched_patches": 256}
    return Harness(tiny_checkpoint, mm_processor_kwargs={"max_pixels": 150 * 784}, **settings)


def test_the_warm_up_runs_the_largest_step_beside_the_largest_image_and_a_full_cache(small, monkeypatch):
    seen, forward = [], small.worker.model_runner.forward

    def watched(inputs):
        resting, held = small.worker.encoder_runner._batch, small.worker._reserved
        seen.append((len(inputs.kv_slots), len(inputs.logits_indices), resting and len(resting.x), held.nbytes))
        return forward(inputs)

    monkeypatch.setattr(small.worker.model_runner, "forward", watched)
    assert warm_up(small.make_core, small.limits)
    assert seen[0][:3] == (64, 4, 600) and seen[0][3] > 0.99 * small.limits.embedding_bytes
    assert (64, 64, 600) in [step[:3] for step in seen], "a step in which drafts fill every row of logits"
    assert not small.worker.encoder_runner.embeddings and not small.worker._reserved.nbytes
    assert small.answer(MESSAGES).token_ids == Harness(small.checkpoint.folder).answer(MESSAGES).token_ids


def test_a_request_that_fails_in_the_warm_up_fails_the_start(small, monkeypatch):
    merge = small.model.vision.merge
    monkeypatch.setattr(small.model.vision, "merge", lambda batch: (merge(batch)[0].fill_(math.nan),))
    with pytest.raises(StartupError, match="A request of the warm-up failed: The model's logits are not finite"):
        warm_up(small.make_core, small.limits)


@pytest.mark.parametrize(("half", "rows"), [("vision", 600), ("decoder", 64)])
def test_the_warm_up_says_so_if_only_the_largest_batch_runs_out_of_memory(small, half, rows):
    layer = small.model.vision.blocks[-1] if half == "vision" else small.model.decoder.layers[0]
    mlp = layer.mlp

    def cramped(x, *adapters):
        if len(x) >= rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return mlp(x, *adapters)

    layer.mlp = cramped
    assert warm_up(small.make_core, small.limits) is False
