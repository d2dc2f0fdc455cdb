"""The arithmetic of reductions: how states are combined in a loop, across lanes and across a work-group."""

import math
from collections.abc import Iterator

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value, dtypes

COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
ZERO, ONE = literal(0, "float32"), literal(1, "float32")

State = list[Expr]  # A partial result. That of an argmax is the best value and its index.


class Reduction:
    """The sum, product, max, min, argmax or argmin that computes `member`."""

    def __init__(self, body: Body, member: Value) -> None:
        assert member.node
        self.body, self.member = body, member
        self.op, self.operand = member.node.params["op"], member.node.inputs[0]
        self.finds_index = self.op.startswith("arg")
        # A narrow float is rounded once, at the end.
        self.dtype = "float32" if self.operand.dtype in NARROW_FLOATS else self.operand.dtype

    def _identity(self) -> State:
        value = literal(dtypes.identity(self.op, self.dtype), self.dtype)
        return [value, literal(0, "int32")] if self.finds_index else [value]

    def identity(self, width: int = 1) -> State:
        return [self.body.splat(x, width) for x in self._identity()]

    def start(self, width: int) -> State:
        """Declare mutable accumulators that hold the identity."""
        return list(map(self.body.mutable, self.identity(width)))

    def element(self, position: Index, index: Index) -> State:
        """Return the state of the single element at `position`, which is at `index` on the reduced axes."""
        value = self.body.value(self.operand, position)
        return [value, self.body.integer(index)] if self.finds_index else [value]

    def masked(self, mask: Expr, state: State) -> State:
        """Return `state` in the lanes where `mask` is true, and the identity in the others."""
        pairs = zip(state, self._identity())
        return [elementwise.emit(self.body, "select", y.dtype, mask, x, y) for x, y in pairs]

    def result(self, state: State) -> Expr:
        return elementwise.rounded(self.body, self.body.snapshot(state[-1]._replace(dtype=self.member.dtype)))

    def update(self, state: State, other: State, in_order: bool = True) -> None:
        """Combine `other` into the mutable `state`. `in_order` says that its elements come later."""
        for variable, x in zip(state, self._combine(state, other, in_order)):
            self.body.assign(variable, x)

    def _combine(self, state: State, new: State, in_order: bool) -> State:
        body, width, dtype = self.body, state[0].width, self.dtype
        old, new = list(map(body.snapshot, state)), [body.splat(x, width) for x in new]
        if not self.finds_index:
            return [elementwise.emit(body, COMBINE[self.op], dtype, old[0], new[0])]
        if width > 1 and body.dialect.lanewise:
            lanes = zip(*(body.lanes(x, width) for x in (*old, *new)))
            combined = (self._combine([*lane[:2]], [*lane[2:]], in_order) for lane in lanes)
            return [body.packed(list(each)) for each in zip(*combined)]

        def beats(a: Expr, b: Expr) -> str:
            less = self._emit("lt", *((b, a) if self.op == "argmax" else (a, b)))
            return f"({less} | ({a} != {a}) & ({b} == {b}))" if dtype in dtypes.FLOATS else less.text

        wins = beats(new[0], old[0])
        if not in_order:  # A tie goes to the lower index.
            wins += f" | !{beats(old[0], new[0])} & ({new[1]} < {old[1]})"
        is_better = body.let(wins, "bool", width)
        return [x._replace(text=f"{is_better} ? {y} : {x}") for x, y in zip(state, new)]

    def _emit(self, op: str, *operands: Expr) -> Expr:
        return elementwise.emit(self.body, op, "bool" if op in ("lt", "eq") else "float32", *operands)

    def across_lanes(self, state: State) -> State:
        """Reduce a state of vectors to one of scalars."""
        if self.body.dialect.lanewise and state[0].width > 1:
            first, *others = zip(*(self.body.lanes(x, x.width) for x in state))
            state = list(map(self.body.mutable, first))
            for other in others:
                self.update(state, list(other), in_order=False)
        while (width := state[0].width // 2) > 0:
            # The upper half is listed lane by lane, because Oclgrind reports `.hi` as uninitialized.
            upper = ", ".join(f"{{0}}.s{lane:x}" for lane in range(width, 2 * width))
            low = [Expr(f"{x}.lo", x.dtype, width) for x in state]
            high = [x._replace(text=f"({x.ctype})({upper.format(whole)})") for x, whole in zip(low, state)]
            if width == 1 and self.operand.dtype == "bool":
                low[0], high[0] = (x._replace(text=f"(-{x})") for x in (low[0], high[0]))
            state = list(map(self.body.mutable, low))
            self.update(state, high, in_order=False)
        return state


class SumOfExponentials(Reduction):
    """The sum of exp(x - max x) in one pass, as in online softmax. A state is (row_max, row_sum)."""

    def _identity(self) -> State:
        return [literal(-math.inf, "float32"), ZERO]

    def element(self, position: Index, index: Index) -> State:
        return [self.body.value(self.operand, position), ONE]

    def result(self, state: State) -> Expr:
        """An infinite maximum gives NaN, as it would in two passes."""
        row_max, row_sum = map(self.body.snapshot, state)
        return self._emit("add", row_sum, self._emit("sub", row_max, row_max))

    def _combine(self, state: State, new: State, in_order: bool) -> State:
        emit, (old_max, old_sum), (new_max, new_sum) = self._emit, map(self.body.snapshot, state), new
        rises = emit("lt", old_max, new_max)
        rescale = emit("exp", emit("neg", emit("abs", emit("sub", old_max, new_max))))
        rescale = emit("select", emit("eq", old_max, new_max), ONE, rescale)  # Both may be -inf.
        lower, higher = emit("select", rises, old_sum, new_sum), emit("select", rises, new_sum, old_sum)
        return [emit("select", rises, new_max, old_max), emit("add", higher, emit("mul", lower, rescale))]


class Welford(Reduction):
    """The sum of squared deviations, by Chan's parallel form of Welford. A state is (count, mean, M2)."""

    def _identity(self) -> State:
        return [ZERO, ZERO, ZERO]

    def element(self, position: Index, index: Index) -> State:
        return [ONE, self.body.value(self.operand, position), ZERO]

    def _combine(self, state: State, new: State, in_order: bool) -> State:
        emit, (count, mean, m2) = self._emit, map(self.body.snapshot, state)
        new_count, new_mean, new_m2 = new
        total, delta = emit("add", count, new_count), emit("sub", new_mean, mean)
        step = emit("mul", delta, emit("div", new_count, emit("max", total, ONE)))
        between = emit("mul", delta, emit("mul", step, count))
        return [total, emit("add", mean, step), emit("add", m2, emit("add", new_m2, between))]


def reduction_of(body: Body, member: Value) -> Reduction:
    assert member.node
    kinds = {"sum_exp": SumOfExponentials, "squares": Welford}
    return kinds.get(member.node.params["op"], Reduction)(body, member)


def butterfly_exchange(body: Body, state: State, workgroup: int) -> Iterator[tuple[object, State]]:
    """Exchange `state` with work-item `local_id ^ d` for d = 1, 2, 4, ... Yields d and the partner's state.

    Shuffles do this within a subgroup, and shared memory does beyond it.
    """
    subgroup = min(body.dialect.subgroup, workgroup)
    for near in (1 << n for n in range(subgroup.bit_length() - 1)):
        shuffled = [x._replace(text=body.dialect.shuffle.format(value=x, distance=near)) for x in state]
        yield near, list(map(body.snapshot, shuffled))
    if workgroup > subgroup:
        local_id, far = body.local_id(workgroup), body.name("d")
        arrays = [body.local_array(x.ctype, workgroup) for x in state]
        with body.block(f"for (int {far} = {subgroup}; {far} < {workgroup}; {far} *= 2)"):
            for array, x in zip(arrays, state):
                body.write(array, local_id, x)
            body.barrier()
            partner = body.named(f"{body.text(local_id)} ^ {far}", workgroup - 1)
            yield far, [body.fetch(array, partner, x.dtype) for array, x in zip(arrays, state)]
            body.barrier()
