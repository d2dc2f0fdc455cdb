"""The vjp rule of each primitive. Rules are written in primitives, so they can be differentiated in turn.

Most primitives have one function per operand, which takes (g, y, *operands, **params), where g is the
cotangent and y the result. `gradient.backward` sums over broadcast axes. At ties and at the edges of a domain
the values are JAX's. `control` adds the rules of loops and branches.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind, bind_many, lax
from keras_gpubackend.core.lax import add, div, eq, mul, neg, select, sub
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import Shape

Gradients = list[Tensor | None]
# Maps (record, output cotangents, whether each input's cotangent is wanted) to the input cotangents.
Rule = Callable[[Record, Gradients, Sequence[bool]], Gradients]
OperandVjp = Callable[..., Tensor] | None


class NoGradientError(TypeError):
    """Something that has no vjp rule was differentiated."""


def _square(x: Tensor) -> Tensor:
    return mul(x, x)


def _one_minus_square(x: Tensor) -> Tensor:
    return mul(sub(1, x), add(1, x))  # Keeps its precision near 1.


def _if_larger(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return select(lax.gt(a, b), g, select(eq(a, b), mul(g, 0.5), 0))


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if b.trace is None and not b.shape and float(b) != 0:
        return mul(g, mul(b, lax.pow(a, sub(b, 1))))  # The compiler can specialise a constant exponent.
    return mul(g, mul(b, lax.pow(select(lax.and_(eq(a, 0), eq(b, 0)), 1, a), sub(b, 1))))


def _gaussian(x: Tensor) -> Tensor:
    return mul(lax.exp(neg(_square(x))), 2 / math.sqrt(math.pi))


def _digamma(x: Tensor) -> Tensor:
    """Evaluate the asymptotic series at a larger x, apply the recurrence back, and reflect below 0.5."""
    reflects = lax.lt(x, 0.5)
    positive = select(reflects, sub(1, x), x)
    shifts = 24 if x.dtype == "float64" else 6
    z = add(positive, shifts)
    w = div(1, _square(z))
    result = sub(sub(lax.log(z), div(0.5, z)), mul(w, sub(1 / 12, mul(w, sub(1 / 120, div(w, 252))))))
    for shift in range(shifts):
        result = sub(result, div(1, add(positive, shift)))
    angle = mul(select(reflects, sub(x, lax.round(x)), 0.25), math.pi)
    return select(reflects, sub(result, div(mul(lax.cos(angle), math.pi), lax.sin(angle))), result)


def _slice(g: Tensor, y: Tensor, x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    for axis, (step, count) in enumerate(zip(steps, shape)):
        if step < 0:
            g, starts = lax.flip(g, axis), lax.replaced(starts, axis, starts[axis] + (count - 1) * step)
    return bind("pad", g, Tensor.of(0, g.dtype), starts=starts, steps=tuple(map(abs, steps)), shape=x.shape)


def _pad_fill(g: Tensor, y: Tensor, x: Tensor, fill: Tensor, **layout: Any) -> Tensor:
    return select(bind("pad", lax.full(x.shape, False, "bool"), Tensor.of(True), **layout), g, 0)


def _concatenate(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    [g], axis, start = cotangents, record.params["axis"], 0
    assert g is not None
    gradients: Gradients = []
    for x, is_wanted in zip(record.inputs, wanted):
        gradients.append(lax.slice_axis(g, axis, start, x.shape[axis]) if is_wanted else None)
        start += x.shape[axis]
    return gradients


def _gather_or_zero(x: Tensor, indices: Tensor) -> Tensor:
    """`gather`, with zeros for the indices that `scatter` drops."""
    inside = lax.and_(lax.ge(indices, 0), lax.lt(indices, x.shape[1]))
    return select(lax.expand_dims(inside, 2), bind("gather", x, indices), 0)


def _scatter_add(like: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return bind("scatter", lax.full(like.shape, 0, updates.dtype), indices, updates, op="sum")


def _split_among_ties(g: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    ties = lax.cast(eq(updates, _gather_or_zero(y, indices)), "float32")
    count = bind("scatter", lax.cast(eq(x, y), "float32"), indices, ties, op="sum")
    return div(g, lax.cast(lax.maximum(count, 1), g.dtype))


def _scatter_base(g: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, op: str) -> Tensor:
    if op in ("max", "min"):
        return select(eq(x, y), _split_among_ties(g, y, x, indices, updates), 0)
    if op == "sum":
        return g
    return bind("scatter", g, indices, updates if op == "prod" else lax.zeros_like(updates), op=op)


def _scatter_updates(g: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, op: str) -> Tensor:
    if op == "sum":
        return _gather_or_zero(g, indices)
    if op == "set":  # Of the updates to one row, the last wins.
        order = lax.broadcast(lax.iota(indices.shape[1], 1, 3), (*indices.shape, 1))
        last = bind("scatter", lax.full((*x.shape[:2], 1), -1, "int32"), indices, order, op="max")
        return select(eq(bind("gather", last, indices), order), bind("gather", g, indices), 0)
    if op == "prod":  # The product of the row's other factors, without dividing by a zero.
        is_zero = eq(updates, 0)
        factors, zeros = select(is_zero, 1, updates), lax.cast(is_zero, "int32")
        others = div(
            _gather_or_zero(bind("scatter", mul(g, x), indices, factors, op="prod"), indices), factors
        )
        return select(eq(_gather_or_zero(_scatter_add(x, indices, zeros), indices), zeros), others, 0)
    share = _gather_or_zero(_split_among_ties(g, y, x, indices, updates), indices)
    return select(eq(updates, _gather_or_zero(y, indices)), share, 0)


def _shifted(x: Tensor, axis: int, reverse: bool) -> Tensor:
    """Shift `x` by one along `axis`, filling the gap with 1."""
    padded = lax.pad(x, [(int(a == axis),) * 2 for a in range(x.ndim)], 1)
    return lax.slice_axis(padded, axis, 2 if reverse else 0, x.shape[axis])


def _product_of_others(x: Tensor, axes: Shape) -> Tensor:
    """Multiply the prefix and suffix products, since dividing by the element would fail at a zero."""
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved = lax.transpose(x, order)
    flat = lax.reshape(moved, (math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    before, after = (_shifted(lax.cumulate("prod", flat, 0, back), 0, back) for back in (False, True))
    return lax.transpose(lax.reshape(mul(before, after), moved.shape), [*map(order.index, range(x.ndim))])


def _reduce(g: Tensor, y: Tensor, x: Tensor, *, op: str, axes: Shape) -> Tensor:
    g = lax.expand_dims(g, *axes)
    if op == "sum":
        return lax.broadcast(g, x.shape)
    if op == "prod":
        return mul(g, _product_of_others(x, axes))
    wins = eq(x, lax.expand_dims(y, *axes))
    count = lax.sum(lax.cast(wins, "float32"), axes, keepdims=True)
    return mul(lax.cast(wins, g.dtype), div(g, lax.cast(count, g.dtype)))


def _recurrence(terms: Tensor, factors: Tensor, axis: int, reverse: bool) -> Tensor:
    """Solve s[i] = terms[i] + factors[i] * s[i - 1] along `axis`."""
    terms, factors = lax.moveaxis(terms, axis, 0), lax.moveaxis(factors, axis, 0)
    previous, term, factor = (ir.Value(terms.shape[1:], terms.dtype) for _ in range(3))
    total = ir.apply("add", term, ir.apply("mul", factor, previous))
    body = ir.Graph([previous, term, factor], [total, total])
    operands = lax.full(terms.shape[1:], 0, terms.dtype), terms, factors
    results = bind_many(
        "scan", *operands, body=body, length=terms.shape[0], carries=1, sequences=2, reverse=reverse
    )
    return lax.moveaxis(results[1], 0, axis)


def _cumulate(g: Tensor, y: Tensor, x: Tensor, *, op: str, axis: int, reverse: bool) -> Tensor:
    if op == "sum":
        return lax.cumulate("sum", g, axis, not reverse)
    if op == "prod":
        return mul(
            _shifted(y, axis, reverse), _recurrence(g, _shifted(x, axis, not reverse), axis, not reverse)
        )
    # Each result is a copy of the latest element that equalled the running extreme.
    g, y, x = (lax.moveaxis(t, axis, -1) for t in (g, y, x))
    rows, n = math.prod(x.shape[:-1]), x.shape[-1]
    places = select(eq(x, y), lax.iota(n), n if reverse else -1)
    sources = lax.reshape(lax.cumulate("min" if reverse else "max", places, -1, reverse), (rows, n))
    columns = lax.reshape(g, (rows, n, 1))
    return lax.moveaxis(lax.reshape(_scatter_add(columns, sources, columns), x.shape), -1, axis)


def _swapped(x: Tensor) -> Tensor:
    return lax.moveaxis(x, -1, -2)


def _conv(x: Tensor, kernel: Tensor, params: dict[str, Any]) -> Tensor:
    return bind("conv", x, kernel, **{key: value for key, value in params.items() if key != "shape"})


def _conv_input(cotangent: Tensor, kernel: Tensor, x: Tensor, params: dict[str, Any]) -> Tensor:
    return bind("conv_input_gradient", cotangent, kernel, **{**params, "shape": x.shape})


def _conv_kernel(x: Tensor, cotangent: Tensor, kernel: Tensor, params: dict[str, Any]) -> Tensor:
    return bind("conv_kernel_gradient", x, cotangent, **{**params, "shape": kernel.shape})


def _host(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    function = record.params["function"]
    raise NoGradientError(
        f"{getattr(function, '__name__', function)} runs on the host and has no gradient. Put "
        "keras.ops.stop_gradient around its operands, or give it one with keras.ops.custom_gradient."
    )


_OPERAND_VJPS: dict[str, list[OperandVjp]] = {
    **{name: [None] for name in ("floor", "ceil", "round", "trunc", "bitcast", "stop_gradient")},
    **{name: [lambda g, y, x, **_: g] for name in ("identity", "cast", "broadcast")},
    "neg": [lambda g, y, x: neg(g)],
    "abs": [lambda g, y, x: select(lax.ge(x, 0), g, neg(g))],
    "sqrt": [lambda g, y, x: mul(g, div(0.5, y))],
    "rsqrt": [lambda g, y, x: mul(g, mul(div(y, x), -0.5))],
    "exp": [lambda g, y, x: mul(g, y)],
    "expm1": [lambda g, y, x: mul(g, add(y, 1))],
    "log": [lambda g, y, x: div(g, x)],
    "log1p": [lambda g, y, x: div(g, add(x, 1))],
    "logistic": [lambda g, y, x: mul(g, mul(y, sub(1, y)))],
    "erf": [lambda g, y, x: mul(g, _gaussian(x))],
    "erfc": [lambda g, y, x: neg(mul(g, _gaussian(x)))],
    "lgamma": [lambda g, y, x: mul(g, lax.cast(_digamma(lax.at_least_float32(x)), g.dtype))],
    "sin": [lambda g, y, x: mul(g, lax.cos(x))],
    "cos": [lambda g, y, x: neg(mul(g, lax.sin(x)))],
    "tan": [lambda g, y, x: mul(g, add(1, _square(y)))],
    "asin": [lambda g, y, x: mul(g, lax.rsqrt(_one_minus_square(x)))],
    "acos": [lambda g, y, x: neg(mul(g, lax.rsqrt(_one_minus_square(x))))],
    "atan": [lambda g, y, x: div(g, add(1, _square(x)))],
    "sinh": [lambda g, y, x: mul(g, lax.cosh(x))],
    "cosh": [lambda g, y, x: mul(g, lax.sinh(x))],
    "tanh": [lambda g, y, x: mul(g, _one_minus_square(y))],
    "asinh": [lambda g, y, x: mul(g, lax.rsqrt(add(_square(x), 1)))],
    "acosh": [lambda g, y, x: mul(g, lax.rsqrt(mul(sub(x, 1), add(x, 1))))],
    "atanh": [lambda g, y, x: div(g, _one_minus_square(x))],
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: neg(g)],
    "mul": [lambda g, y, a, b: mul(g, b), lambda g, y, a, b: mul(g, a)],
    "div": [lambda g, y, a, b: div(g, b), lambda g, y, a, b: neg(mul(div(g, b), y))],
    "rem": [lambda g, y, a, b: g, lambda g, y, a, b: neg(mul(g, lax.round(div(sub(a, y), b))))],
    "pow": [_pow_base, lambda g, y, a, b: mul(g, mul(y, lax.log(select(eq(a, 0), 1, a))))],
    "max": [lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)],
    "min": [lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)],
    "atan2": [
        lambda g, y, a, b: mul(g, div(b, add(_square(a), _square(b)))),
        lambda g, y, a, b: mul(g, div(neg(a), add(_square(a), _square(b)))),
    ],
    "select": [None, lambda g, y, c, a, b: select(c, g, 0), lambda g, y, c, a, b: select(c, 0, g)],
    "reshape": [lambda g, y, x, shape: lax.reshape(g, x.shape)],
    "transpose": [lambda g, y, x, permutation: lax.transpose(g, [*map(permutation.index, range(x.ndim))])],
    "slice": [_slice],
    "pad": [lambda g, y, x, fill, starts, steps, shape: lax.slice(g, starts, x.shape, steps), _pad_fill],
    "unfold": [lambda g, y, x, window, **params: bind("fold", g, sizes=x.shape[1:-1], **params)],
    "fold": [
        lambda g, y, x, sizes, **params: bind("unfold", g, window=x.shape[1 + len(sizes) : -1], **params)
    ],
    "gather": [lambda g, y, x, indices: _scatter_add(x, indices, g), None],
    "scatter": [_scatter_base, None, _scatter_updates],
    "reduce": [_reduce],
    "cumulate": [_cumulate],
    "matmul": [
        lambda g, y, a, b: bind("matmul", g, _swapped(b)),
        lambda g, y, a, b: bind("matmul", _swapped(a), g),
    ],
    "conv": [
        lambda g, y, x, kernel, **params: _conv_input(g, kernel, x, params),
        lambda g, y, x, kernel, **params: _conv_kernel(x, g, kernel, params),
    ],
    "conv_input_gradient": [
        lambda g, y, cotangent, kernel, **params: _conv(g, kernel, params),
        lambda g, y, cotangent, kernel, **params: _conv_kernel(g, cotangent, kernel, params),
    ],
    "conv_kernel_gradient": [
        lambda g, y, x, cotangent, **params: _conv_input(cotangent, g, x, params),
        lambda g, y, x, cotangent, **params: _conv(x, g, params),
    ],
}


def _by_operand(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    return [
        operand_vjp(*cotangents, *record.outputs, *record.inputs, **record.params)
        if operand_vjp and is_wanted
        else None
        for operand_vjp, is_wanted in zip(_OPERAND_VJPS[record.op], wanted, strict=True)
    ]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_OPERAND_VJPS, _by_operand),
    "concatenate": _concatenate,
    "host": _host,
}
