"""Atomic writes, and parsing of JSON and compressed data with limits on their size."""

import functools
import json
import os
import re
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

# Compressed data may expand to EXPANSION_BYTES plus EXPANSION_FACTOR times its own size.
EXPANSION_BYTES, EXPANSION_FACTOR = 2**23, 32

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_DEPTH_STEPS = bytes(1 if x in b"[{" else 255 if x in b"]}" else 0 for x in range(256))
_NOT_BRACKETS = bytes(x for x in range(256) if x not in b"[]{}")


def write(path: Path, parts: Iterable[Any], is_durable: bool = True) -> None:
    """Replace `path` only once the new file is complete. Its permissions, and symbolic links to it, are kept.

    If `is_durable`, the file is on the disk when this returns, since boards often lose power.
    """
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # A pipe or a terminal cannot be replaced.
        with path.open("wb") as file:
            file.writelines(parts)
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _copy_permissions(path, old, partial)
            file.writelines(parts)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    if is_durable:
        _sync_folder(path.parent)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Report a failure to write by the path that the user gave, and not by that of the partial file."""
    try:
        yield
    except OSError as error:
        raise type(error)(
            f"Cannot write {path}: {error.strerror}. Choose a file in a writable folder that has room."
        ) from None


def _copy_permissions(source: Path, status: os.stat_result, target: Path) -> None:
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):  # Only root may give a file away.
        with suppress(OSError, AttributeError):
            os.chown(target, owner, group)
    with suppress(OSError):  # FAT, for one, has no permissions.
        shutil.copystat(source, target)  # This copies the access control list too.


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def parsed(data: bytes, max_nesting: int) -> Any:
    """Return the value of JSON, or raise a ValueError that gives the reason."""
    text = data.decode(json.detect_encoding(data))
    steps = np.frombuffer(_STRING.sub("", text).encode().translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > max_nesting:
        raise ValueError(f"it is nested more than {max_nesting} deep")
    return json.loads(text)


def compressed(data: bytes) -> bytes:
    """Compress `data`, or store it uncompressed if it would shrink by more than `expanded` accepts."""
    packed = zlib.compress(data)
    return packed if len(data) <= _most_expanded(packed) else zlib.compress(data, 0)


def expanded(packed: bytes) -> bytes:
    unpacker, most = zlib.decompressobj(), _most_expanded(packed)
    try:
        data = unpacker.decompress(packed, most + 1)
    except zlib.error as error:
        raise ValueError(f"its compressed data is not valid ({error})") from None
    if len(data) > most:
        raise ValueError(f"{len(packed):,} bytes of it expand to more than the limit of {most:,}")
    if not unpacker.eof:
        raise ValueError("its compressed data ends early")
    return data


def _most_expanded(packed: bytes) -> int:
    return EXPANSION_BYTES + EXPANSION_FACTOR * len(packed)
