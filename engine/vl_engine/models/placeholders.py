"""Matches a prompt's placeholder tokens with its images and videos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vl_engine.models.family import placeholder_mismatch
from vl_engine.protocol.request import Span


def place_spans(
    token_ids: list[int], placeholders: Mapping[int, str], unplaced: Sequence[Span]
) -> tuple[list[int], tuple[Span, ...]]:
    """Gives each span, which starts at 0 so far, its tokens and its place.

    The prompt has one placeholder for a span or, as a processor writes it, one for each of its tokens.
    """
    kinds = [placeholders[token] for token in token_ids if token in placeholders]
    waiting = {kind: [span for span in reversed(unplaced) if span.media.kind == kind] for kind in ("image", "video")}
    one_each = {kind: kinds.count(kind) == len(spans) for kind, spans in waiting.items()}
    expanded: list[int] = []
    placed = []
    position = 0
    while position < len(token_ids):
        token, written, length = token_ids[position], 1, 1
        if kind := placeholders.get(token):
            length = waiting[kind][-1].end if waiting[kind] else 0
            written = 1 if one_each[kind] else length
            if not length or token_ids[position : position + written] != [token] * written:
                break
            placed.append(replace(waiting[kind].pop(), start=len(expanded)))
        expanded += [token] * length
        position += written
    if position < len(token_ids) or len(placed) < len(unplaced):
        kind = kind or next(kind for kind, spans in waiting.items() if spans)
        items = sum(span.media.kind == kind and not span.first_row for span in unplaced)
        raise placeholder_mismatch(kind, kinds.count(kind), items)
    return expanded, tuple(placed)
