"""Forward-mode derivatives, from two reverse passes."""

from collections.abc import Callable
from typing import Any

from keras.src import tree

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.transforms.gradient import vjp


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """A pullback is linear in its cotangent, so the pullback of the pullback is the jvp."""
    sources, directions = ([convert_to_tensor(x) for x in tree.flatten(xs)] for xs in (primals, tangents))
    shapes, tangent_shapes = ([x.shape for x in group] for group in (sources, directions))
    if shapes != tangent_shapes:
        raise ValueError(f"[jvp] Each primal needs a tangent of its shape. Got {shapes}, {tangent_shapes}.")
    returned: list[Any] = []

    def flat_fun(*inputs: Tensor) -> list[Tensor]:
        result = fun(*tree.pack_sequence_as(primals, list(inputs)))
        returned.extend(result if has_aux else [result])
        return [convert_to_tensor(y) for y in tree.flatten(returned[0])]

    outputs, pullback = vjp(flat_fun, *sources)
    _, pushforward = vjp(lambda *cotangents: pullback(cotangents), *map(lax.zeros_like, outputs))
    result, *aux = returned
    return result, tree.pack_sequence_as(result, pushforward(directions)), *aux
