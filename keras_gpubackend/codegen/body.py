"""Evaluates IR values as functions from a position to a C expression, as TorchInductor does.

A *position* is a row-major offset into a value. Fusing a producer is just evaluating it at that position.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import LANE, Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, Source, ctype, literal
from keras_gpubackend.codegen.views import is_plain_view, source_position
from keras_gpubackend.ir import Kind, Node, Shape, Value, dtypes, nominal
from keras_gpubackend.ir.dim import are_same, divides, is_never_negative, is_one
from keras_gpubackend.target import Target

UNROLLED_LANES = 4  # A GPU would spill an array that a loop indexes. Only CPUs have wider vectors.


class _LanesDiverge(Exception):
    """The lanes of a vector take different branches through a view, so it must be read lane by lane."""


class Body(Source):
    """The kernel of one fusion group. A position may be a scalar, or have one offset for each lane."""

    def __init__(self, target: Target, group: Group, per_step: Collection[Value] = ()) -> None:
        super().__init__(target, per_step)
        self.group, self._members = group, set(group.members)
        self.may_repeat = not group.overwrites_input
        self.computed: dict[Value, Expr] = {}  # The members that the skeleton computed itself, such as sums.
        self.frequency = 1.0  # The fraction of all positions that reach the code being written.

    def global_id(self, count: int) -> Index:
        """Return the index of this work-item among all `count`."""
        return Index.variable("item", count - 1)

    def local_id(self, workgroup: int) -> Index:
        """Return the index of this work-item in its work-group, whose size is `workgroup`."""
        return self.named(self.dialect.local_id, workgroup - 1)

    def is_loaded(self, x: Value) -> bool:
        return x in self.group.stored and x not in self._members

    def address(self, x: Value, position: Index) -> tuple[Value, Index] | None:
        """Return the buffer's value and the offset that hold `x` at `position`, or None if it is computed."""
        while not self.is_loaded(x):
            if not x.node or not is_plain_view(x):
                return None
            position, x = source_position(x.node, position), x.node.inputs[0]
        return x, position

    def store_outputs(self, members: Collection[Value], position: Index) -> None:
        """Compute `members` at `position`, and store the outputs among them."""
        results = [(x, self.value(x, position)) for x in members if x in self.group.outputs]
        for x, result in results:
            self.store(x, position, result)

    def value(self, root: Value, position: Index) -> Expr:
        """Return `root` at `position`, as a vector, or as a scalar if it is the same in all lanes."""
        # Elementwise chains can be thousands of nodes long, so they are walked without recursion.
        done: dict[Value, Expr] = {}
        waiting = [root]
        while waiting:
            x = waiting[-1]
            if x in done:
                waiting.pop()
                continue
            at = Index() if is_one(x.size) else position
            result = self.computed.get(x) or self.recall((x, at))
            if result is None:
                node = x.node
                if self.is_loaded(x) or node is None:
                    result = self.load(x, at)
                elif not node.primitive.keeps_order:
                    result = self._view(node, at)
                elif missing := [operand for operand in node.inputs if operand not in done]:
                    waiting += reversed(missing)
                    continue
                elif node.kind is Kind.VIEW:
                    result = done[node.inputs[0]]
                else:
                    result = elementwise.emit(self, node.op, x.dtype, *(done[y] for y in node.inputs))
                self.scopes[-1][x, at] = result
            done[x] = result
        return done[root]

    def _view(self, node: Node, position: Index) -> Expr:
        if node.primitive.source:
            return self.value(node.inputs[0], source_position(node, position))
        try:
            return getattr(self, f"_{node.op}")(node, position)
        except _LanesDiverge:
            return self.lane_by_lane(node.outputs[0], position)

    def lane_by_lane(self, x: Value, position: Index) -> Expr:
        if position.width <= UNROLLED_LANES:
            return self.packed([self.value(x, at)._replace(dtype=x.dtype) for at in position.each_lane()])
        lanes = self.array(ctype(x.dtype), position.width, "lanes")
        with self.loop(0, position.width, position.width - 1) as lane:
            scalar = self.value(x, position.substitute(LANE, lane))
            self.write(lanes, lane, f"-{scalar}" if x.dtype == "bool" else scalar)
        return self.fetch(lanes, Index.lanes(position.width), x.dtype)

    def _constant(self, node: Node, position: Index) -> Expr:
        return self.constant(node.outputs[0])

    def _iota(self, node: Node, position: Index) -> Expr:
        if position.lane_stride is None or (position.width > 1 and self.dialect.lanewise):
            raise _LanesDiverge
        return self.integer(position)

    def integer(self, position: Index) -> Expr:
        """Convert an index to an int32 expression. Its lanes must be evenly spaced."""
        text, width = self.text(position.first_lane), position.width
        if width > 1:
            text += f" + {self.vector('int', range(width))} * {self.text(position.lane_stride)}"
        return self.let(text, "int32", width)

    def _gather(self, node: Node, position: Index) -> Expr:
        x, indices = node.inputs
        row, column = divmod(position, x.shape[2])
        # A skeleton may have found that all the lanes look up one row.
        index = self.value(indices, row) if row.width == 1 else self.recall((indices, row))
        if index is None or max(index.width, (row // indices.shape[1]).width) > 1:
            raise _LanesDiverge
        inside = self.let(f"(uint){index} < {self.text(x.shape[1])}", "bool")
        safe = self.named(f"{inside} ? {index} : 0", x.shape[1] - 1)
        found = self.value(x, flatten([row // indices.shape[1], safe, column], x.shape))
        missing = literal(dtypes.missing(x.dtype), x.dtype)
        return elementwise.emit(self, "select", x.dtype, inside, found, missing)

    def _pad(self, node: Node, position: Index) -> Expr:
        (x, fill), guard, shape = node.inputs, _Guard(self, node.outputs[0]), node.outputs[0].shape
        starts, steps = node.params["starts"], node.params["steps"]
        last = max((a for a, n in enumerate(shape) if not are_same([n], [x.shape[a]])), default=0)
        at, inner = self._coordinates(position, shape, last if steps[last] == 1 else len(shape))
        starts = (*starts[: len(at) - 1], starts[len(at) - 1] * inner)
        axes = zip(at, starts, steps, _merged(x.shape, len(at)))
        at = [guard.require(i - start, step, n) for i, start, step, n in axes]
        return self._guarded(self.value(fill, Index()), position.width, (guard, x, at))

    def _concatenate(self, node: Node, position: Index) -> Expr:
        [result], axis = node.outputs, node.params["axis"]
        (at, inner), start, reads = self._coordinates(position, result.shape, axis), 0, []
        for x in node.inputs:
            guard, count = _Guard(self, result), x.shape[axis] * inner
            reads.append((guard, x, [*at[:axis], guard.require(at[axis] - start, 1, count), *at[axis + 1 :]]))
            start += count
        return self._guarded(literal(0, result.dtype), position.width, *reads)

    def _coordinates(self, position: Index, shape: Shape, axis: int) -> tuple[list[Index], int]:
        """Unflatten `position`. If a vector spans the axes after `axis`, merge them and return their size."""
        at, may_merge = unflatten(position, shape), self.target.policy.shuffled_loads and axis < len(shape)
        if not may_merge or all(i.lane_stride is not None for i in at):
            return at, 1
        return unflatten(position, _merged(shape, axis + 1)), math.prod(shape[axis + 1 :])

    def _spread(self, node: Node, position: Index) -> Expr:
        [windows], guard = node.inputs, _Guard(self, node.inputs[0])
        strides, dilations = node.params["strides"], node.params["dilations"]
        at, rank = unflatten(position, node.outputs[0].shape), len(strides)
        window, offsets = [], []
        for axis, (stride, dilation) in enumerate(zip(strides, dilations), 1):
            i, tap, count = at[axis], at[axis + rank], windows.shape[axis]
            if dilation == 1:
                nearest, offset = divmod(i, stride)
                window.append(guard.require(nearest - tap, 1, count))
                offsets.append(guard.require(offset + tap * stride, 1, windows.shape[axis + rank]))
            else:
                window.append(guard.require(i - tap * dilation, stride, count))
                offsets.append(tap)
        at = [at[0], *window, *offsets, at[-1]]
        return self._guarded(literal(0, windows.dtype), position.width, (guard, windows, at))

    def _guarded(self, fill: Expr, width: int, *reads: tuple[_Guard, Value, list[Index]]) -> Expr:
        """Return the operand whose guard holds, at the given coordinates, or `fill` if no guard does."""
        result = self.mutable(self.splat(fill, width))
        for guard, x, coordinates in reads:
            if not guard.never_holds:
                guard.read_into(result, x, coordinates)
        return self.freeze(result)


def _merged(shape: Shape, rank: int) -> Shape:
    return (*shape[: rank - 1], math.prod(shape[rank - 1 :]))


class _Guard:
    """The bounds checks under which a position in `view` falls inside one of its operands."""

    def __init__(self, body: Body, view: Value) -> None:
        self.body, self.view, self.never_holds = body, view, False
        self.conditions: list[str] = []
        self.shift = ""  # C for the distance from the lanes that are loaded to those that are wanted.

    def require(self, i: Index, step: int, count: int) -> Index:
        """Add the check that `i` is one of the first `count` multiples of `step`, and return `i / step`."""
        width, first, end = i.width, i.first_lane, (count - 1) * step + 1
        if step == 1 and i.is_at_least(0) and i.is_below(count):
            return i
        self.never_holds |= i.is_below(0) or i.is_at_least(end)
        is_aligned = step == i.lane_stride == 1 and first.is_multiple_of(width) and divides(width, end)
        if width > 1 and not is_aligned:
            return self._straddling(i, step, count)
        text = self.body.text(first)
        self.conditions.append(f"(uint){text} < {self.body.text(end)}")
        if step != 1:
            self.conditions.append(f"{self.body.divided(text, '%', step)} == 0")
            text = self.body.divided(text, "/", step)
        # The result is a new variable, because its range is narrower inside the guard.
        return self.body.named(text, count - width, width) + Index.lanes(width)

    def _straddling(self, i: Index, step: int, count: int) -> Index:
        """The vector may be partly out of bounds. A CPU loads the nearest one in bounds and shifts it."""
        body, width = self.body, i.width
        fits = body.target.policy.shuffled_loads and is_never_negative(count - width)
        if not (fits and step == i.lane_stride == 1) or self.shift:
            raise _LanesDiverge
        first, last = body.let(body.text(i.first_lane)), body.text(count - width)
        self.conditions.append(f"{first} > -{width} && {first} < {body.text(count)}")
        inside = body.named(f"min(max({first}, 0), {last})", count - width)
        self.shift = f"({first} - {body.text(inside)})"
        return inside + Index.lanes(width)

    def read_into(self, result: Expr, x: Value, at: list[Index]) -> None:
        body, width, frequency = self.body, result.width, self.body.frequency
        with body.when(*self.conditions):
            body.frequency *= min(nominal(x.size) / nominal(self.view.size), 1)
            found = body.splat(body.value(x, flatten(at, _merged(x.shape, len(at)))), width)
            body.frequency = frequency
            if self.shift:
                with body.when(self.shift):
                    scratch, lanes = body.array(ctype(x.dtype), 3 * width, "shifted"), Index.lanes(width)
                    wanted = body.named(f"{width} + {self.shift}", 2 * width) + lanes
                    body.write(scratch, wanted, result)
                    body.write(scratch, lanes + width, found)
                    body.assign(result, body.read(scratch, wanted))
            with body.block("else") if self.shift else contextlib.nullcontext():
                body.assign(result, found)
