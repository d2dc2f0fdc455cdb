"""What the host can spare for this process."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

# For cgroups v2 and v1: the mount point, the file with a group's limit, and the entry of `memory.stat` that
# counts unreclaimable memory. The page cache counts towards the limit too, but the kernel can drop it.
CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_start_python() -> bool:
    """In a frozen or an embedding program, `sys.executable` is that program."""
    return Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


def spare_bytes(root: Path = Path("/")) -> float:
    """Return the memory left on Linux, in a container too. Windows and macOS page out rather than kill."""
    spare = math.inf
    with suppress(OSError, ValueError):
        spare = 1024 * _entry(root / "proc/meminfo", "MemAvailable:")
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in CONTROL_GROUPS:
                mount, limit, used = CONTROL_GROUPS[controller]
                group = PurePosixPath(name.lstrip("/"))
                for folder in (root / mount / x for x in (group, *group.parents)):
                    with suppress(OSError, ValueError):  # The group is not visible, or its limit is "max".
                        left = int((folder / limit).read_text()) - _entry(folder / "memory.stat", used)
                        spare = min(spare, left)
    return spare


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
