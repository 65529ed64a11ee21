"""The identity of a KV page: a hash of everything up to its last token, images included."""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from vl_engine.protocol.request import Prompt, Span

PAGE_SIZE = 16  # tokens
# A recurrent state is saved at every multiple of these. In an answer, each checkpoint replaces the one before it.
PROMPT_CHECKPOINT_TOKENS, ANSWER_CHECKPOINT_TOKENS = 4096, 2 * PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def root_hash(salt: bytes) -> bytes:
    return hashlib.sha256(salt).digest()


def page_hash(parent: bytes, token_ids: Sequence[int], page: int, spans: Sequence[Span] = ()) -> bytes:
    """The hash of full page number `page`, given the hash of the page before it."""
    start, end = page * PAGE_SIZE, (page + 1) * PAGE_SIZE
    digest = hashlib.sha256(parent + array("I", token_ids[start:end]).tobytes())
    first, last = (bisect_left(spans, token, key=attrgetter("start")) for token in (start, end))
    for span in spans[max(first - 1, 0) : last]:  # the chain carries a key on to the later pages
        for identity in _identities(span, start, end):
            digest.update(identity)
    return digest.digest()


def _identities(span: Span, start: int, end: int) -> Iterator[bytes]:
    """Of what begins between these tokens: the span, or each of its frame pairs if they have keys of their own.

    A frame pair's says nothing of the pairs after it, so a clip that has grown keeps the hashes of its earlier pages.
    """
    media, size = span.media, span.media.grid.piece_tokens
    rate = array("f", [media.seconds_per_grid]).tobytes()  # positions are computed in float32
    if not media.piece_keys:
        if span.start >= start:
            yield struct.pack("<7q", span.start, span.end, span.first_row, *media.grid) + rate + media.key
        return
    for token in range(max(start + (span.start - start) % size, span.start), min(end, span.end), size):
        piece = (span.first_row + token - span.start) // size
        yield struct.pack("<7q", token, span.start, piece, 0, *media.grid[1:]) + rate + media.piece_keys[piece]


def page_hashes(prompt: Prompt) -> list[bytes]:
    """The hash of each full page of a prompt. Those within its `shared_tokens` are the same for every end user."""
    pages = len(prompt.token_ids) // PAGE_SIZE
    # The last is never shared, because the hashes of the answer's pages go on from it.
    shared = _chain(replace(prompt, salt=prompt.shared_salt), min(prompt.shared_tokens // PAGE_SIZE, pages - 1))
    return shared + _chain(prompt, pages)[len(shared) :]


def _chain(prompt: Prompt, pages: int) -> list[bytes]:
    hashes, parent = [], root_hash(prompt.page_salt)
    for page in range(pages):
        parent = page_hash(parent, prompt.token_ids, page, prompt.spans)
        hashes.append(parent)
    return hashes


def branch_lengths(prompt: Prompt) -> tuple[int, ...]:
    """The whole pages before each of the prompt's branch points, in tokens."""
    return tuple(point // PAGE_SIZE * PAGE_SIZE for point in prompt.branch_points)


def checkpoint_lengths(prompt: Prompt) -> tuple[int, ...]:
    """Where a recurrent state is worth saving: at the branch points, after each image and video, and at the end.

    Also before the first image, which the next request may replace, or drop as an agent drops its oldest screenshot.
    """
    last = len(prompt.token_ids) - 1
    # A token opens an item before its first span, and another closes it after its last.
    first = (max(span.start - 1, 0) for span in prompt.spans[:1])
    ends = (span.end + 1 for span in prompt.spans if not span.rows or span.rows.stop == span.media.grid.tokens)
    lengths = (*prompt.branch_points, *first, *ends, *range(0, last, PROMPT_CHECKPOINT_TOKENS), last)
    return tuple(sorted({min(length, last) // PAGE_SIZE * PAGE_SIZE for length in lengths}))


def spaced_checkpoints(lengths: Iterable[int], after: int = 0) -> list[int]:
    """In order, without those that are only a page past the one before, which serves their requests nearly as well."""
    spaced = [after]
    for length in sorted(lengths):
        if length > spaced[-1] + PAGE_SIZE:
            spaced.append(length)
    return spaced[1:]


def fingerprint(key: bytes) -> int:
    """A short name for a page or an embedding. It steers routing only, so a collision costs time, not truth."""
    return int.from_bytes(key[:7])


def is_advertised(page: int) -> bool:
    """Whether an engine advertises this page: the 1st to 8th, then four in every doubling (10, 12, 14, 16, 20...).

    A long prefix is thus described by a few dozen numbers, and its cached length is underestimated by at most a fifth.
    """
    count = page + 1
    return count % (1 << max(count.bit_length() - 3, 0)) == 0


def prefix_hashes(prompt: Prompt) -> list[tuple[int, int]]:
    """Pairs of a prefix length in tokens and the fingerprint that an engine advertises while it holds that prefix.

    An engine with recurrent state advertises only its checkpoints, and an earlier request may have left one anywhere.
    """
    reusable = (len(prompt.token_ids) - 1) // PAGE_SIZE
    return [
        ((page + 1) * PAGE_SIZE, fingerprint(digest))
        for page, digest in enumerate(page_hashes(prompt))
        if (page < reusable if prompt.needs_checkpoint else is_advertised(page))
    ]
