"""Shape inference for Keras's symbolic tensors, by tracing."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, Trace
from keras_gpubackend.src.convert import to_dtype

# Sizes that stand in for None, tried in turn. Most code takes any size, and primes are mistaken for nothing
# else; the second pair survives the halvings of a U-Net, and splitting into heads or patches.
STAND_INS = ((83, 89), (1920, 3840))


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the results of `fn` as KerasTensors. Nothing is computed, and no variable changes.

    As on JAX, every None stands for one and the same size.
    """
    if not any(isinstance(x, KerasTensor) and None in x.shape for x in tree.flatten((args, kwargs))):
        results = _traced(fn, args, kwargs, 0)
        return tree.map_structure(_spec, results, results)
    errors = []
    for sizes in STAND_INS:
        try:
            first, second = (_traced(fn, args, kwargs, ir.Dim.named("unknown", size)) for size in sizes)
        except ValueError as error:
            errors.append(error)
        else:
            return tree.map_structure(_spec, first, second)
    raise errors[0]


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any, unknown: int) -> Any:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, KerasTensor):
            return x
        return trace.argument(tuple(unknown if n is None else n for n in x.shape), to_dtype(x.dtype))

    # The stateless scope closes last, because that is when Keras initializes the new variables.
    with StatelessScope(), SymbolicScope(), Trace() as trace:
        args, kwargs = tree.map_structure(stand_in, (args, kwargs))
        return fn(*args, **kwargs)


def _spec(first: Any, second: Any) -> Any:
    """An extent is unknown if it differs between the two traces."""
    if not isinstance(first, Tensor):
        return first
    return KerasTensor([int(n) if n == m else None for n, m in zip(first.shape, second.shape)], first.dtype)
