"""A device's built kernels."""

import dataclasses
import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

from keras_gpubackend.errors import BuildError
from keras_gpubackend.runtime.build.cache import Cache
from keras_gpubackend.runtime.build.progress import Progress
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import BuildFailed, Driver, Entry
from keras_gpubackend.target.kernel import Kernel, program_source

KERNELS_KEPT = 2048  # In memory. A `BoundKernel` keeps its own kernel alive.
KERNELS_PER_PROGRAM = 10  # Programs build in parallel, but each has an overhead when built and when loaded.
SUFFIXES = {"opencl": ".cl", "cuda": ".cu"}
# The environment variables that change what a driver's compiler makes of a source. Neither a cached image
# nor a self-test's outcome may outlive a change in them.
BUILD_VARIABLES = re.compile(
    r"\w*(POCL|OCL|OPENCL|CLOVER)\w*_(BUILD|COMPILE|LINK)_(FLAGS|OPTIONS)\w*|POCL_WORK_GROUP_METHOD|IGC_\w+"
    r"|RUSTICL_FEATURES|(ACO|NIR|BIFROST_MESA|MIDGARD_MESA)_DEBUG|OPENCL_LAYERS|LD_PRELOAD"
)


class Library:
    def __init__(self, driver: Driver, device: str) -> None:
        self._driver, self._device = driver, device
        # Some drivers report the memory that happens to be free.
        limits = dataclasses.replace(driver.profile, memory_bytes=0, max_buffer_bytes=0)
        variables = sorted(item for item in os.environ.items() if BUILD_VARIABLES.fullmatch(item[0]))
        self.cache = Cache(f"{driver.version} {limits}{variables or ''}")
        self._modules: dict[str, Any] = {}
        self._lock = threading.RLock()  # An overdue signal handler may need a kernel too.
        self._progress = Progress(device)

    def module(self, kernel: Kernel) -> Any:
        while (module := self._modules.get(kernel.name)) is None:
            self.build([kernel])
        return module

    def entry(self, kernel: Kernel) -> Entry:
        try:
            return self._driver.entry(self.module(kernel), kernel)
        except BuildFailed as error:
            raise self._build_error(program_source([kernel]), error) from None

    def build(self, *groups: Iterable[Kernel]) -> None:
        """Build all the kernels in parallel. Those of different `groups` never share a program."""
        wanted = [{x.name: x for x in kernels if x.name not in self._modules} for kernels in groups]
        if not any(wanted):
            return
        with self._lock:
            for name in list(self._modules)[:-KERNELS_KEPT]:
                del self._modules[name]
            self._driver.activate()
            programs = []
            for kernels in wanted:
                # Sort by name, so that the same kernels make the same program and hit the driver's own cache.
                missing = [kernels[name] for name in sorted(kernels) if not self._load(name)]
                count = -(-len(missing) // KERNELS_PER_PROGRAM)
                programs += [missing[i::count] for i in range(count)]
            if programs:
                self._compile_all(programs)

    def _load(self, name: str) -> bool:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"A kernel's name must be a C identifier, not {name!r}.")
        if name not in self._modules and (found := self.cache.find(name)):
            names, image = found
            with suppress(BuildFailed):
                self._modules.update(dict.fromkeys(names, self._driver.load(image)))
        return name in self._modules

    def _compile_all(self, programs: list[list[Kernel]]) -> None:
        threads = min(self._driver.build_threads, len(programs))
        with self._progress.building(sum(map(len, programs))) as note, ExitStack() as stack:
            for name in stack.enter_context(closing(self._driver.prebuild(programs))):
                note([name])
            each = stack.enter_context(ThreadPoolExecutor(threads)).map if threads > 1 else map
            for names in each(self._compile, programs):
                note(names)

    def _compile(self, kernels: list[Kernel]) -> list[str]:
        source, names = program_source(kernels), [kernel.name for kernel in kernels]
        self._driver.activate()
        try:
            module, image = self._driver.build(source)
        except BuildFailed as error:
            raise self._build_error(source, error) from None
        counters.kernels_compiled += len(kernels)
        self._modules.update(dict.fromkeys(names, module))
        if image:
            self.cache.store(names, image)
        return names

    def _build_error(self, source: str, error: BuildFailed) -> BuildError:
        path = self.cache.keep_source(source, SUFFIXES[self._driver.profile.api])
        return BuildError(
            f"{self._device} could not build a program. Its source: {path or 'no room to save it'}. "
            "Run `python -m keras_gpubackend doctor` to check the driver; if that passes, please report "
            f"this with the source. The compiler's log:\n{error}"
        )
