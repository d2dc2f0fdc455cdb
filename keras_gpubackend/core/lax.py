"""The primitives with convenient signatures, like `jax.lax`. Vjp rules and Keras's ops are built from these.

Nothing here promotes dtypes. A Python number beside a tensor takes that tensor's dtype.
"""

import math
from collections.abc import Callable, Sequence

from keras_gpubackend.core.labels import labelled
from keras_gpubackend.core.tensor import Tensor
from keras_gpubackend.core.trace import bind
from keras_gpubackend.ir import Dim, Shape, dtypes
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.ir.primitives import broadcast_shapes

Operand = Tensor | float


def _as_tensors(*operands: Operand) -> list[Tensor]:
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), None)
    return [x if isinstance(x, Tensor) else scalar(x, dtype) for x in operands]


def scalar(x: float, dtype: str | None) -> Tensor:
    """Return a number as a tensor. An open size is counted in the graph, since a constant would fix it."""
    if not (type(x) is Dim and is_open(x)):
        return Tensor.of(x, dtype)
    sign = -1 if x < 0 else 1
    return cast(labelled(sum(full((x * sign,), sign, "int32")), "size", n=x), dtype or "int32")


def _elementwise(op: str) -> Callable[..., Tensor]:
    return lambda *operands: bind(op, *_as_tensors(*operands))


neg, abs, floor, ceil, round, trunc = map(_elementwise, ("neg", "abs", "floor", "ceil", "round", "trunc"))
sqrt, rsqrt, exp, expm1, log, log1p = map(_elementwise, ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, asin, acos, atan = map(_elementwise, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_elementwise, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
logistic, erf, erfc, lgamma, atan2 = map(_elementwise, ("logistic", "erf", "erfc", "lgamma", "atan2"))
add, sub, mul, div, rem, pow = map(_elementwise, ("add", "sub", "mul", "div", "rem", "pow"))
maximum, minimum, eq, ne, lt, le = map(_elementwise, ("max", "min", "eq", "ne", "lt", "le"))
not_, and_, or_, xor = map(_elementwise, ("not", "and", "or", "xor"))
shift_left, shift_right = map(_elementwise, ("shift_left", "shift_right"))
threefry, threefry_left = map(_elementwise, ("threefry", "threefry_left"))


def gt(a: Operand, b: Operand) -> Tensor:
    return lt(b, a)


def ge(a: Operand, b: Operand) -> Tensor:
    return le(b, a)


def select(condition: Tensor, on_true: Operand, on_false: Operand) -> Tensor:
    return bind("select", condition, *_as_tensors(on_true, on_false))


def identity(x: Tensor) -> Tensor:
    return bind("identity", x)


def stop_gradient(x: Tensor) -> Tensor:
    return bind("stop_gradient", x)


def cast(x: Tensor, dtype: str) -> Tensor:
    """Returns `x` itself if it has that dtype."""
    return x if x.dtype == dtype else bind("cast", x, dtype=dtype)


def at_least_float32(x: Tensor) -> Tensor:
    """Widen `x` for a formula of several steps, so that a narrow float neither overflows nor rounds twice."""
    return cast(x, dtypes.working_float(x.dtype))


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return bind("bitcast", x, dtype=dtype)


def axis_of(axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of bounds for a tensor of {ndim} dimensions.")
    return int(axis) % ndim


def replaced(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """Return `shape` with `sizes` in the place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def full(shape: Sequence[int], value: float, dtype: str) -> Tensor:
    return broadcast(scalar(value, dtype), shape)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


def iota(size: int, axis: int = 0, ndim: int = 1) -> Tensor:
    """Return 0, 1, ... along `axis`, with every other axis of size 1."""
    return reshape(bind("iota", size=size), replaced((1,) * ndim, axis_of(axis, ndim), size))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    known = math.prod(n for n in shape if n != -1)
    if list(shape).count(-1) == 1 and known and x.size % known == 0:
        shape = [x.size // known if n == -1 else n for n in shape]
    return bind("reshape", x, shape=tuple(shape))


def expand_dims(x: Tensor, *axes: int) -> Tensor:
    """`axes` are the positions of the new axes in the result."""
    ndim, sizes = x.ndim + len(axes), iter(x.shape)
    new = {axis_of(axis, ndim) for axis in axes}
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(ndim)])


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return bind("transpose", x, permutation=tuple(axis_of(axis, x.ndim) for axis in axes))


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.ndim))
    axes.insert(axis_of(destination, x.ndim), axes.pop(axis_of(source, x.ndim)))
    return transpose(x, axes)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return bind("broadcast", x, shape=tuple(shape))


def slice(x: Tensor, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] = ()) -> Tensor:
    return bind("slice", x, starts=tuple(starts), steps=tuple(steps) or (1,) * x.ndim, shape=tuple(shape))


def slice_axis(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return slice(x, starts, replaced(x.shape, axis, count), steps)


def position(i: int) -> int:
    """Return `i` as a dynamic offset, so that a Python loop over `i` builds only one kernel."""
    return Dim.named(f"at{i}", i) if type(i) is int and i > 0 else i


def row(x: Tensor, i: int, axis: int = 0) -> Tensor:
    return reshape(slice_axis(x, axis, position(i), 1), replaced(x.shape, axis))


def flip(x: Tensor, axis: int) -> Tensor:
    n = x.shape[axis_of(axis, x.ndim)]
    return slice_axis(x, axis, n - 1, n, -1)


def pad(x: Tensor, widths: Sequence[Sequence[int]], fill: Operand = 0) -> Tensor:
    """`widths` holds (before, after) for each axis."""
    shape = tuple(n + (before + after) for n, (before, after) in zip(x.shape, widths, strict=True))
    return bind(
        "pad", *_as_tensors(x, fill), starts=tuple(w[0] for w in widths), steps=(1,) * x.ndim, shape=shape
    )


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    return bind("concatenate", *parts, axis=axis_of(axis, parts[0].ndim))


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def reduce(op: str, x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    axes = tuple(sorted(axis_of(axis, x.ndim) for axis in axes))
    result = bind("reduce", x, op=op, axes=axes)
    return expand_dims(result, *axes) if keepdims else result


def sum(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    return reduce("sum", x, axes, keepdims)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """The adjoint of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    # A dynamic dimension that happens to be 1 is summed too, so that every batch size gives the same graph.
    axes = [a for a, (n, m) in enumerate(zip(padded, x.shape)) if n != m or (is_one(n) and not is_one(m))]
    return x if not axes and x.shape == shape else reshape(sum(x, axes), shape)


def cumulate(op: str, x: Tensor, axis: int, reverse: bool = False) -> Tensor:
    return bind("cumulate", x, op=op, axis=axis_of(axis, x.ndim), reverse=reverse)


def argsort(x: Tensor, axis: int = -1) -> Tensor:
    return moveaxis(bind("argsort", moveaxis(x, axis, -1)), -1, axis)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take` with int32 indices; a negative one is out of range."""
    axis = axis_of(axis, x.ndim)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = broadcast(reshape(indices, (1, indices.size)), (outer, indices.size))
    taken = bind("gather", reshape(x, (outer, x.shape[axis], inner)), rows)
    return reshape(taken, replaced(x.shape, axis, *indices.shape))


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """NumPy's `take_along_axis` with int32 indices; a negative one is out of range."""
    x, indices = moveaxis(x, axis, -1), moveaxis(indices, axis, -1)
    outer = broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    rows, n, count = math.prod(outer), x.shape[-1], indices.shape[-1]
    x, indices = broadcast(x, (*outer, n)), broadcast(indices, (*outer, count))
    taken = bind("gather", reshape(x, (rows, n, 1)), reshape(indices, (rows, count)))
    return moveaxis(reshape(taken, indices.shape), -1, axis)


def scatter(op: str, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Combine `updates`, of shape (*indices.shape, *x.shape[1:]), into the rows x[indices]."""
    inner, count = math.prod(x.shape[1:]), indices.size
    op = {"sum": "max", "prod": "min"}.get(op, op) if x.dtype == "bool" else op
    operands = (
        reshape(x, (1, x.shape[0], inner)),
        reshape(indices, (1, count)),
        reshape(updates, (1, count, inner)),
    )
    return reshape(bind("scatter", *operands, op=op), x.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Both have two axes or more; the leading ones broadcast."""
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"[matmul] Needs shapes (..., m, k) and (..., k, n), got {a.shape} and {b.shape}. "
            "Reshape or transpose the operands so that they agree on k."
        )
    if b.ndim == 2 < a.ndim:  # As one tall matmul, the gradient of b needs no sum over the batch.
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(bind("matmul", rows, b), (*a.shape[:-1], b.shape[-1]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return bind("matmul", *(broadcast(x, (*batch, *x.shape[-2:])) if batch else x for x in (a, b)))


# Composites use these operators without Keras. `src.operators` replaces them with ones that promote dtypes.
for _name, _op in {"add": add, "sub": sub, "mul": mul, "truediv": div}.items():
    setattr(Tensor, f"__{_name}__", _op)
    setattr(Tensor, f"__r{_name}__", lambda x, other, op=_op: op(other, x))
Tensor.__neg__ = neg  # type: ignore[method-assign, assignment]
