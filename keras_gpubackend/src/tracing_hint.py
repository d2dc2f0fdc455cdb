"""Lets Keras's own layers see that a tensor is being traced.

`AugMix` picks its steps with `ops.switch` if its random choice has no value yet, and in Python otherwise. It
asks a function that knows of JAX alone. Without a tensor the question is about limits that only JAX has.
"""

from typing import Any

from keras.src.utils import jax_utils

from keras_gpubackend.core import Tensor

_is_traced_by_jax = jax_utils.is_in_jax_tracing_scope


def _is_traced(x: Any = None) -> bool:
    return x.trace is not None if isinstance(x, Tensor) else _is_traced_by_jax(x)


jax_utils.is_in_jax_tracing_scope = _is_traced
