"""The main loop of a builder process (see `builders.py`). It reads one request per line of its input."""

import functools
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from keras_gpubackend import process
from keras_gpubackend.runtime.driver import BuildFailed, LaunchRefused
from keras_gpubackend.runtime.opencl import builders, driver, pocl, pocl_cache
from keras_gpubackend.target.kernel import Parameter

PROGRAMS_KEPT = 32
_discover = functools.cache(driver.discover)


def serve() -> None:
    pocl_cache.leaves_markers = False
    if process.ignores_sigchld():  # It inherits that from its parent.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        try:
            _build(**json.loads(line))
            os.write(1, builders.BUILT)
        except (BuildFailed, LaunchRefused):  # The parent will get the same error, and report it.
            os.write(1, builders.REFUSED)


def _build(device: str, source: str, launches: Sequence[tuple[str, Sequence[Parameter], int]]) -> None:
    """PoCL makes machine code at the first launch with each work-group size, so launch on an empty range."""
    opened = _opened(device)
    program = source and _program(opened, source)
    for name, parameters, group in launches:
        entry = driver.OpenCLEntry(opened, program, name)
        for index, parameter in enumerate(("int32", "int32", *parameters)):
            if parameter == "buffer":
                entry.set_memory(index, None)
            else:
                entry.set_scalar(index, bytes(4))
        entry.launch(1, group)
        opened.wait(opened.mark())


@functools.lru_cache(PROGRAMS_KEPT)
def _program(opened: driver.OpenCL, source: str) -> Any:
    return opened.build(source)[0]


@functools.cache
def _opened(identity: str) -> driver.OpenCL:
    found = next(x for x in _discover(pocl.NAME) if x.has_builders and identity in ("", x.identity))
    found.open()
    return found
