"""Tensors made from a shape or a range. They are broadcasts and iotas, so they take no memory."""

import math
from typing import Any

from keras.src.backend.common.dtypes import result_type
from keras.src.backend.config import floatx

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes, open_sizes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src.convert import cast, convert_to_tensor, promote, to_dtype
from keras_gpubackend.src.ops.numpy.arguments import integer, integers, known, widened
from keras_gpubackend.src.ops.numpy.transcendental import i0


def array(x: Any, dtype: Any = None) -> Tensor:
    return lax.identity(convert_to_tensor(x, dtype))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return lax.broadcast(convert_to_tensor(fill_value, dtype or floatx()), integers("full", shape))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(integers("zeros", shape), 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(integers("ones", shape), 1, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    return full(x.shape, fill_value, dtype or x.dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


empty = zeros


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    given = [x for x in (start, stop, step) if x is not None]
    dtype = to_dtype(dtype or promote(*given)[0].dtype)
    bounds = (0, start) if stop is None else (start, stop)
    start, stop, step = (
        x if isinstance(x, int | float) else known("arange", x).item()
        for x in (*bounds, 1 if step is None else step)
    )
    if step == 0:
        raise ValueError("[arange] The step must not be zero.")
    if all(isinstance(x, int) for x in (start, stop, step)):
        count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
        are_large = not all(-(2**31) <= n <= 2**31 for n in (start, stop))
        values = lax.cast(lax.iota(open_sizes.maximum(count, 0)), to_dtype("int64") if are_large else "int32")
    else:
        values = lax.cast(lax.iota(max(math.ceil((stop - start) / step), 0)), dtypes.working_float(dtype))
    values = values if step == 1 else lax.mul(values, step)
    return cast(values if start == 0 and not is_open(start) else lax.add(values, start), dtype)


def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    num = integer("linspace", num)
    if num < 0:
        raise ValueError(f"[linspace] The number of samples must not be negative, got num={num}.")
    start, stop = _ends(start, stop, dtype)
    dtype, start, stop = dtype or start.dtype, widened(start), widened(stop)
    intervals = num - 1 if endpoint else num
    has_steps, intervals = is_open(num) or intervals > 0, open_sizes.maximum(intervals, 1)
    step = lax.div(lax.sub(stop, start), intervals if has_steps else math.nan)
    index = lax.iota(num, 0, 1 + step.ndim)
    values = lax.add(start, lax.mul(lax.cast(index, start.dtype), step if has_steps else 0))
    if endpoint and has_steps:
        values = lax.select(lax.eq(index, intervals), stop, values)
    values = lax.broadcast(values, (num, *broadcast_shapes(start.shape, stop.shape)))
    values = lax.floor(values) if result_type(dtype) in dtypes.INTEGERS else values
    values = cast(lax.moveaxis(values, 0, axis), dtype)
    return (values, cast(step, dtype)) if retstep else values


def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    start, stop = _ends(start, stop, dtype)
    exponents = linspace(start, stop, num, endpoint, dtype=dtypes.working_float(start.dtype), axis=axis)
    return cast(lax.pow(convert_to_tensor(base, exponents.dtype), exponents), dtype or start.dtype)


def _ends(start: Any, stop: Any, dtype: Any) -> list[Tensor]:
    """Return the ends of a range as floats, with the digits that a result of `dtype` needs."""
    return promote(start, stop, also="float64" if dtype and to_dtype(dtype) == "float64" else float)


def _window_positions(op: str, length: Any) -> Tensor:
    """Return evenly spaced points from -1 to 1, or just 0 if `length` is 1."""
    length = length if isinstance(length, int) else int(known(op, length).item())
    offsets = lax.sub(lax.mul(lax.iota(max(length, 0)), 2), length - 1)
    return lax.div(lax.cast(offsets, dtypes.working_float(to_dtype(None))), max(length - 1, 1))


def bartlett(x: Any) -> Tensor:
    return cast(lax.sub(1, lax.abs(_window_positions("bartlett", x))), floatx())


def kaiser(x: Any, beta: Any) -> Tensor:
    t = _window_positions("kaiser", x)
    beta = convert_to_tensor(beta, t.dtype)
    height = lax.sqrt(lax.maximum(lax.sub(1, lax.mul(t, t)), 0))
    return cast(lax.div(i0(lax.mul(beta, height)), i0(beta)), floatx())
