"""The program of a child process: it imports one module, and calls its functions for the parent."""

import fcntl
import importlib
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
from types import ModuleType
from typing import BinaryIO, NoReturn, cast

from vl_engine.errors import RequestError


def main(module_name: str, descriptor: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _end_with_parent()
    parent = cast(BinaryIO, socket.socket(fileno=descriptor).makefile("rwb"))
    try:
        module = importlib.import_module(module_name)
        # Half the stack of an engine's threads, so that what passes here cannot overflow there.
        stack, ceiling = resource.getrlimit(resource.RLIMIT_STACK)
        resource.setrlimit(resource.RLIMIT_STACK, (2**20 if stack == resource.RLIM_INFINITY else stack // 2, ceiling))
        _send(parent, (None, "", 0.0))
        while True:
            _send(parent, _answer(module, parent))
    except Exception:
        _send(parent, (None, traceback.format_exc(), 0.0))
    finally:
        os._exit(0)


def _answer(module: ModuleType, parent: BinaryIO) -> tuple[object, str, float]:
    """The next call's result, no traceback, and its CPU time. Nothing of its input outlives it."""
    name, arguments = pickle.load(parent)
    started = time.process_time()
    try:
        result = getattr(module, name)(*arguments)
    except RequestError as error:
        result = error
    return result, "", time.process_time() - started


def _send(parent: BinaryIO, answer: tuple[object, str, float]) -> None:
    pickle.dump(answer, parent, pickle.HIGHEST_PROTOCOL)
    parent.flush()


def _end_with_parent() -> None:
    """Standard input closes however the parent ends. The kernel then kills this process, whoever holds its GIL."""
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
