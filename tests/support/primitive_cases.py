"""A small use of every primitive, for the tests of gradients and of vectorising."""

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind, bind_many, lax
from keras_gpubackend.transforms import control
from keras_gpubackend.transforms.gradient import with_gradient

INDICES = [[3, 0, 3, -1, 1], [2, 2, 2, 4, 0]]  # With repeats, and out of range on either side.
WINDOWS = {"strides": (2, 1), "dilations": (1, 2)}
GEOMETRY = {**WINDOWS, "padding": ((1, 0), (2, 1))}
IMAGE, KERNEL, FEATURES = (2, 5, 4, 4), (3, 2, 2, 6), (2, 2, 5, 6)  # Two groups.


def values(rng, shape):
    """Return numbers in (0.2, 0.8) that lie apart, so that a small step crosses no tie."""
    size = int(np.prod(shape))
    return (0.2 + 0.6 * (rng.permutation(size) + rng.uniform(0.4, 0.6)) / max(size, 1)).reshape(shape)


def scatter(op):
    return lambda x, updates: bind("scatter", x, Tensor.of(INDICES), lax.sub(lax.mul(updates, 3), 1), op=op)


def gather(x):
    rows = bind("gather", x, Tensor.of(INDICES))
    return lax.select(lax.eq(rows, rows), rows, 0)


def softplus(x):
    def rule(upstreams, outputs, inputs):
        return [lax.mul(upstreams[0], lax.neg(lax.expm1(lax.neg(*outputs))))]

    return with_gradient([lax.log1p(lax.exp(x))], [x], rule)[0]


def recurrent(reverse):
    def run(first, xs, weights, recurrent_weights, bias):
        def body(carries, rows):
            z = lax.add(lax.matmul(rows[0], weights), lax.matmul(carries[0], recurrent_weights))
            state = lax.sin(lax.add(z, bias))
            return [state, lax.mul(carries[1], softplus(state))], [lax.mul(state, carries[1])]

        finals, [stack] = control.scan(body, [first, first], [xs], xs.shape[0], reverse)
        return lax.add(stack, finals[1])

    return run, (2, 3), (4, 2, 2), (2, 3), (3, 3), (3,)


def convolving_scan(first, kernel):
    def body(carries, rows):
        return [lax.sin(bind("conv", *carries, kernel, strides=(1,), padding=((1, 1),), dilations=(1,)))], []

    return control.scan(body, [first], [], 3)[0][0]


def indexing_scan(table):
    def body(carries, rows):
        return [lax.sin(lax.add(carries[0], lax.take(table, rows[0])))], []

    return control.scan(body, [lax.full((3,), 1, "float32")], [Tensor.of([2, 0, 2, 1])], 4)[0][0]


def nested_scan(xs, scale):
    def inner(carries, rows):
        return [lax.sin(lax.add(lax.mul(carries[0], scale), rows[0]))], []

    def outer(carries, rows):
        finals, _ = control.scan(inner, carries, rows, 3)
        return finals, finals

    return control.scan(outer, [scale], [xs], 2)[1][0]


def branching_scan(xs, scale):
    def body(carries, rows):
        branches = [lambda: [lax.mul(carries[0], rows[0])], lambda: [lax.sin(lax.add(carries[0], scale))]]
        return control.cond(rows[1], branches), [scale, rows[0], lax.exp(rows[0])]

    finals, stacks = control.scan(body, [scale], [xs, Tensor.of([0, 1, 5])], 3)
    return lax.add(lax.mul(finals[0], stacks[0]), lax.mul(*stacks[1:]))


def bounded_while(x, scale):
    def test(carries):
        return lax.lt(carries[1], 3)

    def body(carries):
        return [lax.sin(lax.mul(carries[0], scale)), lax.add(carries[1], 1)]

    return control.while_loop(test, body, [x, Tensor.of(0)], limit=5)[0]


def split_and_multiply(x):
    return lax.mul(lax.slice_axis(x, 1, 0, 2), lax.slice_axis(x, 1, 2, 2))


UNARY = (
    "neg sqrt rsqrt exp expm1 log log1p logistic erf erfc lgamma sin cos tan asin acos atan sinh cosh tanh "
    "asinh atanh identity"
)

# A name, then a function and the shapes of its float arguments.
DIFFERENTIABLE = {
    **{op: (lambda x, op=op: bind(op, x), (2, 3)) for op in UNARY.split()},
    **{
        op: (lambda a, b, op=op: bind(op, a, b), (2, 1, 3), (4, 1))
        for op in ("add", "sub", "mul", "div", "pow", "atan2")
    },
    **{
        op: (lambda a, b, op=op: bind(op, a, lax.sub(lax.mul(b, 9), 4)), (3,), (2, 1))
        for op in ("max", "min")
    },
    **{op: (lambda x, op=op: lax.mul(x, bind(op, lax.mul(x, 3))), (3,)) for op in ("floor", "ceil", "trunc")},
    "round": (lambda x: lax.mul(x, lax.round(x)), (4,)),
    "rem": (lambda a, b: lax.rem(lax.add(a, 7), lax.add(b, 2.6)), (2, 3), (3,)),
    "abs": (lambda x: lax.abs(lax.sub(x, 0.5)), (4,)),
    "acosh": (lambda x: lax.acosh(lax.add(x, 1)), (3,)),
    "negative lgamma": (lambda x: lax.lgamma(lax.sub(x, 3)), (3,)),
    "select": (lambda a, b: lax.select(Tensor.of([True, False, True]), a, b), (2, 3), ()),
    "cast": (lambda x: bind("cast", x, dtype="float32"), (3,)),
    "reshape": (lambda x: lax.reshape(x, (3, 2)), (2, 3)),
    "transpose": (lambda x: lax.transpose(x, (1, 2, 0)), (2, 3, 4)),
    "broadcast": (lambda x: lax.broadcast(x, (2, 3, 4)), (3, 1)),
    "slice": (lambda x: lax.slice(x, (1, 5), (2, 3), (2, -2)), (4, 7)),
    "split": (split_and_multiply, (3, 4)),
    "overlapping slices": (lambda x: lax.mul(lax.slice_axis(x, 0, 0, 3), lax.slice_axis(x, 0, 1, 3)), (5,)),
    "pad": (lambda x, fill: bind("pad", x, fill, starts=(1, 0), steps=(1, 2), shape=(4, 6)), (2, 3), ()),
    "concatenate": (lambda a, b: lax.concatenate([a, b, a], 1), (2, 3), (2, 1)),
    "unfold": (lambda x: bind("unfold", x, window=(3, 2), **WINDOWS), (2, 6, 4, 2)),
    "fold": (lambda x: bind("fold", x, sizes=(6, 4), **WINDOWS), (2, 2, 2, 3, 2, 2)),
    "gather": (gather, (2, 4, 3)),
    "take": (lambda x: lax.take(x, Tensor.of([[1, 1], [0, 2]]), 1), (2, 3, 2)),
    **{f"scatter {op}": (scatter(op), (2, 4, 1), (2, 5, 1)) for op in ("set", "sum", "prod", "max", "min")},
    **{
        f"reduce {op}": (lambda x, op=op: lax.reduce(op, x, (0, 2)), (2, 3, 2))
        for op in ("sum", "prod", "max", "min")
    },
    **{
        f"cumulate {op} {reverse}": (lambda x, op=op, back=reverse: lax.cumulate(op, x, 1, back), (2, 4, 2))
        for op in ("sum", "prod", "max", "min")
        for reverse in (False, True)
    },
    "sort": (lambda x: lax.take_along_axis(x, lax.argsort(x, 0), 0), (4, 2)),
    "matmul": (lambda a, b: bind("matmul", a, b), (2, 3, 4), (2, 4, 5)),
    "conv": (lambda x, kernel: bind("conv", x, kernel, **GEOMETRY), IMAGE, KERNEL),
    "conv_input_gradient": (
        lambda y, kernel: bind("conv_input_gradient", y, kernel, shape=IMAGE, **GEOMETRY),
        FEATURES,
        KERNEL,
    ),
    "conv_kernel_gradient": (
        lambda x, y: bind("conv_kernel_gradient", x, y, shape=KERNEL, **GEOMETRY),
        IMAGE,
        FEATURES,
    ),
    "with_gradient": (softplus, (3,)),
    "scan": recurrent(reverse=False),
    "reverse scan": recurrent(reverse=True),
    "convolving scan": (convolving_scan, (1, 4, 2), (3, 2, 2)),
    "indexing scan": (indexing_scan, (3, 3)),
    "nested scan": (nested_scan, (2, 3, 2), (2,)),
    "branching scan": (branching_scan, (3, 2), (2,)),
    "while": (bounded_while, (3,), ()),
    "remat": (lambda a, b: control.remat(lambda: [lax.sin(lax.matmul(a, b))])[0], (2, 3), (3, 2)),
}


def bits(x):
    return lax.bitcast(x, "uint32")


def logic(a, b):
    return lax.xor(lax.and_(lax.lt(a, b), lax.not_(lax.eq(a, b))), lax.or_(lax.ne(a, a), lax.le(a, 0.5)))


def cumulative_sums(x):
    return [np.cumsum(x)]


def on_host(x):
    return bind_many("host", x, function=cumulative_sums, results=(ir.Type((3,), "float32"),))[0]


def collatz(x):
    def body(carries):
        n, steps = carries
        following = control.cond(
            lax.rem(n, 2), [lambda: [lax.div(n, 2)], lambda: [lax.add(lax.mul(n, 3), 1)]]
        )
        return [*following, lax.add(steps, 1)]

    return control.while_loop(lambda xs: lax.gt(xs[0], 1), body, [lax.cast(lax.mul(x, 10), "int32")] * 2)[1]


OTHERS = {
    "logic": (logic, (2, 3), (3,)),
    "shifts": (lambda x: lax.shift_right(lax.shift_left(bits(x), 9), 20), (3,)),
    "threefry_left": (lambda a, b: lax.threefry_left(bits(a), bits(a), bits(b)), (), (3,)),
    "threefry": (lambda a, b: lax.threefry(bits(a), bits(a), bits(b)), (), (3,)),
    "argmax": (lambda x: lax.add(lax.reduce("argmax", x, 0), lax.iota(4)), (3, 4)),
    "iota": (lambda x: lax.add(x, lax.cast(lax.iota(70), "float32")), ()),
    "varying indices": (lambda x, at: lax.take(x, lax.cast(lax.mul(at, 4), "int32"), 1), (2, 4, 3), (5,)),
    "stop_gradient": (lax.stop_gradient, (3,)),
    "host": (on_host, (3,)),
    "unbounded while": (collatz, ()),
}
