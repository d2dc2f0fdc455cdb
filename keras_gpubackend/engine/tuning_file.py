"""What tuning has found on each device, and the file that keeps it.

`tune` stores a matmul's configuration, which also serves nearby sizes and may change a result's last bits.
The autotuner stores a tiling for one exact kernel, which changes no bit. An entry can only name values that
the skeleton offers, so a file that was edited or copied from another board can be slow but never wrong.
"""

import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from keras_gpubackend import files
from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.dim import size_classes
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.build import cache
from keras_gpubackend.target import GemmProblem, Target
from keras_gpubackend.target.profile import DeviceProfile

FORMAT = 1
MAX_SIZE_RATIO = 2.0  # An entry also serves matmuls whose every size is within this factor of its own.
MAX_BYTES = 2**22
MAX_NESTING = 8  # Of lists and objects. The format has 5 levels.
MAX_KERNELS = (
    4096  # The autotuner's entries, for all devices. The oldest go, since a release renames kernels.
)

Choices = dict[str, int]
FIELDS = ("batch", "m", "k", "n", "dtype", "steady", "turned")  # Those of a `Key`, as the file spells them.


class Key(NamedTuple):
    """What a matmul's best configuration depends on. Dynamic dimensions count at their nominal sizes."""

    batch: int
    m: int
    k: int
    n: int
    dtype: str
    invariant: bool
    transposed: bool

    @staticmethod
    def of(matmul: GemmProblem) -> "Key":
        batch, m, runs, run, n = map(nominal, matmul[:5])
        return Key(batch, m, runs * run, n, matmul.dtype, matmul.invariant, matmul.transposed)

    def distance(self, other: "Key") -> float:
        ratios = (max(a / b, b / a) for a, b in zip(self[:4], other[:4]))
        return max(ratios) if self[4:] == other[4:] else math.inf


class KernelProgress(NamedTuple):
    """How far the autotuner has come with one kernel."""

    tried: int = 0  # Of its alternatives, in their order.
    won: int = 0
    tiling: str = ""  # The last winner.


class Entries(NamedTuple):
    """The file's content. A device goes by its `section`, and a kernel by its name before any tuning."""

    matmuls: dict[str, dict[Key, Choices]]
    kernels: dict[tuple[str, str], KernelProgress]  # By device and kernel, the oldest first.


# `tune` sets this function, which then replaces the file. It gets each matmul's key and operands.
_chooser: ContextVar[Callable[[Key, Value, Value], Choices] | None] = ContextVar("chooser", default=None)


@contextmanager
def choosing(chooser: Callable[[Key, Value, Value], Choices]) -> Iterator[None]:
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def choices(target: Target, matmul: GemmProblem, a: Value, b: Value) -> Choices:
    """Return the parameters for the skeleton's `schedule` that differ from its defaults."""
    key = Key.of(matmul)
    if chooser := _chooser.get():
        return chooser(key, a, b)
    with size_classes(fine=False):  # A desktop GPU's entry may have been measured for this wider class.
        return stored_choices(target, key, Key.of(matmul))


def stored_choices(target: Target, *keys: Key) -> Choices:
    """Return the choices of the nearest entry, for the first of `keys` that has one close enough."""
    entries = current().matmuls.get(section(target.profile), {})
    near = (
        entry
        for own in keys
        for entry in sorted(entries, key=own.distance)
        if own.distance(entry) <= MAX_SIZE_RATIO
    )
    if (nearest := next(near, None)) is None:
        return {}
    allowed = target.gemm(nearest.dtype).choices
    return {name: value for name, value in entries[nearest].items() if value in allowed.get(name, ())}


def path() -> Path:
    """Earlier releases may have put the file under ~/.cache on macOS and Windows too. It stays there."""
    if sys.platform != "linux" and not os.environ.get("XDG_CACHE_HOME", "").strip():
        if os.path.exists(earlier := os.path.expanduser("~/.cache/keras-gpubackend/tuning.json")):
            return Path(earlier)
    return settings.cache_directory() / "tuning.json"


def section(profile: DeviceProfile) -> str:
    """Return the name of a device's part of the file. Equal boards have equal names."""
    return f"{profile.name}, {profile.api}, {profile.family}, {profile.compute_units} units"


def read() -> Entries:
    """A file that is not understood raises, and so is never replaced."""
    try:
        with path().open("rb") as file:
            content = _parsed(file.read(MAX_BYTES + 1))
        if content["format"] != FORMAT:
            raise ValueError(f"it has format {content['format']!r}, and this release reads {FORMAT}")
        matmuls = {
            device: dict(map(_matmul_entry, entries)) for device, entries in content["devices"].items()
        }
        return Entries(matmuls, dict(map(_kernel_entry, content.get("kernels", []))))
    except (FileNotFoundError, NotADirectoryError):
        return Entries({}, {})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        remedy = "Mend it, or delete it and run `tune` again."
        raise ValueError(f"Cannot read {path()}: {reason}. {remedy}") from None


def _parsed(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    return files.parsed(data, MAX_NESTING)


def _matmul_entry(entry: dict[str, Any]) -> tuple[Key, Choices]:
    key, chosen = Key(*(entry[name] for name in FIELDS)), entry["choices"]
    _check(entry, [*key, *chosen.values()], [*[int] * 4, str, bool, bool, *[int] * len(chosen)])
    if not all(1 <= size < 2**63 for size in key[:4]):
        raise ValueError(f"the entry {json.dumps(entry)[:200]} has an impossible size")
    return key, chosen


def _kernel_entry(entry: dict[str, Any]) -> tuple[tuple[str, str], KernelProgress]:
    key, progress = (
        (entry["device"], entry["kernel"]),
        KernelProgress(*(entry[name] for name in KernelProgress._fields)),
    )
    _check(entry, [*key, *progress], [str, str, int, int, str])
    if not 0 <= progress.won <= progress.tried < 2**31:
        raise ValueError(f"the entry {json.dumps(entry)[:200]} has an impossible count")
    return key, progress


def _check(entry: dict[str, Any], values: list[Any], types: list[type]) -> None:
    if list(map(type, values)) != types:
        raise ValueError(f"the entry {json.dumps(entry)[:200]} has a value of the wrong kind")


def most_advanced(*progress: KernelProgress) -> KernelProgress:
    """Return the better of what processes found for a kernel. A failed trial never displaces a winner."""
    return max(progress, key=lambda one: (one.won, one.tried))


def write(
    profile: DeviceProfile, matmuls: Mapping[Key, Choices] = {}, kernels: Mapping[str, KernelProgress] = {}
) -> None:
    """Add entries to those that the file has by now."""
    device = section(profile)
    try:
        with cache.locked(path()):
            entries = read()
            if matmuls:
                entries.matmuls.setdefault(device, {}).update(matmuls)
            for name, new in kernels.items():
                entries.kernels[device, name] = most_advanced(new, entries.kernels.pop((device, name), new))
            if len(data := _text(entries).encode()) > MAX_BYTES:
                raise ValueError(f"{path()} would exceed {MAX_BYTES // 2**20} MiB. Delete some entries.")
            files.write(path(), [data])
    except OSError as error:
        raise ValueError(
            f"Cannot write {path()}: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from None


def _text(entries: Entries) -> str:
    def lines(items: Iterable[dict[str, Any]]) -> str:
        return "[" + ",".join(f"\n    {json.dumps(item)}" for item in items) + "\n  ]"

    devices = ",".join(
        f"\n  {json.dumps(device)}: "
        + lines(dict(zip(FIELDS, key), choices=chosen) for key, chosen in sorted(own.items()))
        for device, own in entries.matmuls.items()
    )
    kernels = [{"device": key[0], "kernel": key[1], **x._asdict()} for key, x in entries.kernels.items()]
    return f'{{"format": {FORMAT}, "devices": {{{devices}\n}}, "kernels": {lines(kernels[-MAX_KERNELS:])}}}\n'


def current() -> Entries:
    """Return the file's content, which the caller must not change. It is read again only if it is new."""
    try:
        status = path().stat()
    except OSError:
        return Entries({}, {})
    return _read_once(path(), status.st_mtime_ns, status.st_size, status.st_ino)


@functools.lru_cache(1)
def _read_once(*version: object) -> Entries:
    try:
        return read()
    except ValueError as error:
        warnings.warn(f"{error} Until then the kernels are not tuned.", DeviceWarning, stacklevel=1)
        return Entries({}, {})
