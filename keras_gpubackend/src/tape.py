"""`GradientTape`, with the interface of TensorFlow's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from keras.src import tree

from keras_gpubackend.core import Tape, Tensor, TracedValueError, current_trace, lax
from keras_gpubackend.core.trace import listeners
from keras_gpubackend.src.convert import convert_to_tensor, to_dtype
from keras_gpubackend.src.foreign import foreign_call
from keras_gpubackend.src.variable import Variable
from keras_gpubackend.transforms.gradient import backward, spread
from keras_gpubackend.transforms.rules import Gradients
from keras_gpubackend.transforms.vectorize import vmap


class GradientTape:
    """Records the ops run within `with GradientTape() as tape:`, eagerly or in a compiled step.

    Args:
        persistent: Allow more than one call of `gradient`.
        watch_accessed_variables: Watch each trainable variable that is read. Anything else needs `watch`.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._tape = Tape(watch_cells=watch_accessed_variables)
        self._is_consumed = False

    def __enter__(self) -> GradientTape:
        if self._is_recording:
            raise ValueError("This tape is recording already. Make a second GradientTape to nest them.")
        self._tape.trace = current_trace()
        listeners.tapes.append(self._tape)
        return self

    def __exit__(
        self, kind: object = None, error: BaseException | None = None, traceback: object = None
    ) -> None:
        if self._is_recording:
            listeners.tapes.remove(self._tape)
        # A call of another framework might run op by op, but no gradient would pass through it.
        if isinstance(error, TracedValueError) and (better := foreign_call(error)):
            raise better from error

    @property
    def _is_recording(self) -> bool:
        return self._tape in listeners.tapes

    def watch(self, tensor: Any) -> None:
        """Start recording the ops on a tensor or a variable, or on each one in a nested structure."""
        for x in _checked(tensor, "watch"):
            source = _source(x)
            reads = self._tape.cells.setdefault(source.cell, []) if getattr(source, "cell", None) else []
            if isinstance(x, Tensor) and not self._tape.follows(x):
                self._tape.watch(x)
                reads.append(x)

    def watched_variables(self) -> tuple[Variable, ...]:
        """Return the variables that were watched or read, in that order."""
        variables = (Variable.of_cell(cell) for cell in self._tape.cells)
        return tuple(variable for variable in variables if variable is not None)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops within this block off the tape."""
        if not self._is_recording:
            raise RuntimeError("This tape is not recording. Call stop_recording() inside its `with` block.")
        self.__exit__()
        try:
            yield
        finally:
            listeners.tapes.append(self._tape)

    def reset(self) -> None:
        """Forget all that was recorded and watched."""
        self._tape.clear()
        self._is_consumed = False

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """Return the gradient of the sum of `target` with respect to `sources`, in their structure.

        `output_gradients` weights the targets. A source that `target` does not depend on gets None, or
        zeros with `unconnected_gradients="zero"`.
        """
        targets = [convert_to_tensor(y) for y in _checked(target, "differentiate")]
        with self._pullback(targets, sources, unconnected_gradients) as pullback:
            return tree.pack_sequence_as(sources, pullback(_cotangents(targets, output_gradients)))

    def jacobian(
        self,
        target: Any,
        sources: Any,
        unconnected_gradients: str = "none",
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """Return the Jacobian of `target` with respect to `sources`, in their structure.

        Each has the target's shape followed by the source's. The last two arguments have no effect.
        """
        [y] = map(convert_to_tensor, _checked(target, "differentiate"))
        rows = self._jacobian_rows(y, sources, unconnected_gradients, batch_axes=0)
        return tree.pack_sequence_as(
            sources, [x if x is None else lax.reshape(x, (*y.shape, *x.shape[1:])) for x in rows]
        )

    def batch_jacobian(
        self,
        target: Any,
        source: Any,
        unconnected_gradients: str = "none",
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """Return the Jacobian of each row of `target`, which depends only on the same row of `source`."""
        y, x = _checked([target, source], "differentiate")
        if min(x.ndim, y.ndim) < 2 or x.shape[0] != y.shape[0]:
            raise ValueError(
                f"batch_jacobian needs rank 2 or more and equal batch sizes. Got {y.shape} and {x.shape}."
            )
        [rows] = self._jacobian_rows(convert_to_tensor(y), source, unconnected_gradients, batch_axes=1)
        return rows if rows is None else lax.reshape(lax.moveaxis(rows, 1, 0), (*y.shape, *x.shape[1:]))

    def _jacobian_rows(self, y: Tensor, sources: Any, unconnected: str, batch_axes: int) -> Gradients:
        """Stack the gradients for each position in `y` after its first `batch_axes` axes."""
        count, connected = math.prod(y.shape[batch_axes:]), list[bool]()
        with self._pullback([y], sources, unconnected) as pullback:

            def row(position: Tensor) -> list[Tensor]:
                unit = lax.cast(lax.eq(lax.iota(count), position), y.dtype)
                gradients = pullback([lax.reshape(unit, y.shape[batch_axes:])])
                connected.extend(x is not None for x in gradients)
                return [x for x in gradients if x is not None]

            return spread(vmap(row, [lax.iota(count)]), connected)

    @contextmanager
    def _pullback(
        self, targets: list[Tensor], sources: Any, unconnected: Any
    ) -> Iterator[Callable[[list[Tensor]], Gradients]]:
        """Yield a function from cotangents of `targets` to gradients of `sources`. Consume the tape."""
        if self._is_consumed:
            raise RuntimeError(
                "A non-persistent GradientTape gives one gradient only. Make it with persistent=True."
            )
        unconnected = getattr(unconnected, "value", unconnected)
        if unconnected not in ("none", "zero"):
            raise ValueError(f"unconnected_gradients must be 'none' or 'zero', not {unconnected!r}.")
        leaves = list(map(_source, _checked(sources, "differentiate with respect to")))
        if not self._persistent:
            self.__exit__()
        # Each read of a variable is a tensor of its own.
        reads = [[x] if isinstance(x, Tensor) else self._tape.cells.get(x.cell, []) for x in leaves]
        reads = [list(filter(self._tape.follows, group)) for group in reads]

        def pullback(cotangents: list[Tensor]) -> Gradients:
            found = iter(backward(self._tape, targets, cotangents, [x for group in reads for x in group]))
            gradients = [_total([next(found) for _ in group]) for group in reads]
            return [
                _zeros(x) if g is None and unconnected == "zero" else g for g, x in zip(gradients, leaves)
            ]

        yield pullback
        if not self._persistent:
            self._tape.clear()
            self._is_consumed = True


def _checked(structure: Any, verb: str) -> list[Any]:
    leaves = tree.flatten(structure)
    for x in leaves:
        if not isinstance(x, Tensor | Variable):
            raise TypeError(
                f"GradientTape can {verb} tensors and variables only, not {type(x).__name__}. Pass the "
                "result of keras.ops.convert_to_tensor, and compute with that same tensor."
            )
    return leaves


def _source(x: Any) -> Any:
    """`variable.value` stands for the variable."""
    return x.variable if isinstance(x, Tensor) and x.variable is not None else x


def _cotangents(targets: list[Tensor], given: Any) -> list[Tensor]:
    weights = [None] * len(targets) if given is None else tree.flatten(given)
    if len(weights) != len(targets):
        raise ValueError(f"There are {len(targets)} targets but {len(weights)} output_gradients.")
    return [
        convert_to_tensor(1 if weight is None else weight, y.dtype) for weight, y in zip(weights, targets)
    ]


def _total(gradients: list[Tensor | None]) -> Tensor | None:
    found = [gradient for gradient in gradients if gradient is not None]
    return functools.reduce(lax.add, found) if found else None


def _zeros(x: Any) -> Tensor:
    return lax.full(x.shape, 0, x.dtype if isinstance(x, Tensor) else to_dtype(x._dtype))
