"""A harness as rank 0, with rank 1 in a process of its own."""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from testbed.harness import Harness
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.worker.executor import follow


class Tap:
    """A connection to a follower that notes the shapes of the clips that it is told to encode."""

    def __init__(self, connection):
        self.connection, self.clips, self.longest_message = connection, [], 0
        self.send, self.recv, self.fileno = connection.send, connection.recv, connection.fileno

    def send_bytes(self, message):
        command, argument = pickle.loads(message)
        if command == "execute" and argument[0].encoder:
            self.clips += [clip.shape for _, clip in argument[1]]
            self.longest_message = max(self.longest_message, len(message))
        self.connection.send_bytes(message)


def join(number, store, mode):
    return TensorParallelGroup.join(TensorParallelRank(number, 2, mode == "weights"), torch.device("cpu"), store)


@contextlib.contextmanager
def two_ranks_in_turn(store, mode, change_follower=None):
    """Gives a function like `Harness`. Each call replaces the model on both ranks, and the process is started once."""
    control, theirs = multiprocessing.Pipe()
    taps = []

    def start(folder, **settings):
        if taps:
            taps.pop().connection.close()
        ours, followers_end = multiprocessing.Pipe()
        control.send((folder, settings))
        send_handle(control, followers_end.fileno(), follower.pid)
        followers_end.close()
        taps.append(Tap(ours))
        harness = Harness(folder, group=group, followers=list(taps), **settings)
        harness.tap = taps[0]
        return harness

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        command = [sys.executable, "-m", "tests.engine.worker.two_ranks", str(theirs.fileno())]
        follower = subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=Path(__file__).parents[3])
        theirs.close()
        try:
            control.send((change_follower, store, mode))
            group = join(0, store, mode)
            yield start
        finally:
            follower.kill()
            follower.wait()
            dist.destroy_process_group()


@contextlib.contextmanager
def two_ranks(folder, store, mode, change_follower=None, **settings):
    """Gives the harness and its `Tap`. `change_follower` is called with rank 1's harness, in that process."""
    with two_ranks_in_turn(store, mode, change_follower) as start:
        harness = start(folder, **settings)
        yield harness, harness.tap


def cramp(harness):
    """Large steps and large images run out of memory between two all-reduces; the third logits do too."""

    def limited(layer, fails):
        def run(x, *adapters):
            if fails(x):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return layer(x, *adapters)

        return run

    decoder, block, calls = harness.model.decoder, harness.model.vision.blocks[1], iter(range(10**6))
    decoder.layers[0].mlp = limited(decoder.layers[0].mlp, lambda x: len(x) > 30)
    decoder.lm_head._product = limited(decoder.lm_head._product, lambda x: next(calls) == 2)
    block.mlp = limited(block.mlp, lambda x: len(x) > 300)


if __name__ == "__main__":
    control = Connection(int(sys.argv[1]))
    change, *arguments = control.recv()
    group = join(1, *arguments)
    while True:  # until it is killed, or its parent ends
        folder, settings = control.recv()
        leader, harness = Connection(recv_handle(control)), Harness(folder, group=group, **settings)
        if change:
            change(harness)
        with contextlib.suppress(EOFError, ConnectionError):
            follow(harness.worker, leader)
