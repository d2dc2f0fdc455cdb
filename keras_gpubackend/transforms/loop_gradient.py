"""The vjp of a scan, which is a scan in the other direction, and the forward scan that saves its residuals.

The residuals are the carries and the results of heavy primitives, and the backward body recomputes the rest.
A scan that is bound under a tape returns them as extra rows. A scan that was bound without them, in a graph
that is differentiated later, is run again.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core import Tape, Tensor, Trace, bind, current_trace, lax, replay
from keras_gpubackend.core.trace import Record, listeners
from keras_gpubackend.ir import Value, dtypes
from keras_gpubackend.ir.builder import number
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.sharding import is_linear
from keras_gpubackend.transforms.gradient import backward, differentiable_inputs
from keras_gpubackend.transforms.loop import Loop, elements, hoisted
from keras_gpubackend.transforms.rules import Gradients, NoGradientError
from keras_gpubackend.transforms.subgraph import needed
from keras_gpubackend.transforms.vectorize import merged

Tensors = dict[Value, Tensor]


def run(loop: Loop) -> tuple[Tensors, Tensors]:
    """Return the last value of each carry, and the stack of each row."""
    optimized = hoisted(loop)
    tapes = [tape for tape in listeners.tapes if tape.trace is current_trace()]
    followed = {x for x, tensor in optimized.operands.items() if any(tape.follows(tensor) for tape in tapes)}
    if followed:
        with contextlib.suppress(NoGradientError):  # The gradient may never be asked for.
            step = _BackwardStep.of(optimized, followed, range(len(optimized.body.outputs)))
            optimized.rows = [*optimized.rows, *step.residuals.values()]
    finals, stacks = optimized.bind()
    return loop.carries | finals, stacks


def scan_vjp(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    forward = Loop.of(record.inputs, **record.params)
    inputs, count = list(forward.operands), len(forward.carries)
    given = [position for position, cotangent in enumerate(cotangents) if cotangent is not None]
    step = _BackwardStep.of(forward, {x for x, is_wanted in zip(inputs, wanted) if is_wanted}, given)

    saved = dict(zip(forward.rows, record.outputs[count:]))
    if missing := [x for x in step.residuals.values() if x not in saved]:
        saved |= run(replace(forward, rows=missing))[1]
    sequences = {step.copies[x]: tensor for x, tensor in forward.sequences.items()}
    sequences |= {copy: saved[x] for copy, x in step.residuals.items()}
    invariants = {step.copies[x]: tensor for x, tensor in forward.invariants.items()} | step.captures
    loop = Loop({}, sequences, invariants, {}, [], forward.length, not forward.reverse)
    for position, value in step.cotangents.items():
        cotangent = cotangents[position]
        tensor = lax.zeros_like(record.outputs[position]) if cotangent is None else cotangent
        if position < count:
            loop.carries[value], loop.updates[value] = tensor, step.gradients[inputs[position]]
        else:
            loop.sequences[value] = tensor
    loop.rows = [step.gradients[x] for x in forward.sequences if x in step.gradients]
    limit = loop.stacking_limit()
    totals = {
        x: _sum_over_steps(step.gradients[x], loop, limit) for x in forward.invariants if x in step.gradients
    }

    finals, stacks = run(loop)
    gradients = {inputs[position]: finals[x] for position, x in step.cotangents.items() if position < count}
    gradients |= {x: stacks[step.gradients[x]] for x in forward.sequences if x in step.gradients}
    gradients |= {x: total(finals, stacks) for x, total in totals.items()}
    return [gradients.get(x) for x in inputs]


class _BackwardStep(NamedTuple):
    """The vjp of one step, as values of a new graph."""

    cotangents: dict[int, Value]  # Keyed by the position of the forward body's output.
    copies: dict[Value, Value]  # Maps each input of the forward body to its copy in this graph.
    residuals: dict[Value, Value]  # Maps each residual in this graph to the forward value to save for it.
    captures: Tensors
    gradients: dict[Value, Value]  # Maps each input of the forward body to its cotangent.

    @staticmethod
    def of(loop: Loop, wanted: Collection[Value], given: Collection[int]) -> "_BackwardStep":
        body = loop.body
        sources, outputs = _active_positions(loop, wanted, given)
        carried, heavy = set(loop.carries), list[Value]()
        for node in body.nodes:
            if carried.intersection(node.inputs):
                carried.update(node.outputs)
                heavy.extend(node.outputs if node.kind is ir.Kind.HEAVY else ())
        with Trace() as trace:
            cotangents = {i: trace.argument(body.outputs[i].shape, body.outputs[i].dtype) for i in outputs}
            copies = {x: trace.argument(x.shape, x.dtype) for x in body.inputs}
            with Tape() as tape:
                tape.watch(*(copies[x] for x in sources))
                wanted_values = [*(body.outputs[i] for i in outputs), *heavy]
                results = replay(ir.Graph(body.inputs, wanted_values), list(copies.values()))
            found = backward(
                tape, results[: len(outputs)], [*cotangents.values()], [copies[x] for x in sources]
            )
            gradients = {
                x: trace.value_of(lax.zeros_like(copies[x]) if gradient is None else gradient)
                for x, gradient in zip(sources, found)
                if gradient is not None or x in loop.carries
            }
        storable = {trace.value_of(copies[x]): x for x in loop.carries}
        storable |= {trace.value_of(y): x for x, y in zip(heavy, results[len(outputs) :])}
        used = needed(storable, list(gradients.values()))
        return _BackwardStep(
            {position: trace.value_of(x) for position, x in cotangents.items()},
            {x: trace.value_of(copy) for x, copy in copies.items()},
            {copy: x for copy, x in storable.items() if copy in used},
            {value: tensor for tensor, value in trace.captures.values()},
            gradients,
        )


def _active_positions(
    loop: Loop, wanted: Collection[Value], given: Collection[int]
) -> tuple[list[Value], list[int]]:
    """Return the inputs and output positions that cotangents pass through, from `given` to `wanted`."""
    body, carries = loop.body, list(loop.carries)
    reads: dict[Value, frozenset[Value]] = {
        x: frozenset([x] * (x.dtype in dtypes.FLOATS)) for x in body.inputs
    }
    for node in body.nodes:
        operands = differentiable_inputs(node.op, node.inputs, node.params)
        union = functools.reduce(operator.or_, (reads[x] for x in operands), frozenset[Value]())
        reads |= {y: union if y.dtype in dtypes.FLOATS else frozenset() for y in node.outputs}

    active = set(wanted)
    while more := {x for x in carries if x not in active and reads[loop.updates[x]] & active}:
        active |= more
    reached = {carries[i] for i in given if i < len(carries)}
    rows = [i for i in given if i >= len(carries) and reads[body.outputs[i]] & active]
    reached.update(*(reads[body.outputs[i]] for i in rows))
    while more := {x for carry in carries if carry in reached for x in reads[loop.updates[carry]]} - reached:
        reached |= more
    passed = active & reached
    return [x for x in body.inputs if x in passed], [i for i, x in enumerate(carries) if x in passed] + rows


def _sum_over_steps(value: Value, loop: Loop, limit: int) -> Callable[[Tensors, Tensors], Tensor]:
    """Extend `loop` to sum `value` over its steps. Return a function from the loop's results to that sum.

    If `value` is itself a sum, as a weight's gradient is, the loop only stacks the operands, and one large
    matmul or reduction afterwards sums over the steps too. Anything else is accumulated in a carry.
    """
    node = None if value in loop.operands else value.node
    if node and (node.primitive.permutes or (node.primitive.keeps_order and is_linear(node))):
        terms = [_sum_over_steps(x, loop, limit) for x in node.inputs]
        return lambda *results: bind(node.op, *(term(*results) for term in terms), **node.params)
    if node and (link := _summed_link(node)):
        axes = {position: axis for position, axis in enumerate(link) if axis is not None}
        if elements(operands := [node.inputs[position] for position in axes]) <= limit:
            loop.rows.extend(operands)
            return lambda finals, stacks: _over_all_steps(node, link, stacks)
    carry = Value(value.shape, dtypes.working_float(value.dtype))
    term = value if value.dtype == carry.dtype else ir.apply("cast", value, dtype=carry.dtype)
    loop.carries[carry], loop.updates[carry] = (
        lax.full(value.shape, 0, carry.dtype),
        ir.apply("add", carry, term),
    )
    return lambda finals, stacks: lax.cast(finals[carry], value.dtype)


def _summed_link(node: ir.Node) -> Link | None:
    """Return the link that `node` sums over, unless it adds the sum to something other than zeros."""
    links = node.primitive.links(*node.inputs, **node.params) if node.params.get("op", "sum") == "sum" else ()
    link = next((link for link in links if link[-1] is None), None)
    return (
        link if link and all(number(x) == 0 for x, axis in zip(node.inputs, link) if axis is None) else None
    )


def _over_all_steps(node: ir.Node, link: Link, stacks: Tensors) -> Tensor:
    def operand(x: Value, axis: int | None) -> Tensor:
        if axis is None:
            return lax.full(x.shape, 0, x.dtype)
        # With the axis in front, merging it with the steps needs no copy even of a transposed stack.
        return lax.moveaxis(merged(lax.moveaxis(stacks[x], axis + 1, 1), 0), 0, axis)

    return bind(node.op, *map(operand, node.inputs, link), **node.params)
