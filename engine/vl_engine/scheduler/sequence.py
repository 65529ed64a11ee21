"""A sequence: one choice of a request, with its tokens and its place in the caches."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.prefix import PAGE_SIZE, page_hash
from vl_engine.protocol.request import SchedulingClass, Span
from vl_engine.sampling_params import SamplingParams
from vl_engine.scheduler.embeddings import EmbeddingEntry
from vl_engine.structured.constraint import Constraint


class Status(Enum):
    WAITING_FOR_GRAMMAR = auto()
    WAITING_FOR_ADAPTER = auto()
    WAITING = auto()  # for a batch slot and pages, when it is new or has been preempted
    PREFILLING = auto()
    DECODING = auto()  # its next input is the token last sampled for it, which the host may not know yet
    FINISHED = auto()


@dataclass(slots=True)
class PrefillRecord:
    """For the report that goes with a sequence's first token."""

    reported: bool = False
    tokens: int = 0  # the prompt is computed this far, though preemption may have undone it
    cached_tokens: int = 0
    encoded: list[EmbeddingEntry] = field(default_factory=list)  # the entries that were made for it
    seconds: float = 0.0


@dataclass(slots=True)
class PromptScores:
    """The records of `PromptLogprobs` that the host has read."""

    records: bytearray = field(default_factory=bytearray)
    count: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    seq_id: int  # its id between the core and the engine
    params: SamplingParams
    seed: int
    tokens: list[int]  # known to the host: the prompt, then the answer
    prompt_len: int
    max_len: int
    spans: tuple[Span, ...]
    positions: np.ndarray  # [prompt_len, 3]
    position_offset: int  # from a later token's index to its position
    root_hash: bytes
    page_hashes: list[bytes]  # of its full pages, extended on demand
    end_ids: frozenset[int]
    arrival: float = 0.0
    matcher: Constraint | None = None
    prediction: tuple[int, ...] = ()  # tokens that its answer is expected to repeat
    scheduling: SchedulingClass = SchedulingClass()
    adapter: Adapter | None = None
    # For a model with recurrent state: where it is saved in the prompt, and those of them that are its branch points.
    checkpoint_lengths: tuple[int, ...] = ()
    branch_lengths: tuple[int, ...] = ()
    scores: PromptScores | None = None  # while it owes its prompt's logprobs
    prefill: PrefillRecord = field(default_factory=PrefillRecord)
    status: Status = Status.WAITING

    # Its place in the batch, lost on preemption.
    batch_slot: int = -1  # its row in the page table and in the sampler's state
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens that are in the cache, or will be when the launched steps have run
    held: list[tuple[Span, EmbeddingEntry]] = field(default_factory=list)  # spans not computed yet, in order

    @property
    def decoding(self) -> bool:
        return self.status is Status.DECODING

    @property
    def done(self) -> bool:
        return self.status is Status.FINISHED

    def page_hash(self, page: int) -> bytes:
        while (known := len(self.page_hashes)) <= page:
            self.page_hashes.append(
                page_hash(self.page_hashes[-1] if known else self.root_hash, self.tokens, known, self.spans)
            )
        return self.page_hashes[page]

    @property
    def reusable_pages(self) -> int:
        """The pages that may come from the cache. A token whose logits are wanted, as the last's are, is computed."""
        return (len(self.tokens) - 1 if self.scores is None else self.scores.count) // PAGE_SIZE

    def to_score(self, start: int, end: int) -> range:
        """The tokens of a chunk whose logits give the logprob of a prompt token, which is the one after each."""
        if self.scores is None:
            return range(0)
        return range(max(start, self.scores.count), min(end, self.prompt_len - 1))

    @property
    def uncomputed(self) -> int:
        """The known tokens that no step has been given yet."""
        return max(len(self.tokens) - self.computed, 0)

    @property
    def ready_tokens(self) -> int:
        """The tokens that could be computed now: those before the first image that has not been encoded."""
        blocked = next((span for span, entry in self.held if not entry.ready), None)
        return self.tokens_before(blocked) if blocked else self.uncomputed

    def tokens_before(self, span: Span) -> int:
        """Still to compute, in whole pages: the few tokens that share the span's first page are not worth a step."""
        return max(span.start // PAGE_SIZE * PAGE_SIZE - self.computed, 0)
