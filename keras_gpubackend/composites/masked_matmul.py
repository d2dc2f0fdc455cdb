"""Matmuls that leave out the terms which a mask excludes, even where those hold a NaN or an infinity.

The gradient of each uses the other. Operands are (*batch, rows, columns) with equal batches. Masks broadcast.
"""

import math

from keras_gpubackend.composites.registry import composite
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.rules import Gradients


def masked_matmul(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    """Return a @ b, without the terms of `a` where `mask` is false. There `a` must be zero or NaN."""
    if not (a.size and b.size):
        return lax.matmul(a, b)
    mask = lax.broadcast(mask, a.shape)
    return with_gradient(_masked_matmul(a, b, mask), [a, b, mask], _masked_matmul_rule)[0]


def sampled_matmul(a: Tensor, b: Tensor, mask: Tensor) -> Tensor:
    """Return a @ b, for a caller that discards the results where `mask` is false."""
    y = lax.matmul(a, b)
    return with_gradient([y], [a, b, lax.broadcast(mask, y.shape)], _sampled_matmul_rule)[0]


@composite(links=lambda a, b, mask: [(axis,) * 4 for axis in range(len(a.shape) - 2)], any_rank=True)
def _masked_matmul(a: Tensor, b: Tensor, mask: Tensor) -> list[Tensor]:
    y, batch = lax.matmul(a, b), math.prod(a.shape[:-2])
    matrices = (lax.reshape(x, (batch, *x.shape[-2:])) for x in (y, a, b, mask))
    return [lax.reshape(bind("repair", *matrices), y.shape)]


def _masked_matmul_rule(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> Gradients:
    [d_y], (a, b, mask) = cotangents, inputs
    d_a = lax.select(mask, sampled_matmul(d_y, transposed(b), mask), 0)
    return [d_a, masked_matmul(transposed(a), d_y, transposed(mask)), None]


def _sampled_matmul_rule(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> Gradients:
    [d_y], (a, b, mask) = cotangents, inputs
    d_b = masked_matmul(transposed(d_y), a, transposed(mask))
    return [masked_matmul(d_y, transposed(b), mask), transposed(d_b), None]


def transposed(x: Tensor) -> Tensor:
    return lax.moveaxis(x, -1, -2)
