"""Values as functions from a position to an expression. Fusing a producer is calling its function."""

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

UNROLLED_LANES = 4  # A GPU keeps an array that a loop indexes in memory. Wider vectors are a CPU's.


class _LanesDiffer(Exception):
    """The lanes of a vector take different ways through a view."""


class Body(Source):
    """The kernel of one group. Positions are row-major offsets, of one lane or of a vector's."""

    def __init__(self, target: Target, group: Group, per_step: Collection[Value] = ()) -> None:
        super().__init__(target, per_step)
        self.group, self._members = group, set(group.members)
        self.bound: dict[Value, Expr] = {}  # Members that the skeleton has at hand, such as sums.
        self.share = 1.0  # Of the positions, those that reach the code being written.

    def global_id(self, count: int) -> Index:
        """Return the number of this work-item, one of `count`."""
        return Index.variable("item", count - 1)

    def local_id(self, workgroup: int) -> Index:
        """Return the number of this work-item within its group of `workgroup`."""
        return self.named(self.dialect.local_id, workgroup - 1)

    def is_loaded(self, x: Value) -> bool:
        return x in self.group.stored and x not in self._members

    def address(self, x: Value, position: Index) -> tuple[Value, Index] | None:
        """Return the stored value and the offset in it that hold `x` at `position`, if there are such."""
        while not self.is_loaded(x):
            if not x.node or not is_plain_view(x):
                return None
            position, x = source_position(x.node, position), x.node.inputs[0]
        return x, position

    def finish(self, members: Collection[Value], position: Index) -> None:
        """Compute `members` at `position`, and store the outputs among them."""
        results = [(x, self.value(x, position)) for x in members if x in self.group.outputs]
        for x, result in results:
            self.store(x, position, result)

    def value(self, root: Value, position: Index) -> Expr:
        """Return `root` at `position`: a vector, or a scalar if all lanes are alike."""
        # Elementwise chains can be thousands of nodes long, so they are walked without recursion.
        done: dict[Value, Expr] = {}
        waiting = [root]
        while waiting:
            x = waiting[-1]
            if x in done:
                waiting.pop()
                continue
            at = Index() if is_one(x.size) else position
            result = self.bound.get(x) or self.recall((x, at))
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
        except _LanesDiffer:
            return self.lane_by_lane(node.outputs[0], position)

    def lane_by_lane(self, x: Value, position: Index) -> Expr:
        if position.width <= UNROLLED_LANES:
            each = [self.value(x, position.substitute(LANE, Index(lane))) for lane in range(position.width)]
            return self.packed([one._replace(dtype=x.dtype) for one in each])
        lanes = self.array(ctype(x.dtype), position.width, "lanes")
        with self.loop(0, position.width, position.width - 1) as lane:
            one = self.value(x, position.substitute(LANE, lane))
            self.write(lanes, lane, f"-{one}" if x.dtype == "bool" else one)
        return self.fetch(lanes, Index.lanes(position.width), x.dtype)

    def _constant(self, node: Node, position: Index) -> Expr:
        return self.constant(node.outputs[0])

    def _iota(self, node: Node, position: Index) -> Expr:
        if position.lane_stride is None or (position.width > 1 and self.dialect.lanewise):
            raise _LanesDiffer
        return self.integer(position)

    def integer(self, position: Index) -> Expr:
        """Return an index whose lanes are evenly spaced as a value."""
        width = position.width
        text = self.text(position.first_lane)
        if width > 1:
            text += f" + {self.vector('int', range(width))} * {self.text(position.lane_stride)}"
        return self.let(text, "int32", width)

    def _gather(self, node: Node, position: Index) -> Expr:
        x, indices = node.inputs
        row, column = divmod(position, x.shape[2])
        # A skeleton may have found that all the lanes look up one row.
        index = self.value(indices, row) if row.width == 1 else self.recall((indices, row))
        if index is None or max(index.width, (row // indices.shape[1]).width) > 1:
            raise _LanesDiffer
        inside = self.let(f"(uint){index} < {self.text(x.shape[1])}", "bool")
        safe = self.named(f"{inside} ? {index} : 0", x.shape[1] - 1)
        found = self.value(x, flatten([row // indices.shape[1], safe, column], x.shape))
        return elementwise.emit(
            self, "select", x.dtype, inside, found, literal(dtypes.missing(x.dtype), x.dtype)
        )

    def _pad(self, node: Node, position: Index) -> Expr:
        (x, fill), guard, shape = node.inputs, _Guard(self), node.outputs[0].shape
        starts, steps = node.params["starts"], node.params["steps"]
        last = max((a for a, n in enumerate(shape) if not are_same([n], [x.shape[a]])), default=0)
        at, inner = self._coordinates(position, shape, last if steps[last] == 1 else len(shape))
        own = _merged(x.shape, len(at))
        starts = (*starts[: len(at) - 1], starts[len(at) - 1] * inner)
        at = [guard.place(i - start, step, n) for i, start, step, n in zip(at, starts, steps, own)]
        result = self.mutable(self.splat(self.value(fill, Index()), position.width))
        guard.assign(result, x, at, node.outputs[0])
        return self.freeze(result)

    def _concatenate(self, node: Node, position: Index) -> Expr:
        whole, axis = node.outputs[0], node.params["axis"]
        (at, inner), start, parts = self._coordinates(position, whole.shape, axis), 0, []
        for x in node.inputs:
            guard, count = _Guard(self), x.shape[axis] * inner
            parts.append((guard, x, [*at[:axis], guard.place(at[axis] - start, 1, count), *at[axis + 1 :]]))
            start += count
        result = self.mutable(self.splat(literal(0, whole.dtype), position.width))
        for guard, x, place in parts:
            guard.assign(result, x, place, whole)
        return self.freeze(result)

    def _coordinates(self, position: Index, shape: Shape, axis: int) -> tuple[list[Index], int]:
        """Unflatten. If the lanes run on across the axes after `axis`, merge those, and return their size."""
        at = unflatten(position, shape)
        if (
            not self.target.policy.shuffled_loads
            or axis >= len(shape)
            or all(i.lane_stride is not None for i in at)
        ):
            return at, 1
        return unflatten(position, _merged(shape, axis + 1)), math.prod(shape[axis + 1 :])

    def _spread(self, node: Node, position: Index) -> Expr:
        [windows], guard = node.inputs, _Guard(self)
        strides, dilations = node.params["strides"], node.params["dilations"]
        at, rank = unflatten(position, node.outputs[0].shape), len(strides)
        counts, offsets = [], []
        for axis, (stride, dilation) in enumerate(zip(strides, dilations), 1):
            i, tap, count = at[axis], at[axis + rank], windows.shape[axis]
            if dilation == 1:
                nearest, offset = divmod(i, stride)
                counts.append(guard.place(nearest - tap, 1, count))
                offsets.append(guard.place(offset + tap * stride, 1, windows.shape[axis + rank]))
            else:
                counts.append(guard.place(i - tap * dilation, stride, count))
                offsets.append(tap)
        result = self.mutable(self.splat(literal(0, windows.dtype), position.width))
        guard.assign(result, windows, [at[0], *counts, *offsets, at[-1]], windows)
        return self.freeze(result)


def _merged(shape: Shape, rank: int) -> Shape:
    return (*shape[: rank - 1], math.prod(shape[rank - 1 :]))


class _Guard:
    """The conditions under which a position of a view lies in an operand, which is read only then."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.conditions: list[str] = []
        self.never = False
        self.shift = ""  # C for how far the lanes that are wanted lie past those that are read.

    def place(self, i: Index, step: int, count: int) -> Index:
        """Require `i` to be one of the first `count` multiples of `step`, and return which."""
        width, first, end = i.width, i.first_lane, (count - 1) * step + 1
        if step == 1 and i.is_at_least(0) and i.is_below(count):
            return i
        self.never |= i.is_below(0) or i.is_at_least(end)
        if width > 1 and not (
            step == i.lane_stride == 1 and first.is_multiple_of(width) and divides(width, end)
        ):
            return self._straddling(i, step, count)
        text = self.body.text(first)
        self.conditions.append(f"(uint){text} < {self.body.text(end)}")
        if step != 1:
            self.conditions.append(f"{self.body.divided(text, '%', step)} == 0")
            text = self.body.divided(text, "/", step)
        # A new variable, because inside the guard its range is known.
        return self.body.named(text, count - width, width) + Index.lanes(width)

    def _straddling(self, i: Index, step: int, count: int) -> Index:
        """A vector may lie across an end. A CPU reads the nearest one inside, and shifts its lanes."""
        body, width = self.body, i.width
        fits = body.target.policy.shuffled_loads and is_never_negative(count - width)
        if not (fits and step == i.lane_stride == 1) or self.shift:
            raise _LanesDiffer
        first, last = body.let(body.text(i.first_lane)), body.text(count - width)
        self.conditions.append(f"{first} > -{width} && {first} < {body.text(count)}")
        inside = body.named(f"min(max({first}, 0), {last})", count - width)
        self.shift = f"({first} - {body.text(inside)})"
        return inside + Index.lanes(width)

    def assign(self, result: Expr, x: Value, at: list[Index], whole: Value) -> None:
        """`x` is a part of `whole`."""
        if self.never:
            return
        body, width = self.body, result.width
        with body.when(*self.conditions):
            outer, body.share = body.share, body.share * min(nominal(x.size) / nominal(whole.size), 1)
            found = body.splat(body.value(x, flatten(at, _merged(x.shape, len(at)))), width)
            body.share = outer
            if self.shift:
                with body.when(self.shift):
                    room, lanes = body.array(ctype(x.dtype), 3 * width, "shifted"), Index.lanes(width)
                    place = body.named(f"{width} + {self.shift}", 2 * width) + lanes
                    body.write(room, place, result)
                    body.write(room, lanes + width, found)
                    body.assign(result, body.read(room, place))
            with body.block("else") if self.shift else contextlib.nullcontext():
                body.assign(result, found)
