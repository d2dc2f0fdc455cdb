"""Calls the callbacks' batch hooks, and avoids waiting for the device if no callback implements them."""

import sys
import time
from collections.abc import Callable
from typing import Any

from keras.src.callbacks import CallbackList, ProgbarLogger

from keras_gpubackend.src.trainer.batches import Batches

REDRAW_SECONDS = 0.05  # Keras's progress bar draws no more often than this.


class BatchReporter:
    """Calls the batch hooks of one pass over the data. `phase` is train, test or predict."""

    def __init__(self, callbacks: CallbackList, phase: str, batches: Batches) -> None:
        self._begin = getattr(callbacks, f"on_{phase}_batch_begin")
        self._end = getattr(callbacks, f"on_{phase}_batch_end")
        self._batches = batches
        bars = [callback for callback in callbacks.callbacks if type(callback) is ProgbarLogger]
        others = [callback for callback in callbacks.callbacks if callback not in bars]
        is_custom = type(callbacks) is not CallbackList
        self.wants_begin, self.wants_end = (
            is_custom or any(_overrides(callback, phase, edge) for callback in others)
            for edge in ("begin", "end")
        )
        self._draws = any(bar.verbose == 1 and (phase == "train" or not bar._called_in_fit) for bar in bars)
        self._has_bar = bool(bars)
        self._next_draw, self._drawn_step, self._drawn_at = 0, -1, time.perf_counter()
        self._unreported: tuple[int, Callable[[], Any]] | None = None

    def begin(self, step: int) -> None:
        if self.wants_begin:
            self._begin(step)

    def end(self, step: int, read_logs: Callable[[], Any]) -> None:
        self._unreported = step, read_logs
        # The bar times its first step separately, so that compiling does not count as the time of a step.
        if self.wants_end or (self._has_bar and step >= self._next_draw):
            self._batches.prepare_next()
            self.finish()
            # Steps are enqueued far faster than they run, so the bar is paced in steps, not by the clock.
            now = time.perf_counter()
            steps = REDRAW_SECONDS * (step - self._drawn_step) / max(now - self._drawn_at, 1e-6)
            self._next_draw = step + int(steps) if self._draws else sys.maxsize
            self._drawn_step, self._drawn_at = step, now

    def finish(self) -> None:
        """Report the last batch, from which a bar learns the length of a generator."""
        if self._unreported and (self.wants_end or self._has_bar):
            (step, read_logs), self._unreported = self._unreported, None
            self._end(step, read_logs())


def _overrides(callback: Any, phase: str, edge: str) -> bool:
    hooks = [f"on_{phase}_batch_{edge}", *([f"on_batch_{edge}"] if phase == "train" else [])]
    return any(getattr(getattr(callback, hook, None), "_is_default", None) is not True for hook in hooks)
