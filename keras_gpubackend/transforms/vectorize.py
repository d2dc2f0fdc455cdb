"""`vmap` traces a function and replays it with a batch axis, which it places by each primitive's links."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind, bind_many, lax
from keras_gpubackend.core.trace import rebind
from keras_gpubackend.ir.primitives.base import Link, aligned
from keras_gpubackend.ir.sharding import Sharded, rescaled_params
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
    """Vmap the graph that computes `outputs`. `stacked` values have `size` rows; `shared` ones don't."""
    operands = [_Operand(x, part is stacked) for part in (stacked, shared) for x in part.values()]
    return [y.batch(size) for y in _replay(ir.Graph([*stacked, *shared], outputs), operands, size)]


def _replay(graph: ir.Graph, arguments: Sequence[_Operand], size: int) -> list[_Operand]:
    def step(node: ir.Node, operands: list[_Operand]) -> list[_Operand]:
        if not any(x.is_batched for x in operands):
            return [_Operand(y, False) for y in rebind(node, [x.tensor for x in operands])]
        return [_Operand(y, True) for y in _RULES.get(node.op, _batched)(node, size, *operands)]

    return graph.evaluate(arguments, step)


def merged(x: Tensor, axis: int) -> Tensor:
    """Merge the batch axis of `x` into `axis` of its rows, with the batch as the outer index."""
    axis %= x.ndim - 1
    shape = lax.replaced(x.shape[1:], axis, x.shape[0] * x.shape[axis + 1])
    return lax.reshape(lax.moveaxis(x, 0, axis) if axis else x, shape)


def _separated(x: Tensor, axis: int, size: int, shape: ir.Shape) -> Tensor:
    """The inverse of `merged`, for rows of `shape`."""
    x = lax.reshape(x, lax.replaced(shape, axis, size, shape[axis]))
    return lax.moveaxis(x, axis, 0) if axis else x


def _aligned(x: _Operand, rank: int) -> Tensor:
    """Return `x` so that it broadcasts against a batch of values of `rank` axes."""
    missing = rank + 1 - x.tensor.ndim
    return lax.expand_dims(x.tensor, *range(1, 1 + missing)) if x.is_batched and missing else x.tensor


def _batched(node: ir.Node, size: int, *operands: _Operand) -> list[Tensor]:
    """The general batching rule: add a leading axis, or else merge the batch into the axes of a link."""
    primitive, batched = node.primitive, [x.is_batched for x in operands]
    if primitive.links is aligned:
        rank = len(node.outputs[0].shape)
        return _with_first_axis(node, size, [_aligned(x, rank) for x in operands])
    if primitive.any_rank and (all(batched) or not primitive.multiplies):
        return _with_first_axis(node, size, [x.batch(size) for x in operands])
    has_batch = batched + [True] * len(node.outputs)  # A link must have an axis of each of these.
    links = [x for x in primitive.links(*node.inputs, **node.params) if None not in compress(x, has_batch)]
    if links:  # Choose the link that broadcasts the fewest operands.
        return _along(max(links, key=lambda link: link.count(None)), node, size, operands)
    if primitive.convolves:  # Each row becomes one group of a grouped convolution.
        return _along((len(node.outputs[0].shape) - 1,) * 3, node, size, operands)
    if primitive.decomposition:
        return [y.batch(size) for y in _replay(node.graphs[0], operands, size)]
    return _by_loop(node, size, *operands)


def _with_first_axis(node: ir.Node, size: int, operands: Sequence[Tensor]) -> list[Tensor]:
    params = dict(node.params)
    for name in params.keys() & {"axis", "axes", "permutation"}:
        params[name] = params[name] + 1 if name == "axis" else tuple(axis + 1 for axis in params[name])
    firsts = {"permutation": 0, "starts": 0, "steps": 1, "shape": size}
    params.update({name: (first, *params[name]) for name, first in firsts.items() if name in params})
    return bind_many(node.op, *operands, **params)


def _along(link: Link, node: ir.Node, size: int, operands: Sequence[_Operand]) -> list[Tensor]:
    tensors = [x.tensor if axis is None else merged(x.batch(size), axis) for x, axis in zip(operands, link)]
    axes = [axis or 0 for axis in link[len(operands) :]]
    results = bind_many(node.op, *tensors, **rescaled_params(node, Sharded(axes[0]), 1, size))
    return [_separated(y, axis, size, row.shape) for y, axis, row in zip(results, axes, node.outputs)]


def _pad(node: ir.Node, size: int, x: _Operand, fill: _Operand) -> list[Tensor]:
    """The fill of `pad` must be a scalar, so a batched fill is selected afterwards."""
    if not fill.is_batched:
        return _with_first_axis(node, size, [x.tensor, fill.tensor])
    shape = node.inputs[0].shape
    inside = bind("pad", lax.full(shape, True, "bool"), Tensor.of(False), **node.params)
    [padded] = _with_first_axis(node, size, [x.batch(size), Tensor.of(0, x.tensor.dtype)])
    return [lax.select(inside, padded, _aligned(fill, len(shape)))]


def _with_gradient(node: ir.Node, size: int, *operands: _Operand) -> list[Tensor]:
    count = node.params["count"]
    rule: CustomRule = node.params["rule"]

    def for_one(*rows: Tensor) -> list[Tensor]:
        inputs = list(rows[2 * count :])
        gradients = or_zeros(rule(list(rows[:count]), list(rows[count : 2 * count]), inputs), inputs)
        return [lax.sum_to(gradient, x.shape) for gradient, x in zip(gradients, inputs)]

    def for_all(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return vmap(for_one, [*cotangents, *outputs, *inputs])

    return bind_many("with_gradient", *(x.batch(size) for x in operands), count=count, rule=for_all)


def _by_loop(node: ir.Node, size: int, *operands: _Operand) -> list[Tensor]:
    """Batch control flow and host calls with a scan over the rows."""
    values = [ir.Value(x.shape, x.dtype) for x in node.inputs]
    order = sorted(range(len(operands)), key=lambda position: not operands[position].is_batched)
    body = Subgraph([values[i] for i in order], ir.apply_many(node.op, *values, **node.params))
    tensors, sequences = [operands[i].tensor for i in order], sum(x.is_batched for x in operands)
    return bind_many("scan", *tensors, body=body, length=size, carries=0, sequences=sequences, reverse=False)


_RULES: dict[str, Callable[..., list[Tensor]]] = {"pad": _pad, "with_gradient": _with_gradient}
