"""Random functions of tensors for `jit`, with loops, branches, weights and gradients."""

import math
import re
from functools import cached_property

import numpy as np

from tests.fuzz import large, prelude
from tests.fuzz.steps import KINDS, LONG_AXES, SIZES
from tests.support import random_graphs

NARROW = (1, 2, 3, 4, 5)
WIDTHS = (*NARROW, *NARROW, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33)
LONG = (64, 67, 131, 260)  # Other skeletons take over at such sizes.
DTYPES = ("float32", "float16", "bfloat16", "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
DTYPES += ("float64", "float64", "int64", "uint64")
LAYOUTS = ("B, W", "B, T, W", "B, T, W", "B, T, W", "T, B, W", "B, T, H, W")
LINE_BUDGET = 2**25  # As in `large.budget`.


class Fields(random_graphs.Fields):
    @cached_property
    def z(self):
        """Like `y`, but of any dtype."""
        return self.partner(random_graphs.broadcasts)

    @cached_property
    def width(self):
        return self.rng.choice(WIDTHS)

    @property
    def any_dtype(self):
        return self.rng.choice(DTYPES)

    @property
    def before(self):
        return ":, " * self.axis

    @cached_property
    def extent(self):
        return f"{self.rng.choice([self.x, *self.scope.names])}.shape[{self.rng.choice([0, 0, 0, 1])}]"

    @property
    def window(self):
        return tuple(self.rng.choices((1, 2, 3, 3), k=self.rank - 2))

    @property
    def indices(self):
        return self.fill("(ops.cast({same} * 5, 'int32') % {size})")

    @property
    def rows(self):
        return self.fill("(ops.arange({x}.shape[0]) * {1|2|3} % {x}.shape[0])")

    @property
    def starts(self):
        start = self.fill("{1|{extent}|ops.argmax({z})}")
        return f"[{', '.join(start if axis == self.axis else '0' for axis in range(self.rank))}]"

    @cached_property
    def square(self):
        return self.weight(f"{self.x}.shape[-1:] * 2")

    def weight(self, shape):
        """Name a variable of that shape, which an earlier line may use too."""
        [shape] = {tuple(map(int, eval(shape, call))) for call in self.scope.calls}  # It can't vary.
        if math.prod(shape) > large.MOST:
            raise large.TooCostly
        dtype = self.dtype if "float" in self.dtype else "float32"
        seed = self.rng.choice((0, 0, 1))
        name = f"w{seed}_{'x'.join(map(str, shape))}_{dtype}"
        self.scope.weights[name] = f"{name} = variable({shape}, {dtype!r}, seed={seed})"
        return name


class Scope(random_graphs.Scope):
    fields = Fields

    def __init__(self, rng, calls, names):
        super().__init__(rng, calls, names)
        self.weights = {}
        # A few kinds for each program meet each other more often than all of them would.
        self.steps = [step for kind in rng.sample(KINDS, rng.randint(2, 5)) for step in kind]

    def suits(self, y):
        return super().suits(y) and np.isfinite(y.numpy().astype("float32")).mean() > 0.5

    def attempt(self, source, *results):
        for call in self.calls:
            exec("\n".join(line for name, line in self.weights.items() if name not in call), call)
        return super().attempt(source, *results)

    def fill(self, template, x):
        return self.fields(self, x).fill(template)

    def unused(self, names):
        text = "\n".join(self.lines)
        return [name for name in names if len(re.findall(rf"\b{name}\b", text)) == 1]

    def body(self, **arguments):
        """Return the scope of an inner function, grown from expressions like its arguments, or None."""
        inner = type(self)(self.rng, [dict(call) for call in self.calls], self.names[-1:])
        inner.numbers, inner.weights = self.numbers, self.weights
        inner.steps += SIZES
        if not all(inner.attempt(f"{name} = {like}", name) for name, like in arguments.items()):
            return None
        inner.lines = []
        inner.grow(inner.steps, self.rng.randint(1, 3))
        if self.rng.random() < 0.08:
            inner.control()
        return inner

    def result_like(self, x):
        """Add a line that brings the last result to the shape and dtype of `x`, and return its name."""
        last = self.names[-1]
        for part in last, f"ops.mean({last}, -1, keepdims=True)", f"ops.mean({last})":
            template = "ops.cast(ops.broadcast_to({x} / 2 + {ops.tanh(PART)|PART}, {x}.shape), '{dtype}')"
            if self.step(template.replace("PART", part), x):
                return self.names[-1]
        return x

    def definition(self, name, arguments, result):
        return "\n    ".join([f"def {name}({arguments}):", *self.lines, f"return {result}"]) + "\n"

    def scan(self):
        x, name, carry, row, last, stack = self.subject(), *map(self.new_name, ["body", *"vvvv"])
        rows = self.fill("{ops.swapaxes({x}, 0, 1)|ops.swapaxes({x}, 0, 1)|{x}}", x)
        plain = f"[int(n) for n in {rows}.shape[1:]]"
        first = self.fill(f"{{{rows}[0]|{rows}[-1]|ops.zeros({rows}.shape[1:])|ops.ones({plain})}}", x)
        if not (body := self.body(**{carry: first, row: f"{rows}[0]"})):
            return False
        output = body.names[-1]
        state = body.result_like(carry)
        source = body.definition(name, f"{carry}, {row}", f"{state}, {self.rng.choice([state, output])}")
        source += f"{last}, {stack} = ops.scan({name}, {first}, {rows}, reverse={self.rng.random() < 0.3})"
        return self.attempt(source, last, stack)

    def loop(self):
        x, name, count, carry, result = self.subject(), *map(self.new_name, ["body", "i", "v", "v"])
        if not (body := self.body(**{carry: x})):
            return False
        state = body.result_like(carry)
        limit = self.fill("{0|1|3|{x}.shape[0] % 4|ops.argmax({x}) % 4}", x)
        if "argmax" in limit or self.rng.random() < 0.5:
            bound = self.rng.choice([3, None])
            source = body.definition(name, f"{count}, {carry}", f"{count} + 1, {state}")
            call = f"ops.while_loop(lambda i, _: i < {limit}, {name}, (0, {x}), {bound})[1]"
        else:
            source = body.definition(name, f"{count}, {carry}", state)
            call = f"ops.fori_loop(0, {limit}, {name}, {x})"
        return self.attempt(f"{source}{result} = {call}", result)

    def branch(self):
        x, result = self.subject(), self.new_name()
        names, source = [self.new_name("branch") for _ in range(self.rng.randint(2, 3))], ""
        for name in names:
            if not (body := self.body(**{(argument := self.new_name()): x})):
                return False
            source += body.definition(name, argument, body.result_like(argument))
        if len(names) == 2:
            test = self.fill("ops.{mean|max}({z}) > {0|1}", x)
            call = f"ops.cond({test}, lambda: {names[0]}({x}), lambda: {names[1]}({x}))"
        else:
            call = f"ops.switch(ops.argmax({x}) % 3, [{', '.join(names)}], {x})"
        return self.attempt(f"{source}{result} = {call}", result)

    def control(self):
        kind = self.rng.choice([self.scan, self.scan, self.scan, self.loop, self.branch])
        any(kind() for _ in range(3))


class LargeFields(Fields):
    @cached_property
    def width(self):
        return self.rng.choice(WIDTHS) if self.rng.random() < 0.3 else large.extent(self.rng, 16, 1200)


class LargeScope(Scope):
    fields, largest = LargeFields, large.LARGEST

    def __init__(self, rng, calls, names):
        super().__init__(rng, calls, names)
        self.steps += LONG_AXES

    def subject(self):
        """A reduction leaves little, and the steps after it would all be small."""
        return max(super().subject(), super().subject(), key=lambda x: self[x].size >= large.FEWEST)

    def attempt(self, source, *results):
        with large.budget(LINE_BUDGET):
            return super().attempt(source, *results)


def large_sizes_of_calls(rng, axes):
    """The first axis is tagged, and a second call has other remainders in the same kernels."""
    batch, *others = large.shape(rng, len(axes))
    batches = [batch, rng.randint(max(batch // 2, 2), batch + 1)][: 1 + (rng.random() < 0.4)]
    return [(n, *others) for n in batches]


def sizes_of_calls(rng, axes):
    """Return the sizes of `axes` in each call. They often coincide, and some change."""
    first = {axis: rng.choice(WIDTHS if axis in "BW" else (*NARROW, 7, 8)) for axis in axes}
    if rng.random() < 0.35:
        first |= dict.fromkeys(rng.sample(axes, rng.randint(2, len(axes))), rng.choice((2, 3, 4, 5, 8, 16)))
    elif rng.random() < 0.15:
        first[rng.choice(axes)] = rng.choice(LONG)
    while np.prod(list(first.values())) > random_graphs.LARGEST // 2:
        first[rng.choice(axes)] = rng.choice(NARROW)
    calls = [first]
    # After a batch of one, which has no tag, every kernel would be built again.
    for _ in range(rng.choice((0, 0, 1, 1, 1, 2)) if first[axes[0]] > 1 else 0):
        axis = axes[1] if "T" in axes and rng.random() < 0.12 else axes[0]
        size = rng.choice([*NARROW[1:], first[axis], first[axis] + 1, min(rng.choice([*first.values()]), 17)])
        calls.append(first | {axis: size})
    return [tuple(call.values()) for call in calls]


def program(rng, most_calls, is_large):
    layout = rng.choice(LAYOUTS)
    axes = layout.split(", ")
    sizes = (large_sizes_of_calls if is_large else sizes_of_calls)(rng, axes)[:most_calls]
    dtype = rng.choice(DTYPES) if rng.random() < 0.35 else "float32"
    grid = ", grid=True" * (rng.random() < 0.2)
    third = rng.choice([layout, "W,", ", ".join([*axes[:-1], "1"])])
    types = [(layout, dtype), (layout, dtype), (third, rng.choice([dtype, "bool", rng.choice(DTYPES)]))]
    data = [f"data(({shape}), {of!r}, seed=call + {10 * i}{grid})" for i, (shape, of) in enumerate(types)]
    calls = [prelude.names() | dict(zip(axes, call), call=i) for i, call in enumerate(sizes)]
    for call in calls:
        exec(f"x, y, z = {', '.join(data)}", call)

    scope = (LargeScope if is_large else Scope)(rng, calls, "zyx")
    has_gradients = "float" in dtype and rng.random() < 0.2
    scope.grow(scope.steps, rng.randint(0, 1 if has_gradients or is_large else 3))
    if rng.random() < (0.15 if is_large else 0.3):
        scope.control()
    scope.grow(scope.steps, rng.randint(1, 3 if has_gradients else 5))
    results = scope.unused(scope.names[3:])[-3:] or scope.names[-1:]
    if rng.random() < 0.3:
        results.append(rng.choice(scope.names))

    text = "\n".join(scope.lines)
    weights = [name for name in scope.weights if name in text]
    if weights and rng.random() < 0.25:
        written = rng.choice(weights)
        scope.lines.append(f"{written}.assign({written} / 2 + ops.tanh(ops.mean({results[0]})))")
    # A loop without a bound has no gradient.
    has_gradients = has_gradients and not re.search(r"while_loop.*None\)", text)
    function = f"with_gradients(f, [{', '.join(weights)}])" if has_gradients else "f"
    lines = [*map(scope.weights.get, weights), scope.definition("f", "x, y, z", f"[{', '.join(results)}]")]
    lines += [f"step = jit({function})", f"for call, ({layout}) in enumerate({sizes}):"]
    lines += [f"    arguments = {', '.join(data)}", "    report(step(*arguments))"]
    if weights and len(results) > 1 and rng.random() < 0.5:  # Two programs share the weights.
        lines.append("    report(jit(lambda *xs: f(*xs)[-1:])(*arguments))")
    if weights and rng.random() < 0.5:
        lines.append(f"    overwrite({rng.choice(weights)}, seed=call + 2)")
    return "\n".join([*lines, *[f"report([{', '.join(weights)}])"] * bool(weights)])
