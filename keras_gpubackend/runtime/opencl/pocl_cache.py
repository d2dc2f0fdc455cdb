"""Looking after PoCL's own cache, which it trusts: one damaged file there aborts every later run.

PoCL keeps a folder for each text. So each program gets a random mark in its text, and a note of ours says
which mark and which folder. Beside each file there lies its checksum. If one is wrong, the program gets a new
mark, and so a new folder. Nothing is deleted, since another process may be using it.
"""

import atexit
import itertools
import os
import re
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from keras_gpubackend.errors import BuildError
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.build import cache

NOTES = "keras-gpubackend"
# With the text and the options, these choose the folder.
VARIABLES = ("POCL_EXTRA_BUILD_FLAGS", "POCL_WORK_GROUP_METHOD", "POCL_KERNEL_CACHE")
CLOCK_SECONDS = 2  # How coarse a file system's times may be.
START_BYTES, LEAST_BYTES = 2**24, 2**21  # Of free space: to choose a folder, and to build one program there.

_root: list[Path] = []
_used: set[Path] = set()


def provide() -> None:
    """PoCL cannot start or build without writing to its cache, so lend it one if the usual one is shut."""
    if not _root:  # PoCL settles the place once.
        _root.append(folder := root() if _is_usable(root()) else _lent())
        home = os.environ.get("XDG_CACHE_HOME") or os.path.join(os.environ.get("HOME", ""), ".cache")
        if folder != Path(os.environ.get("POCL_CACHE_DIR") or Path(home, "pocl", "kcache")):
            os.environ["POCL_CACHE_DIR"] = str(folder)  # PoCL would choose another, or a relative one.
        atexit.register(lambda: _seal(*_used))  # Machine code comes only with a launch.


def root() -> Path:
    """Return the folder of the cache, or before `provide`, the one that it would choose if it could."""
    return _root[0] if _root else settings.anchored(os.environ.get("POCL_CACHE_DIR") or str(_usual()))


def check_room() -> None:
    """Call this before PoCL writes. It aborts the process if the folder has been deleted or has filled up."""
    if not _is_usable(root(), LEAST_BYTES):
        raise BuildError(
            f"PoCL cannot build kernels, because its cache {root()} is full or cannot be written. Free some "
            "space there and try again, or restart with POCL_CACHE_DIR set to another folder."
        )


def guarded(build: Callable[[str], Any], source: str, identity: str) -> Any:
    """Return `build` of a text like `source`, for which PoCL has whole files or none."""
    check_room()
    [root], key = _root, f"{identity} {list(map(os.environ.get, VARIABLES))} {source}"
    note, text = root / NOTES / cache.digest(key.encode()), ""
    with suppress(OSError):
        text = note.read_text("ascii", "replace")
    known = re.fullmatch(r"(mark_[0-9a-f]{16}) ([A-P]{2}/[A-P]+|unknown)\n", text)
    if known and all(map(_is_whole, _files(root / known[2]))):
        _used.add(root / known[2])
        return build(_marked(source, known[1]))
    mark, start = f"mark_{os.urandom(8).hex()}", time.time()
    program = build(_marked(source, mark))
    folder = _find(root, mark, start - CLOCK_SECONDS)
    _used.add(root / folder)
    _seal(root / folder)
    with suppress(OSError):
        cache.write(note, f"{mark} {folder}\n".encode())
    return program


def _marked(source: str, mark: str) -> str:
    return f"{source}__kernel void {mark}(void) {{}}\n"  # A kernel's name survives into the bitcode.


def _find(root: Path, mark: str, since: float) -> str:
    """A folder is named by a hash in the letters A to P, of which the first two are a folder above it."""
    for pair in map("".join, itertools.product("ABCDEFGHIJKLMNOP", repeat=2)):
        with suppress(OSError):
            for entry in os.scandir(f"{root}/{pair}") if os.stat(f"{root}/{pair}").st_mtime >= since else ():
                with suppress(OSError):
                    if (
                        entry.stat().st_mtime >= since
                        and mark.encode() in Path(entry, "program.bc").read_bytes()
                    ):
                        return f"{pair}/{entry.name}"
    return "unknown"


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if name.endswith((".bc", ".so")))


def _is_whole(path: Path) -> bool:
    try:
        data, seal = path.read_bytes(), _seal_of(path)
        return seal.read_bytes() == cache.digest(data).encode() if seal.exists() else _looks_whole(data)
    except OSError:
        return False


def _looks_whole(data: bytes) -> bool:
    """For the files of a process that has not ended, or was killed. ELF ends with its section headers."""
    if not data.startswith(b"\x7fELF"):
        return any(data[:4])
    try:
        start, size, count = struct.unpack_from("=40xQ10xHH" if data[4:5] == b"\2" else "=32xI10xHH", data)
    except struct.error:
        return False
    end = start + size * count
    return end <= len(data) and any(data[end - size : end])


def _seal(*folders: Path) -> None:
    for path in itertools.chain.from_iterable(map(_files, folders)):
        with suppress(OSError):
            if not _seal_of(path).exists() and _looks_whole(data := path.read_bytes()):
                cache.write(_seal_of(path), cache.digest(data).encode())


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _usual() -> Path:
    if os.name == "nt":
        return Path(os.environ.get("LOCALAPPDATA") or os.environ.get("TEMP", ""), "pocl")
    return settings.cache_home() / "pocl" / "kcache"


def _is_usable(folder: Path, nbytes: int = START_BYTES) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > nbytes
    return False


def _lent() -> Path:
    with suppress(OSError):
        lent = tempfile.mkdtemp(prefix="pocl-")
        atexit.register(_remove, lent, os.getpid())
        return Path(lent).absolute()
    return root()


def _remove(directory: str, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        shutil.rmtree(directory, ignore_errors=True)
