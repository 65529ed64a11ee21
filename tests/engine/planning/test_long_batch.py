"""The headline batch, by the real scheduler on the KV cache that `vl-serve plan` gives an H100."""

import numpy as np

from vl_engine import SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.planning.gpus import GPUS
from vl_engine.planning.limits import DeviceMemory, decide_limits
from vl_engine.planning.memory import plan_memory
from vl_engine.protocol.prefix import page_hashes, root_hash
from vl_engine.protocol.request import Prompt, SchedulingClass
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.embeddings import EmbeddingCache
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.scheduler import Scheduler
from vl_engine.scheduler.sequence import Sequence

REQUESTS, PROMPT, OUTPUT = 128, 8000, 1000


def sequence_of(number):
    prompt = Prompt([number] * PROMPT)
    return Sequence(
        seq_id=number,
        params=SamplingParams(),
        seed=0,
        tokens=list(prompt.token_ids),
        prompt_len=PROMPT,
        max_len=PROMPT + OUTPUT,
        spans=(),
        positions=np.zeros((PROMPT, 3), np.int8),
        position_offset=0,
        root_hash=root_hash(prompt.salt),
        page_hashes=page_hashes(prompt),
        end_ids=frozenset(),
        arrival=0.0,
        scheduling=SchedulingClass(),
    )


def test_128_requests_of_8000_and_1000_tokens_take_at_most_1450_steps(reference_files):
    checkpoint = Checkpoint(str(reference_files / "checkpoints" / "Qwen2.5-VL-7B-Instruct"))
    settings, h100 = EngineSettings(model="unused"), DeviceMemory(True, GPUS["h100"].memory, GPUS["h100"].memory)
    limits, pages = decide_limits(checkpoint, settings, h100), plan_memory(checkpoint, settings, h100).pages
    scheduler = Scheduler(CacheManager(PagePool(pages, True)), EmbeddingCache(0), limits.max_seqs, limits.step_tokens)
    sequences = [sequence_of(number) for number in range(REQUESTS)]
    for sequence in sequences:
        scheduler.add(sequence)
    steps, unread = 0, []
    while not all(sequence.done for sequence in sequences) and steps < 3000:
        scheduler.admit()
        batch = scheduler.schedule()
        for sequence in unread:  # as on a GPU, a step's tokens are read once the next has been launched
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.max_len:
                scheduler.remove(sequence)
        steps, unread = steps + 1, batch.sampled
    print(f"{pages} pages, {steps} steps, {scheduler.preemptions} preemptions")
    assert steps <= 1450
