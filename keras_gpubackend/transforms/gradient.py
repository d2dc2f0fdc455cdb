"""Reverse-mode gradients: one walk backwards over a tape, applying the table in `rules`."""

import functools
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
    """Return `function(*primals)`, and a function from one upstream per output to one gradient per primal.

    An upstream of None counts as zero. A primal that no gradient reaches gets zeros.
    """
    # Copies, so that a primal which `function` also closes over, or gets twice, is not counted twice.
    sources = [lax.identity(x) for x in primals]
    with Tape() as tape:
        for x in sources:
            tape.watch(x)
        outputs = list(function(*sources))
    return outputs, lambda upstreams: or_zeros(backward(tape, outputs, upstreams, sources), sources)


def partial_gradients(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    upstreams: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Gradients:
    """Run `function(inputs)` again, and return the gradient of each input that is wanted."""

    def of_wanted(*primals: Tensor) -> Sequence[Tensor]:
        return function(
            [x if primal is None else primal for x, primal in zip(inputs, spread(primals, wanted))]
        )

    return spread(vjp(of_wanted, *itertools.compress(inputs, wanted))[1](upstreams), wanted)


def spread(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    """Put `tensors` at the wanted positions, and None at the others."""
    remaining = iter(tensors)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def with_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], rule: CustomRule) -> list[Tensor]:
    """Return `outputs`, with gradients that go to `inputs` alone, as `rule(upstreams, outputs, inputs)` says.

    The rule returns a gradient or None for each input. It may be called in another trace, or on a batch,
    so it must close over no tensor.
    """
    return bind_many("with_gradient", *outputs, *inputs, count=len(outputs), rule=rule)


def backward(
    tape: Tape, outputs: Sequence[Tensor], upstreams: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> Gradients:
    """Return the gradient of sum(outputs * upstreams) in each source, or None where there is no path."""
    active = {id(x) for x in sources if x.dtype in dtypes.FLOATS}
    records = []
    for record in tape.records:
        if any(id(x) in active for x in differentiable_inputs(record.op, record.inputs, record.params)):
            records.append(record)
            active.update(id(y) for y in record.outputs if y.dtype in dtypes.FLOATS)

    sums = _Sums()
    for y, upstream in zip(outputs, upstreams, strict=True):
        if upstream is not None and id(y) in active:
            sums.add(y, upstream if upstream.shape == y.shape else lax.broadcast(upstream, y.shape))
    kept, outer = set(map(id, sources)), ir.origin.get()
    token = ir.origin.set(outer)
    try:
        for record in reversed(records):
            ir.origin.set(record.origin or outer)
            incoming = [sums.total(y, keep=id(y) in kept) for y in record.outputs]
            if all(upstream is None for upstream in incoming) or sums.add_piece(record, incoming[0]):
                continue
            wanted = [id(x) in active for x in record.inputs]
            gradients = RULES[record.op](record, incoming, wanted)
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


class _Sums:
    """The gradients found so far, by the identity of their tensors.

    Those that come through slices wait as pieces: if they tile the tensor, as the parts of a split do, one
    concatenation replaces a padded copy of each.
    """

    def __init__(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._pieces: dict[int, list[tuple[int, int, Tensor]]] = {}  # (axis, start, gradient)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        gradient = lax.cast(lax.sum_to(gradient, x.shape), x.dtype)
        self._dense[id(x)] = lax.add(self._dense[id(x)], gradient) if id(x) in self._dense else gradient

    def add_piece(self, record: Record, upstream: Tensor | None) -> bool:
        """Keep `upstream` if `record` took a run of elements along one axis, and say whether it did."""
        if record.op != "slice" or upstream is None or any(step != 1 for step in record.params["steps"]):
            return False
        [x] = record.inputs
        axes = [axis for axis in range(x.ndim) if x.shape[axis] != upstream.shape[axis]]
        if len(axes) != 1 or not upstream.size:
            return False
        self._pieces.setdefault(id(x), []).append((axes[0], record.params["starts"][axes[0]], upstream))
        return True

    def total(self, x: Tensor, keep: bool) -> Tensor | None:
        pieces = sorted(self._pieces.pop(id(x), ()), key=lambda piece: piece[:2])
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


def _custom(record: Record, upstreams: Gradients, wanted: Sequence[bool]) -> Gradients:
    count = record.params["count"]
    inputs = list(record.inputs[count:])
    gradients = record.params["rule"](or_zeros(upstreams, record.outputs), list(record.outputs), inputs)
    return [*[None] * count, *gradients]


RULES["with_gradient"] = _custom


def with_rule(y: Tensor, inputs: Sequence[Tensor], rule: Callable[..., Gradients], **params: Any) -> Tensor:
    """Return `y`, whose gradients in `inputs` are `rule(upstream, y, *inputs, **params)`.

    An input that was computed from another may get None, if the rule counts its part under that other.
    Second derivatives stay right, because they still see how it was computed.
    """
    return with_gradient([y], list(inputs), functools.partial(_apply_rule, rule, params))[0]


def _apply_rule(
    rule: Callable[..., Gradients],
    params: dict[str, Any],
    upstreams: Sequence[Tensor],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Gradients:
    return rule(upstreams[0], outputs[0], *inputs, **params)
