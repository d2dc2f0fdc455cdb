"""`tensor[key]`, as NumPy defines it.

Ints and slices are a view. Index arrays are one gather, in which an index out of range gives NaN, as in
`take`. A boolean mask is read on the host, since it decides the shape of the result. With a traced `i`,
`x[i : i + 3]` keeps its length: it is a gather too, and gives NaN past the end.
"""

import math
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.numpy.arguments import integer, known, positions, span
from keras_gpubackend.src.ops.numpy.counting import nonzero


def get_item(x: Tensor, key: Any) -> Tensor:
    items = [_classified(item) for item in (key if isinstance(key, tuple) else (key,))]
    has_arrays = any(isinstance(item, Tensor) for item in items)
    spans: list[tuple[int, int, int]] = []  # One for each axis of x.
    shape: list[int] = []  # The shape of the view, which keeps the axes of index arrays whole.
    arrays: dict[int, Tensor] = {}  # The index arrays, keyed by the axis of the view.
    windows: dict[int, Tensor] = {}  # Likewise, the positions of slices that start at a traced value.
    picks: list[int] = []  # The places in the key of the arrays and, beside arrays, the ints.
    front = 0  # How many axes of the view come before the first of those.

    for place, item in enumerate(_with_ellipsis(items, x)):
        if has_arrays and isinstance(item, int | Tensor):
            front = front if picks else len(shape)
            picks.append(place)
        sizes = x.shape[len(spans) :]
        if item is None:
            shape.append(1)
        elif isinstance(item, int):
            if not -sizes[0] <= item < sizes[0]:
                raise IndexError(f"Index {item} is out of bounds for axis {len(spans)} of shape {x.shape}.")
            spans.append((item + sizes[0] if item < 0 else item, 1, 1))
        elif isinstance(item, slice) and (length := _window_length(item)):
            windows[len(shape)] = positions("slice", lax.iota(length) + item.start, sizes[0])
            spans.append((0, sizes[0], 1))
            shape.append(sizes[0])
        elif isinstance(item, slice):
            spans.append(span(item, sizes[0]))
            shape.append(spans[-1][1])
        else:
            whole = sizes[: x.ndim - sum(map(_axes_used, items)) if item is ... else _axes_used(item)]
            spans.extend((0, n, 1) for n in whole)
            if item is not ...:
                arrays[len(shape)] = _positions(item, whole)
            shape.extend(whole if item is ... else [math.prod(whole)])

    if any(isinstance(item, int | slice) for item in items):
        starts, counts, steps = zip(*spans)
        # A run along the last axis uses vector loads, which are fastest if the start is a constant.
        last = starts[-1] if counts[-1] > 1 else lax.position(starts[-1])
        x = lax.slice(x, [*map(lax.position, starts[:-1]), last], counts, steps)
    view = lax.reshape(x, shape)
    for axis, window in windows.items():
        view = lax.take(view, window, axis)
    if not arrays:
        return view
    return _gather(view, arrays, front if picks[-1] - picks[0] < len(picks) else 0)


def _classified(item: Any) -> Any:
    """Return None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return integer("index", item)
    if isinstance(item, str | float):
        raise TypeError(
            f"{item!r} is not an index. Use ints, slices, None, ..., or integer or boolean tensors."
        )
    return convert_to_tensor(list(item) if isinstance(item, range) else item)


def _window_length(item: slice) -> int:
    """Return n if the slice is `i : i + n` for a traced `i`, as in Keras's RandomCrop, and otherwise 0."""
    start, stop = (x.value if isinstance(x, Tensor) else None for x in (item.start, item.stop))
    if item.step is not None or not isinstance(stop, ir.Value) or stop.op != "add" or stop.shape:
        return 0
    assert stop.node
    match [x.node for x in stop.node.inputs if x is not start]:
        case [ir.Node(op="constant") as length]:
            return max(int(length.params["value"]), 0)
    return 0


def _axes_used(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == "bool":
        return item.ndim
    return 0 if item is None or item is ... else 1


def _with_ellipsis(items: list[Any], x: Tensor) -> list[Any]:
    """Return the items with exactly one Ellipsis among them."""
    ellipses, used = sum(item is ... for item in items), sum(map(_axes_used, items))
    if ellipses > 1:
        raise IndexError("An index can have only one ellipsis ('...').")
    if used > x.ndim:
        raise IndexError(f"Too many indices: {used} for a tensor of shape {x.shape}.")
    return items if ellipses else [*items, ...]


def _positions(index: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Return what `index` picks from the axes that it uses, taken as one flat axis."""
    if index.dtype != "bool":
        return positions("index", index, sizes[0])
    if index.shape != sizes:
        raise IndexError(f"A boolean mask of shape {index.shape} does not match axes of sizes {sizes}.")
    return nonzero(known("boolean mask", index).ravel())[0]


def _gather(x: Tensor, arrays: dict[int, Tensor], front: int) -> Tensor:
    """Index the axes that `arrays` names together. The new axes come after `front` of the others."""
    try:
        broadcast_shapes(*(index.shape for index in arrays.values()))
    except ValueError as error:
        raise IndexError(f"The index arrays do not fit together. {error}") from None
    (_, flat), *rest = arrays.items()
    if rest:  # An index that is out of range on one axis must stay out of range on the flattened axis.
        inside = [lax.and_(lax.ge(index, 0), lax.lt(index, x.shape[a])) for a, index in arrays.items()]
        for axis, index in rest:
            flat = lax.add(lax.mul(flat, x.shape[axis]), index)
        for condition in inside:
            flat = lax.select(condition, flat, -1)
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    sizes = [x.shape[axis] for axis in others]
    sizes.insert(front, math.prod(x.shape[axis] for axis in arrays))
    x = lax.reshape(lax.transpose(x, [*others[:front], *arrays, *others[front:]]), sizes)
    return lax.take(x, flat, front)
