"""Labels, which tell the ONNX exporter that some primitives together are a standard op, such as a pooling.

Only a trace inside `labelling()` has them. A label changes no result, and a transform may drop it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_gpubackend.core.tensor import Tensor
from keras_gpubackend.core.trace import bind

_is_labelling = ContextVar("is_labelling", default=False)


class Label(NamedTuple):
    """It rides on a `with_gradient` marker, as the rule that passes the gradient on."""

    name: str
    params: tuple[tuple[str, Any], ...]

    def __call__(self, cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Any]:
        return [*cotangents, *[None] * (len(inputs) - 1)]


@contextmanager
def labelling() -> Iterator[None]:
    token = _is_labelling.set(True)
    try:
        yield
    finally:
        _is_labelling.reset(token)


def labelled(y: Tensor, name: str, /, *operands: Tensor, **params: Any) -> Tensor:
    """Return `y`, which is the result of the op `name` on `operands`."""
    if not _is_labelling.get():
        return y
    return bind("with_gradient", y, y, *operands, count=1, rule=Label(name, tuple(params.items())))
