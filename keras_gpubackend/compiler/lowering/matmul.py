"""Lowering matmuls to `contract`, with the operands in the layout that the target's GEMM asks for."""

import functools
import math

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.views import are_consecutive
from keras_gpubackend.compiler.lowering import matvec
from keras_gpubackend.ir import Value, dtypes, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, is_one
from keras_gpubackend.ir.primitives.lowered import BITS, BYTES, SHORT_SUMS
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import GemmProblem

WORTH_A_COPY = 2**22  # From this many multiply-adds on, a mobile GPU gains by aligning an operand.
MAX_TERMS = 2**30  # The limit for a matmul that is lowered to a reduction, whose index is an int32.
TINY = 16  # Batched matrices with at most this many results and terms would leave a tile nearly empty.


def matmul(build: Lowering, a: Value, b: Value) -> Value:
    (*outer, m, k), n = a.shape, b.shape[-1]
    batch = math.prod(outer)
    result = contract(build, build.reshape(a, batch, m, 1, k), build.reshape(b, batch, 1, k, n))
    return build.reshape(result, *outer, m, n)


def narrowed(build: Lowering, total: Value, operand: Value) -> Value:
    """Cast a matmul's `total` back to the type of a float `operand`. Integer results stay wide."""
    return build.cast(total, operand.dtype) if operand.dtype in dtypes.FLOATS else total


def hamming(build: Lowering, a: Value, b: Value) -> Value:
    return contract(build, a, b, format=BITS)


def contract(build: Lowering, a: Value, b: Value, format: str = "") -> Value:
    return narrowed(build, wide_contract(build, a, b, format), a)


def wide_contract(build: Lowering, a: Value, b: Value, format: str = "") -> Value:
    """Multiply (batch, m, runs, run) by (batch, runs, run, n), into 32 bits or more."""
    (batch, m, runs, run), n = a.shape, b.shape[3]
    if not format and is_one(runs) and build.target.offers("matvec"):
        operands = build.reshape(a, batch, m, run), build.reshape(b, batch, run, n)
        if result := matvec.try_lower(build, *operands):
            return result
    transposed = not are_consecutive(b, Index(), Index(1))
    is_tiny = nominal(m) * nominal(n) <= TINY and nominal(runs * run) <= TINY < nominal(batch)
    has_no_tile = is_tiny or n == 1 or runs * run == 1 or (m == 1 and transposed)
    if (has_no_tile and not format) or not build.target.offers("contract"):
        return _as_reduction(build, a, b, format)
    # A large model's tied embedding is not worth the memory of a transposed copy.
    keeps_copy = b in build.invariant and not (transposed and build.has_large_weights)
    target, flags = build.target, (keeps_copy, transposed, build.in_loop)
    problem = GemmProblem(batch, m, runs, run, n, format or a.dtype, *flags, target.options.math)
    choices = target.options.tuned(problem, a, b)
    a, b, native = _in_native_format(build, a, b, problem)
    problem = problem._replace(run=a.shape[3], dtype=native)
    (a, b, *planes), native = target.gemm(native).prepare(build, a, b, problem)
    problem = problem._replace(dtype=native)
    tiling, chunk, panel = target.gemm(native).schedule(target.profile, problem, **choices)
    if panel:
        b = _packed(build, b if native == SHORT_SUMS else build.widened(b), panel)
    chunk = target.options.chunk or chunk
    splits = build("contract", a, b, *planes, columns=n, chunk=chunk, tiling=tiling, format=native)
    return build.sum(splits, [0])


def _as_reduction(build: Lowering, a: Value, b: Value, format: str) -> Value:
    """Multiply and sum. That reads memory in order, so it is best if no tile fills or `b` is used once."""
    (batch, m, runs, run), n = a.shape, b.shape[3]
    if batch * m * runs * run * n > MAX_TERMS and max(batch, m, n) > 1:
        return _bisected(build, a, b, format)
    left = build.reshape(build.widened(a), batch, m, runs * run, 1)
    right = build.reshape(build.widened(b), batch, 1, runs * run, n)
    order = (0, 1, 3, 2)
    if n == 1 < m and are_consecutive(a, Index(), Index(runs * run)):
        order = (0, 2, 3, 1)
    elif a.dtype in dtypes.TYPES_64_BIT and are_consecutive(b, Index(), Index(1)):
        order = (0, 1, 2, 3)
    pair = build.transpose(left, *order), build.transpose(right, *order)
    terms = _count_bits(build, build("xor", *pair)) if format == BITS else build("mul", *pair)
    return build.reshape(build.sum(terms, [order.index(2)]), batch, m, n)


def _bisected(build: Lowering, a: Value, b: Value, format: str) -> Value:
    """Compute each half of the result's longest axis as a reduction of its own."""
    sizes = (*a.shape[:2], b.shape[3])
    axis = sizes.index(length := max(sizes))

    def part(x: Value, own_axis: int | None, start: int, count: int) -> Value:
        shape = [count if each == own_axis else n for each, n in enumerate(x.shape)]
        return build.slice(x, [start if each == own_axis else 0 for each in range(4)], shape)

    in_a, in_b = ((0, 0), (1, None), (None, 3))[axis]
    spans = (0, length // 2), (length // 2, length - length // 2)
    halves = [_as_reduction(build, part(a, in_a, *span), part(b, in_b, *span), format) for span in spans]
    return build("concatenate", *halves, axis=axis)


def _count_bits(build: Lowering, x: Value) -> Value:
    """Return the popcount, by adding neighbouring fields of 1, 2, 4, 8 and 16 bits."""
    for bits in (1, 2, 4, 8, 16):
        mask, shift = (build.full((), n, "uint32") for n in ((2**32 - 1) // (2**bits + 1), bits))
        x = build("add", build("and", x, mask), build("and", build("shift_right", x, shift), mask))
    return x


def _in_native_format(build: Lowering, a: Value, b: Value, problem: GemmProblem) -> tuple[Value, Value, str]:
    """Return the operands and their format, as the target multiplies them fastest."""
    target, format, (batch, m, runs, run, n) = build.target, problem.dtype, problem[:5]
    width = target.gemm(format).alignment
    if format == "int8" and BYTES in target.gemms and runs == 1 and (problem.invariant or nominal(m) > 16):
        a, b = _padded_k(build, a, b, 4 * width)
        return _in_words(build, a, 3), _in_words(build, b, 2), BYTES
    along_rows = divides(width, run) and are_consecutive(a, Index(), Index(1))
    down_columns = divides(width, m) and are_consecutive(a, Index(), Index(runs * run))
    is_large = nominal(n) >= 32 and nominal(batch * m * run * n) >= WORTH_A_COPY
    if width > 1 and runs == 1 and is_large and not (along_rows or down_columns):
        a, b = _padded_k(build, a, b, width)
        a, b = build.stored(a), b if divides(width, run) else build.stored(b)
    is_short = format == "float16" and SHORT_SUMS in target.gemms and target.options.math == "fast"
    return a, b, SHORT_SUMS if is_short else format


def _padded_k(build: Lowering, a: Value, b: Value, unit: int) -> tuple[Value, Value]:
    """Pad K with zeros, up to a multiple of `unit`."""
    run = ceil_div(a.shape[3], unit) * unit
    shapes = (*a.shape[:3], run), (*b.shape[:2], run, b.shape[3])
    return build.pad(a, (0,) * 4, shapes[0]), build.pad(b, (0,) * 4, shapes[1])


def _in_words(build: Lowering, x: Value, axis: int) -> Value:
    """Pack each four int8 along `axis` into an int32."""
    shape = (*x.shape[:axis], x.shape[axis] // 4, *x.shape[axis + 1 :])
    steps, parts = [4 if each == axis else 1 for each in range(4)], []
    for place in range(4):
        starts = [place * (each == axis) for each in range(4)]
        byte = build.cast(build("bitcast", build.slice(x, starts, shape, steps), dtype="uint8"), "int32")
        parts.append(build("shift_left", byte, build.full((), 8 * place, "int32")))
    return functools.reduce(functools.partial(build, "or"), parts)


def _packed(build: Lowering, b: Value, panel: int) -> Value:
    """Return `b` as a view of a copy with the layout [n / panel][k][panel]."""
    batch, runs, run, n = b.shape
    panels = ceil_div(n, panel)
    padded = build.pad(b, (0, 0, 0, 0), (batch, runs, run, panels * panel))
    copy = build.stored(build.transpose(build.reshape(padded, batch, runs * run, panels, panel), 0, 2, 1, 3))
    return build.reshape(build.transpose(copy, 0, 2, 1, 3), *padded.shape)
