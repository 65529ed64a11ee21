import asyncio
import dataclasses
import pickle
import threading

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.protocol.messages import MediaFile
from vl_engine.protocol.request import Update
from vl_serve.fleet.replica import channel
from vl_serve.fleet.replica.channel import ConnectionEvent, TokenListener, TokenSender
from vl_serve.fleet.replica.messages import ListenerAddress


async def listener():
    received = asyncio.Queue()
    result = TokenListener(lambda *message: received.put_nowait(message))
    await result.start("127.0.0.1")
    return result, received


def run(test):
    asyncio.run(asyncio.wait_for(test, 20))


def test_a_steps_updates_leave_in_one_frame_in_order_and_aborts_come_back(monkeypatch):
    frames, loads = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda frame: frames.append(frame) or loads(frame))

    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(ingress.address, "a")
        assert (await received.get())[1] is ConnectionEvent.HEARD
        frames.clear()
        aborted = asyncio.Queue()
        listening = asyncio.create_task(sender.listen(aborted.put_nowait, print))
        for attempt in range(1, 65):
            sender.post(attempt, Update(0, [attempt], "é" * 5000))
        sender.post(65, RequestError("Too long.", "prompt"))
        *updates, (_, error, connection) = [await received.get() for _ in range(65)]
        assert [update[:2] for update in updates] == [(n, Update(0, [n], "é" * 5000)) for n in range(1, 65)]
        assert (str(error), error.param, len(frames)) == ("Too long.", "prompt", 1)
        connection.abort(12)
        assert await aborted.get() == 12
        ingress.close()
        await listening

    run(test())


def test_a_frame_holds_a_large_file_itself_and_no_copy():
    content = bytes(2**20)
    _, *parts = channel._frame([(1, content)])
    assert any(part is content for part in parts)
    assert pickle.loads(b"".join(parts)) == [(1, content)]


def test_a_large_array_arrives_whole():
    pixels = np.random.default_rng(0).random((200, 200, 3))

    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(ingress.address, "a")
        (await received.get())[2].send_file(MediaFile(b"key", pixels))
        arrived = asyncio.Queue()
        listening = asyncio.create_task(sender.listen(print, arrived.put_nowait))
        assert np.array_equal((await arrived.get()).source, pixels)
        ingress.close()
        await listening

    run(test())


def test_a_file_that_cannot_be_sent_closes_the_connection_so_that_no_request_waits_behind_it(caplog):
    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(ingress.address, "a")
        (await received.get())[2].send_file(MediaFile(b"key", threading.Lock()))
        await sender.listen(print, print)
        assert (await received.get())[1] is ConnectionEvent.CLOSED
        ingress.close()

    run(test())
    assert "cannot pickle" in caplog.text


def test_a_sender_without_the_secret_is_dropped_unread():
    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(dataclasses.replace(ingress.address, secret=bytes(32)), "a")
        sender.post(1, Update(0, [1]))
        await sender.listen(print, print)
        assert received.empty()
        ingress.close()

    run(test())


def test_a_frame_of_another_release_closes_the_connection_unread(monkeypatch):
    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(ingress.address, "a")
        await received.get()
        with monkeypatch.context() as patch:
            patch.setattr(channel, "PROTOCOL", channel.PROTOCOL ^ 1)
            sender._write([(1, Update(0, [1]))])
        await sender.listen(print, print)
        assert (await received.get())[1] is ConnectionEvent.CLOSED
        ingress.close()

    run(test())


def test_a_silent_replica_is_reported_until_it_is_heard_and_large_files_reach_it_in_order(monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(channel, "_REPLICA_GONE_BEATS", 10**6)
    monkeypatch.setattr(channel, "_INGRESS_GONE_BEATS", 10**6)
    files = [MediaFile(bytes([number]), bytes([number]) * 3_000_000) for number in range(3)]

    async def test():
        ingress, received = await listener()
        sender = await TokenSender.connect(ingress.address, "a")  # it beats only once it listens
        events = [await received.get() for _ in range(3)]
        assert [event.name for _, event, _ in events] == ["HEARD", "SILENT", "SILENT"]
        for file in files:
            events[0][2].send_file(file)
        arrived = asyncio.Queue()
        listening = asyncio.create_task(sender.listen(print, arrived.put_nowait))
        assert [await arrived.get() for _ in files] == files
        while (await received.get())[1] is not ConnectionEvent.HEARD:
            pass
        ingress.close()
        await listening

    run(test())


def test_a_replica_hangs_up_on_a_silent_ingress(monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT_S", 0.001)

    async def test():
        accepted = []
        async with await asyncio.start_server(lambda _, writer: accepted.append(writer), "127.0.0.1", 0) as frozen:
            address = ListenerAddress(*frozen.sockets[0].getsockname(), bytes(32))
            sender = await TokenSender.connect(address, "a")
            await sender.listen(print, print)
            assert sender._silent_beats > channel._INGRESS_GONE_BEATS
            accepted[0].close()

    run(test())
