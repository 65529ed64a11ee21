"""The catalog with real ingress views and replica copies, in one process."""

import asyncio
import dataclasses
import shutil
from pathlib import Path

import pytest

from testbed.adapter_files import random_adapter
from testbed.stores import files_in
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineError, RequestError, StartupError
from vl_serve.adapters import catalog as catalog_module
from vl_serve.adapters import copies as copies_module
from vl_serve.adapters.catalog import AdapterCatalog, CatalogSettings
from vl_serve.adapters.copies import AdapterCopies
from vl_serve.adapters.listing import CHUNK_BYTES, snapshot_name
from vl_serve.adapters.served import ServedAdapters
from vl_serve.telemetry.adapters import MAX_LABELS, OTHERS, AdapterCounts


class Node:
    """What outlives a catalog: the sources, its folder, and what it has saved."""

    def __init__(self, folder):
        self.sources, self.snapshots, self.copies = (folder / name for name in ("sources", "snapshots", "copies"))
        for path in (self.sources, self.snapshots, self.copies):
            path.mkdir()
        self.saved = [None]

    def write(self, name, seed, rank=4):
        return str(random_adapter(self.sources / name, DEMO_FOLDER, seed, rank))

    def start(self, deployment="first", loading=True, **settings):
        allowed = (str(self.sources), "hf://someone", "s3://models/tuned") if loading else ()
        engine = EngineSettings(model="demo", enable_lora=True, max_lora_rank=2048, **settings)
        settings = CatalogSettings(engine, allowed, ("demo",), deployment)
        return AdapterCatalog(settings, self.snapshots, self.saved[-1], self.saved.append)

    def on_disk(self):
        return {path.name for path in self.snapshots.glob("*.safetensors")}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_module, "WATCH_S", 0.01)
    return Node(tmp_path)


async def ingress(catalog):
    view = ServedAdapters(AdapterCounts())
    await view.follow(catalog)
    return view


async def digests(catalog):
    return {name: entry.adapter.digest for name, entry in (await catalog.watch("a test", "", set())).entries.items()}


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_change_has_reached_every_ingress_when_it_returns_and_an_old_version_lasts_as_long_as_its_requests(node):
    async def run():
        catalog = node.start()
        views = [await ingress(catalog) for _ in range(3)]
        await catalog.load("a", node.write("a", seed=1), replace=False)
        [old] = {view.entries["a"].adapter for view in views}
        content = Path(old.file).read_bytes()
        with views[0].hold("a"):
            await catalog.load("a", node.write("a", seed=2), replace=True)
            [new] = {view.entries["a"].adapter for view in views}
            assert new.digest != old.digest
            await catalog.unload("a")
            assert not any(view.entries for view in views)
            await until(lambda: node.on_disk() == {snapshot_name(old)})
            assert await catalog.read(snapshot_name(old), 0) == content
        await until(lambda: not node.on_disk())
        await catalog.load("a", "a", replace=False)  # a version that was freed can come back
        assert views[0].entries["a"].adapter == new and node.on_disk() == {snapshot_name(new)}

    asyncio.run(run())


def test_two_names_may_have_one_content_and_only_one_of_two_loads_of_a_name_succeeds(node):
    async def run():
        catalog, source = node.start(), node.write("a", seed=1)
        view = await ingress(catalog)
        outcomes = await asyncio.gather(*(catalog.load(name, source, False) for name in "aab"), return_exceptions=True)
        assert [type(each) for each in outcomes] == [type(None), RequestError, type(None)]
        await catalog.unload("a")
        assert node.on_disk() == await catalog.snapshots() == {snapshot_name(view.entries["b"].adapter)}

    asyncio.run(run())


def test_an_ingress_that_has_died_delays_no_change_for_long_and_keeps_no_snapshot(node, monkeypatch):
    monkeypatch.setattr(catalog_module, "SILENT_S", 0.1)
    monkeypatch.setattr(catalog_module, "LEASE_S", 0.2)

    async def run():
        catalog = node.start(lora_modules={"a": node.write("a", seed=1)})
        await catalog.watch("dead", "", set())
        view = await ingress(catalog)
        await asyncio.wait_for(catalog.unload("a"), 30)
        await until(lambda: not view.entries and not node.on_disk())

    asyncio.run(run())


def test_a_catalog_that_restarts_needs_no_source_and_keeps_what_running_requests_may_need(node):
    async def run():
        listed = {"kept": node.write("kept", seed=1), "dropped": node.write("dropped", seed=2)}
        first = node.start(lora_modules=listed)
        await first.load("loaded", node.write("loaded", seed=3), False)
        files = node.on_disk()
        with (await ingress(first)).hold("dropped"):
            await first.unload("dropped")
            before = await digests(first)
            shutil.rmtree(node.sources)
            second = node.start(lora_modules=listed)
            assert await digests(second) == before and list(before) == ["kept", "loaded"]
            assert node.on_disk() == files and len(files) == 3

    asyncio.run(run())


def test_on_a_new_node_the_sources_are_read_again_until_they_can_be_and_a_change_is_logged(node, caplog, monkeypatch):
    monkeypatch.setattr(catalog_module.logger, "propagate", True)
    monkeypatch.setattr(catalog_module, "RESTORE_PERIOD_S", 0.01)

    async def run():
        first = node.start()
        for seed, name in enumerate(("same", "changed", "away")):
            await first.load(name, node.write(name, seed), False)
        before = await digests(first)
        node.write("changed", seed=9)
        shutil.rmtree(node.sources / "away")
        for path in node.snapshots.glob("*.safetensors"):
            path.unlink()
        after = await digests(node.start())
        assert [name for name in before if after[name] != before[name]] == ["changed"] and len(node.on_disk()) == 2
        node.write("away", seed=2)
        await until(lambda: len(node.on_disk()) == 3)

    asyncio.run(run())
    assert "'changed' was read again" in caplog.text and "'away' was lost with a node" in caplog.text


def test_an_edit_of_the_config_decides_the_listed_names_and_keeps_the_loaded_ones_unless_loading_is_off(node):
    async def run():
        first = node.start(lora_modules={name: node.write(name, seed) for seed, name in enumerate("ab")})
        await first.load("loaded", node.write("loaded", seed=3), False)
        before, listed = await digests(first), {"a": node.write("a", seed=4)}
        after = await digests(node.start("second", lora_modules=listed))
        assert {name: digest == before[name] for name, digest in after.items()} == {"a": False, "loaded": True}
        assert list(await digests(node.start("third", loading=False, lora_modules=listed))) == ["a"]

    asyncio.run(run())
    with pytest.raises(StartupError, match=r"'b' .*nowhere"):
        node.start("fourth", lora_modules={"b": "/nowhere"})


def test_a_replica_copies_a_file_once_and_deletes_it_when_neither_a_request_nor_the_catalog_has_it(node, monkeypatch):
    async def run():
        catalog = node.start(lora_modules={"a": node.write("a", seed=1, rank=2048), "b": node.write("b", seed=2)})
        view, copies = await ingress(catalog), AdapterCopies(catalog, node.copies)
        a, b = (view.entries[name].adapter for name in "ab")
        assert a.size > CHUNK_BYTES
        with copies.use(a) as fetched, copies.use(a) as shared:
            local = Path((await fetched).file)
            assert shared is fetched and local.parent == node.copies
            assert local.read_bytes() == Path(a.file).read_bytes()
            await catalog.unload("a")
            await until(lambda: snapshot_name(a) not in node.on_disk())
            await copies.prune()
            assert local.exists()
        with copies.use(b) as fetched:
            await fetched
        await copies.prune()
        assert copies.digests == {b.digest} and not local.exists()
        monkeypatch.setattr(copies_module, "MAX_IDLE_BYTES", b.size - 1)
        await copies.prune()
        with copies.use(dataclasses.replace(b, file="unknown")) as fetched:
            assert isinstance(await fetched, EngineError)
        assert not copies.digests and not list(node.copies.iterdir())

    asyncio.run(run())


def test_adapters_load_from_the_hub_and_from_s3_and_leave_no_download_behind(node, hub, bucket, tmp_path):
    async def run():
        source = Path(node.write("a", seed=1))
        hub.publish(files_in(source))
        bucket.objects |= files_in(source, "tuned/a/")
        catalog = node.start()
        for name, remote in enumerate(("a", "someone/model", "s3://models/tuned/a")):
            await catalog.load(str(name), remote, False)
        assert len(set((await digests(catalog)).values())) == 1

    asyncio.run(run())
    assert [path.parent for path in tmp_path.rglob("adapter_model.safetensors")] == [node.sources / "a"]


def test_labels_are_bounded_and_go_with_their_adapters():
    counts, names = AdapterCounts(), [f"adapter-{number}" for number in range(3 * MAX_LABELS)]
    counts.set_served(names)
    for name in names:
        counts.of(name).end(200, 5, 1, 0.1)
    assert {label: usage.output_tokens for label, usage in counts.by_label.items()} == {
        **dict.fromkeys(names[:MAX_LABELS], 1),
        OTHERS: 2 * MAX_LABELS,
    }
    counts.set_served(names[1:2])
    assert {label: usage.output_tokens for label, usage in counts.by_label.items()} == {names[1]: 1}
