"""An engine core in this process, stepped by hand, so that a test can see and disturb what happens inside it."""

import asyncio
import itertools
from dataclasses import dataclass, field
from functools import partial

import torch

from vl_engine import SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import load_model
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.core.loop import EngineCore
from vl_engine.core.sequence_factory import SequenceFactory
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.planning.limits import DeviceMemory, decide_limits
from vl_engine.protocol.messages import Failed, StepOutput, Submit
from vl_engine.scheduler.drafts.head import HeadDrafts
from vl_engine.scheduler.hybrid_cache import cache_manager
from vl_engine.scheduler.pages import PagePool
from vl_engine.worker.executor import Executor
from vl_engine.worker.sampling.sampler import Sampler
from vl_engine.worker.worker import Worker
from vl_kernels import select_kernels

MOST_STEPS = 5000


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "logprobs": 5, "ignore_eos": True, **options}, max_tokens=max_tokens)


def user(*parts):
    """A user's turn, from strings and PIL images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


@dataclass
class Answer:
    seq_id: int
    prompt: object
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: object = None
    report: object = None
    error: object = None
    pooled: object = None


class Harness:
    def __init__(
        self,
        folder,
        *,
        pages=256,
        state_slots=64,
        capture=None,
        copier=None,
        group=None,
        followers=(),
        proposer=None,
        **settings,
    ):
        self.settings = EngineSettings(model=str(folder), **{"max_num_seqs": 16, **settings})
        self.checkpoint = Checkpoint.from_settings(self.settings)
        self.limits = decide_limits(self.checkpoint, self.settings, DeviceMemory(on_gpu=False, total=0, free=0))
        dummy, dtype = self.settings.load_format == "dummy", getattr(torch, self.limits.dtype)
        copier = copier or HostDeviceCopier(torch.device("cpu"))
        kernels_for = partial(select_kernels, copier.device)
        self.model = load_model(self.checkpoint, copier, dtype, kernels_for, group, dummy=dummy)
        sizes = self.model.config.vocab_size, self.limits.max_seqs, self.limits.max_model_len
        self.sampler = Sampler(kernels_for(dtype).sampling, copier, *sizes)
        state_slots = state_slots if self.model.decoder.state_specs else 0
        self.worker = Worker(self.model, self.limits, pages, self.sampler, state_slots)
        if capture:
            self.worker.capture_graphs(capture)
        self.pool = PagePool(pages, self.settings.enable_prefix_caching)
        self.cache = cache_manager(self.pool, state_slots)
        head = HeadDrafts(self.model.config, self.settings, self.limits.max_logits) if self.model.decoder.mtp else None
        factory, executor = SequenceFactory(self.checkpoint, self.settings), Executor(self.worker, followers)
        self.make_core = partial(EngineCore, executor, factory, self.cache, self.limits, proposer=proposer, head=head)
        self.core = self.make_core(self._receive)
        self.builder = PromptBuilder(self.settings, self.checkpoint, Tokenizer(self.checkpoint), trusted=True)
        self._answers = {}
        self._seq_ids = itertools.count()

    def prompt(self, messages, adapter=None):
        return asyncio.run(self.builder.build(self.builder.read_chat(messages), adapter=adapter))

    def submit(self, messages_or_prompt, params=None):
        """Returns one answer for each choice; they fill as the core steps."""
        prompt = self.prompt(messages_or_prompt) if isinstance(messages_or_prompt, list) else messages_or_prompt
        return self.submit_request(self.builder.request("test", prompt, params or greedy()))

    def submit_request(self, request):
        answers = [Answer(next(self._seq_ids), request.prompt) for _ in request.choices]
        self._answers |= {answer.seq_id: answer for answer in answers}
        self.core.post(Submit(request, tuple(answer.seq_id for answer in answers)))
        return answers

    def step(self):
        if not self.core.step():
            self.core.wait(0.01)

    def wait_until_decoded(self, count):
        """Admits what was submitted and lets the decoding threads finish, without giving the encoder a step."""
        while self.core.wait(0):
            pass
        self.core.scheduler.admit()
        self.core._load_media()
        while self.core.counters.decoded_media < count:
            assert self.core.wait(30)

    def finish(self):
        for _ in range(MOST_STEPS):
            if not self.core.busy:
                assert self.pool.available == self.pool.size, "a page is still held"
                self.core.check_idle()
                return
            self.step()
        raise AssertionError("the core did not finish")

    def answer_all(self, conversations, params=None):
        answers = [answer for messages in conversations for answer in self.submit(messages, params)]
        self.finish()
        return answers

    def answer(self, messages, params=None):
        return self.answer_all([messages], params)[0]

    def _receive(self, output):
        if isinstance(output, Failed):
            self._answers[output.seq_id].error = output.error
        elif isinstance(output, StepOutput):
            for seq_id, values, report in output.pooled:
                self._answers[seq_id].pooled, self._answers[seq_id].report = values, report
            for index, (seq_id, token) in enumerate(zip(output.seq_ids, output.token_ids, strict=True)):
                answer = self._answers[seq_id]
                answer.token_ids.append(token)
                answer.logprobs.append(output.logprobs.get(index))
                answer.prompt_logprobs = output.prompt_logprobs.get(index, answer.prompt_logprobs)
                answer.report = output.reports.get(index, answer.report)


def logprob_gap(answer, reference):
    """The largest difference between an answer's reported logprobs and transformers' for the same tokens."""
    steps = zip(answer.logprobs, reference.logprobs, strict=True)
    return max(abs(value - expected[token].item()) for ours, expected in steps for token, value in ours.top)


def assert_matches(answer, reference):
    assert answer.error is None
    assert answer.prompt.token_ids == reference.prompt_ids
    assert answer.token_ids == reference.token_ids
    assert logprob_gap(answer, reference) < 1e-3


def assert_same_output(ours, theirs):
    """Compares two of `LLM`'s results, made with logprobs."""
    (ours,), (theirs,) = ours.outputs, theirs.outputs
    assert ours.token_ids == theirs.token_ids
    for left, right in zip(ours.logprobs, theirs.logprobs, strict=True):
        values = [sorted(entry.logprob for entry in step.values()) for step in (left, right)]
        assert max(abs(a - b) for a, b in zip(*values, strict=True)) < 1e-3
