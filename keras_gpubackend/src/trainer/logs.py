"""A step's logs, packed into one tensor so that reading them is one wait for the device."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import optree
from keras.src.backend.common import KerasVariable
from keras.src.utils.python_utils import pythonify_logs

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Type, dtypes, to_static
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.numpy.shapes import view


@dataclasses.dataclass
class Layout:
    tree: Any
    leaves: list[Any]  # A `Type` for each tensor, and the other values as they are.


def pack(logs: Any) -> tuple[Tensor | None, Layout]:
    """Return the bits of every tensor in `logs`, end to end, and how to read them."""
    if not isinstance(logs, Mapping | None):
        raise TypeError(f"A step must return a dict of logs, such as {{'loss': loss}}. It returned {logs}.")
    as_dict: Any = dict(logs or {})
    leaves, tree = optree.tree_flatten(as_dict, namespace="keras")
    words = []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor | KerasVariable):
            x = convert_to_tensor(leaf)
            x = lax.cast(x, dtypes.accumulator(x.dtype))
            words.append(view(lax.reshape(x, (x.size,)), "int32"))
            leaves[position] = Type(to_static(x.shape), x.dtype)
    return lax.concatenate(words, 0) if words else None, Layout(tree, leaves)


class Logs(Mapping[str, Any]):
    """The logs as Python numbers. Nothing waits for the device until one of them is asked for."""

    def __init__(self, words: Tensor | None, layout: Layout) -> None:
        self._words, self._layout = words, layout

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        # Keras's own conversion swallows exceptions, so it only gets to see what is on the host already.
        words = np.empty(0, "int32") if self._words is None else self._words.numpy()
        leaves = []
        for leaf in self._layout.leaves:
            if isinstance(leaf, Type):
                size = math.prod(leaf.shape) * dtypes.NUMPY[leaf.dtype].itemsize // words.itemsize
                leaf, words = words[:size].view(leaf.dtype).reshape(leaf.shape), words[size:]
            leaves.append(leaf)
        return pythonify_logs(self._layout.tree.unflatten(leaves))

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
