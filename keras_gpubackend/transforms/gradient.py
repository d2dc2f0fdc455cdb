"""Reverse-mode differentiation: one backward walk over a tape, which applies the vjp rules in `rules`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from keras_gpubackend import ir
from keras_gpubackend.core import Tape, Tensor, bind_many, lax
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import dtypes
from keras_gpubackend.transforms.rules import RULES, Gradients

CustomRule = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor | None]]
Pullback = Callable[[Sequence[Tensor | None]], list[Tensor]]
Operand = TypeVar("Operand", Tensor, ir.Value)


def vjp(function: Callable[..., Sequence[Tensor]], *primals: Tensor) -> tuple[list[Tensor], Pullback]:
    """Return `function(*primals)` and its pullback, which maps output cotangents to primal cotangents.

    A cotangent of None counts as zero. A primal that no cotangent reaches gets zeros.
    """
    # Copy the primals, so that one which `function` also closes over, or gets twice, is not counted twice.
    sources = [lax.identity(x) for x in primals]
    with Tape() as tape:
        tape.watch(*sources)
        outputs = list(function(*sources))
    return outputs, lambda cotangents: or_zeros(backward(tape, outputs, cotangents, sources), sources)


def partial_gradients(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Gradients:
    """Run `function(inputs)` again, and return the gradient of each input that is wanted."""

    def of_wanted(*primals: Tensor) -> Sequence[Tensor]:
        return function(
            [x if primal is None else primal for x, primal in zip(inputs, spread(primals, wanted))]
        )

    return spread(vjp(of_wanted, *itertools.compress(inputs, wanted))[1](cotangents), wanted)


def spread(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    """Put `tensors` at the wanted positions, and None at the others."""
    remaining = iter(tensors)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def with_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], rule: CustomRule) -> list[Tensor]:
    """Like JAX's `custom_vjp`: return `outputs`, whose vjp is `rule(cotangents, outputs, inputs)`.

    The rule returns a cotangent or None for each input, and nothing else gets one. It may be called in
    another trace or under vmap, so it must not close over tensors.
    """
    return bind_many("with_gradient", *outputs, *inputs, count=len(outputs), rule=rule)


def backward(
    tape: Tape, outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> Gradients:
    """Return the gradient of sum(outputs * cotangents) for each source, or None if there is no path to it."""
    active = {id(x) for x in sources if x.dtype in dtypes.FLOATS}
    records = []
    for record in tape.records:
        if any(id(x) in active for x in differentiable_inputs(record.op, record.inputs, record.params)):
            records.append(record)
            active.update(id(y) for y in record.outputs if y.dtype in dtypes.FLOATS)

    sums = _Cotangents()
    for y, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None and id(y) in active:
            sums.add(y, cotangent if cotangent.shape == y.shape else lax.broadcast(cotangent, y.shape))
    kept, outer = set(map(id, sources)), ir.origin.get()
    token = ir.origin.set(outer)
    try:
        for record in reversed(records):
            ir.origin.set(record.origin or outer)
            incoming = [sums.total(y, keep=id(y) in kept) for y in record.outputs]
            if all(cotangent is None for cotangent in incoming) or sums.add_slice(record, incoming[0]):
                continue
            wanted = [id(x) in active for x in record.inputs]
            gradients = (record.params.get("vjp") or RULES[record.op])(record, incoming, wanted)
            for x, is_wanted, gradient in zip(record.inputs, wanted, gradients, strict=True):
                if is_wanted and gradient is not None:
                    sums.add(x, gradient)
    finally:
        ir.origin.reset(token)
    return [sums.total(x, keep=True) for x in sources]


def differentiable_inputs(op: str, inputs: Sequence[Operand], params: dict[str, Any]) -> Sequence[Operand]:
    """Return the operands to which a primitive may pass a gradient."""
    return () if ir.PRIMITIVES[op].blocks_gradient else inputs[params.get("count", 0) :]


def or_zeros(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [lax.zeros_like(x) if g is None else g for g, x in zip(gradients, like, strict=True)]


class _Cotangents:
    """Accumulates the cotangent of each tensor, keyed by the tensor's identity.

    The cotangents of slices are held back. If they tile the tensor, as the parts of a split do, then one
    concatenation replaces a padded copy of each.
    """

    def __init__(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._slices: dict[int, list[tuple[int, int, Tensor]]] = {}  # (axis, start, gradient)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        gradient = lax.cast(lax.sum_to(gradient, x.shape), x.dtype)
        self._dense[id(x)] = lax.add(self._dense[id(x)], gradient) if id(x) in self._dense else gradient

    def add_slice(self, record: Record, cotangent: Tensor | None) -> bool:
        """Hold back `cotangent` if `record` is a contiguous slice along one axis, and say whether it is."""
        if record.op != "slice" or cotangent is None or any(step != 1 for step in record.params["steps"]):
            return False
        [x] = record.inputs
        axes = [axis for axis in range(x.ndim) if x.shape[axis] != cotangent.shape[axis]]
        if len(axes) != 1 or not cotangent.size:
            return False
        self._slices.setdefault(id(x), []).append((axes[0], record.params["starts"][axes[0]], cotangent))
        return True

    def total(self, x: Tensor, keep: bool) -> Tensor | None:
        pieces = sorted(self._slices.pop(id(x), ()), key=lambda piece: piece[:2])
        for axis, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
            _, starts, parts = zip(*group)
            ends = [start + part.shape[axis] for start, part in zip(starts, parts)]
            if [0, *ends] == [*starts, x.shape[axis]]:
                self.add(x, lax.reshape(lax.concatenate(parts, axis), x.shape))
                continue
            for start, end, part in zip(starts, ends, parts):
                widths = [(start, n - end) if a == axis else (0, 0) for a, n in enumerate(x.shape)]
                self.add(x, lax.reshape(lax.pad(part, widths), x.shape))
        return self._dense.get(id(x)) if keep else self._dense.pop(id(x), None)


def _custom_vjp(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    count = record.params["count"]
    inputs = list(record.inputs[count:])
    gradients = record.params["rule"](or_zeros(cotangents, record.outputs), list(record.outputs), inputs)
    return [*[None] * count, *gradients]


RULES["with_gradient"] = _custom_vjp


def with_rule(y: Tensor, inputs: Sequence[Tensor], rule: Callable[..., Gradients], **params: Any) -> Tensor:
    """Return `y`, whose vjp with respect to `inputs` is `rule(cotangent, y, *inputs, **params)`.

    An input that was computed from another may get None, if the rule includes its part in that other's
    cotangent. Second derivatives stay right, because they still see how it was computed.
    """
    return with_gradient([y], inputs, lambda gs, ys, xs: rule(gs[0], ys[0], *xs, **params))[0]
