"""Composites: functions that stay one node in a graph, so that a target may have a kernel for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, Trace, bind_many, replay
from keras_gpubackend.core.trace import Record, outside_traces
from keras_gpubackend.ir.dim import size_classes, structural_key
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.base import Primitive
from keras_gpubackend.transforms.gradient import partial_gradients
from keras_gpubackend.transforms.rules import RULES, Gradients

Function = Callable[..., list[Tensor]]
GRAPHS_KEPT = 256  # For each composite.


def composite(**facts: Any) -> Callable[[Function], Function]:
    """Make a primitive of a function's name, with the function as its decomposition, and these facts.

    The function takes tensors by position and hashable parameters by keyword, and reads nothing else. It
    gives the node's types, reference and gradient, and its kernels on a target that has no skeleton for it.
    """

    def register(function: Function) -> Function:
        @functools.lru_cache(GRAPHS_KEPT)
        def traced(types: tuple[ir.Type, ...], params: tuple[Any, ...], tags: Any) -> ir.Graph:
            token = ir.origin.set("")  # Each use brings its own.
            try:
                with outside_traces(), size_classes(fine=False), Trace() as trace:
                    return trace.graph(function(*(trace.argument(*x) for x in types), **dict(params)))[0]
            finally:
                ir.origin.reset(token)

        def decomposition(*operands: ir.Typed, **params: Any) -> ir.Graph:
            arguments = tuple(ir.Type(x.shape, x.dtype) for x in operands), tuple(params.items())
            return traced(*arguments, structural_key(arguments))

        def rule(*operands: ir.Typed, **params: Any) -> list[ir.Type]:
            return [ir.Type(y.shape, y.dtype) for y in decomposition(*operands, **params).outputs]

        def gradient(record: Record, upstreams: Gradients, wanted: Sequence[bool]) -> Gradients:
            again = functools.partial(replay, decomposition(*record.inputs, **record.params))
            return partial_gradients(again, record.inputs, upstreams, wanted)

        name = function.__name__.strip("_")
        ir.PRIMITIVES[name] = Primitive(ir.Kind.HEAVY, rule, decomposition=decomposition, **facts)
        RULES[name] = gradient
        return functools.partial(bind_many, name)

    return register


def along_axes(results: int = 1) -> Callable[..., Any]:
    """Make a composite of one operand that mixes only its `axes`, and whose results have all its axes."""

    def links(x: ir.Typed, *, axes: ir.Shape, **_: Any) -> list[Link]:
        return [(axis,) * (1 + results) for axis in range(len(x.shape)) if axis not in axes]

    return composite(links=links, any_rank=True)
