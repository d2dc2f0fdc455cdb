"""The lowering of attention for a few queries and a long cache of keys, as in FlashDecoding.

If the heads are too few to fill the device, the keys are dealt to several *splits*, which become more rows of
the batch, and the splits' results are merged. They are dealt in small blocks, round-robin, so that each split
has as much to do however much of the cache is masked.
"""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.ir import Value, is_dynamic
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same
from keras_gpubackend.ir.primitives.attention import MASKED, Pattern
from keras_gpubackend.skeletons.lowering import Lowering

BLOCK = 32


def without_repeats(build: Lowering, inputs: Sequence[Value]) -> list[Value]:
    """Undo `repeat(x, n, axis=2)` on the keys and values. The kernels share a head between queries anyway."""
    query, key, value, *rest = inputs
    originals = [_unrepeated(build, x) for x in (key, value)]
    return [query, *originals, *rest] if originals[0].shape[2] == originals[1].shape[2] else list(inputs)


def _unrepeated(build: Lowering, x: Value) -> Value:
    copies = without_reshapes(x)
    if copies.node and copies.op == "broadcast" and len(copies.shape) == 5:
        source, (batch, keys, groups, _, dim) = copies.node.inputs[0], copies.shape
        is_same = are_same((batch, keys, dim), (*x.shape[:2], x.shape[3]))
        if is_same and are_same(source.shape, (batch, keys, groups, 1, dim)):
            return build.reshape(source, batch, keys, groups, dim)
    return x


def can_split(inputs: Sequence[Value], pattern: Pattern, splits: int) -> bool:
    """Only masks and a soft cap are allowed, since a split does not know its keys' positions."""
    keys, is_plain = inputs[1].shape[1], pattern._replace(soft_cap=None) == Pattern()
    has_only_masks = all(x.dtype == "bool" for x in inputs[4:])
    return is_plain and has_only_masks and not is_dynamic(keys) and keys % (splits * BLOCK) == 0


def attend(build: Lowering, inputs: Sequence[Value], pattern: Pattern, tiling: Any, splits: int) -> Value:
    if splits == 1:
        return build.many("attention_forward", *inputs, pattern=pattern, tiling=tiling)[0]
    query, key, value, scale, *masks = inputs
    (batch, queries, heads, _), keys = query.shape, key.shape[1]

    def dealt(x: Value, axis: int) -> Value:
        """Return `x` with the splits after the batch, and only each split's own keys on `axis`."""
        before, after = x.shape[1:axis], x.shape[axis + 1 :]
        shape = (keys // (splits * BLOCK), splits, BLOCK) if x.shape[axis] == keys else (1, 1, 1)
        x = build.reshape(x, x.shape[0], math.prod(before), *shape, math.prod(after))
        x = build.transpose(x, 0, 3, 1, 2, 4, 5)
        x = build.broadcast(x, (batch, splits, *x.shape[2:]))
        return build.reshape(x, batch * splits, *before, shape[0] * shape[2], *after)

    repeated = build.broadcast(
        build.reshape(query, batch, 1, *query.shape[1:]), (batch, splits, *query.shape[1:])
    )
    operands = (
        build.reshape(repeated, batch * splits, *query.shape[1:]),
        dealt(key, 1),
        dealt(value, 1),
        scale,
    )
    output, *statistics = build.many(
        "attention_forward", *operands, *(dealt(x, 3) for x in masks), pattern=pattern, tiling=tiling
    )
    output = build.widened(build.reshape(output, batch, splits, queries, heads, value.shape[3]))
    row_max, inv_sum = (
        build.transpose(build.reshape(x, batch, splits, heads, queries, 1), 0, 1, 3, 2, 4) for x in statistics
    )
    return build.cast(_merged(build, output, row_max, inv_sum), value.dtype)


def _merged(build: Lowering, output: Value, row_max: Value, inv_sum: Value) -> Value:
    """Return the mean of the splits' outputs, weighted by their shares of the softmax."""

    def number(x: float) -> Value:
        return build.full((), x, "float32")

    largest = build("reduce", row_max, op="max", axes=(1,))
    largest = build.reshape(largest, row_max.shape[0], 1, *row_max.shape[2:])
    weights = build("div", build("exp", build("sub", row_max, largest)), inv_sum)
    # A split whose keys are all masked has the mean of its values, which must not pass on a NaN.
    is_masked = build("and", build("le", row_max, number(MASKED)), build("eq", weights, number(0)))
    terms = build("select", is_masked, number(0), build("mul", weights, output))
    return build("div", build.sum(terms, [1]), build.sum(weights, [1]))
