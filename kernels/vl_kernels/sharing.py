"""Finds the decodes of a step that attend to the same keys, so that a kernel can read those keys once.

A *run* is the consecutive decodes of one sequence: its last token and its draft. A *group* is some runs whose
sequences begin with the same pages. A run is in one group at most. Imports no torch.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

MIN_PREFIX = 256  # tokens. Sharing fewer saves less than it costs to merge the two parts of each decode

# A sharing table is int64 [decodes, FIELDS]. Its places list the decodes group by group, and each place has:
OFFSET = 0  # its decode's row, less the place
PREFIX = 1  # the keys that its group shares, or 0
GROUP_BEFORE, GROUP_AFTER = 2, 3  # the other places of its group
RUN_BEFORE, RUN_AFTER = 4, 5  # the other places of its run
FIELDS = 6  # So zeros say that nothing is shared, and can pad a table.


class Group(NamedTuple):
    prefix: int  # tokens
    members: list[int]  # the runs' indices


def choose_groups(pages: Sequence[np.ndarray], page_size: int) -> list[Group]:
    """The groups that save the most reads, given each sequence's full pages. Those that share nothing are left out.

    Sorted by their pages, the sequences are the leaves of a tree of prefixes, which is walked from the leaves up.
    """
    least = -(-MIN_PREFIX // page_size)
    order = sorted((i for i, own in enumerate(pages) if len(own) >= least), key=lambda i: pages[i].tobytes())
    common = [_common_pages(pages[a], pages[b], least) * page_size for a, b in pairwise(order)]
    open_nodes: list[tuple[int, list[Group]]] = [(0, [])]  # each one's prefix, and the groups below it
    for member, with_next in zip(order, [*common, 0], strict=False):
        below = [Group(0, [member])]
        while open_nodes[-1][0] > with_next:
            prefix, earlier = open_nodes.pop()
            below = _regroup(prefix, earlier + below)
        if open_nodes[-1][0] < with_next:
            open_nodes.append((with_next, []))
        open_nodes[-1][1].extend(below)
    return [group for group in open_nodes[0][1] if group.prefix]


def _common_pages(a: np.ndarray, b: np.ndarray, least: int) -> int:
    if a[least - 1] != b[least - 1]:
        return 0
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return count if not differs[first] else first if first >= least else 0


def _regroup(prefix: int, groups: list[Group]) -> list[Group]:
    """All share `prefix`. A group stays apart if reading its own prefix costs less than its members' reads past it."""
    apart: list[Group] = []
    joined: list[Group] = []
    for group in groups:
        (apart if group.prefix < len(group.members) * (group.prefix - prefix) else joined).append(group)
    if len(joined) < 2:
        return groups
    return [*apart, Group(prefix, [member for group in joined for member in group.members])]


def sharing_table(run_sizes: np.ndarray, groups: Sequence[Group]) -> np.ndarray:
    """`run_sizes` has the decodes of each run, in the order of their rows."""
    grouped = np.array([member for group in groups for member in group.members], np.int64)
    is_alone = np.ones(len(run_sizes), bool)
    is_alone[grouped] = False
    order = np.concatenate([grouped, np.flatnonzero(is_alone)])
    sizes = run_sizes[order]
    ends = sizes.cumsum()
    table, places = np.zeros((ends[-1], FIELDS), np.int64), np.arange(ends[-1])
    table[:, OFFSET] = (run_sizes.cumsum()[order] - ends).repeat(sizes)
    table[:, RUN_BEFORE], table[:, RUN_AFTER] = places - (ends - sizes).repeat(sizes), (ends - 1).repeat(sizes) - places
    counts = np.array([len(group.members) for group in groups], np.int64)
    group_ends = ends[counts.cumsum() - 1]
    group_sizes = np.diff(group_ends, prepend=0)
    shared, places = table[: group_sizes.sum()], places[: group_sizes.sum()]
    shared[:, PREFIX] = np.repeat([group.prefix for group in groups], group_sizes)
    shared[:, GROUP_BEFORE] = places - (group_ends - group_sizes).repeat(group_sizes)
    shared[:, GROUP_AFTER] = (group_ends - 1).repeat(group_sizes) - places
    return table


def listed_groups(table: Sequence[Sequence[int]]) -> Iterator[tuple[int, list[range]]]:
    """Reads a table back: each group's prefix and the rows of its runs. A run that is in no group has a prefix of 0."""
    runs = []
    for place, fields in enumerate(table):
        if not fields[RUN_AFTER]:
            last = place + fields[OFFSET]
            runs.append(range(last - fields[RUN_BEFORE], last + 1))
            if not fields[GROUP_AFTER]:
                yield fields[PREFIX], runs
                runs = []
