"""Shape inference for Keras's symbolic tensors, by tracing."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, Trace, TracedValueError, lax
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.ir.dim import factors
from keras_gpubackend.src.convert import to_dtype

# These pairs of sizes are tried in turn in the place of None. Most code takes any size, and primes cannot be
# confused with other sizes. The second pair can be halved and split, and the third fits a short embedding.
PLACEHOLDER_SIZES = ((83, 89), (1920, 3840), (4, 8))
_UNKNOWN = "unknown"


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the results of `fn` as KerasTensors; no variable changes.

    As on JAX, every None stands for one and the same size.
    """
    if not any(isinstance(x, KerasTensor) and None in x.shape for x in tree.flatten((args, kwargs))):
        return tree.map_structure(as_symbolic, _results(fn, (args, kwargs), 0))
    errors = []
    for sizes in PLACEHOLDER_SIZES:
        try:
            first, second = (_results(fn, (args, kwargs), ir.Dim.named(_UNKNOWN, size)) for size in sizes)
        except ValueError as error:
            errors.append(error)
        else:
            return tree.map_structure(_spec, first, second)
    raise errors[0]


def is_unknown(n: int) -> bool:
    """Say whether a size was computed from a placeholder for None."""
    return any(_UNKNOWN in name for name, *_ in factors(n)[1])


def as_symbolic(x: Any) -> Any:
    return _spec(x, x)


def _results(fn: Callable[..., Any], arguments: Any, unknown: int) -> Any:
    def call(make: Callable[[ir.Shape, str], Tensor]) -> Any:
        def placeholder(x: Any) -> Any:
            if not isinstance(x, KerasTensor):
                return x
            return make(tuple(unknown if n is None else n for n in x.shape), to_dtype(x.dtype))

        args, kwargs = tree.map_structure(placeholder, arguments)
        with StatelessScope():  # An attempt that fails must leave no assignments for the next.
            return fn(*args, **kwargs)

    # This stateless scope closes last, because that is when Keras initializes the new variables.
    with StatelessScope(), SymbolicScope():
        try:
            with Trace() as trace:
                return call(trace.argument)
        except TracedValueError:  # Only code that looks at values is really run.
            with outside_traces():
                return call(lambda shape, dtype: lax.full(ir.to_static(shape), 1, dtype))


def _spec(first: Any, second: Any) -> Any:
    """A dynamic dimension may decay to an int, so a size that differs between the traces is unknown too."""
    if not isinstance(first, Tensor):
        return first
    shape = [None if n != m or is_unknown(n) else int(n) for n, m in zip(first.shape, second.shape)]
    return KerasTensor(tuple(shape), first.dtype)
