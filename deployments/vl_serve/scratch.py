"""A folder for a process's temporary files, which goes when the process does, even by SIGKILL.

Run as a program, this file is the watcher that removes the folder.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

_open: list[str] = []  # this process's folder, while it has one


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A nested call gives the same folder. If this process is killed, so are those whose TMPDIR the folder is."""
    if _open:
        yield _open[0]
        return
    folder = tempfile.mkdtemp(prefix="vl-")
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as watcher:
        _open.append(folder)
        try:
            yield folder
        finally:
            _open.clear()
            shutil.rmtree(folder, ignore_errors=True)
            watcher.kill()


@contextlib.contextmanager
def temporary_files_in_scratch() -> Iterator[None]:
    """Meanwhile `tempfile` puts everything into the scratch folder."""
    with scratch_folder() as folder:
        usual, tempfile.tempdir = tempfile.tempdir, folder
        try:
            yield
        finally:
            tempfile.tempdir = usual


def _watch(folder: str) -> None:
    """The owner holds the other end of standard input, and it closes however the owner ends."""
    sys.stdin.read()
    import psutil

    left = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("TMPDIR") == folder]
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(left, timeout=3)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
