"""The catalog: the one place that reads adapters, says what each name stands for, and keeps their snapshots.

A snapshot is an adapter's content at the moment it was read, so a source may be overwritten or removed afterwards.
"""

import asyncio
import contextlib
import dataclasses
import logging
import pickle
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError, RequestError
from vl_engine.lora.store import AdapterStore, with_adapter_defaults
from vl_engine.protocol.adapter import Adapter
from vl_serve.adapters.listing import CHUNK_BYTES, Entry, Listing, UnknownAdapterError, snapshot_name
from vl_serve.adapters.sources import check_name, resolve_source

logger = logging.getLogger("ray.serve")

MAX_ADAPTERS = 1024
WATCH_S = 1.0  # the longest that `watch` waits, so each ingress is heard this often
SILENT_S = 5.0  # a change does not wait for an ingress that has not been heard for this long
LEASE_S = 30.0  # nor are its snapshots kept after this long, by which time replicas have dropped its requests
RESTORE_PERIOD_S = 15.0
_LOAD_RETRY_S = 20.0


@dataclass(frozen=True)
class CatalogSettings:
    engine: EngineSettings
    allowed_sources: Sequence[str]
    base_names: Sequence[str]  # which no adapter can take
    deployment: str  # differs each time that the application is deployed or its `args` are edited


@dataclass(frozen=True)
class _State:
    """What outlives the catalog's process."""

    deployment: str
    entries: dict[str, Entry]


@dataclass(frozen=True)
class _Lease:
    """What an ingress last said."""

    version: str
    held: Set[str]
    heard_at: float


def read_listed(store: AdapterStore, settings: EngineSettings) -> dict[str, Entry]:
    """The entries of `lora_modules`."""
    now = int(time.time())
    return {each.name: Entry(each, settings.lora_modules[each.name], now) for each in store.add_listed()}


class AdapterCatalog:
    """It implements `Catalog`. Construction blocks, and takes up what an earlier catalog gave to its `save`."""

    def __init__(
        self, settings: CatalogSettings, folder: Path, saved: bytes | None, save: Callable[[bytes], None]
    ) -> None:
        self._settings, self._folder, self._save = settings, folder, save
        self._checkpoint, self._engine = (
            Checkpoint.from_settings(settings.engine),
            with_adapter_defaults(settings.engine),
        )
        self._store = AdapterStore(self._checkpoint, self._engine, folder)
        inherited = self._on_disk()
        state: _State = pickle.loads(saved) if saved else _State("", {})
        if state.deployment != settings.deployment:
            state = _State(settings.deployment, self._for_new_deployment(state.entries))
        restored = {name: self._read_again(name, entry) for name, entry in self._lost(state.entries).items()}
        self._state = dataclasses.replace(state, entries=state.entries | restored)
        save(pickle.dumps(self._state))
        self._version = secrets.token_hex(8)
        # Until the ingresses have been heard, any snapshot may be one that a running request needs.
        self._leases = {"": _Lease("", inherited, time.monotonic() - SILENT_S)}
        self._restoring: asyncio.Task[None] | None = None
        self._swept_for: Set[str] | None = None
        self._reading, self._changing, self._changed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()

    async def load(self, name: str, source: str, replace: bool) -> None:
        check_name(name)
        async with self._reading:
            self._check_room(name, replace)
            self._swept_for = None
            adapter = await asyncio.to_thread(self._read, name, source)
            await self._change(name, Entry(adapter, source, int(time.time()), listed=False))
        await self._wait_for_watchers()

    async def unload(self, name: str) -> None:
        await self._change(name, None)
        await self._wait_for_watchers()

    async def watch(self, ingress: str, version: str, held: Set[str]) -> Listing | None:
        self._leases[ingress] = _Lease(version, held, time.monotonic())
        self._restoring = self._restoring or asyncio.create_task(self._keep_restoring())  # it needs an event loop
        self._sweep()
        if version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), WATCH_S)
        if version == self._version:
            return None
        # The ingress may start requests on these before it next calls.
        self._leases[ingress] = _Lease(version, {*held, *self._current()}, time.monotonic())
        return Listing(self._version, self._state.entries)

    async def read(self, snapshot: str, offset: int) -> bytes:
        def read_chunk() -> bytes:
            with (self._folder / snapshot).open("rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)

        try:
            return await asyncio.to_thread(read_chunk)
        except OSError as error:
            raise EngineError(f"The catalog cannot read {snapshot}: {error.strerror}.") from None

    async def snapshots(self) -> Set[str]:
        return self._needed()

    def _for_new_deployment(self, earlier: dict[str, Entry]) -> dict[str, Entry]:
        """The config decides the names that it lists. The others stay, unless loading has been turned off."""
        entries = read_listed(self._store, self._settings.engine)
        for name, entry in earlier.items():
            if self._settings.allowed_sources and not entry.listed and name not in self._settings.base_names:
                entries.setdefault(name, entry)
        return entries

    def _lost(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Those whose snapshots went with the catalog's earlier node."""
        on_disk = self._on_disk()
        return {name: entry for name, entry in entries.items() if snapshot_name(entry.adapter) not in on_disk}

    def _read_again(self, name: str, entry: Entry) -> Entry:
        """If the source cannot be read now, the entry stays as it is, and replicas that have a copy serve on."""
        try:
            adapter = self._store.add(name, entry.source) if entry.listed else self._read(name, entry.source)
        except RequestError as error:
            logger.error("The snapshot of the adapter %r was lost with a node. This will be retried: %s", name, error)
            return entry
        if adapter.digest != entry.adapter.digest:
            logger.warning("The adapter %r was read again for a new node, and its files had changed.", name)
        return dataclasses.replace(entry, adapter=adapter)

    async def _keep_restoring(self) -> None:
        while lost := self._lost(self._state.entries):
            await asyncio.sleep(RESTORE_PERIOD_S)
            for name, entry in lost.items():
                async with self._reading:
                    restored = await asyncio.to_thread(self._read_again, name, entry)
                    if restored is not entry:
                        await self._change(name, restored, only_from=entry)

    def _check_room(self, name: str, replace: bool) -> None:
        if name in self._settings.base_names:
            raise RequestError(f"{name!r} is the base model's name.", "lora_name")
        if name in self._state.entries:
            if not replace:
                raise RequestError(
                    f"The adapter {name!r} is loaded already. To replace it, set load_inplace.", "lora_name"
                )
        elif len(self._state.entries) >= MAX_ADAPTERS:
            raise RequestError(f"A fleet serves at most {MAX_ADAPTERS} adapters. Unload one first.", "lora_name")

    def _read(self, name: str, source: str) -> Adapter:
        resolved = resolve_source(source, self._settings.allowed_sources)
        # The download cache would keep every version for ever, and a caller is waiting, so an outage is not waited out.
        with tempfile.TemporaryDirectory(dir=self._folder) as downloads:
            settings = self._engine.replace(download_dir=downloads, download_retry_s=_LOAD_RETRY_S)
            with contextlib.closing(AdapterStore(self._checkpoint, settings, self._folder)) as store:
                try:
                    return store.add(name, resolved)
                except RequestError as error:
                    raise RequestError(str(error), "lora_path") from None

    async def _change(self, name: str, entry: Entry | None, only_from: Entry | None = None) -> None:
        """A change is saved before any ingress hears of it."""
        async with self._changing:
            entries = dict(self._state.entries)
            if only_from and entries.get(name) is not only_from:
                return
            if entry:
                entries[name] = entry
            elif not entries.pop(name, None):
                raise UnknownAdapterError("No adapter of that name is loaded. GET /v1/models lists them.", "lora_name")
            state = dataclasses.replace(self._state, entries=entries)
            await asyncio.to_thread(self._save, pickle.dumps(state))
            self._state, self._version = state, secrets.token_hex(8)
            self._changed.set()
            self._changed = asyncio.Event()

    async def _wait_for_watchers(self) -> None:
        def behind(lease: _Lease) -> bool:
            return lease.version != self._version and time.monotonic() - lease.heard_at < SILENT_S

        while any(map(behind, self._leases.values())):
            await asyncio.sleep(0.01)

    def _sweep(self) -> None:
        """Deletes the snapshots that no name stands for and no request uses."""
        now = time.monotonic()
        self._leases = {ingress: lease for ingress, lease in self._leases.items() if now - lease.heard_at < LEASE_S}
        # While a source is being read, its snapshot has no entry yet.
        if not self._reading.locked() and (needed := self._needed()) != self._swept_for:
            self._swept_for = needed
            for name in self._on_disk() - needed:
                (self._folder / name).unlink()

    def _current(self) -> set[str]:
        return {snapshot_name(entry.adapter) for entry in self._state.entries.values()}

    def _needed(self) -> set[str]:
        return self._current().union(*(lease.held for lease in self._leases.values()))

    def _on_disk(self) -> set[str]:
        return {path.name for path in self._folder.iterdir() if path.is_file()}
