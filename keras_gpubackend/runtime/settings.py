"""The GPUBACKEND_* environment variables. They are read at each use, so a program may change them."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

from keras_gpubackend import process

T = TypeVar("T")

YES = ("1", "true", "yes", "on", "y", "t")
NO = ("", "0", "false", "no", "off", "n", "f")
SMALLEST_MEMORY = 2**16  # A smaller bare number was surely meant as megabytes, gigabytes or a fraction.


def tidy(text: str) -> str:
    """Drop what people add to a value: spaces, quotes and capitals."""
    return text.strip().strip("\"'").strip().lower()


def _flag(name: str, text: str) -> bool:
    if text not in YES + NO:
        raise ValueError(f"{name} is {text!r}, which is neither on nor off. Set it to 1 or 0.")
    return text in YES


def _one_of(*choices: str, default: str = "") -> Callable[[str, str], str]:
    def parse(name: str, text: str) -> str:
        if text in choices:
            return text
        if text == "" or (text in NO and not default):
            return default
        raise ValueError(f"{name} is {text!r}. Set it to {' or '.join(choices)}, or unset it.")

    return parse


def _bytes(name: str, text: str) -> int:
    """Parse a size such as 3GB or 512 MiB. As with `ulimit` and Docker, a lone G stands for GiB."""
    if text in NO or text in ("none", "unlimited"):
        return 0
    found = re.fullmatch(
        r"(\d*\.?\d+(?:e\d{1,2})?|\d+,\d{1,2})\s*(?:([kmgt])(i?b|i)?|b|bytes)?", text.replace("_", "")
    )
    if found:
        power = " kmgt".index(found[2] or " ")
        count = int(float(found[1].replace(",", ".")) * (1000 if found[3] == "b" else 1024) ** power)
        if count >= SMALLEST_MEMORY or found[2]:
            return max(count, 1)
    raise ValueError(f"{name} is {text!r}, which is not a size with a unit. Write it as in 3GB or 512 MiB.")


def _setting(name: str, parse: Callable[[str, str], T]) -> Callable[[], T]:
    read = process.environment_reader(name)

    @functools.lru_cache(8)
    def parsed(value: bytes | str | None) -> T:
        return parse(name, tidy(os.fsdecode(value or "")))

    return lambda: parsed(read())


strict = _setting("GPUBACKEND_STRICT", _flag)
sync = _setting("GPUBACKEND_SYNC", _flag)
tune = _setting("GPUBACKEND_TUNE", lambda name, text: _flag(name, text or "1"))
verify = _setting("_GPUBACKEND_VERIFY", _flag)  # For the tests.
check = _setting("GPUBACKEND_CHECK", _one_of("reference", "nan"))
math = _setting("GPUBACKEND_MATH", _one_of("exact", "default", "fast", default="default"))
memory = _setting("GPUBACKEND_MEMORY", _bytes)  # It is 0 if there is no limit.
device = _setting("GPUBACKEND_DEVICE", lambda name, text: text)
profile = _setting("GPUBACKEND_PROFILE", lambda name, text: text)


def tolerance() -> float:
    """Return the relative error that a float32 op may have."""
    return 1e-2 if math() == "fast" else 1e-4


def cache_home() -> Path:
    """Return the folder in which programs keep their caches. XDG_CACHE_HOME applies on every system."""
    return anchored(os.environ.get("XDG_CACHE_HOME", "").strip() or platformdirs.user_cache_dir())


@functools.cache
def anchored(path: str | Path) -> Path:
    """Resolve a relative path against the working directory of its first use, even if that changes later."""
    return Path(os.path.expanduser(path)).absolute()


def cache_directory() -> Path:
    return cache_home() / "keras-gpubackend"
