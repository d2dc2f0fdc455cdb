"""The composite that finds the largest elements of each row."""

from keras_gpubackend.composites.registry import composite
from keras_gpubackend.core import Tensor, lax


@composite(links=lambda x, k: [(axis, axis) for axis in range(len(x.shape) - 1)], any_rank=True)
def top_k(x: Tensor, *, k: int) -> list[Tensor]:
    """Return the indices of the `k` largest in each row, sorted. NaN is largest, and ties are stable."""
    last = x.shape[-1] - 1
    return [lax.sub(last, lax.slice_axis(lax.argsort(lax.flip(x, -1)), -1, last, k, -1))]
