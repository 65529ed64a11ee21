"""What an engine tells routers, autoscalers and dashboards about itself."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class EngineInfo:
    """What start-up decided."""

    device: str  # "cpu", or the GPU's name
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_tokens: int
    pids: tuple[int, ...]  # of the ranks, the core first
    kernel_fallbacks: tuple[tuple[str, str], ...] = ()  # each operation and candidate that the self-test rejected
    max_loras: int = 0  # the device's slots for adapters


@dataclass(frozen=True)
class Rates:
    """Measured seconds of device time. A step costs step_s + its patches, prompt tokens and decodes at their rates."""

    step_s: float
    patch_s: float  # of a weighted patch: see `VisionConfig.patch_weight`
    prefill_token_s: float
    decode_token_s: float
    # Where each token reads only some of the weights, more tokens read more of them: see `growth`.
    growth_s: float = 0.0  # what reading them all adds to a step
    growth_rate: float = 0.0


def growth(tokens: Any, rate: Any) -> Any:
    """The share of `growth_s` that a step of so many tokens takes. Either may be an array.

    Each token after the first reads the share `rate` of the weights that none before it has read.
    """
    return 1 - (1 - rate) ** (tokens - 1)


@dataclass
class Counters:
    """Totals since start-up."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0
    media: int = 0
    cached_media: int = 0  # neither decoded nor encoded for the request that brought them
    decoded_media: int = 0
    encoded_media: int = 0
    encoder_batches: int = 0
    preemptions: int = 0
    steps: int = 0
    out_of_memory: int = 0  # steps and encoder batches that were thrown away
    drafts: int = 0  # one for each sequence in each step that checked guesses at its next tokens
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # in the draft, as far as one has been accepted


@dataclass(frozen=True)
class EngineStats:
    """A snapshot. The core sends one a few times a second, and at once when it falls idle."""

    rates: Rates
    counters: Counters = field(default_factory=Counters)
    running: int = 0  # sequences that hold pages
    waiting: int = 0  # sequences that wait for pages or for a place in the batch
    pending_patches: int = 0  # weighted; still to encode, for both kinds of sequence
    pending_prefill_tokens: int = 0  # still to prefill, for both kinds
    kv_tokens: int = 0  # capacity
    kv_used_tokens: int = 0  # held by running sequences; the rest is free or merely cached
    kv_waiting_tokens: int = 0  # what the waiting sequences need in order to start
    cached_prefixes: frozenset[int] = frozenset()  # see prefix.prefix_hashes
    cached_media: frozenset[int] = frozenset()  # prefix.fingerprint of each cached embedding's key
    adapters: frozenset[bytes] = frozenset()  # the digests of those in the device's slots
    # The work of sequences whose adapter has no slot yet. It delays no one, and is not in the pending figures.
    held_back_tokens: int = 0
    held_back_patches: int = 0
