"""Forward-mode derivatives, from two reverse passes."""

from collections.abc import Callable
from typing import Any

from keras.src import tree

from keras_gpubackend.core import Tape, Tensor, lax
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.transforms.gradient import backward


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """A pullback is linear in its cotangent, so the pullback of the pullback is the jvp."""
    sources = [lax.identity(convert_to_tensor(x)) for x in tree.flatten(primals)]
    directions = [convert_to_tensor(t) for t in tree.flatten(tangents)]
    shapes, tangent_shapes = ([x.shape for x in group] for group in (sources, directions))
    if shapes != tangent_shapes:
        raise ValueError(f"[jvp] Each primal needs a tangent of its shape. Got {shapes}, {tangent_shapes}.")
    with _watching(sources) as tape:
        result = fun(*tree.pack_sequence_as(primals, sources))
        result, *aux = result if has_aux else [result]
        outputs = [convert_to_tensor(y) for y in tree.flatten(result)]
    cotangents = [lax.zeros_like(y) for y in outputs]
    with _watching(cotangents) as transposed:
        gradients = backward(tape, outputs, cotangents, sources)
    pairs = [(g, lax.cast(t, g.dtype)) for g, t in zip(gradients, directions) if g is not None]
    found = backward(transposed, [g for g, _ in pairs], [t for _, t in pairs], cotangents)
    derivatives = [lax.zeros_like(y) if d is None else d for y, d in zip(outputs, found)]
    return result, tree.pack_sequence_as(result, derivatives), *aux


def _watching(tensors: list[Tensor]) -> Tape:
    tape = Tape()
    for x in tensors:
        tape.watch(x)
    return tape
