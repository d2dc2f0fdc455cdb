"""Rewriting a matmul's operands into the types and the alignment that matrix units read fastest.

An operand is a view of a buffer, its *base*. Only the base is rewritten, by elementwise ops that can be fused
into the kernel which computes it, and which a layer's forward and backward matmuls share.

A float32 operand x is split into two bfloat16 *planes*: high = round(x), and low = round(x - high). They hold
at least 16 bits of x, and three matmuls of the planes (bf16x3) are within about 2e-5 of exact. An infinity
goes into `low`, and leaves a 1 of its sign in `high`. So it meets only the other operand's `high`, which is
zero only if that operand is, and every NaN and infinity in the result is the one that float32 gives.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_gpubackend.codegen.views import is_plain_view, matmul_source
from keras_gpubackend.ir import Value, dtypes, nominal
from keras_gpubackend.ir.dim import are_same, divides
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC, THREE_PRODUCTS, TWO_PRODUCTS
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.gemm.tiled import Tiling
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import GemmProblem
from keras_gpubackend.target.profile import DeviceProfile, Rates

HALVES = ("float16", "bfloat16")
VECTOR = 8  # The halves in one 128-bit load.
WORTH_ALIGNING = 2**30  # From this many multiply-adds on, a copy with padded rows pays.

# These are shared, because the builder merges only scalars that are one object.
_LARGEST_BFLOAT16 = np.asarray(dtypes.LARGEST_BFLOAT16, "float32")
_UPPER_16_BITS, _UPPER_24_BITS = np.asarray(0xFFFF0000, "uint32"), np.asarray(0xFFFFFF00, "uint32")
_INFINITY_TO_ONE = np.asarray(0xBFFF0000, "uint32")  # Without the exponent's top bit, an infinity is a 1.

Rewrite = Callable[[Lowering, Value], Value]
# Given a format, returns the tilings for matrix units and those for multiply-adds, each the largest first.
Tilings = Callable[[DeviceProfile, str], tuple[Sequence[Tiling], Sequence[Tiling]]]


def for_matrix_units(
    build: Lowering, a: Value, b: Value, problem: GemmProblem, tilings: Tilings
) -> tuple[list[Value], str]:
    """Return the operands of `contract` and their format."""
    bases = [matmul_source(x, pads=True) for x in (a, b)]
    left, right = (_narrowest(base).dtype for base in bases)
    profile, multiply_adds = build.target.profile, math.prod(map(nominal, problem[:5]))
    planes: list[Rewrite]
    if problem.dtype not in HALVES and (problem.dtype != "float32" or problem.math == "exact"):
        return [a, b], problem.dtype
    if left == right != "float32":  # Products of halves are exact in float32.
        format, planes = left, [_whole, _whole]
    elif problem.math == "fast" and tilings(profile, "float32")[0]:  # TF32 takes the operands as they are.
        return [a, b], problem.dtype
    elif left == "bfloat16":
        # A list has the rewrites of (a, b, a, b). `ARITHMETIC[format].planes` says which are multiplied.
        format, planes = TWO_PRODUCTS, [_whole, high_part, high_part, low_part]
    elif right == "bfloat16":
        format, planes = TWO_PRODUCTS, [high_part, _whole, low_part, high_part]
    else:
        format, planes = THREE_PRODUCTS, [high_part, high_part, low_part, low_part]
    on_units, plain = tilings(profile, format)
    if not on_units:
        return [a, b], problem.dtype
    saved = 1 / plain[0].flops(profile.peak) - len(ARITHMETIC[format].planes) / on_units[0].flops(
        profile.peak
    )
    if len(planes) > 2 and not _splitting_pays(profile.peak, 2 * multiply_adds * saved, bases):
        return [a, b], problem.dtype

    def rewritten(plane: Rewrite, base: Value) -> Value:
        base = _narrowest(base)
        length, start = base.shape[-1] if base.shape else 1, (0,) * len(base.shape)
        is_matrix_axis = any(are_same([length], [n]) for n in (problem.rows, problem.run, problem.columns))
        is_worth_it = multiply_adds >= WORTH_ALIGNING and is_matrix_axis and problem.runs == 1
        if not is_worth_it or divides(VECTOR, length):
            return plane(build, base)
        # Rows of odd length cannot be loaded in vectors, so they are copied to an aligned pitch.
        padded = build.stored(build.pad(base, start, (*base.shape[:-1], round_up(length, VECTOR))))
        return build.slice(plane(build, padded), start, base.shape)

    views = zip((a, b, a, b), planes)
    return [_with_base(build, x, functools.partial(rewritten, plane)) for x, plane in views], format


def _splitting_pays(peak: Rates, saved_seconds: float, bases: list[Value]) -> bool:
    """Splitting reads and writes each base once more, but that serves about two matmuls."""
    return saved_seconds > sum(nominal(x.nbytes) for x in bases) / peak.bandwidth + 4 * peak.launch_seconds


def _with_base(build: Lowering, x: Value, rewrite: Callable[[Value], Value]) -> Value:
    """Return the same view as `x`, of its rewritten base."""
    if not x.node or x is matmul_source(x, pads=True):
        return rewrite(x)
    inner = _with_base(build, x.node.inputs[0], rewrite)
    if is_plain_view(x):
        return build(x.op, inner, **x.node.params)
    return build.pad(inner, x.node.params["starts"], x.shape)


def _narrowest(x: Value) -> Value:
    """Return the half that `x` was widened from, or else `x`."""
    is_widened = x.node and (x.op, x.dtype) == ("cast", "float32") and x.node.inputs[0].dtype in HALVES
    return x.node.inputs[0] if x.node and is_widened else x


def _whole(build: Lowering, x: Value) -> Value:
    return x


def high_part(build: Lowering, x: Value) -> Value:
    x = build.widened(x)
    is_infinite = build("eq", build("abs", x), build.full((), np.inf, "float32"))
    mask = build("select", is_infinite, build.constant(_INFINITY_TO_ONE), build.constant(_UPPER_16_BITS))
    return build.cast(_truncated_if_huge(build, x, mask), "bfloat16")


def low_part(build: Lowering, x: Value) -> Value:
    whole = _truncated_if_huge(build, build.widened(x), build.constant(_UPPER_24_BITS))
    return build.cast(build("sub", whole, build.widened(high_part(build, x))), "bfloat16")


def _truncated_if_huge(build: Lowering, x: Value, mask: Value) -> Value:
    """Beyond the largest bfloat16, rounding up would overflow. There only the bits of `mask` are kept."""
    kept = build("bitcast", build("and", build("bitcast", x, dtype="uint32"), mask), dtype="float32")
    return build("select", build("lt", build.constant(_LARGEST_BFLOAT16), build("abs", x)), kept, x)
