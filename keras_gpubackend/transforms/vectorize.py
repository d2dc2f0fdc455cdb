"""`vmap`: a traced graph replayed with one more leading axis, by a batching rule for each primitive."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind, bind_many, lax, replay
from keras_gpubackend.transforms.gradient import CustomRule, or_zeros
from keras_gpubackend.transforms.subgraph import Subgraph, close


class _Operand(NamedTuple):
    tensor: Tensor
    is_batched: bool

    def batch(self, size: int) -> Tensor:
        return self.tensor if self.is_batched else lax.broadcast(self.tensor, (size, *self.tensor.shape))


def vmap(function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the results of `function(*rows)`, stacked over the rows of `tensors`, without a loop."""
    size = leading_size("vectorized_map", tensors)
    closed = close([function], [ir.Type(x.shape[1:], x.dtype) for x in tensors])
    state, closure = ([_Operand(x, False) for x in part] for part in (closed.state, closed.closure))
    outputs = _replay(closed.graphs[0], [*state, *(_Operand(x, True) for x in tensors), *closure], size)
    if any(y.is_batched for y in outputs[: len(state)]):
        raise ValueError(
            "[vectorized_map] The function assigns a different value to one variable for each element. "
            "Return the values instead, or use keras.ops.map, which takes the elements in turn."
        )
    closed.commit([y.tensor for y in outputs])
    return [y.batch(size) for y in outputs[len(state) :]]


def leading_size(op: str, tensors: Sequence[Tensor]) -> int:
    """Return the size of the first axis, which all `tensors` must share."""
    if len({x.shape[:1] for x in tensors}) != 1 or not tensors[0].shape:
        raise ValueError(
            f"[{op}] Needs one or more tensors whose first axes have the same size, got shapes "
            f"{[x.shape for x in tensors]}."
        )
    return tensors[0].shape[0]


def for_all_rows(
    outputs: Sequence[ir.Value],
    stacked: Mapping[ir.Value, Tensor],
    shared: Mapping[ir.Value, Tensor],
    size: int,
) -> list[Tensor]:
    """Return `size` of each output, given as many of each `stacked` value and one of each `shared` value."""
    operands = [_Operand(x, part is stacked) for part in (stacked, shared) for x in part.values()]
    return [y.batch(size) for y in _replay(ir.Graph([*stacked, *shared], outputs), operands, size)]


def _replay(graph: ir.Graph, arguments: Sequence[_Operand], size: int) -> list[_Operand]:
    def step(node: ir.Node, operands: list[_Operand]) -> list[_Operand]:
        if node.op == "constant":
            return [_Operand(y, False) for y in replay(ir.Graph([], node.outputs), [])]
        if not any(x.is_batched for x in operands):
            return [
                _Operand(y, False) for y in bind_many(node.op, *(x.tensor for x in operands), **node.params)
            ]
        rule = _elementwise if node.kind is ir.Kind.ELEMENTWISE else _RULES.get(node.op, _by_loop)
        results = rule(node, size, *operands)
        return [_Operand(y, True) for y in (results if isinstance(results, list) else [results])]

    return graph.evaluate(arguments, step)


def merged(x: Tensor, axis: int) -> Tensor:
    """Merge the first axis of `x` into what is `axis` of one row, as its outer part."""
    axis %= x.ndim - 1
    shape = lax.replaced(x.shape[1:], axis, x.shape[0] * x.shape[axis + 1])
    return lax.reshape(lax.moveaxis(x, 0, axis) if axis else x, shape)


def _separated(x: Tensor, axis: int, size: int, node: ir.Node) -> Tensor:
    """The inverse of `merged`, for the result of `node`."""
    shape = node.outputs[0].shape
    axis %= len(shape)
    x = lax.reshape(x, lax.replaced(shape, axis, size, shape[axis]))
    return lax.moveaxis(x, axis, 0) if axis else x


def _aligned(x: _Operand, rank: int) -> Tensor:
    """Return `x` so that it broadcasts against a batch of values of `rank` axes."""
    missing = rank + 1 - x.tensor.ndim
    return lax.expand_dims(x.tensor, *range(1, 1 + missing)) if x.is_batched and missing else x.tensor


def _elementwise(node: ir.Node, size: int, *operands: _Operand) -> Tensor:
    return bind(node.op, *(_aligned(x, len(node.outputs[0].shape)) for x in operands), **node.params)


def _reshape(node: ir.Node, size: int, x: _Operand) -> Tensor:
    return lax.reshape(x.tensor, (size, *node.params["shape"]))


def _transpose(node: ir.Node, size: int, x: _Operand) -> Tensor:
    return lax.transpose(x.tensor, (0, *(axis + 1 for axis in node.params["axes"])))


def _broadcast(node: ir.Node, size: int, x: _Operand) -> Tensor:
    return lax.broadcast(_aligned(x, len(node.params["shape"])), (size, *node.params["shape"]))


def _region(node: ir.Node, size: int) -> dict[str, Any]:
    return {key: (first, *node.params[key]) for key, first in (("starts", 0), ("steps", 1), ("shape", size))}


def _pad(node: ir.Node, size: int, x: _Operand, fill: _Operand) -> Tensor:
    if not fill.is_batched:
        return bind("pad", x.tensor, fill.tensor, **_region(node, size))
    shape = node.inputs[0].shape
    inside = bind("pad", lax.full(shape, True, "bool"), Tensor.of(False), **node.params)
    padded = bind("pad", x.batch(size), Tensor.of(0, x.tensor.dtype), **_region(node, size))
    return lax.select(inside, padded, _aligned(fill, len(shape)))


def _axes_shifted(node: ir.Node, size: int, *operands: _Operand) -> Tensor:
    params = dict(node.params)
    if "axis" in params:
        params["axis"] += 1
    if "axes" in params:
        params["axes"] = tuple(axis + 1 for axis in params["axes"])
    return bind(node.op, *(x.batch(size) for x in operands), **params)


def _batches_merged(node: ir.Node, size: int, *operands: _Operand) -> Tensor:
    """For primitives whose operands and result have a batch axis already."""
    return _separated(
        bind(node.op, *(merged(x.batch(size), 0) for x in operands), **node.params), 0, size, node
    )


def _gather(node: ir.Node, size: int, x: _Operand, indices: _Operand) -> Tensor:
    if x.is_batched:
        return _batches_merged(node, size, x, indices)
    return _separated(bind("gather", x.tensor, merged(indices.tensor, 1)), 1, size, node)


def _matmul(node: ir.Node, size: int, a: _Operand, b: _Operand) -> Tensor:
    if a.is_batched and b.is_batched:
        return bind("matmul", a.tensor, b.tensor)
    if a.is_batched:
        return _separated(bind("matmul", merged(a.tensor, -2), b.tensor), -2, size, node)
    return _separated(bind("matmul", a.tensor, merged(b.tensor, -1)), -1, size, node)


def _convolution(node: ir.Node, size: int, first: _Operand, second: _Operand) -> Tensor:
    """With one kernel for all, the batch joins the examples; otherwise each row is a group of channels."""
    if node.op != "conv_kernel_gradient" and not second.is_batched:
        axis, operands = 0, [merged(first.tensor, 0), second.tensor]
    else:
        axis, operands = first.batch(size).ndim - 2, [merged(x.batch(size), -1) for x in (first, second)]
    params = dict(node.params)
    if shape := params.get("shape"):
        params["shape"] = lax.replaced(shape, axis, size * shape[axis])
    return _separated(bind(node.op, *operands, **params), axis, size, node)


def _with_gradient(node: ir.Node, size: int, *operands: _Operand) -> list[Tensor]:
    count = node.params["count"]
    rule: CustomRule = node.params["rule"]

    def for_one(*rows: Tensor) -> list[Tensor]:
        inputs = list(rows[2 * count :])
        gradients = or_zeros(rule(list(rows[:count]), list(rows[count : 2 * count]), inputs), inputs)
        return [lax.sum_to(gradient, x.shape) for gradient, x in zip(gradients, inputs)]

    def for_all(upstreams: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return vmap(for_one, [*upstreams, *outputs, *inputs])

    return bind_many("with_gradient", *(x.batch(size) for x in operands), count=count, rule=for_all)


def _by_loop(node: ir.Node, size: int, *operands: _Operand) -> list[Tensor]:
    """Control flow and host calls take the rows in turn."""
    values = [ir.Value(x.shape, x.dtype) for x in node.inputs]
    order = sorted(range(len(operands)), key=lambda position: not operands[position].is_batched)
    body = Subgraph([values[i] for i in order], ir.apply_many(node.op, *values, **node.params))
    tensors, sequences = [operands[i].tensor for i in order], sum(x.is_batched for x in operands)
    return bind_many("scan", *tensors, body=body, length=size, carries=0, sequences=sequences, reverse=False)


_RULES: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    **dict.fromkeys(("identity", "stop_gradient"), _elementwise),
    **dict.fromkeys(("concatenate", "reduce", "cumulate", "argsort"), _axes_shifted),
    **dict.fromkeys(("unfold", "fold", "scatter", "hamming"), _batches_merged),
    **dict.fromkeys(("conv", "conv_input_gradient", "conv_kernel_gradient"), _convolution),
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": lambda node, size, x: bind("slice", x.tensor, **_region(node, size)),
    "pad": _pad,
    "gather": _gather,
    "matmul": _matmul,
    "with_gradient": _with_gradient,
}
