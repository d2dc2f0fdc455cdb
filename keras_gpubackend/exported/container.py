"""The file: a prefix, a JSON header, and blobs of bytes. `docs/export.rst` gives the format."""

import itertools
import json
import operator
import os
import struct
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_gpubackend import files

MAGIC = b"\x89KGPUB\r\n"  # As in PNG, a transfer in text mode visibly corrupts it.
FORMAT = 2  # A file without a generator is still written as format 1, which earlier releases read.
# The magic, the format, a CRC-32 of the rest, and the bytes of the header and of the blobs.
PREFIX = struct.Struct("<8sIIQQ")
ALIGNMENT = 64
MAX_HEADER_BYTES = 2**22
MAX_NESTING = 100  # Of the header's lists and objects.
PIECE_BYTES = 2**16  # Every later read is checksummed again, in pieces of this size.


def write(path: str | os.PathLike[str], header: dict[str, Any], blobs: Sequence[np.ndarray]) -> None:
    """`blobs` are flat uint8."""
    starts = list(itertools.accumulate((_padded(blob.size) for blob in blobs), initial=0))
    text = json.dumps(header | {"blobs": [(start, blob.size) for start, blob in zip(starts, blobs)]}).encode()
    text = text.ljust(_padded(PREFIX.size + len(text)) - PREFIX.size)
    parts: list[Any] = [text, *(x for blob in blobs for x in (blob.data, bytes(-blob.size % ALIGNMENT)))]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    path, version = Path(path).expanduser(), FORMAT if "generator" in header else 1
    try:
        _parsed(text)
    except ValueError as error:
        raise ValueError(
            f"Cannot write {path}: {error}. Use fewer or flatter arguments and results."
        ) from None
    with files.reporting(path):
        files.write(path, [PREFIX.pack(MAGIC, version, checksum, len(text), starts[-1]), *parts])


class Blobs:
    """A file's blobs, which are read when they are asked for.

    The file stays open, so it may be renamed, replaced or deleted. It is not mapped, since reading a map of
    a file that has been cut short kills the process.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._checksums = path, [0]  # The running checksum before each piece.
        self.places: list[tuple[int, int]] = []
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(PREFIX.size)
            # Windows has no `pread`, and lets nothing replace an open file.
            self._copy = None if hasattr(os, "pread") else file.read()
            file.seek(PREFIX.size)
            while piece := file.read(PIECE_BYTES):
                self._checksums.append(zlib.crc32(piece, self._checksums[-1]))
        self.checksum = self._checksums[-1]
        if self._copy is None:
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: int) -> np.ndarray:
        return self.read(*self.places[number])

    def read(self, start: int, size: int) -> np.ndarray:
        """`start` counts from the end of the prefix."""
        if self._copy is not None:
            return np.frombuffer(self._copy, np.uint8, size, start)
        data = np.empty(size, np.uint8)
        for number in range(start // PIECE_BYTES, -(-(start + size) // PIECE_BYTES)):
            piece = os.pread(self._descriptor, PIECE_BYTES, PREFIX.size + number * PIECE_BYTES)
            if zlib.crc32(piece, self._checksums[number]) != self._checksums[number + 1]:
                raise ValueError(f"{self._path} was overwritten after it was loaded. Load it again.")
            at = number * PIECE_BYTES - start
            part = np.frombuffer(piece, np.uint8)[max(-at, 0) : size - at]
            data[max(at, 0) :][: part.size] = part
        return data


def read(path: Path) -> tuple[dict[str, Any], Blobs]:
    """Return the header and the blobs."""
    with path.open("rb", buffering=0) as file:
        prefix, size = file.read(PREFIX.size), os.fstat(file.fileno()).st_size
        if not prefix or not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise ValueError(
                f"{path} is not a file from keras_gpubackend.export. Load a .keras file with "
                "keras.saving.load_model, and export that model."
            )
        _, version, expected, text_bytes, blob_bytes = PREFIX.unpack(prefix.ljust(PREFIX.size, b"\0"))
        if version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this release reads 1 to {FORMAT}. "
                "Upgrade keras-gpubackend."
            )
        if size != (whole := PREFIX.size + text_bytes + blob_bytes):
            raise damaged(path, f"it has {size} bytes of {whole}")
        blobs = Blobs(path, file.fileno())
    if blobs.checksum != expected or not version:
        raise damaged(path, "its checksum is wrong")
    text = blobs.read(0, min(text_bytes, MAX_HEADER_BYTES + 1)).tobytes()
    with checking(path):
        header = _parsed(text)
        if ("generator" in header) != (version == FORMAT):  # The checksum does not cover the prefix.
            raise ValueError(f"its header is not of format {version}")
        places = [(operator.index(start), operator.index(size)) for start, size in header.pop("blobs")]
        if not all(0 <= start <= start + size <= blob_bytes for start, size in places):
            raise ValueError("its header names bytes beyond its end")
        if sum(size for _, size in places) > blob_bytes:
            raise ValueError("its blobs overlap")
    blobs.places = [(text_bytes + start, size) for start, size in places]
    return header, blobs


@contextmanager
def checking(path: Path) -> Iterator[None]:
    """Report any error in parsing the file's content as damage to that file."""
    try:
        yield
    except ValueError as error:
        raise damaged(path, str(error)) from None
    except (LookupError, TypeError, AttributeError, EOFError) as error:
        raise damaged(path, f"its content is not valid ({error!r})") from None


def _parsed(text: bytes) -> Any:
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its header is larger than {MAX_HEADER_BYTES // 2**20} MiB")
    return files.parsed(text, MAX_NESTING)


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged: {reason}. Copy it, or export it, again.")


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
