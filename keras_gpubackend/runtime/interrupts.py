"""Signals: keeping Ctrl-C from being lost, and a program's own handlers out of the middle of a step."""

import _signal  # type: ignore[import-not-found]  # `signal` turns each handler into an enum, slowly.
import _thread
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

MAX_DELAY_SECONDS = 5.0  # Then a handler runs anyway, so that it can end a long build or an endless loop.
# Those that programs handle to save their work or to report.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]
_NOTHING = nullcontext()
_harmless: list[Any] = []  # The handlers last seen of which none had to wait.

Context = Callable[[], AbstractContextManager[Any]]


def deferring_handlers(if_overdue: Context = nullcontext) -> AbstractContextManager[Any]:
    """Have Python's signal handlers run at the end of the block, where they may use the device as any code.

    In the middle they would find a step half enqueued and variables being traced. One that is overdue runs
    inside `if_overdue`. Python's own handler for Ctrl-C only raises, and never waits.
    """
    global _harmless
    handlers = list(map(_signal.getsignal, _SIGNALS))
    if handlers == _harmless:
        return _NOTHING
    own = {
        number: handler
        for number, handler in zip(_SIGNALS, handlers)
        if callable(handler) and handler is not signal.default_int_handler and type(handler) is not _Deferral
    }
    if not own:
        _harmless = handlers
        return _NOTHING
    return _Deferral(own, if_overdue).installed()


class _Deferral:
    """Stands in for the program's handlers."""

    def __init__(self, handlers: dict[int, Any], if_overdue: Context) -> None:
        self._handlers, self._if_overdue = handlers, if_overdue
        self._pending: dict[int, Any] = {}  # The frame that each signal has interrupted.
        self._is_waiting = True
        self._ended: Any = None  # A lock, which a timer's thread waits for.

    def __call__(self, number: int, frame: Any) -> None:
        if not self._is_waiting:
            self._pending.pop(number, None)
            with self._if_overdue():
                self._handlers[number](number, frame)
            return
        self._pending[number] = frame
        if not self._ended:
            self._ended = ended = _thread.allocate_lock()
            ended.acquire()
            with suppress(RuntimeError):  # There can be no more threads.
                _thread.start_new_thread(self._resend_if_overdue, ())

    def _resend_if_overdue(self) -> None:
        if not self._ended.acquire(timeout=MAX_DELAY_SECONDS):
            self._is_waiting = False
            for number in list(self._pending):
                _thread.interrupt_main(number)  # type: ignore[arg-type]

    def _deliver(self, number: int) -> None:
        if number in self._pending:
            self._handlers[number](number, self._pending.pop(number))

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with suppress(ValueError):  # This is not the main thread, which alone runs handlers.
                for number in self._handlers:
                    _signal.signal(number, self)
            yield
        finally:
            self._is_waiting = False
            if self._ended:
                self._ended.release()
            with ExitStack() as stack:  # All of them run, though one raises.
                for number, handler in self._handlers.items():
                    stack.callback(self._deliver, number)
                    if _signal.getsignal(number) is self:
                        _signal.signal(number, handler)


@functools.cache
def resend_dropped() -> None:
    """From now on, send a dropped Ctrl-C again.

    Python raises it in whatever code is running. In a finaliser, a weak reference's callback or one of the
    collector's, ours or any library's, an exception can go nowhere, so it is printed and dropped.
    """
    report = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if not (
            issubclass(dropped.exc_type, KeyboardInterrupt) and callable(signal.getsignal(signal.SIGINT))
        ):
            report(dropped)
        # From another thread, which runs once this one has left. Sent from here, it would be raised here.
        elif hasattr(signal, "pthread_kill"):  # Unlike the other way, this ends a blocking call.
            _thread.start_new_thread(signal.pthread_kill, (threading.main_thread().ident or 0, signal.SIGINT))
        else:
            _thread.start_new_thread(_thread.interrupt_main, ())

    sys.unraisablehook = hook
