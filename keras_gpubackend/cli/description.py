"""What an exported file takes and gives. Reading that needs neither Keras nor a device."""

from collections.abc import Iterable
from typing import Any

from keras_gpubackend.exported import structure

Array = dict[str, Any]  # Its name, dtype and shape. An open size is a string.


def arrays(header: dict[str, Any], side: str) -> list[Array]:
    """Return the "arguments" or the "results" of a .kgpu file, named as they are nested."""
    first = header["variants"][0]
    root = "y" if side == "results" else "arguments" if first["rows"] is None else "x"
    found = []
    for position, name, _ in structure.leaves(
        header[side], structure.filled(header[side], first[side]), root
    ):
        shape, dtype = first[side][position]
        if first["rows"] and not header.get("fixed_rows") and shape and shape[0] % first["rows"] == 0:
            each = shape[0] // first["rows"]
            shape = ["rows" if each == 1 else f"{each} * rows", *shape[1:]]
        found.append({"name": name, "dtype": dtype, "shape": shape})
    return found


def as_text(arrays: Iterable[Array]) -> str:
    return (
        ", ".join(f"{x['name']}: {x['dtype']} ({', '.join(map(str, x['shape']))})" for x in arrays)
        or "nothing"
    )
