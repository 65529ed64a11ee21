"""The cache manager: it owns what the sequences have computed, and matches, commits, rolls back and evicts it.

A page is committed as soon as the step that fills it is planned. That is safe because steps run in order, and within
a step each layer writes all its keys and values before it attends. So sequences that arrive together with one prompt
share one prefill.
"""

from vl_engine.protocol.prefix import PAGE_SIZE, is_advertised, pages_for
from vl_engine.protocol.step import StepInputs
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.sequence import Sequence


class CacheManager:
    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._committed: dict[Sequence, int] = {}  # for each running sequence, the pages offered to the others
        self._newly_committed: list[int] = []  # pages, in the latest step
        self._table_updates: dict[tuple[int, int], int] = {}

    @property
    def advertised(self) -> frozenset[int]:
        """The fingerprints of the prefixes that routers are told about."""
        return frozenset(self.pool.advertised)

    def match(self, sequence: Sequence) -> list[int]:
        """The pages of the longest cached prefix from which the sequence can go on."""
        if reusable := sequence.reusable_pages:
            sequence.page_hash(reusable - 1)
        return self.pool.match(sequence.page_hashes[:reusable])

    def has_room(self, sequence: Sequence, hits: list[int]) -> bool:
        """A spare page for each running sequence keeps the newcomer from being preempted at once."""
        fresh = pages_for(len(sequence.tokens)) - len(hits)
        revived = sum(not self.pool.holders(page) for page in hits)
        return fresh + revived + len(self._committed) <= self.pool.available

    def allocate(self, sequence: Sequence, hits: list[int]) -> None:
        """Reserves all that the known tokens need, so that a prefill never waits for memory halfway."""
        for page in hits:
            self.pool.share(page)
            self._append(sequence, page)
        self.extend(sequence, len(sequence.tokens))
        self._committed[sequence] = len(hits)

    def capacity(self, sequence: Sequence) -> int:
        """The tokens that the sequence could hold without preempting another."""
        return (len(sequence.pages) + self.pool.available) * PAGE_SIZE

    def extend(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < tokens:
            self._append(sequence, self.pool.allocate())

    def adopt(self, sequence: Sequence) -> int:
        """Swaps reserved pages for those that others have committed since. Returns the tokens now computed."""
        return self._swap_pages(sequence, self._later_pages(sequence))

    def can_start(self, sequence: Sequence) -> bool:
        """Whether this step can read what the sequence has adopted."""
        return True

    def commit_chunk(self, sequence: Sequence, start: int) -> None:
        """The step prefills the sequence from `start` to its `computed`."""
        self.commit(sequence)

    def commit(self, sequence: Sequence) -> None:
        """Offers the sequence's full pages to the others."""
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        for column in range(self._committed[sequence], full):
            if self.pool.publish(sequence.pages[column], sequence.page_hash(column), is_advertised(column)):
                self._newly_committed.append(sequence.pages[column])
        self._committed[sequence] = full

    def can_take_back(self, sequence: Sequence) -> bool:
        """Whether the sequence's last token of the latest step can be computed again in place."""
        return True

    def truncate(self, sequence: Sequence, tokens: int) -> None:
        """Takes back what lies past so many tokens, as a rejected draft does."""
        sequence.computed, needed = tokens, pages_for(tokens)
        self.pool.release(sequence.pages[needed:])
        del sequence.pages[needed:]

    def release(self, sequence: Sequence, trusted: bool = True) -> None:
        self.commit(sequence)
        self.pool.release(sequence.pages, keep=trusted)
        del self._committed[sequence]
        sequence.pages, sequence.computed = [], 0

    def start_step(self) -> None:
        self._newly_committed = []

    def take_table_updates(self) -> dict[tuple[int, int], int]:
        """(batch slot, column) -> page, since the last call."""
        updates, self._table_updates = self._table_updates, {}
        return updates

    def with_states(self, inputs: StepInputs) -> StepInputs:
        """Ends the planning of a step, and adds what its recurrent layers need."""
        return inputs

    def roll_back(self) -> None:
        """Withdraws what the latest step was to compute. Every running sequence must then be released."""
        self.pool.unpublish(self._newly_committed)
        for sequence in self._committed:
            sequence.computed = 0

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence is left."""
        return self.pool.leaks()

    def _later_pages(self, sequence: Sequence) -> list[int]:
        """The cached pages that continue what the sequence has computed."""
        columns = range(sequence.computed // PAGE_SIZE, sequence.reusable_pages)
        return self.pool.match(map(sequence.page_hash, columns))

    def _swap_pages(self, sequence: Sequence, pages: list[int]) -> int:
        for column, page in enumerate(pages, sequence.computed // PAGE_SIZE):
            self.pool.share(page)
            self.pool.release([sequence.pages[column]])
            sequence.pages[column] = self._table_updates[sequence.batch_slot, column] = page
            self._committed[sequence] = column + 1
        return self._committed[sequence] * PAGE_SIZE if pages else sequence.computed

    def _append(self, sequence: Sequence, page: int) -> None:
        self._table_updates[sequence.batch_slot, len(sequence.pages)] = page
        sequence.pages.append(page)
