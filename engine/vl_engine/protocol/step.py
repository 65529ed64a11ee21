"""The work of one step, as the scheduler plans it for every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vl_engine.protocol.adapter import Adapter

ON_DEVICE = -1  # in place of a token id: the token last sampled in the batch slot, which the host has not read yet
ZERO_STATE = -1  # in place of a state's slot, for a sequence that starts
MAX_HEAD_TOKENS = 8  # in a draft of the MTP head


class MediaPlacement(NamedTuple):
    """Rows of a piece's cached embedding that stand in for placeholder tokens."""

    key: bytes
    source: int  # first row in the embedding
    target: int  # first token in the step
    length: int


class ScoredTokens(NamedTuple):
    """The prompt tokens whose logprobs a step computes."""

    indices: np.ndarray  # [scored]: in the step, of the token before each
    token_ids: np.ndarray  # [scored]
    alternatives: int


class StateInputs(NamedTuple):
    """The slots of recurrent state that a step reads and writes: see `StateBatch`."""

    sources: np.ndarray  # [sequences]
    targets: np.ndarray  # [sequences]
    saves: np.ndarray  # [tokens]
    tentative: np.ndarray  # bool [decodes]


class HeadInputs(NamedTuple):
    """What the MTP head needs. Its guesses are `ON_DEVICE` in a step that is planned before they have been read."""

    # bool [decodes]: the row was planned as if all of its sequence's unread draft were right. The device moves it back.
    lagging: np.ndarray
    next_ids: np.ndarray  # [tokens]: the token after each, or -1 - the row of logits that gives it
    capacities: np.ndarray  # [sampled sequences]: the tokens that its pages hold
    guesses: int  # to make for each of them


@dataclass(frozen=True)
class StepInputs:
    """The decoder's work. All arrays are int64. Decodes come first.

    Each token of a draft counts as a decode and as a sequence, which has the batch slot of the decode before it.
    """

    num_decodes: int
    chunk_token_ids: np.ndarray  # [tokens - decodes]
    positions: np.ndarray  # [tokens, 3]
    kv_slots: np.ndarray  # [tokens]
    batch_slots: np.ndarray  # [sequences]
    seq_lens: np.ndarray  # [sequences]
    query_starts: np.ndarray  # [sequences + 1]
    logits_indices: np.ndarray  # [logits]: the tokens after which one is sampled, in order
    table_updates: np.ndarray  # [3, updates]: batch slot, column, page
    placements: list[MediaPlacement]
    scored: ScoredTokens | None = None
    decode_token_ids: np.ndarray | int = ON_DEVICE  # [decodes], or one value for all
    adapter_slots: np.ndarray | None = None  # [tokens], with -1 for the base model; None if no token has an adapter
    states: StateInputs | None = None
    head: HeadInputs | None = None

    @property
    def has_drafts_to_settle(self) -> bool:
        """Whether the step has states to roll back, or an MTP head to run, once its tokens are sampled."""
        return bool(self.head or (self.states and self.states.tentative.any()))

    def run_starts(self) -> np.ndarray:
        """[decodes]: for each, the row of its sequence's first decode. Those after that are its draft."""
        rows = np.arange(self.num_decodes)
        return np.maximum.accumulate(rows * (np.diff(self.batch_slots[: self.num_decodes], prepend=-1) != 0))

    def sampled_positions(self, has_drafts: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each sampled sequence: its batch slot, and its length before the token to sample and before any draft."""
        if not has_drafts and self.num_decodes == len(self.seq_lens):
            return self.batch_slots, self.seq_lens
        owners = np.searchsorted(self.query_starts, self.logits_indices, side="right") - 1
        slots = self.batch_slots[owners]
        firsts = np.diff(slots, prepend=-1) != 0
        return slots[firsts], self.seq_lens[owners[firsts]]


@dataclass(frozen=True)
class EncoderItem:
    """A piece: a still image, a tile or a frame pair, which attends to nothing outside itself."""

    key: bytes
    tokens: int
    rank: int  # that encodes it


class EncoderBatch(NamedTuple):
    """Some of the vision encoder's blocks, on a batch that may take several steps."""

    items: Sequence[EncoderItem]
    blocks: range
    pixels: Mapping[bytes, Any]  # the pieces' clips, by key. They reach the other ranks through shared memory
    adapter_slot: int = -1  # whose vision encoder it takes


class AdapterWork(NamedTuple):
    installs: Sequence[tuple[bytes, int]]  # digest and slot
    dropped: Sequence[bytes]  # from host memory
    staged: Sequence[Adapter]  # to be read into host memory, in the background


class AdapterResult(NamedTuple):
    installed: Sequence[bool]  # False if memory ran out
    read: Mapping[bytes, bool]  # for each adapter whose reading has ended, whether it succeeded


class StepPlan(NamedTuple):
    """The ranks do its parts in this order."""

    dropped_embeddings: Sequence[bytes] = ()
    adapters: AdapterWork | None = None
    encoder: EncoderBatch | None = None
    decoder: StepInputs | None = None


def rank_tokens(items: Sequence[EncoderItem], ranks: int) -> list[int]:
    return [sum(item.tokens for item in items if item.rank == rank) for rank in range(ranks)]
