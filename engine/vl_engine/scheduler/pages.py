"""The pages of the KV cache: who holds each one, and which prefix it stores."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from vl_engine.protocol.prefix import fingerprint


class PagePool:
    """Each page is held by sequences, or idle with a prefix that may be wanted again, or blank."""

    def __init__(self, size: int, retain: bool = True) -> None:
        self.size = size
        self.advertised: set[int] = set()  # fingerprints of the cached pages that routers are told about
        self.retains = retain  # whether a page keeps its prefix after its last holder has gone
        self._holders = [0] * size
        self._digests: list[bytes | None] = [None] * size
        self._by_digest: dict[bytes, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._blank = list(reversed(range(size)))  # a stack, so that little of a CPU's cache is ever touched

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            if (page := self._by_digest.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._erase(page)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, digest: bytes, advertise: bool) -> bool:
        """Offers a full page to other sequences, unless they have been offered a copy."""
        if digest in self._by_digest:
            return False
        self._by_digest[digest], self._digests[page] = page, digest
        if advertise:
            self.advertised.add(fingerprint(digest))
        return True

    def unpublish(self, pages: Sequence[int]) -> None:
        """Withdraws pages that may not hold what was promised."""
        for page in pages:
            self._erase(page)
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def release(self, pages: Sequence[int], keep: bool = True) -> None:
        """Takes back one sequence's pages. The last are evicted first: a prefix is useless without its start."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not keep or not (self.retains or self._holders[page]):
                self._erase(page)
            if self._holders[page]:
                continue
            if self._digests[page] is None:
                self._blank.append(page)
            else:
                self._idle[page] = None

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence is left."""
        if self.available != self.size or any(self._holders):
            return [f"{self.available} of {self.size} pages are free, and {sum(map(bool, self._holders))} are held"]
        if len(self._by_digest) != len(self._idle):
            return [f"{len(self._by_digest)} prefixes are listed for {len(self._idle)} cached pages"]
        return []

    def _erase(self, page: int) -> None:
        if (digest := self._digests[page]) is not None:
            del self._by_digest[digest]
            self._digests[page] = None
            self.advertised.discard(fingerprint(digest))
