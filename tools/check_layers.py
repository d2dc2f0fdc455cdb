"""Fails if shared code asks what kind of device it has, where it should read the target's policy."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "keras_gpubackend"
EXEMPT = ("runtime", "cli")
MOST = 3  # Stored files name the family: a section of tuning.json, and what an exported file needs.


def readers(package: Path) -> Iterator[str]:
    """Yield each line that reads a profile's `family` or `generation`."""
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] not in EXEMPT:
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Attribute) and node.attr in ("family", "generation"):
                    yield f"{path}:{node.lineno}"


if __name__ == "__main__" and len(found := list(readers(PACKAGE))) > MOST:
    sys.exit("\n".join([f"Only {MOST} lines may read a device's family. Add a field to `Policy`.", *found]))
