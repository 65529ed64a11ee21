"""Runs each step on every rank. Rank 0 sends the others commands over local sockets."""

import pickle
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from torch import Tensor

from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.step import EncoderItem, StepInputs
from vl_engine.worker.shared_pixels import SharedPixels
from vl_engine.worker.worker import Worker


class Executor:
    """Rank 0's handle on all the workers. A method that returns False means that some rank ran out of memory."""

    def __init__(self, worker: Worker, followers: Sequence[Connection] = ()) -> None:
        self.worker, self._followers = worker, followers
        self._pixels = SharedPixels() if followers else None
        for follower in followers:
            assert self._pixels
            send_handle(follower, self._pixels.fd, None)

    def forward(self, inputs: StepInputs) -> bool:
        """If the step has logits, `worker.model_runner.keep_sampled` must follow, whatever the result."""
        self._tell("forward", inputs)
        self.worker.threads.adjust()
        return self._all_succeeded(self.worker.model_runner.forward(inputs))

    def encode(self, items: Sequence[EncoderItem], blocks: range, pixels: Mapping[bytes, Tensor]) -> bool:
        """Runs some of the blocks of an encoder batch."""
        self.worker.threads.adjust()
        sharded, depth = self.worker.model.tp.shard_vision, self.worker.model.config.vision.temporal_patch_size
        # A still image has one frame, which this slice also takes.
        starting = items if blocks.start == 0 else ()
        clips = [
            (item.rank, pixels[item.key][item.frames.start * depth : item.frames.stop * depth]) for item in starting
        ]
        if self._pixels:
            theirs = [(rank, clip) for rank, clip in clips if rank or sharded]
            shared = self._pixels.write([clip for _, clip in theirs])
            for rank, follower in enumerate(self._followers, 1):
                own = [place for (owner, _), place in zip(theirs, shared, strict=True) if sharded or owner == rank]
                follower.send(("encode", (items, blocks, own)))
        if self._all_succeeded(
            self.worker.encoder_runner.encode(items, blocks, [clip for rank, clip in clips if not rank])
        ):
            return True
        self._tell("discard", None)
        self.worker.encoder_runner.discard()
        return False

    def store(self, items: Sequence[EncoderItem]) -> None:
        self._tell("store", items)
        self.worker.encoder_runner.store(items)

    def drop(self, keys: Sequence[bytes]) -> None:
        self._tell("drop", keys)
        self.worker.encoder_runner.drop(keys)

    def stage_adapters(self, dropped: Sequence[bytes], adapters: Sequence[Adapter]) -> None:
        self._tell("stage_adapters", (dropped, adapters))
        self.worker.adapters.stage(dropped, adapters)

    def adapter_progress(self) -> dict[bytes, bool]:
        """For each adapter that every rank has finished reading, whether all of them succeeded."""
        self._tell("adapter_progress", None)
        own, others = self.worker.adapters.progress(), [follower.recv() for follower in self._followers]
        ended = (digest for digest in own if all(digest in each for each in others))
        return {digest: all(each[digest] for each in (own, *others)) for digest in ended}

    def install_adapter(self, digest: bytes, slot: int) -> bool:
        self._tell("install_adapter", (digest, slot))
        return self._all_succeeded(self.worker.adapters.install(digest, slot))

    def reserve(self, nbytes: int) -> bool:
        self._tell("reserve", nbytes)
        return self._all_succeeded(self.worker.reserve(nbytes))

    def ping(self) -> None:
        """Returns once every rank has answered, so a hung rank stalls even an idle core."""
        self._tell("ping", None)
        self._all_succeeded(True)

    def _tell(self, command: str, argument: Any) -> None:
        if self._followers:
            message = pickle.dumps((command, argument), pickle.HIGHEST_PROTOCOL)
            for follower in self._followers:
                follower.send_bytes(message)

    def _all_succeeded(self, own: bool) -> bool:
        """Waits for the other ranks' hosts to have launched their work, not for their devices to have run it."""
        return all([own, *(follower.recv() for follower in self._followers)])


def follow(worker: Worker, leader: Connection) -> None:
    """The main loop of a rank other than 0."""
    pixels = SharedPixels(recv_handle(leader))
    while True:
        worker.threads.adjust()
        match leader.recv():
            case "forward", inputs:
                leader.send(worker.model_runner.forward(inputs))
                if rows := len(inputs.logits_indices):
                    worker.model_runner.keep_sampled(rows, None)
            case "encode", (items, blocks, clips):
                leader.send(worker.encoder_runner.encode(items, blocks, [pixels.read(clip) for clip in clips]))
            case "store", items:
                worker.encoder_runner.store(items)
            case "discard", _:
                worker.encoder_runner.discard()
            case "drop", keys:
                worker.encoder_runner.drop(keys)
            case "stage_adapters", (dropped, adapters):
                worker.adapters.stage(dropped, adapters)
            case "adapter_progress", _:
                leader.send(worker.adapters.progress())
            case "install_adapter", (digest, slot):
                leader.send(worker.adapters.install(digest, slot))
            case "reserve", nbytes:
                leader.send(worker.reserve(nbytes))
            case "ping", _:
                leader.send(True)
