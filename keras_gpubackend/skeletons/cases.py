"""The graphs of the self-test's cases, and their data.

Every kernel here is built during a user's first step. So a case reaches as many paths of its skeleton as it
can in as few kernels: several tiles and stages, ragged edges, aligned and unaligned loads.
"""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.ir import Dim, Shape, Type, Value, apply, apply_many, constant, dtypes
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.ir.primitives.control import UserKernel
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS
from keras_gpubackend.ir.primitives.lowered import BITS, BYTES, SHORT_SUMS, THREE_PRODUCTS, TWO_PRODUCTS
from keras_gpubackend.skeletons.gemm.common import emit
from keras_gpubackend.target import Case, Skeleton

PERIOD = 1021  # The data repeats with this prime period, so that it takes little room in exported files.
COMPUTE_UNITS = 4  # Cases are compiled for this few, so that they are scheduled as large tensors are.
VECTOR_SHAPE = 64, 128  # With so few compute units, a desktop GPU uses vectors at this size.
SCALAR_SIZE, VECTOR_SIZE = 64, 68  # A mobile GPU starts to use vectors between these sizes.
LANE_BY_LANE = "log", "log1p", "expm1", "pow"  # On Mali, vectors would only repeat their long code.
OPERANDS = {  # The number of operands, for the ops that have more than one.
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", *COMPARISONS), 2),
    **dict.fromkeys(("and", "or", "xor", "shift_left", "shift_right"), 2),
    **dict.fromkeys(("threefry", "threefry_left", "select"), 3),
}
# The range of the first operand, where that is not from -4 to 4. It keeps clear of poles and of zeros.
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "pow"), (0.01, 9.0)),
    **dict.fromkeys(("log1p", "asin", "acos", "atanh", "tan"), (-0.9, 0.9)),
    **dict.fromkeys(("acosh", "lgamma"), (2.5, 9.0)),
}
# Ties and their neighbours in each narrow type, and what is subnormal or overflows in float16.
HARD_TO_ROUND = [
    1 + odd * 2.0**-bits + nudge for bits in (3, 4, 8, 11) for odd in (1, 3) for nudge in (0, 1e-6)
]
HARD_TO_ROUND += [2.0**-15, -(2.0**-24), 3e-6, 0.0, 65504.0, -1e5]
OPERAND_TYPES = {
    BITS: "uint32",
    BYTES: "int8",
    SHORT_SUMS: "float16",
    TWO_PRODUCTS: "float32",
    THREE_PRODUCTS: "float32",
}


class Sample(Value):
    """An input of a case, with its data."""

    def __init__(self, array: np.ndarray, shape: Shape | None = None) -> None:
        super().__init__(shape or array.shape, dtypes.canonical(array.dtype))
        self.array = array


def sample(
    *shape: int, dtype: str = "float32", seed: int = 0, within: tuple[float, float] = (-2, 2)
) -> Sample:
    """Return a random input. Floats lie `within` a range, and integers anywhere in their type's."""
    low, high = within if dtype in dtypes.FLOATS else dtypes.extremes(dtype)
    # The legacy generator's numbers are the same in every version of NumPy.
    numbers = np.random.RandomState(zlib.crc32(repr((shape, seed)).encode())).uniform(size=PERIOD)
    numbers = np.resize(numbers, shape)
    array = (
        low + (high - low) * numbers if dtype in dtypes.FLOATS else (low + (high - low + 1) * numbers) // 1
    )
    typed = array.astype(dtypes.NUMPY[dtype])
    return Sample(typed ^ typed >> 32 if dtype in ("int64", "uint64") else typed)  # A float has no low bits.


def indices(*shape: int, below: int) -> Sample:
    return Sample(sample(*shape, within=(0, below - 0.5)).array.astype(np.int32))


def tested_by(cases: Mapping[str, Case], skeletons: Mapping[str, Skeleton]) -> dict[str, Skeleton]:
    """Return `skeletons`, each with these `cases`."""
    return {name: skeleton._replace(cases=cases) for name, skeleton in skeletons.items()}


def elementwise(op: str, dtype: str, result: str) -> list[Value]:
    """Apply `op` to operands of `dtype`, for a `result` of that dtype."""
    size, types = SCALAR_SIZE if op in LANE_BY_LANE else VECTOR_SIZE, [dtype] * OPERANDS.get(op, 1)
    if op == "select":
        types[0] = "bool"
    operands = [_operand(size, x, n, None if n else DOMAINS.get(op)) for n, x in enumerate(types)]
    return [apply(op, *operands, **({"dtype": result} if op in ("cast", "bitcast") else {}))]


@functools.cache
def _operand(size: int, dtype: str, position: int, domain: tuple[float, float] | None) -> Sample:
    """Ops share their operands, so that they fuse. The first elements are small, equal, or rounding ties."""
    x = sample(size, dtype=dtype, seed=position, within=domain or (-4, 4))
    if dtype in dtypes.INTEGERS:
        x.array[:32] = np.arange(32) * (1 + 2 * position) % 37 - 3 * (dtype in dtypes.SIGNED)
    elif dtype in dtypes.FLOATS and not domain:
        x.array[:4] = 0.5, 1.5, -2.5, 2.5
    return x


def loads_and_stores(dtype: str) -> list[Value]:
    """Load and store `dtype` in vectors, aligned and not, and round to it."""
    rows, columns = shape = VECTOR_SHAPE
    x = sample(rows, columns + 4, dtype=dtype)
    results = [apply("max", *(apply("slice", x, starts=(0, n), steps=(1, 1), shape=shape) for n in (4, 1)))]
    if dtype == "float32":  # Rows that end within a vector, and a division by an argument.
        batch = Sample(sample(5, 3).array, (Dim.named("batch", 5), 3))
        results.append(apply("transpose", batch, permutation=(1, 0)))
    elif dtype in NARROW_FLOATS:
        wide, hard = sample(*shape), HARD_TO_ROUND[: 8 if dtype.startswith("float8") else None]
        wide.array[0, : len(hard)] = hard
        narrow = apply("cast", wide, dtype=dtype)
        results += [narrow, apply("bitcast", narrow, dtype=f"uint{8 * dtypes.NUMPY[dtype].itemsize}")]
    return results


def reductions(dtype: str) -> list[Value]:
    """Reduce long rows (each shared by several subgroups), short rows, and columns in chunks."""
    return [
        apply("reduce", sample(5, 600, dtype=dtype), op="sum", axes=(1,)),
        apply("reduce", sample(5, 12, dtype=dtype), op="argmax", axes=(1,)),
        apply("partial_reduce", sample(37, 36, dtype=dtype), op="sum", axes=(0,), chunk=16),
    ]


def cumulative(dtype: str) -> list[Value]:
    return [
        apply("cumulate", sample(3, 150, dtype=dtype), op="sum", axis=axis, reverse=not axis)
        for axis in (0, 1)
    ]


def scatter(dtype: str, count: int = 19) -> list[Value]:
    x, updates = sample(1, 7, 6, dtype=dtype), sample(1, count, 6, dtype=dtype)
    return [apply("scatter", x, indices(1, count, below=7), updates, op="sum")]


def sorted_scatter(dtype: str) -> list[Value]:
    return scatter(dtype, count=601)


def sort(dtype: str) -> list[Value]:
    return [apply("argsort", sample(2, length, dtype=dtype)) for length in (13, 301)]


def top_k(dtype: str) -> list[Value]:
    return [apply("top_k", sample(2, 601), k=3)]


def matmul(m: int, k: int, n: int, format: str, transposed: bool = False) -> list[Value]:
    """Multiply (m, k) by (k, n) in `format`. If `transposed`, both operands are column-major."""
    dtype = OPERAND_TYPES.get(format, format)
    if format == BITS:
        return [apply("hamming", sample(1, m, 1, k, dtype=dtype), sample(1, 1, k, n, dtype=dtype))]
    if transposed:
        pair = [apply("transpose", sample(*x, dtype=dtype), permutation=(1, 0)) for x in ((k, m), (n, k))]
    else:
        pair = [sample(*x, dtype=dtype) for x in ((m, k), (k, n))]
    if format == TWO_PRODUCTS:
        pair[transposed] = apply("cast", apply("cast", pair[transposed], dtype="bfloat16"), dtype="float32")
    return [apply("matmul", *pair)]


def matvec(dtype: str) -> list[Value]:
    return matmul(2, 260, 260, dtype) + matmul(1, 260, 260, dtype, transposed=True)


def depthwise(dtype: str, window: Shape = (3, 5), gradient: bool = False) -> list[Value]:
    x, shape = sample(2, 5, 14, 8, dtype=dtype), (*window, 1, 8)
    geometry: dict[str, Any] = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilations": (1, 1)}
    y = apply("conv", x, sample(*shape, dtype=dtype), **geometry)
    upstream = sample(*y.shape, dtype=dtype, seed=1)
    return [apply("conv_kernel_gradient", x, upstream, shape=shape, **geometry) if gradient else y]


def attention(dtype: str, queries: int, gradient: bool = False) -> list[Value]:
    """There are several tiles of queries and of keys, and the last of each is ragged."""
    *operands, upstream = _attention_operands(dtype, queries)
    pattern, wanted = Pattern(is_causal=queries > 1), (True, True, True, False)
    if not gradient:
        return list(apply_many("attention", *operands, pattern=pattern))
    return list(apply_many("attention_vjp", *operands, upstream, pattern=pattern, wanted=wanted))


@functools.cache
def _attention_operands(dtype: str, queries: int) -> list[Value]:
    """The result's case and the gradient's share these, so that they share the forward kernel."""
    xs = [sample(1, n, 1, 32, dtype=dtype, seed=seed) for seed, n in enumerate((queries, 70, 70, queries))]
    return [*xs[:3], constant(0.1, "float32"), xs[3]]


def fourier(dtype: str) -> list[Value]:
    return list(apply_many("dft", sample(5, 24), axis=1, n=24, bins=13, parts=2))


def winograd(dtype: str) -> list[Value]:
    return [apply("winograd", sample(3, 3, 5, 19), matrix=((1.0, 0.0, -1.0), (0.5, 2.0, 1.0)))]


def user_kernel(dtype: str) -> list[Value]:
    kernel = UserKernel(tuple((api, "y[i] = -x[i];") for api in ("opencl", "cuda")), ("x", "y"), np.negative)
    return [apply("user_kernel", sample(300), kernel=kernel, results=(Type((300,), "float32"),), items=None)]


def gemm_case(
    variant: str, m: int, k: int, n: int, chunk: int, both_layouts: bool = False, **choices: int
) -> dict[str, Case]:
    """Return the case of one GEMM kernel variant. The sizes should exceed the tile and the `chunk`."""

    def results(format: str) -> list[Value]:
        return matmul(m, k, n, format) + (matmul(m, k, n, format, transposed=True) if both_layouts else [])

    return {variant: Case(results, variant, True, choices, chunk)}


def gemm_skeleton(*variants: dict[str, Case]) -> dict[str, Skeleton]:
    """Return the skeleton for "contract", given the case of each kernel variant, the best first."""
    return {"contract": Skeleton(emit, cases={kind: case for x in variants for kind, case in x.items()})}


def depthwise_cases(window: Shape) -> dict[str, Case]:
    return {
        kind: Case(functools.partial(depthwise, window=window, gradient=gradient), "depthwise", by_dtype=True)
        for kind, gradient in (("depthwise", False), ("depthwise_gradient", True))
    }


def attention_cases(variant: str, queries: int) -> dict[str, Case]:
    """Return the cases of one variant of a GPU's tiled attention. More `queries` reach larger tiles."""
    forward, gradient = (
        Case(functools.partial(attention, queries=queries, gradient=gradient), variant, by_dtype=True)
        for gradient in (False, True)
    )
    return {variant: forward, f"{variant}_dq": gradient, f"{variant}_dkdv": gradient}


ATTENTION = attention_cases("attention", queries=45) | {
    "attention_row": Case(functools.partial(attention, queries=1), "attention", by_dtype=True)
}
MMA_ATTENTION = attention_cases("attention_mma", queries=200) | ATTENTION


# The first split has more iterations than there are stages, so that each stage is refilled.
MMA_GEMM = gemm_case("matmul_mma", 136, 296, 72, chunk=256, both_layouts=True, height=128, span=64)
TILED_GEMM = gemm_case("matmul", 72, 104, 72, chunk=64, height=64, span=64)
REGISTER_GEMM = gemm_skeleton(gemm_case("matmul", 37, 168, 40, chunk=128))
