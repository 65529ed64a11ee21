"""An ingress's view of the adapters: what each name stands for now, and the versions that its open requests use."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError
from vl_engine.lora.store import AdapterStore
from vl_engine.protocol.adapter import Adapter
from vl_serve.adapters.catalog import read_listed
from vl_serve.adapters.listing import Catalog, Entry, snapshot_name
from vl_serve.telemetry.adapters import AdapterCounts

logger = logging.getLogger("ray.serve")

_RETRY_S = 1.0


class ServedAdapters:
    """Requests are answered from this view alone, so they go on while the catalog restarts."""

    def __init__(self, counts: AdapterCounts) -> None:
        self.entries: Mapping[str, Entry] = {}
        self.catalog: Catalog | None = None
        self._counts = counts
        self._id, self._version = secrets.token_hex(8), ""
        self._open: Counter[str] = Counter()  # requests, by snapshot

    def read(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        """Serves `lora_modules` with no catalog, to an engine on this machine. It blocks."""
        self._store = AdapterStore(checkpoint, settings)  # the snapshots last as long as it does
        self._set(read_listed(self._store, settings))

    async def follow(self, catalog: Catalog) -> None:
        """Returns with the catalog's first listing, and keeps up with it from then on."""
        self.catalog = catalog
        await self._watch(catalog)
        self._following = asyncio.create_task(self._keep_watching(catalog))

    @contextlib.contextmanager
    def hold(self, name: str) -> Iterator[Adapter]:
        """The version that the name stands for now. Replicas can copy it until the block ends, whatever replaces it."""
        adapter = self.entries[name].adapter
        snapshot = snapshot_name(adapter)
        self._open[snapshot] += 1
        try:
            yield adapter
        finally:
            self._open[snapshot] -= 1
            if not self._open[snapshot]:
                del self._open[snapshot]

    async def _watch(self, catalog: Catalog) -> None:
        held = {*self._open, *(snapshot_name(entry.adapter) for entry in self.entries.values())}
        if listing := await catalog.watch(self._id, self._version, held):
            self._version = listing.version
            self._set(listing.entries)

    async def _keep_watching(self, catalog: Catalog) -> None:
        while True:
            try:
                await self._watch(catalog)
            except EngineError as error:
                logger.warning("This ingress serves the adapters that it last heard of. %s", error)
                await asyncio.sleep(_RETRY_S)

    def _set(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self._counts.set_served(entries)
