"""The primitives that only the compiler creates, when it lowers a graph for a target."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import Shape, ceil_div, to_static
from keras_gpubackend.ir.dtypes import widened
from keras_gpubackend.ir.primitives.base import Kind, Link, Type, Typed, linked, primitive
from keras_gpubackend.ir.primitives.contractions import differing_bits, matmul_dtype, multiplied
from keras_gpubackend.ir.primitives.reductions import reduced, reduction_links, scattered

# The operand formats of a matmul, besides the dtypes.
BITS = "bits"  # Signs, packed 32 to a word along K.
BYTES = "bytes"  # int8, packed four to a word along K.
SHORT_SUMS = "short sums"  # float16, where a few terms at a time may be accumulated in float16.
# These emulate a float32 matmul by several in bfloat16. Each operand is passed as two planes.
THREE_PRODUCTS = "three products"  # The planes are a number's high and low parts. Low times low is left out.
TWO_PRODUCTS = "two products"  # One operand was bfloat16 to begin with.
_lowered = functools.partial(primitive, lowered=True)
lowered_contraction = functools.partial(_lowered, Kind.HEAVY, multiplies=True, has_epilogue=True)


class Arithmetic(NamedTuple):
    """How a matmul multiplies and accumulates operands of one format."""

    sums: str  # The accumulator's dtype.
    term: str = "{0} * {1}"  # The C expression that combines one element of each operand.
    function: str = ""  # A function that is applied to each term before it is accumulated.
    operations: int = 2  # The operations that one term counts as.
    reference: Callable[..., Any] = lambda a, b: multiplied(
        widened(a).reshape(*a.shape[:2], -1), widened(b).reshape(len(b), -1, b.shape[3])
    )
    planes: tuple[tuple[int, int], ...] = ((0, 0),)  # The (left, right) planes of each partial matmul.


def _byte_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    rows, columns = a.reshape(*a.shape[:2], -1), b.reshape(len(b), -1, b.shape[3]).swapaxes(1, 2)
    return multiplied(rows.copy().view(np.int8), columns.copy().view(np.int8).swapaxes(1, 2))


ARITHMETIC = {
    BYTES: Arithmetic("int32", "BYTE_DOTS({0}, {1})", operations=8, reference=_byte_dots),
    **dict.fromkeys((*dtypes.FLOATS, SHORT_SUMS), Arithmetic("float32")),
    **dict.fromkeys(dtypes.INTEGERS, Arithmetic("int32")),
    # The largest term goes first, so that a result which overflows does so with the right sign.
    THREE_PRODUCTS: Arithmetic("float32", planes=((0, 0), (1, 0), (0, 1))),
    TWO_PRODUCTS: Arithmetic("float32", planes=((0, 0), (1, 1))),
    "uint32": Arithmetic("uint32"),
    BITS: Arithmetic("uint32", "{0} ^ {1}", "count_bits", 8, differing_bits),
}


@_lowered(Kind.ELEMENTWISE, reference=lambda x: x, cost=0, exact=True)
def store(x: Typed) -> Type:
    """A copy of `x` that is always materialized, in a row-major buffer."""
    return Type(x.shape, x.dtype)


@_lowered(Kind.ELEMENTWISE, reference=widened)
def unrounded(x: Typed) -> Type:
    """A narrow float as float32. If `x` is a matmul's result, this is its sums before they were rounded."""
    return Type(x.shape, "float32")


def count_taps(window: int, stride: int, dilation: int) -> int:
    """Return the most windows that can cover one position."""
    return ceil_div(window, stride) if dilation == 1 else window


def _spread(windows: np.ndarray, *, sizes: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    rank = len(sizes)
    counts, offsets = [], []
    for axis, (n, stride, dilation) in enumerate(zip(to_static(sizes), strides, dilations)):
        count, window = windows.shape[1 + axis], windows.shape[1 + rank + axis]
        place, tap = np.arange(n)[:, None], np.arange(count_taps(window, stride, dilation))
        offset = place % stride + tap * stride if dilation == 1 else tap
        which, rest = np.divmod(place - offset * dilation, stride)
        inside = (rest == 0) & (which >= 0) & (which < count) & (offset < window)
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = inside.shape
        counts.append(np.where(inside, which, count).reshape(shape))
        offsets.append(np.where(inside, offset, 0).reshape(shape))
    with_zeros = np.pad(windows, [(0, int(1 <= axis <= rank)) for axis in range(windows.ndim)])
    places: tuple[Any, ...] = (slice(None), *counts, *offsets)
    return with_zeros[places]


@_lowered(Kind.VIEW, reference=_spread, links=linked((0, 0)), cost=2)
def spread(windows: Typed, *, sizes: Shape, strides: Shape, dilations: Shape) -> Type:
    """(n, *sizes, *taps, c): the elements that `fold` adds up at each position, padded with zeros."""
    taps = map(count_taps, windows.shape[1 + len(sizes) : -1], strides, dilations)
    return Type((windows.shape[0], *sizes, *taps, windows.shape[-1]), windows.dtype)


def _partial_reduce(x: np.ndarray, *, op: str, axes: Shape, chunk: int) -> np.ndarray:
    lines = np.moveaxis(x, axes, range(len(axes)))
    lines = lines.reshape(math.prod(lines.shape[: len(axes)]), *lines.shape[len(axes) :])
    chunks = [lines[i : i + chunk] for i in range(0, len(lines), chunk)]
    if op == "squares":
        return np.stack([part.var(0, np.float64) * len(part) for part in chunks]).astype(x.dtype)
    return np.stack([reduced(part, op=op, axes=(0,)) for part in chunks])


@_lowered(
    Kind.HEAVY,
    reference=_partial_reduce,
    links=lambda x, chunk, **params: [(a, b + 1) for a, b in reduction_links(x, **params) if b is not None],
    reduces=True,
)
def partial_reduce(x: Typed, *, op: str, axes: Shape, chunk: int) -> Type:
    """Reduces `axes` in chunks of `chunk` elements. The first axis of the result indexes the chunks.

    `op` may also be "squares": the sum of squared deviations from the chunk's own mean.
    """
    chunks = ceil_div(math.prod(x.shape[axis] for axis in axes), chunk)
    return Type((chunks, *(n for axis, n in enumerate(x.shape) if axis not in axes)), x.dtype)


def as_splits(total: np.ndarray, splits: int) -> np.ndarray:
    """A skeleton may split a sum anywhere, so the reference puts all of it in the first split."""
    return np.concatenate([total[None], np.zeros((splits - 1, *total.shape), total.dtype)])


def _contract(*planes: np.ndarray, columns: int, chunk: int, tiling: Any, format: str) -> Any:
    (runs, run), arithmetic = planes[0].shape[2:], ARITHMETIC[format]
    pairs = ((planes[2 * left], planes[2 * right + 1][..., :columns]) for left, right in arithmetic.planes)
    total = functools.reduce(np.add, itertools.starmap(arithmetic.reference, pairs))
    return as_splits(total, ceil_div(run if runs == 1 else runs, chunk) if chunk else 1)


def _contract_links(*planes: Typed, **_: Any) -> list[Link]:
    count = len(planes) // 2
    return [(*(0, 0) * count, 1), (*(1, None) * count, 2)]


@lowered_contraction(reference=_contract, links=_contract_links, gemm=True)
def contract(
    a: Typed, b: Typed, *second_planes: Typed, columns: int, chunk: int, tiling: Any, format: str
) -> Type:
    """(batch, m, runs, run) times (batch, runs, run, n or more) is (splits, batch, m, n), in 32 bits.

    Every GEMM, including a convolution's, is lowered to this. K is `runs` segments of `run` elements, so
    that a skeleton's innermost loop has constant strides. A nonzero `chunk` asks for split-K, with at most
    `chunk` runs in a split (or elements, if there is only one run). `b` may be padded with zeros beyond its
    n `columns`. Only the target's skeleton interprets `tiling`. `format` selects the `ARITHMETIC`, which may
    need a second plane of `a` and of `b`.
    """
    batch, rows, runs, run = a.shape
    splits = ceil_div(run if runs == 1 else runs, chunk) if chunk else 1
    return Type((splits, batch, rows, columns), ARITHMETIC[format].sums)


def _matvec(a: np.ndarray, b: np.ndarray, *, chunk: int, layout: Any) -> np.ndarray:
    step = chunk or a.shape[2]
    return np.stack(
        [
            multiplied(widened(a[..., i : i + step]), widened(b[:, i : i + step]))
            for i in range(0, a.shape[2], step)
        ]
    )


@_lowered(
    Kind.HEAVY, reference=_matvec, links=linked((0, 0, 1), (1, None, 2)), has_epilogue=True, streams=(1,)
)
def matvec(a: Typed, b: Typed, *, chunk: int, layout: Any) -> Type:
    """(batch, m, k) times (batch, k, n) is (splits, batch, m, n), in 32 bits. It reads b as that is stored.

    A nonzero `chunk` asks for split-K, with that many terms in a split. Only the skeleton reads `layout`.
    """
    splits = ceil_div(a.shape[2], chunk) if chunk else 1
    return Type((splits, *a.shape[:2], b.shape[2]), ARITHMETIC[a.dtype].sums)


def _merge(keys: np.ndarray, order: np.ndarray, *, run: int, ways: int) -> list[np.ndarray]:
    joined = np.broadcast_to(np.arange(keys.shape[-1]) // int(ways * run), keys.shape)
    places = np.lexsort((keys, joined))
    return [np.take_along_axis(x, places, -1) for x in (keys, order)]


@_lowered(
    Kind.HEAVY,
    reference=_merge,
    links=lambda keys, order, **_: [(axis,) * 4 for axis in range(len(keys.shape) - 1)],
    rereads=(0,),
)
def merge(keys: Typed, order: Typed, *, run: int, ways: int) -> list[Type]:
    """One pass of a stable merge sort: merges the sorted runs of each row, `ways` at a time, with `order`."""
    return [Type(keys.shape, keys.dtype), Type(order.shape, order.dtype)]


def _sort_rows(keys: np.ndarray) -> list[np.ndarray]:
    return [np.argsort(keys, kind="stable").astype(np.int32), np.zeros((*keys.shape, 4), np.uint32)]


@_lowered(Kind.HEAVY, reference=_sort_rows, links=linked((0, 0, 0)))
def sort_rows(keys: Typed) -> list[Type]:
    """The stable argsort of each row of a matrix of 32-bit integers. The second result is scratch memory."""
    return [Type(keys.shape, "int32"), Type((*keys.shape, 4), "uint32")]


def _segment_reduce(
    x: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    updates: np.ndarray,
    *_: np.ndarray,
    op: str,
    block: int,
) -> np.ndarray:
    return scattered(x, keys, np.take_along_axis(updates, order[..., None], 1), op=op)


@_lowered(Kind.HEAVY, reference=_segment_reduce, rereads=(1,), has_epilogue=True)
def segment_reduce(
    x: Typed, keys: Typed, order: Typed, updates: Typed, *totals: Typed, op: str, block: int
) -> Type:
    """`scatter`, given its indices sorted as `keys`, and the `order` that sorts them.

    `totals` is a tree: its first level reduces each `block` of sorted updates, and so on for later levels.
    """
    return Type(x.shape, x.dtype)


def roots_of_unity(powers: np.ndarray, n: int) -> np.ndarray:
    # Rounding makes the values at the quarter turns exactly 0 and 1.
    return np.exp(-2j * np.pi * (powers % n) / n).round(14)


def _butterflies(roots: np.ndarray, places: np.ndarray, *z: np.ndarray, bins: int, parts: int) -> Any:
    signal = np.asarray(z[0] + 1j * z[1] if len(z) == 2 else z[0], np.complex128)
    spectrum = np.fft.fft(signal, len(places), axis=1)[:, :bins]
    return [y.astype(np.float32) for y in (spectrum.real, spectrum.imag)[:parts]]


@_lowered(
    Kind.HEAVY,
    reference=_butterflies,
    links=lambda roots, places, *z, bins, parts: [(None, None, *[0] * (len(z) + parts))],
)
def butterflies(roots: Typed, places: Typed, *z: Typed, bins: int, parts: int) -> list[Type]:
    """The FFT along axis 1 of 3, given the twiddle factors `roots`, and the `places` where bins end up."""
    return [Type((z[0].shape[0], bins, z[0].shape[2]), "float32")] * parts


def _winograd(x: np.ndarray, *, matrix: Any) -> np.ndarray:
    for _ in range(2):  # Each pass transforms one axis. Zero weights are skipped, so they spread no NaN.
        x = np.stack([sum(np.float32(w) * plane for w, plane in zip(row, x) if w) for row in matrix], 1)
    return x


@_lowered(Kind.HEAVY, reference=_winograd, links=linked((2, 2)))
def winograd(x: Typed, *, matrix: tuple[tuple[float, ...], ...]) -> Type:
    """out[:, :, t, c] = matrix @ x[:, :, t, c] @ matrix.T, in float32."""
    return Type((len(matrix), len(matrix), *x.shape[2:]), x.dtype)


@primitive(Kind.HEAVY, multiplies=True)
def product(a: Typed, b: Typed) -> Type:
    """A `contract` with no schedule yet, and matmul's result type: (batch, m, n). `tune` times these."""
    return Type((*a.shape[:2], b.shape[3]), matmul_dtype(a, b))
