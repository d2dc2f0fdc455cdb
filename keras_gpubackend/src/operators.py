"""Importing this gives `Tensor` its operators, indexing and NumPy-style methods.

They promote dtypes by Keras's rules, which `core` knows nothing of.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras.src.backend.common.variables import Variable

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import cast
from keras_gpubackend.src.indexing import get_item
from keras_gpubackend.src.ops import numpy as ops

# Other operands get NotImplemented, so that a KerasTensor builds a symbolic op and None compares unequal.
_OPERANDS = (Tensor, int, float, Variable, np.ndarray, np.generic, list, tuple)

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "truediv": ops.divide,
    "floordiv": ops.floor_divide,
    "mod": ops.mod,
    "divmod": lambda a, b: (ops.floor_divide(a, b), ops.mod(a, b)),
    "pow": ops.power,
    "matmul": ops.matmul,
    "and": ops.bitwise_and,
    "or": ops.bitwise_or,
    "xor": ops.bitwise_xor,
    "lshift": ops.left_shift,
    "rshift": ops.right_shift,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}


def _operator(op: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    return lambda x, other: op(x, other) if isinstance(other, _OPERANDS) else NotImplemented


def _reflected(op: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    return lambda x, other: op(other, x) if isinstance(other, _OPERANDS) else NotImplemented


def _reduction(name: str) -> Callable[..., Any]:
    """Functions such as `np.mean(tensor)` call the method of that name, with all of NumPy's keywords."""

    def method(x: Tensor, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        if any(value is not None and (key != "ddof" or value) for key, value in options.items()):
            return getattr(x.numpy(), name)(axis, keepdims=keepdims, **options)
        return getattr(ops, name)(x, axis, keepdims)

    return method


def _rows(x: Tensor) -> Iterator[Tensor]:
    return (get_item(x, i) for i in range(len(x)))


def _refuse_assignment(x: Tensor, key: Any, value: Any) -> None:
    raise TypeError(
        "A tensor cannot be changed. Make a new one with keras.ops.slice_update, scatter_update or where."
    )


def _sizes(given: tuple[Any, ...]) -> Any:
    """Methods take both f(2, 3) and f((2, 3))."""
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Any] = {
    **{f"__{name}__": _operator(op) for name, op in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _reflected(op) for name, op in _ARITHMETIC.items()},
    "__neg__": ops.negative,
    "__pos__": lax.identity,
    "__abs__": ops.absolute,
    "__invert__": ops.bitwise_invert,
    "__round__": lambda x, ndigits=None: (
        cast(ops.round(x), "int32") if ndigits is None else ops.round(x, ndigits)
    ),
    "__getitem__": get_item,
    "__setitem__": _refuse_assignment,
    "__iter__": _rows,
    "__contains__": lambda x, value: bool(ops.any(ops.equal(x, value))),
    "T": property(ops.transpose),
    "mT": property(lambda x: ops.swapaxes(x, -1, -2)),
    "astype": lambda x, dtype: lax.identity(cast(x, dtype)),
    "reshape": lambda x, *shape: ops.reshape(x, _sizes(shape)),
    "transpose": lambda x, *axes: ops.transpose(x, _sizes(axes) if axes else None),
    "clip": lambda x, min=None, max=None: ops.clip(x, min, max),
    "flatten": ops.ravel,
    "tolist": lambda x: x.numpy().tolist(),
    "tobytes": lambda x: x.numpy().tobytes(),
    "itemsize": property(lambda x: dtypes.NUMPY[x.dtype].itemsize),
    "nbytes": property(lambda x: x.size * x.itemsize),
    **{name: getattr(ops, name) for name in ("nonzero", "diagonal")},
    **{name: _reduction(name) for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all")},
    **{name: getattr(ops, name) for name in ("argmax", "argmin", "argsort", "cumsum", "cumprod", "round")},
    **{
        name: getattr(ops, name) for name in ("copy", "dot", "ravel", "repeat", "squeeze", "swapaxes", "take")
    },
}

for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
