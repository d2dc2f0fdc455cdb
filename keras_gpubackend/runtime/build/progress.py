"""A progress line for long builds, on a terminal or in a notebook but never in a log file."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

SECONDS_PER_KERNEL = 0.1  # A guess, since some drivers put off most of the work until the first launch.
PATIENCE_SECONDS = 2.0
NOTE = " They are cached, so the next run starts sooner."
is_quiet = ContextVar("is_quiet", default=False)  # Set for builds that nobody waits for, such as tuning's.


class Progress:
    """Shows each long build. It also shows one short build, when short ones first add up to a long wait."""

    def __init__(self, device: str) -> None:
        self._device, self._seconds, self._has_shown = device, 0.0, False

    @contextmanager
    def building(self, total: int) -> Iterator[Callable[[Iterable[str]], None]]:
        """Yield a function that takes the names of kernels as they are built."""
        start, built, shown = time.monotonic(), set[str](), ""

        def seconds() -> float:
            return max(SECONDS_PER_KERNEL * total, time.monotonic() - start)

        def note(names: Iterable[str]) -> None:
            nonlocal shown
            built.update(names)
            line = f"\rBuilding kernels: {len(built)} of {total}"  # A line that wraps can't be overwritten.
            is_long = seconds() + self._seconds * (not self._has_shown) > PATIENCE_SECONDS
            if line != shown and is_long and not is_quiet.get():
                _write(shown := line)

        try:
            note(())
            yield note
        finally:
            self._seconds += seconds()
            if shown:
                is_noted = len(built) == total and not self._has_shown
                _write(f", for {self._device}.{NOTE * is_noted}\n")
                self._has_shown = True


def _write(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # There is no stream, or it is closed.
        if sys.stderr.isatty() or any(x.__module__.startswith("ipykernel") for x in type(sys.stderr).__mro__):
            sys.stderr.write(text)
            sys.stderr.flush()
