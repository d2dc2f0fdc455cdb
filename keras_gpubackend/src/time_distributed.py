"""`TimeDistributed` over an open time axis. Keras's own method loops in Python, which fixes the length."""

import functools
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.src.ops.control import vectorized_map


def over_any_length(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Tensor:
        if not is_open(inputs.shape[1:2]):
            return original(layer, inputs, training, mask)

        def step(rows: list[Tensor]) -> Tensor:
            x, *masks = (lax.expand_dims(row, 1) for row in rows)
            y = original(layer, x, training, *masks)
            return lax.reshape(y, lax.replaced(y.shape, 1))

        sequences = [lax.moveaxis(x, 1, 0) for x in (inputs, mask) if x is not None]
        return lax.moveaxis(vectorized_map(step, sequences), 0, 1)

    return call
