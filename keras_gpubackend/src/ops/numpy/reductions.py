"""Reductions, cumulative sums and statistics. Narrow floats are reduced in float32."""

import math
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.src.convert import convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.numpy.arguments import Axes, along, as_number, axes_of, widened

_TOTAL_DTYPES = {"bool": "int32", "int8": "int32", "int16": "int32", "uint8": "uint32", "uint16": "uint32"}


def _reduce(name: str, op: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return lax.reduce(op, x, axes_of(name, axis, x.ndim), keepdims)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = convert_to_tensor(x)
    return _reduce("sum", "sum", lax.cast(x, _TOTAL_DTYPES.get(x.dtype, x.dtype)), axis, keepdims)


def prod(x: Any, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x, dtype)
    result = _reduce("prod", "prod", lax.cast(x, _TOTAL_DTYPES.get(x.dtype, x.dtype)), axis, keepdims)
    return lax.cast(result, x.dtype) if dtype else result


def _extreme(op: str, x: Any, axis: Axes, keepdims: bool, initial: Any) -> Tensor:
    x = convert_to_tensor(x)
    axes = axes_of(op, axis, x.ndim)
    if initial is None:
        return lax.reduce(op, x, axes, keepdims)
    initial = convert_to_tensor(initial, x.dtype)
    if _count(x, axes) == 0:
        return lax.broadcast(initial, sum(x, axes, keepdims).shape)
    return (lax.maximum if op == "max" else lax.minimum)(lax.reduce(op, x, axes, keepdims), initial)


def max(x: Any, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return _extreme("max", x, axis, keepdims, initial)


def min(x: Any, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return _extreme("min", x, axis, keepdims, initial)


def ptp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return lax.sub(max(x, axis, keepdims), min(x, axis, keepdims))


def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("any", "max", lax.cast(convert_to_tensor(x), "bool"), axis, keepdims)


def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("all", "min", lax.cast(convert_to_tensor(x), "bool"), axis, keepdims)


def count_nonzero(x: Any, axis: Axes = None) -> Tensor:
    return sum(lax.cast(convert_to_tensor(x), "bool"), axis)


def _arg_reduce(op: str, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = convert_to_tensor(x)
    if axis is not None and x.shape:
        return lax.reduce(op, x, [axis], keepdims)
    position = lax.reduce(op, *along(x, axis))
    return lax.reshape(position, (1,) * x.ndim) if keepdims else position


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _arg_reduce("argmax", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _arg_reduce("argmin", x, axis, keepdims)


def _cumulative(op: str, x: Any, axis: int | None, dtype: Any) -> Tensor:
    x, axis = along(convert_to_tensor(x, dtype), axis)
    return lax.cumulate(op, as_number(x), axis)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _cumulative("sum", x, axis, dtype)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _cumulative("prod", x, axis, dtype)


def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    x = lax.identity(convert_to_tensor(a))
    if n < 0:
        raise ValueError(f"[diff] The order must not be negative, got n={n}.")
    for _ in range(n):
        x = (lax.ne if x.dtype == "bool" else lax.sub)(*_neighbours(x, axis))
    return x


def _neighbours(x: Tensor, axis: int) -> list[Tensor]:
    """Return x[1:] and x[:-1] along `axis`."""
    n = x.shape[lax.axis_of(axis, x.ndim)]
    return [lax.slice_axis(x, axis, start, n and n - 1) for start in (1, 0)]


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y, spacing = promote(floating(y), dx if x is None else x)
    widths = widened(spacing)
    if x is not None:
        widths = diff(widths if widths.ndim == 1 else lax.moveaxis(widths, axis, -1))
    heights = lax.add(*_neighbours(lax.moveaxis(widened(y), axis, -1), -1))
    return lax.cast(lax.mul(lax.sum(lax.mul(heights, widths), -1), 0.5), y.dtype)


def _mean(x: Tensor, axes: Shape, keepdims: bool, present: Tensor | None = None) -> Tensor:
    """Return the mean of floats, counting only those that are `present` if that mask is given."""
    if present is None:
        return labelled(lax.div(lax.sum(x, axes, keepdims), _count(x, axes)), "mean", x, axes=axes)
    total = lax.sum(lax.select(present, x, 0), axes, keepdims)
    return lax.div(total, lax.cast(sum(present, axes, keepdims), x.dtype))


def _variance(x: Tensor, axes: Shape, keepdims: bool, present: Tensor | None = None) -> Tensor:
    """Use two passes, since E[x²] - E[x]² cancels when the mean is large."""
    deviation = lax.sub(x, _mean(x, axes, True, present))
    if present is not None:  # Mask before squaring, or the square's gradient would compute NaN times zero.
        deviation = lax.select(present, deviation, 0)
    return _mean(lax.mul(deviation, deviation), axes, keepdims, present)


def _standard_deviation(x: Tensor, axes: Shape, keepdims: bool, present: Tensor | None = None) -> Tensor:
    return lax.sqrt(_variance(x, axes, keepdims, present))


def _statistic(name: str, formula: Any) -> Any:
    def statistic(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = floating(x)
        present = lax.eq(x, x) if name.startswith("nan") else None
        return lax.cast(formula(widened(x), axes_of(name, axis, x.ndim), keepdims, present), x.dtype)

    return statistic


mean, nanmean = _statistic("mean", _mean), _statistic("nanmean", _mean)
var, nanvar = _statistic("var", _variance), _statistic("nanvar", _variance)
std, nanstd = _statistic("std", _standard_deviation), _statistic("nanstd", _standard_deviation)


def average(x: Any, axis: Axes = None, weights: Any = None) -> Tensor:
    if weights is None:
        return mean(x, axis)
    x, weights = promote(x, weights, also=float)
    axes = axes_of("average", axis, x.ndim)
    if weights.shape != x.shape:
        if axis is None or weights.shape != tuple(x.shape[a] for a in axes):
            raise ValueError(
                f"[average] Weights of shape {weights.shape} must have the shape of x, {x.shape}, or its "
                f"sizes along axis={axis}."
            )
        weights = lax.transpose(weights, [axes.index(a) for a in sorted(axes)])
        weights = lax.reshape(weights, [n if a in axes else 1 for a, n in enumerate(x.shape)])
    weights = widened(weights)
    return lax.cast(lax.div(lax.sum(lax.mul(widened(x), weights), axes), lax.sum(weights, axes)), x.dtype)


def quantile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    if method not in ("linear", "lower", "higher", "midpoint", "nearest"):
        raise ValueError(f"[quantile] method must be linear, lower, higher, midpoint or nearest: {method!r}.")
    x = floating(x)
    q = convert_to_tensor(q, dtypes.working_float(x.dtype))
    axes = axes_of("quantile", axis, x.ndim)
    kept, n = [a for a in range(x.ndim) if a not in axes], _count(x, axes)
    rows = lax.reshape(lax.transpose(widened(x), [*kept, *axes]), (_count(x, tuple(kept)), n))
    order = lax.argsort(rows)

    def ranked(rank: Tensor) -> Tensor:
        rank = lax.minimum(lax.maximum(lax.cast(rank, "int32"), 0), n - 1)
        return lax.take_along_axis(rows, lax.take(order, rank, 1), 1)

    rank = lax.mul(lax.reshape(q, (q.size,)), n - 1)
    low, high, fraction = ranked(lax.floor(rank)), ranked(lax.ceil(rank)), lax.sub(rank, lax.floor(rank))
    if method == "linear":
        result = lax.add(lax.mul(low, lax.sub(1, fraction)), lax.mul(high, fraction))
        # Next to an infinity, the line above may have multiplied it by zero.
        result = lax.select(lax.eq(lax.abs(high), math.inf), lax.add(low, high), result)
    elif method == "midpoint":
        result = lax.mul(lax.add(low, high), 0.5)
    elif method == "nearest":
        result = lax.select(lax.le(fraction, 0.5), low, high)
    else:
        result = low if method == "lower" else high
    result = lax.select(any(lax.ne(rows, rows), 1, True), math.nan, result)
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keepdims or a in kept]
    return lax.cast(lax.reshape(lax.transpose(result, (1, 0)), (*q.shape, *shape)), x.dtype)


def _fraction(percent: Any, x: Any) -> Tensor:
    return lax.div(convert_to_tensor(percent, dtypes.working_float(floating(x).dtype)), 100)


def percentile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    return quantile(x, _fraction(q, x), axis, method, keepdims)


def nanpercentile(
    x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    from keras.src.ops.numpy import nanquantile  # Keras's ops are imported after the backend.

    return nanquantile(x, _fraction(q, x), axis, method, keepdims)


def median(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return quantile(x, 0.5, axis, "midpoint", keepdims)
