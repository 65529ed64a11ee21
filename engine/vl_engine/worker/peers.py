"""A rank's sockets to the other ranks' hosts."""

from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Peers(NamedTuple):
    rank: int
    connections: Sequence[Connection]  # rank 0's to the others, or another rank's one to rank 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, which waits for them. The others get only their own."""
        if self.rank:
            self.connections[0].send(value)
            return [value]
        return [value, *(peer.recv() for peer in self.connections)]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if self.rank:
            return self.connections[0].recv()
        for peer in self.connections:
            peer.send(value)
        return value

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It waits for them all."""
        return self.broadcast(self.gather(value))
