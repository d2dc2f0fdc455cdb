"""The decorator that makes a composite of a function."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, Trace, bind_many, replay
from keras_gpubackend.core.trace import Record, outside_traces
from keras_gpubackend.ir import assumptions
from keras_gpubackend.ir.dim import size_classes, structural_key
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.base import Primitive
from keras_gpubackend.transforms.gradient import partial_gradients
from keras_gpubackend.transforms.rules import RULES, Gradients

Function = Callable[..., list[Tensor]]
GRAPHS_KEPT = 256  # Each composite caches this many of its decompositions.


def composite(**facts: Any) -> Callable[[Function], Function]:
    """Register a primitive under the function's name. The `facts` are further fields of `Primitive`.

    The function takes tensors by position and hashable parameters by keyword, and reads nothing else. It is
    the primitive's decomposition, from which come the result types, the reference, the gradient, and the
    fallback kernels on a target that has no skeleton for it.
    """

    def register(function: Function) -> Function:
        @functools.lru_cache(GRAPHS_KEPT)
        def traced(types: tuple[ir.Type, ...], params: tuple[Any, ...], cache_key: Any) -> ir.Graph:
            token = ir.origin.set("")  # The graph is shared, so each use supplies its own origin.
            try:
                with outside_traces(), size_classes(fine=False), Trace() as trace:
                    return trace.graph(function(*(trace.argument(*x) for x in types), **dict(params)))[0]
            finally:
                ir.origin.reset(token)

        def decomposition(*operands: ir.Typed, **params: Any) -> ir.Graph:
            arguments = tuple(ir.Type(x.shape, x.dtype) for x in operands), tuple(params.items())
            graph = traced(*arguments, structural_key(arguments))
            if (assumed := assumptions.current()) and id(graph) not in assumed.graphs:
                # The cached graph does not say what its trace assumed about the sizes.
                return traced(*arguments, (structural_key(arguments), weakref.ref(assumed)))
            return graph

        def rule(*operands: ir.Typed, **params: Any) -> list[ir.Type]:
            return [ir.Type(y.shape, y.dtype) for y in decomposition(*operands, **params).outputs]

        def gradient(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
            forward = functools.partial(replay, decomposition(*record.inputs, **record.params))
            return partial_gradients(forward, record.inputs, cotangents, wanted)

        name = function.__name__.strip("_")
        ir.PRIMITIVES[name] = Primitive(ir.Kind.HEAVY, rule, decomposition=decomposition, **facts)
        RULES[name] = gradient
        return functools.partial(bind_many, name)

    return register


def along_axes(results: int = 1) -> Callable[..., Any]:
    """Make a composite of one operand that reduces only over `axes`, and whose results keep its rank."""

    def links(x: ir.Typed, *, axes: ir.Shape, **_: Any) -> list[Link]:
        return [(axis,) * (1 + results) for axis in range(len(x.shape)) if axis not in axes]

    return composite(links=links, any_rank=True)
