"""A folder of our own for PoCL's cache, which we empty if a process died while PoCL was reading it.

PoCL trusts its cache, so one damaged file would crash every later run. A marker file therefore exists while
PoCL builds a program or loads a kernel's machine code. A process that is killed at any other time leaves no
marker, and so costs no rebuild.
"""

import atexit
import functools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from keras_gpubackend.errors import BuildError
from keras_gpubackend.runtime import settings

NAME = "keras-gpubackend"
START_BYTES, BUILD_BYTES = 2**24, 2**21  # The free space needed to choose a folder, and to build a program.

leaves_markers = True  # A builder process leaves none, because its parent kills it routinely.


@functools.cache  # PoCL chooses its folder only once.
def root() -> Path:
    """Return the folder. PoCL cannot start without one, so it is temporary if the usual one is unusable."""
    folder = settings.anchored(os.environ.get("POCL_CACHE_DIR") or settings.cache_home() / "pocl") / NAME
    if not _is_usable(folder, START_BYTES):
        with suppress(OSError):
            temporary = tempfile.mkdtemp(prefix="pocl-")
            atexit.register(_remove, temporary, os.getpid())
            return Path(temporary, NAME).absolute()
    with suppress(ImportError, OSError):  # Windows and some file systems have no such locks.
        _empty_after_a_crash(folder)
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it alone.
        shutil.rmtree(folder, ignore_errors=True)


def _empty_after_a_crash(folder: Path) -> None:
    """Every process holds a shared lock for life, so that none deletes files which another is using."""
    import fcntl

    lock = os.open(folder.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if any(folder.glob("reading-*")):
            shutil.rmtree(folder, ignore_errors=True)
    fcntl.flock(lock, fcntl.LOCK_SH)


def stamp() -> bytes:
    """Return bytes that stay the same until the folder is emptied."""
    path = root() / "stamp"
    with suppress(OSError), path.open("x") as file:
        file.write(os.urandom(8).hex())
    with suppress(OSError):
        return path.read_bytes()
    return b""


def check_room() -> None:
    """Call this before PoCL writes, because it aborts the process if the folder is missing or full."""
    if not _is_usable(root(), BUILD_BYTES):
        raise BuildError(
            f"PoCL cannot build kernels, because its cache {root()} is full or cannot be written. Free some "
            "space there and try again, or restart with POCL_CACHE_DIR set to another folder."
        )


class Marker:
    """A file that is left behind if the process dies between `create` and `remove`."""

    def __init__(self) -> None:
        self._path: Path | None = None

    def create(self) -> None:
        if leaves_markers and not self._path:
            self._path = root() / f"reading-{os.urandom(8).hex()}"
            with suppress(OSError):
                self._path.touch()

    def remove(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()
            self._path = None


def _is_usable(folder: Path, free_bytes: int) -> bool:
    with suppress(OSError):
        if not os.path.isdir(folder):  # This runs for each launch of a plan, and a failed `mkdir` is slow.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > free_bytes
    return False
