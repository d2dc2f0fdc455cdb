"""Compiled programs on disk. Any problem with a file or with the disk results in a cache miss.

Each device has a directory. `DIGEST.program` holds a line of kernel names and then the driver's image, and is
named by its SHA-256. `KERNEL.kernel` holds such a digest, so a kernel is found whichever program it is in.
Files are created by an atomic rename, so processes need no lock.
"""

import hashlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from keras_gpubackend import files
from keras_gpubackend.runtime import settings

MAX_BYTES = 2**27  # For all devices together.
BLOCK_BYTES = 4096  # The disk space that the smallest file takes.
LOCK_SECONDS = 10.0  # A process that holds a lock for longer has been suspended.

_threads = threading.Lock()  # A file lock belongs to the whole process, so it does not exclude threads.


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Cache:
    def __init__(self, identity: str) -> None:
        """`identity` covers everything that an image depends on, apart from its source."""
        self.directory = settings.cache_directory() / digest(identity.encode())[:16]
        self._unpruned_bytes = MAX_BYTES

    def find(self, kernel: str) -> tuple[list[str], bytes] | None:
        """Return the kernel names and the image of a program that holds `kernel`."""
        with suppress(OSError):
            name = self._pointer(kernel).read_bytes().decode("ascii", "replace")
            if len(name) == 64 and name.isalnum():
                path = self.directory / f"{name}.program"
                data = path.read_bytes()
                line, _, image = data.partition(b"\n")
                if digest(data) == name and kernel in (kernels := line.decode().split()):
                    with suppress(OSError):  # Pruning goes by this time.
                        os.utime(path)
                        os.utime(self._pointer(kernel))
                    return kernels, image
        return None

    def store(self, kernels: Sequence[str], image: bytes) -> None:
        data = " ".join(kernels).encode() + b"\n" + image
        name = digest(data)
        with suppress(OSError):
            write(self.directory / f"{name}.program", data)
            for kernel in kernels:
                write(self._pointer(kernel), name.encode())
        self._unpruned_bytes += len(data) + BLOCK_BYTES * (len(kernels) + 1)
        if self._unpruned_bytes > MAX_BYTES // 8:
            self._unpruned_bytes = 0
            _prune(self.directory.parent)

    def keep_source(self, source: str, suffix: str) -> Path | None:
        """Save a program's text for a person to read, wherever there is room."""
        data = source.encode()
        path = self.directory / f"failed-{digest(data)[:12]}{suffix}"
        with suppress(OSError):
            write(path, data)
            return path
        with suppress(OSError), tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
            file.write(data)
            return Path(file.name)
        return None

    def _pointer(self, kernel: str) -> Path:
        return self.directory / f"{kernel[-128:]}.kernel"


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, [data], is_durable=False)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock `path` for a read-modify-write. The system releases the lock if the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + LOCK_SECONDS
    with _threads, path.with_suffix(".lock").open("ab") as file:
        while not _try_to_lock(file.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps {file.name} locked")
            time.sleep(0.01)
        yield


def _try_to_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error comes from a file system that has no locks.
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def _prune(root: Path) -> None:
    """Delete the least recently used files, leaving room for what a process writes until it next prunes."""
    found = []
    with suppress(OSError):
        for path in root.glob("?" * 16 + "/*"):
            with suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, max(status.st_size, BLOCK_BYTES), path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > MAX_BYTES - MAX_BYTES // 8:
            with suppress(OSError):
                path.unlink()
