"""Runs each step on every rank. Rank 0 sends the others its plan over local sockets."""

import os
import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from torch import Tensor

from vl_engine.protocol.step import EncoderBatch, StepPlan
from vl_engine.worker.peers import Peers
from vl_engine.worker.shared_pixels import SharedClip, SharedPixels
from vl_engine.worker.worker import Sampling, StepResult, Worker


class Executor:
    """Rank 0's handle on all the workers. For each step, call `execute` and then `finish`."""

    def __init__(self, worker: Worker, followers: Sequence[Connection] = ()) -> None:
        self.worker, self._peers = worker, Peers(0, followers)
        self.model, self.encoders = worker.model, worker.encoder_runner.encoders
        self.embedding_keys = worker.encoder_runner.embeddings.keys()  # a live view
        self._pixels = SharedPixels() if followers else None
        for follower in followers:
            assert self._pixels
            send_handle(follower, self._pixels.fd, None)

    def execute(self, plan: StepPlan) -> None:
        """Launches all of a step but its sampling. It waits for the other ranks' hosts, and for no device."""
        clips = self._clips(plan.encoder) if plan.encoder else []
        if self._pixels and any(plan):
            sharded = self.model.tp.shard_vision
            theirs = [(None if sharded else rank, clip) for rank, clip in clips if rank or sharded]
            places = self._pixels.write([clip for _, clip in theirs])
            shared = [(rank, place) for (rank, _), place in zip(theirs, places, strict=True)]
            self._tell("execute", (plan._replace(encoder=plan.encoder and plan.encoder._replace(pixels={})), shared))
        self.worker.execute(plan, [clip for rank, clip in clips if not rank], self._peers)

    def finish(self, sampling: Sampling | None = None) -> StepResult:
        return self.worker.finish(sampling)

    def reserve(self, nbytes: int) -> bool:
        """Returns False if some rank ran out of memory."""
        self._tell("reserve", nbytes)
        return all(self._peers.gather(self.worker.reserve(nbytes)))

    def ping(self) -> None:
        """Returns once every rank has answered, so a hung rank stalls even an idle core."""
        self._tell("ping", None)
        self._peers.gather(True)

    def close(self) -> None:
        """Makes the other ranks return from `follow`."""
        self._tell("close", None)
        if self._pixels:
            os.close(self._pixels.fd)

    def _clips(self, batch: EncoderBatch) -> list[tuple[int, Tensor]]:
        """Each item's rank and clip, with the first blocks."""
        return [] if batch.blocks.start else [(item.rank, batch.pixels[item.key]) for item in batch.items]

    def _tell(self, command: str, argument: Any) -> None:
        message = pickle.dumps((command, argument), pickle.HIGHEST_PROTOCOL)
        for follower in self._peers.connections:
            follower.send_bytes(message)


def follow(worker: Worker, leader: Connection) -> None:
    """The main loop of a rank other than 0."""
    pixels, peers = SharedPixels(recv_handle(leader)), Peers(worker.model.tp.rank, [leader])
    shared: list[tuple[int | None, SharedClip]]  # each clip with its rank, or None if it is for all
    while True:
        match leader.recv():
            case "execute", (plan, shared):
                worker.execute(plan, [pixels.read(clip) for rank, clip in shared if rank in (None, peers.rank)], peers)
                worker.finish(None)
            case "reserve", nbytes:
                peers.gather(worker.reserve(nbytes))
            case "ping", _:
                peers.gather(True)
            case "close", _:
                return os.close(pixels.fd)
