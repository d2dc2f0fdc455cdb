"""The file: a prefix, a JSON header, and blobs of bytes. `docs/export.rst` gives the format."""

import itertools
import json
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

MAGIC = b"\x89KGPUB\r\n"  # As in PNG, a transfer in text mode spoils it.
FORMAT = 1
# The magic, the format, a CRC-32 of the rest, and the bytes of the header and of the blobs.
PREFIX = struct.Struct("<8sIIQQ")
ALIGNMENT = 64


def write(path: str | os.PathLike[str], header: dict[str, Any], blobs: Sequence[np.ndarray]) -> None:
    """`blobs` are flat uint8. Until the new file is whole, the one at `path` stays as it was."""
    starts = list(itertools.accumulate((_padded(blob.size) for blob in blobs), initial=0))
    text = json.dumps(header | {"blobs": [(start, blob.size) for start, blob in zip(starts, blobs)]}).encode()
    text = text.ljust(_padded(PREFIX.size + len(text)) - PREFIX.size)
    parts: list[Any] = [text, *(x for blob in blobs for x in (blob.data, bytes(-blob.size % ALIGNMENT)))]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    path = Path(path).expanduser()
    partial = path.parent / f".{path.name}.{os.urandom(4).hex()}.partial"
    try:
        with partial.open("wb") as file:
            file.writelines([PREFIX.pack(MAGIC, FORMAT, checksum, len(text), starts[-1]), *parts])
            file.flush()
            os.fsync(file.fileno())  # Boards lose power.
        partial.replace(path)
    except OSError as error:
        raise type(error)(
            f"Cannot write {path}: {error.strerror}. Choose a file in a writable folder, and on Windows "
            "one that is not loaded."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the header, and the blobs as views of the file. It is mapped while any of them lives."""
    with path.open("rb") as file:
        prefix, size = file.read(PREFIX.size), os.fstat(file.fileno()).st_size
        if not prefix or not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise ValueError(
                f"{path} is not a file from keras_gpubackend.export. Load a .keras file with "
                "keras.saving.load_model, and export that model."
            )
        _, version, expected, text_bytes, blob_bytes = PREFIX.unpack(prefix.ljust(PREFIX.size, b"\0"))
        if version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this release reads {FORMAT}. Upgrade keras-gpubackend."
            )
        if size != (whole := PREFIX.size + text_bytes + blob_bytes):
            raise damaged(path, f"it has {size} bytes of {whole}")
        checksum = 0
        while piece := file.read(2**20):  # Through the map, every page would count as this process's memory.
            checksum = zlib.crc32(piece, checksum)
        if (checksum, version) != (expected, FORMAT):
            raise damaged(path, "its checksum is wrong")
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    text, data = np.split(mapped[PREFIX.size :], [text_bytes])
    header = json.loads(text.tobytes())
    places = header.pop("blobs")
    if not all(0 <= start <= start + size <= data.size for start, size in places):
        raise damaged(path, "its header names bytes beyond its end")
    return header, [data[start : start + size] for start, size in places]


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged: {reason}. Copy it, or export it, again.")


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT
