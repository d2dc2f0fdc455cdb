"""`value_and_grad`, with the interface of JAX's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.core import Tensor
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.control import grad


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives `fun`'s value and its gradients, eagerly or in a compiled step.

    Args:
        fun: Returns a scalar or, with `has_aux`, a pair of that and anything else.
        argnums: The position of the argument to differentiate, which may be nested, or several positions.
        has_aux: Whether `fun` returns such a pair.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
        returned = []

        def loss(*arguments: Any) -> Tensor:
            returned.append(fun(*arguments, **kwargs))
            return _scalar(returned[0], has_aux)

        gradients = grad(loss, argnums if isinstance(argnums, int) else tuple(argnums))(*args)
        return returned[0], gradients

    return differentiated


def _scalar(returned: Any, has_aux: bool) -> Tensor:
    if has_aux != isinstance(returned, tuple | list) or (has_aux and len(returned) != 2):
        raise TypeError("The function must return a scalar, or with has_aux=True a pair (scalar, anything).")
    value = convert_to_tensor(returned[0] if has_aux else returned)
    if value.shape or value.dtype not in dtypes.FLOATS:
        raise TypeError(f"value_and_grad needs a float scalar, not {value.dtype} of {value.shape}. Sum it.")
    return value
