"""`debug_print`."""

from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend.common import KerasVariable

from keras_gpubackend.core import Cell, Tensor, bind_many, lax
from keras_gpubackend.ir import Type
from keras_gpubackend.src.convert import convert_to_tensor

# Each print reads and writes this ordering token, so none is dropped, reordered or hoisted out of a loop.
_token = Cell(Tensor.of(0, "int32"))


def debug_print(*values: Any, **options: Any) -> None:
    """Like `print`, but shows tensors' values on each run of a compiled step. It waits for the device."""
    leaves = tree.flatten(values)
    places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor | KerasVariable)]
    tensors = [lax.stop_gradient(convert_to_tensor(leaves[place])) for place in places]
    outline = tree.pack_sequence_as(
        values, [None if place in places else x for place, x in enumerate(leaves)]
    )
    others = tree.flatten(outline)

    def print_values(token: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        found = dict(zip(places, arrays))
        print(*tree.pack_sequence_as(outline, [found.get(*each) for each in enumerate(others)]), **options)
        return [token]

    [token] = bind_many("host", _token.read(), *tensors, function=print_values, results=(Type((), "int32"),))
    _token.write(token)
