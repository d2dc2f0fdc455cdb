"""Seeded random graphs of primitives, grown a line of Python at a time. Needs no Keras.

A step is a template. `{a|b}` is one of `a` and `b`, and `{name}` is what `Fields.name` gives, the same all
through the line. A line that the ops refuse is dropped, so a template need not say what it applies to.
"""

import itertools
import math
import re
from functools import cached_property
from random import Random

from keras_gpubackend import ir, reference
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine.program import Program
from tests.support.graphs import assert_same, random, run, trace

EXTENTS = (1, 2, 3, 5, 8, 12, 16, 17, 33)
LARGEST = 6000
ATTEMPTS = 12  # For each line.
REFUSALS = (ValueError, TypeError, IndexError, ArithmeticError, NotImplementedError)

# All are continuous and keep their operands' scale, so a fixed tolerance suits them.
STEPS = [
    "{lax.tanh({x})|lax.neg({x})|lax.logistic({x})|lax.abs({x})|lax.mul({x}, 0.7)}",
    "lax.{add|sub}({x}, {y})",
    "lax.maximum({x}, {y})",
    "lax.mul({x}, lax.tanh({y}))",
    "lax.select(lax.le(lax.iota({x}.shape[0], 0, {rank}), lax.iota({x}.shape[-1])), {x}, {y})",
    "lax.reshape({x}, {({x}.shape[0], -1)|(-1, {x}.shape[{axis}])|({2|3|4|8|16}, -1)|(-1, {1|2|3|4|8|16})})",
    "lax.transpose({x}, {order})",
    "lax.slice_axis({x}, {axis}, {1, {size} - 1|0, ({size} + 1) // 2, 2|{size} // 2, 1})",
    "lax.flip({x}, {axis})",
    "lax.pad({x}, {widths}, {0|0.25})",
    "lax.concatenate([{x}, {lax.broadcast({y}, {x}.shape)|lax.flip({same}, {any_axis})|{other}}], {axis})",
    "lax.broadcast(lax.expand_dims({x}, {axis} + 1), lax.replaced({x}.shape, {axis}, {size}, {2|3}))",
    "lax.reduce('max', {x}, {axes}, keepdims=True)",
    "lax.mul(lax.sum({x}, {axes}, keepdims=True), {scale})",
    "lax.sub({x}, lax.mul(lax.reduce('{sum|max}', {x}, {axes}, keepdims=True), {scale}))",
    "lax.cumulate('max', {x}, {axis}, {False|True})",
    "lax.take({x}, lax.rem(lax.mul(lax.iota({width}), 7), {size}), {axis})",
    "lax.div(lax.matmul({x}, lax.moveaxis({{x}|{same}|{other}}, -1, -2)), {x}.shape[-1])",
    "through_windows({x}, stride={1|2|3})",
]


def through_windows(x, stride):
    x = lax.reshape(x, (1, x.size // x.shape[-1], x.shape[-1]))
    geometry = {"strides": (stride,), "dilations": (1,)}
    unfolded = bind("unfold", x, window=(min(3, x.shape[1]),), **geometry)
    return bind("fold", lax.tanh(unfolded), sizes=x.shape[1:2], **geometry)


NAMES = {"lax": lax, "through_windows": through_windows}


class Fields:
    """What a template's fields stand for in one line about the tensor named `x`."""

    def __init__(self, scope, x):
        self.scope, self.rng, self.x = scope, scope.rng, x
        self.shape, self.dtype = scope[x].shape, scope[x].dtype
        self.rank = len(self.shape)

    def fill(self, template):
        def replacement(match):
            if "|" in match[1]:
                return self.rng.choice(match[1].split("|"))
            name, _, argument = match[1].partition(" ")
            return str(getattr(self, name)(argument) if argument else getattr(self, name))

        while "{" in template:
            template = re.sub(r"\{([^{}]*)\}", replacement, template)
        return template

    def partner(self, fits):
        """Choose a tensor that `fits` beside `x` in every call; it may be an earlier step towards `x`."""
        calls, names = self.scope.calls, self.scope.names
        found = [y for y in names if y != self.x and all(fits(call[y], call[self.x]) for call in calls)]
        return self.rng.choice(found or [self.x])

    @cached_property
    def y(self):
        return self.partner(lambda y, x: y.dtype == x.dtype and broadcasts(y, x))

    @cached_property
    def same(self):
        return self.partner(lambda y, x: (y.shape, y.dtype) == (x.shape, x.dtype))

    @cached_property
    def other(self):
        return self.partner(lambda y, x: len(y.shape) == len(x.shape))

    @cached_property
    def axis(self):
        return self.rng.choice([*range(self.rank), self.rank - 1])

    @property
    def any_axis(self):
        return self.rng.randrange(self.rank)

    @cached_property
    def axes(self):
        return tuple(sorted({self.axis, *self.rng.sample(range(self.rank), self.rng.randrange(self.rank))}))

    @property
    def size(self):
        return f"{self.x}.shape[{self.axis}]"

    @property
    def scale(self):
        return round(math.prod(int(self.shape[axis]) for axis in self.axes) ** -0.5, 3)

    @property
    def order(self):
        return tuple(self.rng.sample(range(self.rank), self.rank))

    @property
    def widths(self):
        return [self.rng.choice([(0, 0), (0, 0), (0, 0), (1, 2), (0, 1), (8, 0)]) for _ in self.shape]

    @cached_property
    def width(self):
        return self.rng.choice(EXTENTS)


def broadcasts(y, x):
    return len(y.shape) <= len(x.shape) and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1]))


class Scope:
    """A function's lines so far, and the tensors that they name in each of its `calls`."""

    fields, largest = Fields, LARGEST

    def __init__(self, rng, calls, names):
        self.rng, self.calls, self.names = rng, calls, list(names)
        self.lines, self.numbers = [], itertools.count()

    def __getitem__(self, name):
        return self.calls[0][name]

    def new_name(self, prefix="v"):
        return f"{prefix}{next(self.numbers)}"

    def subject(self):
        return self.names[-1] if self.rng.random() < 0.6 else self.rng.choice(self.names)

    def suits(self, y):
        return 0 < y.size <= self.largest and 0 < y.ndim <= 4

    def attempt(self, source, *results):
        """Keep the statements in `source` if they give `results` that suit in every call."""
        code = compile(source, "<step>", "exec")
        try:
            for call in self.calls:
                exec(code, call)
                if not all(self.suits(call[name]) for name in results):
                    return False
        except REFUSALS:
            return False
        self.lines += source.splitlines()
        self.names += results
        return True

    def step(self, template, x=None):
        name = self.new_name()
        try:
            expression = self.fields(self, x or self.subject()).fill(template)
        except REFUSALS:
            return False
        return self.attempt(f"{name} = {expression}", name)

    def grow(self, steps, count):
        for _ in range(count):
            any(self.step(self.rng.choice(steps)) for _ in range(ATTEMPTS))


def grown(rng, tensors, count):
    """Return `tensors`, and then the results of `count` random steps from them."""
    arguments = {f"x{i}": x for i, x in enumerate(tensors)}
    scope = Scope(rng, [NAMES | arguments], arguments)
    scope.grow(STEPS, count)
    return [scope[name] for name in scope.names]


def op_by_op(graph, device, arrays):
    def step(node, operands):
        inputs = [ir.Value(x.shape, x.dtype) for x in node.inputs]
        return run(
            Program(ir.Graph(inputs, ir.apply_many(node.op, *inputs, **node.params)), device), operands
        )

    return graph.evaluate(arrays, step)


def agree(device, rng, unfused):
    shape = [LARGEST]
    while math.prod(shape) >= 2000:
        shape = rng.choices(EXTENTS, k=rng.randint(2, 3))

    def function(*arguments):
        pool = grown(rng, arguments, rng.randint(6, 16))
        # Adding 1 gives results that cancel to nothing a scale for the comparison.
        return [lax.add(y, 1) for y in (pool[-1], pool[-2], rng.choice(pool))]

    tags = ["batch", "time"][: rng.randint(0, 2)]
    graph, arrays = trace(function, random(*shape), random(1, shape[-1]), random(*shape, seed=1), tags=tags)
    expected = reference.run(graph, arrays)
    for results in [
        run(Program(graph, device), arrays),
        *([op_by_op(graph, device, arrays)] if unfused else []),
    ]:
        for pair in zip(results, expected, strict=True):
            assert_same(*pair, label=str(graph))


def check(device, count, unfused):
    for seed in range(count):
        agree(device, Random(seed), unfused)
