"""Builds nodes and simplifies them: it merges common subexpressions, folds constants and drops no-ops.

Every rule propagates NaN and infinity as NumPy does, so there is no x * 0 -> 0.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.ir import Dim, Graph, Kind, Shape, Value, assumptions, dtypes
from keras_gpubackend.ir.dim import are_same, factors, is_dynamic, is_never_negative, is_one, structural_key
from keras_gpubackend.ir.primitives import broadcast_shapes, infer

# These scalars become literals in kernel source. Any other may be a batch size, so it is a kernel argument.
LITERALS = (0, 1, -1, 0.5, 2, np.inf, -np.inf)
# The values for which `x op value` is x. The sign of a zero matters, since -0.0 + 0.0 is 0.0.
NEUTRAL = {"add": -0.0, "mul": 1, "and": True, "or": False}
RIGHT_NEUTRAL = NEUTRAL | {"sub": 0, "div": 1}


def is_kernel_literal(scalar: np.ndarray) -> bool:
    """Say whether `scalar` is a literal in kernel source. 8-bit integers are, being masks and shifts."""
    return scalar.item() in LITERALS or (scalar.dtype.kind in "iu" and scalar.itemsize == 1)


def uniform_element(array: np.ndarray) -> np.ndarray | None:
    """Return the scalar that fills `array`, bit for bit, or None if there is none."""
    first = np.array(array.flat[0] if array.size else 0, array.dtype)
    return first if array.tobytes() == first.tobytes() * array.size else None


def uniform(x: Value) -> Value | None:
    """Return the scalar that `x` is a broadcast of, or None if it is not one."""
    while x.node and x.op in ("broadcast", "reshape") and x.shape:
        x = x.node.inputs[0]
    return None if x.shape else x


def number(x: Value) -> Any:
    """Return the constant that fills `x`, or None if there is none."""
    scalar = uniform(x)
    return scalar.known.item() if scalar and scalar.known is not None else None


def _is_exactly(found: Any, wanted: float) -> bool:
    return found == wanted and (type(found) is not float or np.signbit(found) == np.signbit(wanted))


def _evaluated(op: str, params: dict[str, Any], *scalars: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(ir.PRIMITIVES[op].reference(*scalars, **params))  # type: ignore[misc]


def without_reshapes(x: Value) -> Value:
    """Return the value whose buffer `x` can share."""
    return x.node.inputs[0] if x.node and x.op == "reshape" else x  # The builder merges nested reshapes.


class Builder:
    """Guarantees that elementwise operands have the result's shape, and that only a broadcast is empty."""

    def __init__(self) -> None:
        self._cache: dict[Any, tuple[Value, ...]] = {}

    def __call__(self, op: str, /, *inputs: Value, **params: Any) -> Value:
        [output] = self.many(op, *inputs, **params)
        return output

    def many(self, op: str, /, *inputs: Value, **params: Any) -> Sequence[Value]:
        kind = (primitive := ir.PRIMITIVES[op]).kind
        if op == "constant":
            return [self.constant(params["value"])]
        if kind is Kind.MARKER:
            return inputs[: params.get("count", 1)]
        if kind is Kind.CONTROL:
            return self.node(op, inputs, params)
        key = op, inputs, structural_key(tuple(params.items()))
        if (known := self._cache.get(key)) is None:
            has_no_rules = primitive.lowered or primitive.decomposition or primitive.opaque
            simpler = None if has_no_rules else self._simplified(op, kind, inputs, params)
            known = self._cache[key] = (simpler,) if simpler else tuple(self.node(op, inputs, params))
        return known

    def graph(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        return graph.evaluate(arguments, lambda node, inputs: self.many(node.op, *inputs, **node.params))

    def node(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
        return ir.apply_many(op, *inputs, **params)

    def constant(self, array: np.ndarray) -> Value:
        dtype = dtypes.canonical(array.dtype)
        if array.shape and (element := uniform_element(array)) is not None:
            return self.full(array.shape, element, dtype)
        # Scalar arguments are merged by identity, so that two which happen to be equal change no kernel.
        key = (
            id(array)
            if not array.shape and not is_kernel_literal(array)
            else (dtype, array.shape, array.tobytes())
        )
        if key not in self._cache:
            self._cache[key] = tuple(self.node("constant", (), {"value": array}))
        return self._cache[key][0]

    def full(self, shape: Shape, value: Any, dtype: str) -> Value:
        convert = functools.partial(np.asarray, dtype=dtypes.NUMPY[dtype])
        scalar = assumptions.folded(convert, value) if isinstance(value, Dim) else convert(value)
        return self.broadcast(self.constant(scalar), shape)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self("reshape", x, shape=shape)

    def transpose(self, x: Value, *axes: int) -> Value:
        return self("transpose", x, permutation=axes)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self("broadcast", x, shape=tuple(shape))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self("cast", x, dtype=dtype)

    def slice(
        self, x: Value, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] = ()
    ) -> Value:
        return self(
            "slice", x, starts=tuple(starts), steps=tuple(steps) or (1,) * len(shape), shape=tuple(shape)
        )

    def pad(self, x: Value, starts: Sequence[int], shape: Sequence[int], fill: Any = 0) -> Value:
        where = {"starts": tuple(starts), "steps": (1,) * len(shape), "shape": tuple(shape)}
        return self("pad", x, self.full((), fill, x.dtype), **where)

    def _simplified(
        self, op: str, kind: Kind, inputs: Sequence[Value], params: dict[str, Any]
    ) -> Value | None:
        [(shape, dtype)] = infer(op, inputs, params)
        size = math.prod(shape)
        if size == 0:
            return None if op == "broadcast" and not inputs[0].shape else self.full(shape, 0, dtype)
        if kind is Kind.ELEMENTWISE:
            return self._elementwise(op, inputs, params, shape, dtype)
        if kind is Kind.VIEW and inputs:
            x, in_order = inputs[0], all(step == 1 for step in params.get("steps", ()))
            if op in ("reshape", "broadcast", "slice", "pad") and in_order and are_same(x.shape, shape):
                return x
            if len(inputs) == 1 and (scalar := uniform(x)) and (op != "broadcast" or scalar is not x):
                return self.broadcast(scalar, shape)
        rule = getattr(self, f"_{op}", None)
        if rule and (simpler := rule(shape, *inputs, **params)):
            return simpler
        if kind is Kind.HEAVY and inputs[0].size * inputs[-1].size == 0:
            return self.full(shape, dtypes.identity(params.get("op", "sum"), dtype), dtype)
        return None

    def _elementwise(
        self, op: str, inputs: Sequence[Value], params: dict[str, Any], shape: Shape, dtype: str
    ) -> Value | None:
        if op == "cast" and inputs[0].dtype == dtype:
            return inputs[0]
        numbers = [number(x) for x in inputs]
        if None not in numbers:
            arrays = [np.asarray(n, dtypes.NUMPY[x.dtype]) for n, x in zip(numbers, inputs)]
            folded = assumptions.folded(functools.partial(_evaluated, op, params), *arrays)
            return self.broadcast(self.constant(folded), shape)
        if op == "pow" and numbers[0] is not None and not shape:
            # Merge equal bases: they are never batch sizes, and Adam computes beta ** step for each variable.
            [base] = self._cache.setdefault(("base", dtype, repr(numbers[0])), (inputs[0],))
            if base is not inputs[0]:
                return self(op, base, inputs[1])
        if op == "select" and numbers[0] is not None:
            return self.broadcast(inputs[1 if numbers[0] else 2], shape)
        if op in RIGHT_NEUTRAL and (dtype == "bool") == (op in ("and", "or")):
            if _is_exactly(numbers[1], RIGHT_NEUTRAL[op]):
                return self.broadcast(inputs[0], shape)
            if op in NEUTRAL and _is_exactly(numbers[0], NEUTRAL[op]):
                return self.broadcast(inputs[1], shape)
        # Compute on the smallest shape, and broadcast the result.
        unbroadcast = [x.node.inputs[0] if x.node and x.op == "broadcast" else x for x in inputs]
        if broadcast_shapes(*(x.shape for x in unbroadcast)) != shape:
            return self.broadcast(self(op, *unbroadcast, **params), shape)
        if any(x.shape != shape for x in inputs):
            return self(op, *(self.broadcast(x, shape) for x in inputs), **params)
        return None

    # The rules for single primitives take the result's shape first, and return None to keep the node.

    def _reshape(self, result: Shape, x: Value, **_: Any) -> Value | None:
        return self.reshape(x.node.inputs[0], *result) if x.node and x.op == "reshape" else None

    def _broadcast(self, result: Shape, x: Value, **_: Any) -> Value | None:
        if x.node and x.op == "broadcast":
            return self.broadcast(x.node.inputs[0], result)
        return self.reshape(x, *result) if x.shape and factors(x.size) == factors(math.prod(result)) else None

    def _transpose(self, result: Shape, x: Value, *, permutation: Shape) -> Value | None:
        if x.node and x.op == "transpose":
            return self.transpose(x.node.inputs[0], *(x.node.params["permutation"][a] for a in permutation))
        moved = [axis for axis in permutation if not is_one(x.shape[axis])]
        return self.reshape(x, *result) if moved == sorted(moved) else None

    def _slice(self, result: Shape, x: Value, *, starts: Shape, steps: Shape, **_: Any) -> Value | None:
        """A slice that lies within one part of a concatenation needs that part alone."""
        if not x.node or x.op != "concatenate" or steps[axis := x.node.params["axis"]] != 1:
            return None
        start = starts[axis] if is_dynamic(x.shape[axis]) else int(starts[axis])
        for part in x.node.inputs:
            if is_never_negative(start) and is_never_negative(part.shape[axis] - start - result[axis]):
                return self.slice(part, (*starts[:axis], start, *starts[axis + 1 :]), result, steps)
            start -= part.shape[axis]
        return None

    def _unfold(self, result: Shape, x: Value, *, window: Shape, strides: Shape, **_: Any) -> Value | None:
        return self.reshape(x, *result) if math.prod(window + strides) == 1 else None

    def _pad(self, result: Shape, x: Value, fill: Value, **_: Any) -> Value | None:
        return self.broadcast(fill, result) if x.size == 0 or uniform(x) is fill else None

    def _gather(self, result: Shape, x: Value, indices: Value) -> Value | None:
        return None if x.size else self.full(result, dtypes.missing(x.dtype), x.dtype)

    def _scatter(self, result: Shape, x: Value, indices: Value, updates: Value, **_: Any) -> Value | None:
        return None if updates.size else x

    def _concatenate(self, result: Shape, *parts: Value, axis: int) -> Value | None:
        if len(parts) > (len(kept := [x for x in parts if x.size])):
            return self("concatenate", *kept, axis=axis)
        return parts[0] if len(parts) == 1 else None

    def _reduce(self, result: Shape, x: Value, *, op: str, axes: Shape) -> Value | None:
        if all(is_one(x.shape[axis]) for axis in axes):
            return self.full(result, 0, "int32") if op.startswith("arg") else self.reshape(x, *result)
        return None

    def _cumulate(self, result: Shape, x: Value, *, op: str, axis: int, reverse: bool) -> Value | None:
        """Turn a cumulative sum of ones into an iota, so that Keras's causal mask needs no memory."""
        if op != "sum" or number(x) != 1 or reverse:
            return x if x.shape[axis] == 1 else None
        counts = self("add", self("iota", size=result[axis]), self.full((), 1, "int32"))
        return self.broadcast(
            self.reshape(self.cast(counts, x.dtype), result[axis], *(1,) * (len(result) - axis - 1)), result
        )
