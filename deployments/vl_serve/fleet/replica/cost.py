"""The cost model that routing, admission and autoscaling share: prefill times and queueing delays, in seconds.

The functions take one replica's `ReplicaLoad`, or one whose fields are arrays with an entry for each replica.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from vl_engine.protocol.prefix import checkpoint_lengths, fingerprint, prefix_hashes, spaced_checkpoints
from vl_engine.protocol.request import Prompt, Request, SchedulingClass
from vl_engine.protocol.stats import growth

FloatOrArray = Any  # a float, or an array of one float for each replica
PrefixHashes = tuple[tuple[int, int], ...]  # pairs of a prefix's length in tokens and its fingerprint, shortest first
WorkByClass = dict[SchedulingClass, float]  # seconds of service


class MediaProfile(NamedTuple):
    """The size and cache key of one image or video."""

    fingerprint: int
    patches: int  # weighted: attention makes those of a large image cost more
    end: int  # a cached prefix of this many tokens makes the embedding unnecessary
    pairs: tuple[int, ...] = ()  # the fingerprints of a video's frame pairs, which other clips may have brought

    def missing_patches(self, cached: Container[int]) -> int:
        if self.fingerprint in cached:
            return 0
        if not self.pairs:
            return self.patches
        return self.patches * sum(pair not in cached for pair in self.pairs) // len(self.pairs)


class AdapterProfile(NamedTuple):
    """The size and cache keys of a LoRA adapter."""

    slot_key: int  # advertised by a replica that has it on the device
    file_key: int  # advertised by one that has its file
    size: int  # bytes

    @classmethod
    def of(cls, digest: bytes, size: int = 0) -> "AdapterProfile":
        return cls(fingerprint(digest), fingerprint(digest[::-1]), size)


class RequestProfile(NamedTuple):
    """The sizes and cache keys of a request: all that the cost model needs to know of it."""

    tokens: int  # to prefill: the prompt, and after a failover the output so far
    choices: int = 1
    min_output: int = 1  # tokens still to generate for each choice
    max_output: int = 1
    prefix_hashes: PrefixHashes = ()
    media: tuple[MediaProfile, ...] = ()
    scheduling: SchedulingClass = SchedulingClass()
    adapter: AdapterProfile | None = None
    checkpoints: frozenset[int] | None = None  # with recurrent state: the lengths of the only prefixes that it leaves

    @classmethod
    def of(cls, request: Request, known_hashes: PrefixHashes | None = None) -> "RequestProfile":
        """Hashes the prompt, unless its prefix hashes are known from an earlier attempt."""
        params, sent = request.params, [len(choice.output_ids) for choice in request.choices]
        max_output = (params.max_tokens or 1) - min(sent)
        if params.prompt_logprobs is not None:  # such a prompt is computed whatever a replica has cached
            known_hashes = ()
        prompt, adapter = request.prompt, request.prompt.adapter
        return cls(
            tokens=len(request.prompt.token_ids) + sum(sent),
            choices=len(request.choices),
            min_output=max_output if params.ignore_eos else max(params.min_tokens - min(sent), 1),
            max_output=max_output,
            prefix_hashes=tuple(prefix_hashes(request.prompt)) if known_hashes is None else known_hashes,
            media=_media_profiles(request.prompt),
            scheduling=request.scheduling,
            adapter=AdapterProfile.of(adapter.digest, adapter.size) if adapter else None,
            checkpoints=frozenset(spaced_checkpoints(checkpoint_lengths(prompt))) if prompt.needs_checkpoint else None,
        )

    @property
    def patches(self) -> int:
        return sum(media.patches for media in self.media)

    @property
    def fingerprints(self) -> list[int]:
        """The prefixes, embeddings and adapter that a replica has cached once it has run this request."""
        keys = [key for length, key in self.prefix_hashes if self.checkpoints is None or length in self.checkpoints]
        keys += [key for media in self.media for key in (media.fingerprint, *media.pairs)]
        return [*keys, self.adapter.slot_key, self.adapter.file_key] if self.adapter else keys


def _media_profiles(prompt: Prompt) -> tuple[MediaProfile, ...]:
    items: list[MediaProfile] = []
    for span in prompt.spans:
        if span.first_row:  # a later span of the same item
            items[-1] = items[-1]._replace(end=span.end)
        else:
            pairs = tuple(map(fingerprint, span.media.piece_keys))
            items.append(MediaProfile(fingerprint(span.media.key), span.media.weighted_patches, span.end, pairs))
    return tuple(items)


class ReplicaLoad(NamedTuple):
    """A replica's backlog, capacity and speed. The defaults, a 7B model on a large GPU, apply until one reports."""

    taken_at: FloatOrArray = 0.0  # Unix time
    backlog_s: FloatOrArray = 0.0  # of encoding and prefill
    sequences: FloatOrArray = 0.0  # running or waiting
    kv_demand: FloatOrArray = 0.0  # tokens that those sequences hold or need
    output_tokens: FloatOrArray = 256.0  # expected of each of those sequences
    max_sequences: FloatOrArray = 256.0
    kv_tokens: FloatOrArray = 1e6
    step_s: FloatOrArray = 6e-3  # this and the next five are the engine's `Rates`
    patch_s: FloatOrArray = 3e-6
    prefill_token_s: FloatOrArray = 25e-6
    decode_token_s: FloatOrArray = 50e-6
    growth_s: FloatOrArray = 0.0
    growth_rate: FloatOrArray = 0.0
    adapter_slots: FloatOrArray = 1.0
    open_adapters: FloatOrArray = 0.0  # the different adapters that its sequences use


def prefill_s(load: ReplicaLoad, tokens: FloatOrArray, patches: FloatOrArray) -> FloatOrArray:
    """The device time to encode `patches` and prefill `tokens`."""
    return tokens * load.prefill_token_s + patches * load.patch_s


def step_s(load: ReplicaLoad) -> FloatOrArray:
    """The time between two tokens of a running sequence."""
    batch = np.minimum(load.sequences, load.max_sequences)
    return load.step_s + batch * load.decode_token_s + load.growth_s * growth(np.maximum(batch, 1), load.growth_rate)


def occupancy(load: ReplicaLoad, tokens: int = 0, choices: int = 0) -> FloatOrArray:
    """The demanded share of the KV cache or of the batch, whichever is larger. Above 1, sequences wait."""
    return np.maximum((load.kv_demand + tokens) / load.kv_tokens, (load.sequences + choices) / load.max_sequences)


def wait_s(load: ReplicaLoad, tokens: int = 0, choices: int = 1) -> FloatOrArray:
    """The wait before work begins on a new request: for the backlog, or for running sequences to make room."""
    turnover_s = load.output_tokens * step_s(load)  # the time in which a full batch finishes
    return np.maximum(load.backlog_s, (occupancy(load, tokens, choices) - 1) * turnover_s)


def expected_output(profile: RequestProfile, typical: float) -> float:
    """The tokens that each choice should generate: the typical length, within the request's own bounds."""
    return max(min(typical, profile.max_output), profile.min_output)


def service_s(load: ReplicaLoad, profile: RequestProfile, own_prefill_s: float) -> float:
    """How much one more request adds to the wait at a busy replica."""
    share = max(profile.tokens / load.kv_tokens, profile.choices / load.max_sequences)
    return float(max(own_prefill_s, share * expected_output(profile, load.output_tokens) * step_s(load)))
