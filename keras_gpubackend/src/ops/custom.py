"""`keras.ops.custom_gradient`."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasVariable

from keras_gpubackend.core import Tape, Tensor, bind_many, current_trace, lax, replay
from keras_gpubackend.core.trace import listeners
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.control import Function, Nest
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.subgraph import close


def custom_gradient(fun: Function) -> Function:
    """`grad_fn` returns the gradients of the positional arguments, optionally followed by those of the
    keyword arguments. Any other tensor that `fun` uses gets its gradient by ordinary differentiation."""

    @functools.wraps(fun)
    def with_custom_gradient(*args: Any, **kwargs: Any) -> Any:
        args = tree.map_structure(lambda x: convert_to_tensor(x) if hasattr(x, "__array__") else x, args)
        kwargs = tree.map_structure(
            lambda x: convert_to_tensor(x) if isinstance(x, KerasVariable) else x, kwargs
        )
        leaves, keywords = tree.flatten(args), tree.flatten(_in_order(fun, kwargs))
        inputs, named = ([x for x in xs if isinstance(x, Tensor)] for xs in (leaves, keywords))
        side = _SideInputs(inputs)
        with side if current_trace() or listeners.tapes else nullcontext():
            result, grad_fn = fun(*args, **kwargs)
            outputs = (nest := Nest()).flatten(result)
        side.find(outputs)
        others = [x for x in side.found if not any(x is y for y in named)]
        by_name, by_closure = side.recompute(outputs, named), side.recompute(outputs, others)
        operands = [*inputs, *named, *by_name, *by_closure]

        def gradients(*cotangents: Tensor) -> list[Tensor]:
            found = tree.flatten(_call_grad_fn(grad_fn, args, nest.pack(cotangents)))
            for asked in (leaves, inputs, leaves + keywords, inputs + named):
                if len(found) == len(asked):
                    pairs = [(g, x) for g, x in zip(found, asked) if isinstance(x, Tensor)]
                    return [lax.zeros_like(x) if g is None else convert_to_tensor(g) for g, x in pairs]
            raise ValueError(
                f"[custom_gradient] The function has {len(leaves)} arguments, but its gradient function "
                f"returns {len(found)} values. Return one for each, or None where there is no gradient."
            )

        def completed(found: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
            if len(found) == len(inputs):
                for_keywords = [*[None] * len(named), *cotangents[: len(by_name)]]
            else:
                for_keywords = [None] * len(by_name)
            return [*found, *for_keywords, *cotangents[: len(by_closure)]]

        if current_trace() is None:
            return nest.pack(
                with_gradient(outputs, operands, lambda ups, *_: completed(gradients(*ups), ups))
            )
        # The rule may run in another trace, so what `grad_fn` closes over becomes operands.
        closed = close([gradients], outputs)
        [graph], state = closed.graphs, len(closed.state)

        def rule(cotangents: list[Tensor], _: list[Tensor], given: list[Tensor]) -> list[Tensor | None]:
            kept = given[len(operands) :]
            found = replay(graph, [*kept[:state], *cotangents, *kept[state:]])[state:]
            return [*completed(found, cotangents), *[None] * len(kept)]

        return nest.pack(with_gradient(outputs, [*operands, *closed.state, *closed.closure], rule))

    return with_custom_gradient


def _in_order(fun: Function, kwargs: dict[str, Any]) -> list[Any]:
    """Return the values of `kwargs` in the order of `fun`'s parameters."""
    names = [*inspect.signature(fun).parameters, *kwargs] if kwargs else []
    return [kwargs[name] for name in dict.fromkeys(names) if name in kwargs]


def _call_grad_fn(grad_fn: Function, args: tuple[Any, ...], upstream: Any) -> Any:
    """Keras documents `grad(upstream)`, and for PyTorch `grad(*args, upstream)`."""
    keyword = inspect.signature(grad_fn).parameters.get("upstream")
    if keyword and keyword.kind is keyword.KEYWORD_ONLY and keyword.default is keyword.empty:
        return grad_fn(*args, upstream=upstream)
    return grad_fn(upstream)


class _SideInputs(Tape):
    """Finds the differentiable tensors that a function uses besides `inputs`, and records the ops on them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self._known, self._tapes = {id(x): x for x in inputs}, list(listeners.tapes)

    def find(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            is_live = x.trace or any(tape.follows(x) for tape in self._tapes)
            if id(x) not in self._known and x.dtype in dtypes.FLOATS and is_live:
                self.found.append(x)
                self.watch(x)
            self._known[id(x)] = x

    def note(
        self, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], outputs: list[Tensor]
    ) -> None:
        if current_trace() is self.trace:  # Skip the ops in a loop's body: the loop arrives as one op.
            self.find(inputs)
            super().note(op, inputs, params, outputs)
        self._known.update((id(y), y) for y in outputs)

    def recompute(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        """Return copies of `outputs` whose gradients reach `sources` alone, or [] if none would."""
        copies = {id(x): x for x in sources if self.follows(x)}

        def copy(x: Tensor) -> Tensor:
            return copies[id(x)] if id(x) in copies else lax.stop_gradient(x)

        for record in self.records:
            if any(id(x) in copies for x in record.inputs):
                results = bind_many(record.op, *map(copy, record.inputs), **record.params)
                copies.update(zip(map(id, record.outputs), results))
        return list(map(copy, outputs)) if any(id(y) in copies for y in outputs) else []
