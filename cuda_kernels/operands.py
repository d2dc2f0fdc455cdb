"""Putting a product's operands into the form in which tensor cores read them fastest.

An operand is a view of a buffer, its *base*. Only the base is rewritten, by elementwise work that can join
the kernel which computes it, and which a layer's forward and backward products share.

A float32 number x is split into two bfloat16: high = x rounded, and low = x - high rounded. They hold 16 bits
of x or more, and three products of the parts are within about 2e-5 of the product. An infinity goes into
`low` and leaves a 1 of its sign in `high`. So it meets only the other operand's `high`, which is zero only if
that operand is, and every NaN and infinity in the result is the one that float32 gives.
"""

import functools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from keras_gpubackend.codegen.views import base_of, is_plain_view
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.dim import are_same, divides
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC, THREE_PRODUCTS, TWO_PRODUCTS
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import GemmProblem

HALVES = ("float16", "bfloat16")
VECTOR = 8  # The halves in one 128-bit load.
WORTH_ALIGNING = 2**30  # Multiply-adds that make up for a copy with longer rows.
# The shares of their peak rates that large products should reach. These are estimates.
FLOAT32_EFFICIENCY, TENSOR_EFFICIENCY = 0.6, 0.4

# These are shared, because the builder merges only scalars that are one object.
_LARGEST_BFLOAT16 = np.asarray(ml_dtypes.finfo(ml_dtypes.bfloat16).max, "float32")
_UPPER_16_BITS, _UPPER_24_BITS = np.asarray(0xFFFF0000, "uint32"), np.asarray(0xFFFFFF00, "uint32")
_INFINITY_TO_ONE = np.asarray(0xBFFF0000, "uint32")  # Without the exponent's top bit, an infinity is a 1.

Rewrite = Callable[[Lowering, Value], Value]


def for_tensor_cores(
    build: Lowering, a: Value, b: Value, product: GemmProblem, takes: Callable[[str], bool]
) -> tuple[list[Value], str]:
    """Return the operands of `contract` and their format, if that is one which the card `takes`."""
    bases = [base_of(x, pads=True) for x in (a, b)]
    left, right = (_narrowest(base).dtype for base in bases)
    planes: list[Rewrite]
    if product.dtype not in HALVES and (product.dtype != "float32" or product.math == "exact"):
        return [a, b], product.dtype
    if left == right != "float32":  # Products of halves are exact in float32.
        format, planes = left, [_whole, _whole]
    elif product.math == "fast":
        return [a, b], product.dtype
    elif left == "bfloat16":
        format, planes = TWO_PRODUCTS, [_whole, _high, _high, _low]
    elif right == "bfloat16":
        format, planes = TWO_PRODUCTS, [_high, _whole, _low, _high]
    else:
        format, planes = THREE_PRODUCTS, [_high, _high, _low, _low]
    if not takes(format) or (len(planes) > 2 and not _splitting_pays(build, product, format, bases)):
        return [a, b], product.dtype
    aligns = _multiply_adds(product) >= WORTH_ALIGNING

    def rewritten(plane: Rewrite, base: Value) -> Value:
        base = _narrowest(base)
        length, start = base.shape[-1] if base.shape else 1, (0,) * len(base.shape)
        is_side = any(are_same([length], [n]) for n in (product.rows, product.run, product.columns))
        if not (aligns and is_side and product.runs == 1) or divides(VECTOR, length):
            return plane(build, base)
        # Rows of odd length cannot be loaded in vectors, so they are copied to an aligned pitch.
        padded = build.stored(build.pad(base, start, (*base.shape[:-1], rounded(length, VECTOR))))
        return build.slice(plane(build, padded), start, base.shape)

    views = zip((a, b, a, b), planes)
    return [_with_base(build, x, functools.partial(rewritten, plane)) for x, plane in views], format


def _multiply_adds(product: GemmProblem) -> int:
    return math.prod(map(nominal, product[:5]))


def _splitting_pays(build: Lowering, product: GemmProblem, format: str, bases: list[Value]) -> bool:
    peak, operations = build.target.profile.peak, 2 * _multiply_adds(product)
    products = len(ARITHMETIC[format].planes)
    saved = operations * (
        1 / FLOAT32_EFFICIENCY / peak.flops - products / TENSOR_EFFICIENCY / peak.matrix_flops
    )
    # A base is read and written once more, and serves about two products.
    return saved > sum(nominal(base.nbytes) for base in bases) / peak.bandwidth + 4 * peak.launch_seconds


def _with_base(build: Lowering, x: Value, rewrite: Callable[[Value], Value]) -> Value:
    """Return the same view as `x`, of its rewritten base."""
    if not x.node or x is base_of(x, pads=True):
        return rewrite(x)
    inner = _with_base(build, x.node.inputs[0], rewrite)
    return (
        build(x.op, inner, **x.node.params)
        if is_plain_view(x)
        else build.pad(inner, x.node.params["starts"], x.shape)
    )


def _narrowest(x: Value) -> Value:
    """Return the half that `x` was widened from, or else `x`."""
    is_widened = x.node and (x.op, x.dtype) == ("cast", "float32") and x.node.inputs[0].dtype in HALVES
    return x.node.inputs[0] if x.node and is_widened else x


def _whole(build: Lowering, x: Value) -> Value:
    return x


def _high(build: Lowering, x: Value) -> Value:
    x = build.widened(x)
    is_infinite = build("eq", build("abs", x), build.full((), np.inf, "float32"))
    mask = build("select", is_infinite, build.constant(_INFINITY_TO_ONE), build.constant(_UPPER_16_BITS))
    return build.cast(_cut_if_huge(build, x, mask), "bfloat16")


def _low(build: Lowering, x: Value) -> Value:
    whole = _cut_if_huge(build, build.widened(x), build.constant(_UPPER_24_BITS))
    return build.cast(build("sub", whole, build.widened(_high(build, x))), "bfloat16")


def _cut_if_huge(build: Lowering, x: Value, mask: Value) -> Value:
    """Beyond the largest bfloat16, rounding up would overflow. There only the bits of `mask` are kept."""
    cut = build("bitcast", build("and", build("bitcast", x, dtype="uint32"), mask), dtype="float32")
    return build("select", build("lt", build.constant(_LARGEST_BFLOAT16), build("abs", x)), cut, x)
