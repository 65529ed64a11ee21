"""A job's progress, which its output itself records: what has an answer, what is left, and what must go."""

import collections
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vl_engine.errors import StartupError
from vl_serve.batch.documents import DocumentSource
from vl_serve.batch.lines import ID_PREFIX, LineSource
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.records import WHOLE, Outcome, Record, State
from vl_serve.batch.stores import LineFile, PartFolder

Source = LineSource | DocumentSource


class _Entry(NamedTuple):
    key: Any  # in the store
    state: State
    error: str | None
    is_due: bool  # this run makes it again


@dataclass(slots=True)
class _Input:
    page_count: int | None = None
    entries: dict[int, _Entry] = field(default_factory=dict)  # by page
    stale: list[Any] = field(default_factory=list)  # the keys of records of its earlier content


class Ledger:
    """A record that is made again is appended, and `close` drops the old one. After a kill, the next run does."""

    def __init__(self, store: LineFile | PartFolder, source: Source, provenance: Provenance, flags: Namespace) -> None:
        """`flags` has retry_failed, redo_changed and prune. No record is changed yet."""
        self.store, self.source, self._provenance, self._flags = store, source, provenance, flags
        self.inputs: collections.defaultdict[str, _Input] = collections.defaultdict(_Input)
        self._dropped: set[Any] = set()
        self.differences: dict[str, None] = {}  # how the outdated answers' settings differ, as an ordered set
        self.outdated: set[Any] = set()  # keys
        self.unchecked = 0  # answers that do not say how they were made
        self.setbacks: list[str] = []  # this run's errors that are no fault of their input's, or replaced no answer
        self.changed: set[str] = set()  # the inputs whose records are not those that the last whole run left
        self.ended: list[str] = []  # those that this run has finished, until an export takes them
        try:
            for key, record in store.scan():
                self._note_earlier(key, record)
        except StartupError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            found = f" ({str(error)[:200]!r})" if type(error) is ValueError else ""
            message = f"{store.name} holds something other than this kind of job's records{found}. Name another output."
            raise StartupError(message) from None
        self.left = {name: pages for name in source.inputs if (pages := self._plan(name))}
        for name in self.others():
            if flags.prune or (name.startswith(ID_PREFIX) and self.inputs[name].entries[WHOLE].error):  # a broken line
                self._drop(name, list(self.inputs[name].entries))
                del self.inputs[name]

    def others(self) -> list[str]:
        """The inputs that have records, and that this job does not name."""
        return [name for name in self.inputs if name not in self.source.inputs]

    def is_whole(self, name: str) -> bool:
        known = self.inputs[name]
        wanted = self.source.wanted(known.page_count)
        return WHOLE in known.entries or bool(known.entries and known.entries.keys() >= set(wanted))

    def records(self, name: str) -> Iterator[Record]:
        return (self.store.read(entry.key) for _, entry in sorted(self.inputs[name].entries.items()))

    def append(self, record: Record) -> str:
        """Returns the name of its input."""
        outcome = self.source.outcome(record)
        name, is_kept = outcome.name, self._is_kept(outcome)
        if outcome.error and not (is_kept and record["made_with"]):
            self.setbacks.append(sys.intern(outcome.error))
        if outcome.page and outcome.page_count != self.inputs[name].page_count:  # only now is the file's length known
            self.left[name] = set(self.source.wanted(outcome.page_count))
        if is_kept:
            self._note(self.store.append(record), outcome, is_due=False)
            self.changed.add(name)
        self.left.get(name, set()).discard(outcome.page)
        if not (outcome.page and self.left.get(name)):
            self.left.pop(name, None)
            self.ended.append(name)
        return name

    def close(self) -> None:
        self.store.drop(self._dropped.union(*(known.stale for known in self.inputs.values() if known.entries)))

    def _plan(self, name: str) -> set[int]:
        """The pages to answer. A file that has none of those wanted gets an error for that, unless it has answers."""
        known = self.inputs[name]
        entries, wanted = known.entries, set(self.source.wanted(known.page_count))
        self._drop(name, entries.keys() - wanted - {WHOLE} if self._flags.prune else ())
        if not wanted and entries.keys() <= {WHOLE}:
            wanted = {WHOLE}
        return {page for page in wanted if page not in entries or entries[page].is_due}

    def _note_earlier(self, key: Any, record: Record) -> None:
        outcome, made_with = self.source.outcome(record), record.get("made_with")
        if outcome.name in self.source.inputs and self.source.is_stale(outcome.name, record):
            self.inputs[outcome.name].stale.append(key)
            return self.changed.add(outcome.name)
        failed, is_cut = outcome.error is not None, outcome.finish_reason == "length"
        differences = self._provenance.differences(made_with, with_limits=failed or is_cut) if made_with else []
        flags = self._provenance.made_with["flags"]  # 0.1.0 recorded none, and its outages and loops get another try
        is_same = made_with and not differences and made_with.get("flags", is_cut and flags) == flags
        is_due = failed and (self._flags.retry_failed or not is_same)
        if outcome.state == State.INCOMPLETE and made_with:  # a higher limit is no reason to stop and ask
            differences = self._provenance.differences(made_with, with_limits=False)
        if differences and outcome.state != State.FAILED:
            self.differences |= dict.fromkeys(differences)
            self.outdated.add(key)
            is_due = self._flags.redo_changed
        self.unchecked += not (failed or made_with)
        if self._is_kept(outcome):
            self._note(key, outcome, is_due)
        else:
            self._dropped.add(key)
            self.outdated.discard(key)

    def _rivals(self, outcome: Outcome) -> list[int]:
        """The pages whose records it would replace. An animation's count changes with --pages."""
        known = self.inputs[outcome.name]
        if outcome.page == WHOLE or outcome.page_count != known.page_count:
            return list(known.entries)
        return [page for page in (WHOLE, outcome.page) if page in known.entries]

    def _is_kept(self, outcome: Outcome) -> bool:
        return all(self.inputs[outcome.name].entries[page].state <= outcome.state for page in self._rivals(outcome))

    def _note(self, key: Any, outcome: Outcome, is_due: bool) -> None:
        self._drop(outcome.name, self._rivals(outcome))
        known, error = self.inputs[outcome.name], outcome.error and sys.intern(outcome.error)
        known.page_count, known.entries[outcome.page] = outcome.page_count, _Entry(key, outcome.state, error, is_due)

    def _drop(self, name: str, pages: Iterable[int]) -> None:
        for page in pages:
            self._dropped.add(key := self.inputs[name].entries.pop(page).key)
            self.outdated.discard(key)
            self.changed.add(name)
