"""The ops of `keras.ops.core`: conversion, slices, scatters and control flow."""

from keras import ops

from .table import case, given, ints, normal, op

X, ROW = normal(3, 5), normal(5)


def step(carry, row):
    carry = ops.tanh(carry * row + 0.5)
    return carry, carry * row


def steeper(x):
    return ops.sin(x), lambda *args, upstream=None: 3 * x * (args[0] if upstream is None else upstream)


def branch_on_sign(x):
    return [ops.cond(sign * ops.sum(x) > 0, lambda: ops.sin(x), lambda: x * x) for sign in (1, -1)]


def count_up(x):
    return ops.while_loop(lambda n, total: total < 9, lambda n, total: (n + 1, total + x), (0, x * 0))[0]


CASES = [
    op("cast", X, "float16"),
    op("cast to integers", given([-2.7, 0.4, 3.9]), "int8"),
    op("saturate_cast", given([-300, 7, 300], "int32"), "uint8"),
    op("convert_to_tensor", X),
    case("stop_gradient", lambda x: x * ops.stop_gradient(x), X),
    op("unstack", X, axis=1),
    op("rearrange", normal(3, 10), "a (b c) -> c (a b)", c=2, compiles=False),
    op("slice", X, (1, 2), (2, 3)),
    op("slice from a tensor", X, given([1, 2], "int32"), (2, 3)),
    op("slice_update", X, (1, 2), normal(2, 3)),
    op("slice_update from a tensor", X, given([1, 2], "int32"), normal(2, 3)),
    op("scatter", ints(0, 3, 7, 2), normal(7), (3, 5)),
    op("scatter_update", X, given([[2], [0]], "int32"), normal(2, 5)),
    case("cond", branch_on_sign, X),
    case("switch", lambda i, x: ops.switch(i, [ops.sin, ops.exp, ops.tanh], x), given(1, "int32"), X),
    case("scan", lambda first, rows: ops.scan(step, first, rows), ROW, X),
    case("scan backwards", lambda first, rows: ops.scan(step, first, rows, reverse=True), ROW, X),
    case("associative_scan", lambda x: ops.associative_scan(ops.multiply, x, axis=1), X),
    case("fori_loop", lambda x, y: ops.fori_loop(0, 3, lambda i, z: ops.sin(z) * y + i, x), X, ROW),
    case("while_loop", count_up, given(0.7)),
    case("map", lambda x, y: ops.map(lambda row: ops.cumsum(row * y), x), X, ROW),
    case("vectorized_map", lambda x, y: ops.vectorized_map(lambda row: ops.outer(row, y), x), X, ROW),
    case("custom_gradient", lambda x: ops.custom_gradient(steeper)(x), X),
    case("grad", ops.grad(lambda x: ops.tanh(ops.matmul(x, ops.transpose(x)) / 5)), X),
]
