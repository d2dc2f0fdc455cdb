"""A step of a plan before buffer assignment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from keras_gpubackend.codegen.kernels import Part
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.assumptions import Resize
from keras_gpubackend.target.executable import Launch, executed
from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import Rates

# Returns a launch's `bytes_moved`, given a function that evaluates dynamic dimensions.
Traffic = Callable[[Callable[[int], int]], int]


class Draft(NamedTuple):
    """`step` is a `Launch` or a `Control` that holds values where it will hold slot numbers."""

    step: Any
    values: list[Value]
    written: list[Value]
    is_repeatable: bool = True  # Loops, branches and calls to the host are not.
    # If a repeat after a write in place needs another kernel, this makes it; see `donation.with_dry_run`.
    later_kernel: Callable[[], Kernel] | None = None
    original: Value | None = None  # If this repeats a launch, the first result of that launch.
    traffic: Traffic | None = None
    stage: Part | None = None  # If the launch may join a chain, the part that its kernel was assembled from.

    @property
    def first_result(self) -> Value | None:
        """This identifies a launch and all its repeats."""
        return self.original or next(iter(self.written), None)

    @property
    def operands(self) -> list[Value]:
        return [x for x in self.values if x not in self.written]

    def seconds(self, rates: Rates) -> float:
        return sum(launch.least_seconds(rates) * times for launch, times in executed([self.step]))

    def with_numbers(self, size: Callable[[int], int]) -> Draft:
        """Return the draft with plain ints for the size and the cost of its launch."""
        if not self.traffic:
            return self
        numbers = {"items": int(self.step.items), "work": int(self.step.work)}
        return self._replace(step=self.step._replace(**numbers, bytes_moved=self.traffic(size)))

    def resized(self, resize: Resize) -> Draft:
        step = self.mapped(resize)
        if isinstance(step, Launch):
            recipe = step.recipe and step.recipe._replace(resize=resize)
            step = step._replace(items=resize.size(step.items), work=resize.size(step.work), recipe=recipe)
        else:
            step = step._replace(params=resize(step.params))
        return self._replace(step=step, values=resize(self.values), written=resize(self.written))

    def repeated(self) -> Draft:
        step = self.step
        if self.later_kernel:
            step = step._replace(kernel=self.later_kernel(), recipe=None)
        return self._replace(step=step, later_kernel=None, original=self.first_result)

    def renamed(self, operands: Mapping[Value, Value], results: Mapping[Value, Value]) -> Draft:
        def new(x: Any) -> Any:
            return results.get(x) or operands.get(x, x) if isinstance(x, Value) else x

        if not results and operands.keys().isdisjoint(self.values):
            return self
        values, written = list(map(new, self.values)), list(map(new, self.written))
        return self._replace(step=self.mapped(new), values=values, written=written)

    def mapped(self, function: Callable[[Any], Any]) -> Any:
        """Return the step with `function` applied to each of its arguments."""
        fields = ("arguments",) if isinstance(self.step, Launch) else ("inputs", "outputs", "temporaries")
        return self.step._replace(**{x: tuple(map(function, getattr(self.step, x))) for x in fields})
