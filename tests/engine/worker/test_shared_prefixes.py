"""Decodes that share keys: how a runner finds them, and that their answers stay the same."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from testbed.harness import Harness, greedy, user
from vl_engine.worker import shared_prefixes
from vl_engine.worker.shared_prefixes import SharedPrefixes
from vl_kernels.sharing import listed_groups


def assign(prefixes, slot, pages, first_column=0):
    prefixes.update(np.array([[slot, column, page] for column, page in enumerate(pages, first_column)]).T)


def found(prefixes, slots, lengths):
    table = prefixes.find(np.array(slots), np.array(lengths))
    groups = () if table is None else listed_groups(table.tolist())
    return [(prefix, sorted(row for rows in runs for row in rows)) for prefix, runs in groups if prefix]


@pytest.fixture
def prefixes():
    prefixes = SharedPrefixes(3, 40)
    for slot, pages in enumerate([[*range(20), 100], range(50, 71), [*range(20), 101]]):
        assign(prefixes, slot, pages)
    assert found(prefixes, [0, 1, 2], [330] * 3) == [(320, [0, 2])]
    return prefixes


def test_growing_sequences_and_drafts_need_no_new_search(prefixes, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "choose_groups", None)
    assign(prefixes, 0, [102], first_column=21)
    assert found(prefixes, [0, 1, 2], [337, 331, 331]) == [(320, [0, 2])]
    assert found(prefixes, [0, 0, 1, 2], [338, 339, 332, 332]) == [(320, [0, 1, 3])]


def test_a_batch_slot_that_another_sequence_takes_leaves_its_group(prefixes):
    assign(prefixes, 2, [*range(50, 67), *range(80, 84)])
    assert found(prefixes, [0, 1, 2], [331] * 3) == [(272, [1, 2])]


def test_a_sequence_that_is_rolled_back_shares_no_more_than_it_has(prefixes):
    assert found(prefixes, [0, 1, 2], [331, 331, 300]) == [(288, [0, 2])]


def test_seeded_answers_on_two_documents_equal_their_solo_answers(tiny_checkpoint, monkeypatch):
    documents = [" ".join(map(str, range(first, first + 150))) for first in (0, 500)]
    requests = [([user(documents[n % 2], " Why?" * n)], greedy(12, temperature=1, seed=n)) for n in range(5)]
    harness, groups, choose = Harness(tiny_checkpoint), [], shared_prefixes.choose_groups
    monkeypatch.setattr(shared_prefixes, "choose_groups", lambda *each: groups.append(choose(*each)) or groups[-1])
    together = [harness.submit(*request)[0] for request in requests]
    harness.finish()
    assert [2, 3] in [sorted(len(group.members) for group in each) for each in groups]
    for answer, request in zip(together, requests, strict=True):
        alone = harness.answer(*request)
        assert answer.token_ids == alone.token_ids
        assert [each.chosen for each in answer.logprobs] == pytest.approx([e.chosen for e in alone.logprobs], abs=1e-4)


@pytest.mark.slow
def test_recorded_graphs_share_prefixes_and_give_transformers_answers(request):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command.append(Path(__file__).with_name("interpreted_sharing.py"))
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
