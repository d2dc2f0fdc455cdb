"""Loops, branches and rematerialization on flat lists of tensors, with their vjp rules.

Bodies are traced once. They may close over tensors, and read and write cells. In eager mode, a body that
needs a concrete value runs step by step in Python instead.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, TracedValueError, bind_many, current_trace, lax, replay
from keras_gpubackend.core.trace import Record, listeners, outside_traces
from keras_gpubackend.ir import dtypes
from keras_gpubackend.transforms import loop_gradient
from keras_gpubackend.transforms.gradient import partial_gradients, spread, vjp, with_gradient
from keras_gpubackend.transforms.loop import Loop
from keras_gpubackend.transforms.rules import RULES, Gradients, NoGradientError
from keras_gpubackend.transforms.subgraph import Closed, Subgraph, close

Tensors = Sequence[Tensor]
ScanBody = Callable[[list[Tensor], list[Tensor]], tuple[Tensors, Tensors]]


def scan(
    body: ScanBody,
    carries: Tensors,
    sequences: Tensors,
    length: int,
    reverse: bool = False,
    unroll: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Apply `body(carries, rows) -> (carries, rows)` at each step. Return the last carries and stacked rows.

    With `unroll`, `body` is called in Python for every step.
    """
    count = len(carries)

    def step(*arguments: Tensor) -> list[Tensor]:
        updated, rows = body(list(arguments[:count]), list(arguments[count:]))
        return [*_checked("scan", carries, updated), *rows]

    types: list[ir.Typed] = [*carries, *(ir.Type(x.shape[1:], x.dtype) for x in sequences)]
    closed = None if unroll and length else _traced([step], types)
    if closed is None:
        return _scan_in_python(step, carries, sequences, length, reverse)
    loop = Loop.of(
        [*closed.state, *carries, *sequences, *closed.closure],
        body=closed.graphs[0],
        length=length,
        carries=len(closed.state) + count,
        sequences=len(sequences),
        reverse=reverse,
    )
    finals, stacks = loop_gradient.run(loop)
    return closed.commit([finals[x] for x in loop.carries]), [stacks[y] for y in loop.rows]


def while_loop(
    test: Callable[[list[Tensor]], Tensor],
    body: Callable[[list[Tensor]], Tensors],
    carries: Tensors,
    limit: int | None = None,
) -> list[Tensor]:
    """Apply `body(carries)` while `test(carries)`, a bool scalar, holds.

    `limit` is an upper bound on the number of steps, which makes the loop differentiable inside a trace.
    """
    closed = _traced(
        [lambda *xs: [test([*xs])], lambda *xs: _checked("while_loop", carries, body([*xs]))], carries
    )
    if closed is None:
        while test(list(carries)):
            carries = _checked("while_loop", carries, body(list(carries)))
        return list(carries)
    (test_graph, steps), state = closed.graphs, len(closed.state)
    operands, count = [*closed.state, *carries, *closed.closure], state + len(carries)
    if test_graph.outputs[:state] != test_graph.inputs[:state]:
        # The test writes cells, as a random draw does. So run it once first, and then at the end of the body.
        flag = ir.Value((), "bool")
        after = test_graph.inline([*steps.outputs, *steps.inputs[count:]])
        *first_state, first_flag = replay(test_graph, operands)
        operands = [*first_state, *carries, first_flag, *closed.closure]
        inputs = [*steps.inputs[:count], flag, *steps.inputs[count:]]
        test_graph, steps = (
            Subgraph(inputs, [flag]),
            Subgraph(inputs, [*after[:state], *steps.outputs[state:], after[-1]]),
        )
    test_graph = Subgraph(test_graph.inputs, test_graph.outputs[-1:])
    outputs = bind_many("while", *operands, test=test_graph, body=steps)
    if limit is not None and current_trace():
        outputs = with_gradient(
            outputs, operands, functools.partial(_bounded_while_vjp, limit, test=test_graph, body=steps)
        )
    return closed.commit(outputs[:count])


def cond(index: Tensor, branches: Sequence[Callable[[], Tensors]]) -> list[Tensor]:
    """Return what the branch at the int32 scalar `index`, clamped to the range, returns."""
    if index.trace is None:
        return list(branches[min(max(int(index), 0), len(branches) - 1)]())
    closed = close(branches)
    results = [_described(graph.outputs[len(closed.state) :]) for graph in closed.graphs]
    if len(set(results)) > 1:
        raise TypeError(
            f"[cond] The branches must return the same shapes and dtypes, got {' and '.join(results)}. "
            "Cast or broadcast their results to match."
        )
    return closed.commit(
        bind_many("cond", index, *closed.state, *closed.closure, branches=tuple(closed.graphs))
    )


def remat(function: Callable[[], Tensors]) -> list[Tensor]:
    """Return `function()`. The backward pass recomputes its intermediate values, so they are not saved."""
    closed = _traced([function], []) if listeners.tapes else None
    if closed is None:
        return list(function())
    [graph], operands = closed.graphs, [*closed.state, *closed.closure]

    def rule(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> Gradients:
        # Recompute inside a scan of one step, so that the copy is not merged with the original or run early.
        stacked, params = _plain_scan(
            lambda *xs: _graph_vjp(graph, xs[: len(inputs)], xs[len(inputs) :]),
            [],
            [lax.expand_dims(x, 0) for x in (*inputs, *cotangents)],
        )
        return [lax.reshape(y, x.shape) for y, x in zip(bind_many("scan", *stacked, **params), inputs)]

    return closed.commit(with_gradient(replay(graph, [*map(lax.stop_gradient, operands)]), operands, rule))


def remat_map(function: Callable[..., Tensors], sequences: Tensors) -> list[Tensor]:
    """Stack `function(*rows)` over the rows of `sequences`. It must write no cell.

    Only one step's intermediate values exist at a time. Unlike `scan`, this hoists nothing and saves no
    residuals: the backward pass recomputes each step.
    """
    count = len(sequences)
    operands, params = _plain_scan(function, [], sequences)

    def rule(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> Gradients:
        wanted = [x.dtype in dtypes.FLOATS for x in inputs]
        zeros = [
            lax.full(x.shape, 0, dtypes.working_float(x.dtype))
            for x in itertools.compress(inputs[count:], wanted[count:])
        ]

        def step(*arguments: Tensor) -> list[Tensor]:
            totals, rows = arguments[: len(zeros)], arguments[len(zeros) :]
            found = _graph_vjp(params["body"], [*rows[:count], *inputs[count:]], rows[count:], wanted)
            own, shared = found[: sum(wanted[:count])], found[sum(wanted[:count]) :]
            return [*(lax.add(total, lax.cast(x, total.dtype)) for total, x in zip(totals, shared)), *own]

        backward_operands, backward_params = _plain_scan(step, zeros, [*inputs[:count], *cotangents])
        results = bind_many("scan", *backward_operands, **backward_params)
        gradients = spread([*results[len(zeros) :], *results[: len(zeros)]], wanted)
        return [g if g is None else lax.cast(g, x.dtype) for g, x in zip(gradients, inputs)]

    return with_gradient(bind_many("scan", *map(lax.stop_gradient, operands), **params), operands, rule)


def _plain_scan(step: Callable[..., Tensors], carries: Tensors, sequences: Tensors) -> tuple[Tensors, Any]:
    """Trace `step`, and return the operands and parameters of a scan from which nothing is hoisted."""
    closed = close([step], [*carries, *(ir.Type(x.shape[1:], x.dtype) for x in sequences)])
    counts = {"length": sequences[0].shape[0], "carries": len(carries), "sequences": len(sequences)}
    return [*carries, *sequences, *closed.closure], {"body": closed.graphs[0], **counts, "reverse": False}


def _traced(functions: Sequence[Callable[..., Tensors]], types: Sequence[ir.Typed]) -> Closed | None:
    """Trace the functions. In eager mode, return None if they need concrete values."""
    try:
        return close(functions, types)
    except TracedValueError:
        if current_trace():
            raise
        return None


def _described(values: Sequence[ir.Typed]) -> str:
    return f"({', '.join(f'{x.dtype}{list(x.shape)}' for x in values)})"


def _checked(op: str, before: Tensors, after: Tensors) -> list[Tensor]:
    if _described(before) != _described(after):
        raise TypeError(
            f"[{op}] The loop variables must keep their shapes and dtypes, but {_described(before)} became "
            f"{_described(after)}. Give the first values the shapes and dtypes that the body returns."
        )
    return list(after)


def _scan_in_python(
    step: Callable[..., list[Tensor]], carries: Tensors, sequences: Tensors, length: int, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    rows, order = [], slice(None, None, -1 if reverse else 1)
    for i in range(length)[order]:
        results = step(*carries, *(lax.row(x, i) for x in sequences))
        carries = results[: len(carries)]
        rows.append(results[len(carries) :])
    return list(carries), [lax.stack(column) for column in zip(*rows[order])]


def _graph_vjp(
    graph: ir.Graph, inputs: Tensors, cotangents: Sequence[Tensor | None], wanted: Sequence[bool] = ()
) -> list[Tensor]:
    """Return the cotangents of only the wanted inputs."""
    found = partial_gradients(
        functools.partial(replay, graph), inputs, cotangents, wanted or [True] * len(inputs)
    )
    return [gradient for gradient in found if gradient is not None]


def _cond_vjp(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    index, *operands = record.inputs
    graphs = record.params["branches"]
    branches = [functools.partial(_graph_vjp, graph, operands, cotangents, wanted[1:]) for graph in graphs]
    return spread(cond(index, branches), wanted)


def _bounded_while_vjp(
    limit: int, cotangents: Tensors, outputs: Tensors, inputs: Tensors, *, test: ir.Graph, body: ir.Graph
) -> list[Tensor]:
    """Differentiate a while loop as a scan of `limit` steps, which do nothing once the test has failed."""

    def as_scan(*operands: Tensor) -> list[Tensor]:
        def step(carries: list[Tensor], rows: list[Tensor]) -> tuple[Tensors, Tensors]:
            arguments = [*carries, *operands[len(outputs) :]]
            continues = lax.cast(replay(test, arguments)[0], "int32")
            return cond(continues, [lambda: carries, lambda: replay(body, arguments)]), []

        return scan(step, operands[: len(outputs)], [], limit)[0]

    return vjp(as_scan, *inputs)[1](cotangents)


def _while_vjp(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    """In eager mode, run the loop again to count its steps, and differentiate it as a scan of that length."""
    if any(x.trace for x in record.inputs):
        raise NoGradientError(
            "[while_loop] Inside a compiled function or another loop, a gradient needs a bound on the number "
            "of steps. Pass maximum_iterations as an int, or use keras.ops.scan or fori_loop with int bounds."
        )
    test, body, count = record.params["test"], record.params["body"], len(record.outputs)
    with outside_traces():
        invariants = record.inputs[count:]
        *_, steps = while_loop(
            lambda xs: replay(test, [*xs[:-1], *invariants])[0],
            lambda xs: [*replay(body, [*xs[:-1], *invariants]), lax.add(xs[-1], 1)],
            [*record.inputs[:count], Tensor.of(0)],
        )

    def as_scan(operands: list[Tensor]) -> list[Tensor]:
        rest = operands[count:]
        return scan(
            lambda carries, _: (replay(body, [*carries, *rest]), []), operands[:count], [], int(steps)
        )[0]

    return partial_gradients(as_scan, record.inputs, cotangents, wanted)


RULES.update({"scan": loop_gradient.scan_vjp, "while": _while_vjp, "cond": _cond_vjp})
