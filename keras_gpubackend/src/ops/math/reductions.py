"""Segment reductions, top-k, logsumexp and pairwise distances."""

import functools
import math
import operator
from typing import Any

from keras_gpubackend.composites.top_k import top_k as largest
from keras_gpubackend.core import Tensor, TracedValueError, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src.convert import as_indices, convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.numpy.arguments import integer

MAX_DIFFERENCES = (
    2**30
)  # The differences in one kernel of `cdist`. They are never stored, but int32 indexes them.


def _reduce_segments(
    op: str, data: Any, segment_ids: Any, num_segments: Any = None, sorted: bool = False
) -> Tensor:
    """Rows whose id is out of range are dropped, and an empty segment holds the identity of `op`."""
    data, ids = convert_to_tensor(data), as_indices(segment_ids)
    if num_segments is None:
        try:
            num_segments = max(int(lax.reduce("max", ids)) + 1, 0) if ids.size else 0
        except TracedValueError:
            raise TracedValueError(
                f"[segment_{op}] A compiled function needs the number of segments. Pass `num_segments`."
            ) from None
    shape = (integer(f"segment_{op}", num_segments), *data.shape[ids.ndim :])
    return lax.scatter(op, lax.full(shape, dtypes.identity(op, data.dtype), data.dtype), ids, data)


segment_sum, segment_prod, segment_max, segment_min = (
    functools.partial(_reduce_segments, op) for op in ("sum", "prod", "max", "min")
)


def top_k(x: Any, k: Any, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """The result is always sorted and stable; NaN counts as the largest value."""
    x, k = convert_to_tensor(x), integer("top_k", k)
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise ValueError(f"[top_k] k must lie between 0 and the last axis's size. Got {k} for {x.shape}.")
    indices = lax.reduce("argmax", x, -1, keepdims=True) if k == 1 else largest(x, k=k)[0]
    return lax.take_along_axis(x, indices, -1), indices


def in_top_k(targets: Any, predictions: Any, k: Any) -> Tensor:
    """Ties count in the target's favour. A target whose score is NaN is in no top k."""
    scores, targets = convert_to_tensor(predictions), as_indices(targets)
    targets = lax.select(lax.lt(targets, 0), targets + scores.shape[-1], targets)
    score = lax.take_along_axis(scores, lax.expand_dims(targets, -1), -1)
    is_ranked = lax.reshape(lax.eq(score, score), score.shape[:-1])
    better = lax.sum(lax.cast(lax.gt(scores, score), "int32"), -1)
    return lax.and_(is_ranked, lax.lt(better, convert_to_tensor(k, "int32")))


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    axis = axis if axis is None or isinstance(axis, list | tuple) else operator.index(axis)
    wide = lax.at_least_float32(x)
    if not x.size:
        return lax.log(lax.sum(x, axis, keepdims))
    row_max = lax.reduce("max", lax.stop_gradient(wide), axis, keepdims=True)
    row_max = lax.select(lax.lt(lax.abs(row_max), math.inf), row_max, 0)
    total = lax.sum(lax.exp(wide - row_max), axis, keepdims)
    return lax.cast(lax.log(total) + lax.reshape(row_max, total.shape), x.dtype)


def cdist(x: Any, y: Any) -> Tensor:
    x, y = promote(x, y, also=float)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(f"[cdist] Needs shapes (..., m, d) and (..., n, d), got {x.shape} and {y.shape}.")
    columns = lax.expand_dims(lax.at_least_float32(y), -3)

    def distances(rows: Tensor) -> Tensor:
        differences = lax.expand_dims(lax.at_least_float32(rows), -2) - columns
        return lax.cast(lax.sqrt(lax.sum(differences * differences, -1)), x.dtype)

    m, batch = x.shape[-2], broadcast_shapes(x.shape[:-2], y.shape[:-2])
    block = max(MAX_DIFFERENCES // max(int(math.prod((*batch, *y.shape[-2:]))), 1), 1)
    if m <= block:
        return distances(x)
    blocks = [lax.slice_axis(x, -2, lax.position(i), min(block, m - i)) for i in range(0, m, block)]
    return lax.concatenate(list(map(distances, blocks)), -2)
