"""`keras.ops.numpy`, and indexing."""

from math import inf, nan

import numpy as np
from keras import ops

from .table import bools, case, fixed, given, ints, normal, op, positive, uniform

X, ROW, CUBE, SQUARE = normal(3, 5), normal(5), normal(3, 5, 7), normal(5, 5)
UNIT = uniform(-0.9, 0.9, 3, 5)
WHOLE, DIVISORS = ints(-9, 10, 3, 5), given([3, -2, 7, -5, 1], "int32")
SPECIAL = fixed(given([0.0, -0.0, 1.5, -2.5, inf, -inf, nan]))
SPECIAL_COLUMN = SPECIAL.then(lambda x: np.reshape(x, (-1, 1)))
HOLES = CUBE.then(lambda x: np.where(np.arange(x.size).reshape(x.shape) % 4 == 1, nan, x))
TIES = given([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2], [0, -1, 4, -1, 4]])


def each(names, *arguments, **keywords):
    return [op(name, *arguments, **keywords) for name in names.split()]


def with_options(name, x, *options):
    """One case that calls an op with each of several sets of arguments after the first."""
    function = getattr(ops, name.split()[0])
    return case(name, lambda x: [function(x, *arguments) for arguments in options], x)


ELEMENTWISE = [
    *each("abs absolute fabs negative square sign ceil floor trunc round reciprocal cbrt", X),
    *each("exp exp2 expm1 sin cos tan sinh cosh tanh arctan arcsinh deg2rad rad2deg", X),
    *each("copy real imag conj conjugate array angle", X),
    *each("sqrt log log2 log10 log1p", positive(3, 5)),
    *each("arcsin arccos arctanh", UNIT),
    op("arccosh", uniform(1.1, 4, 3, 5)),
    op("sinc", given([0, -0.009, 0.2, -1.3, 4.5])),  # Nearer to zero, JAX's gradient is rounding noise.
    op("i0", uniform(-9, 9, 7)),
    case("i0 far", lambda x: ops.log(ops.i0(x)), given([9.9, 10.1, -13, 30, 80])),
    *each("add subtract multiply divide true_divide divide_no_nan maximum minimum fmax fmin", X, ROW),
    *each("arctan2 hypot copysign logaddexp logaddexp2 mod fmod floor_divide heaviside", X, ROW),
    *each("power float_power", positive(3, 5), ROW),
    with_options("power literal", X, (0,), (1,), (2,), (3,), (2.0,), (7,), (-1,), (-2,)),
    op("power of a number", 1.5, X),
    op("power fraction", positive(7), 0.3),
    op("power of integers", ints(-4, 5, 3, 5), ints(0, 9, 5)),
    op("ldexp", X, ints(-9, 9, 5)),
    op("nextafter", SPECIAL, SPECIAL_COLUMN),
    case("nextafter by one bit", lambda x, y: ops.view(ops.nextafter(x, y), "int32"), fixed(X), fixed(ROW)),
    op("clip", X, -0.5, 0.7),
    op("clip by tensors", X, uniform(-1, 0, 5), uniform(0, 1, 3, 1)),
    with_options("round decimals", uniform(-99, 99, 7), (1,), (3,), (-1,)),
    op("round halves", given([0.5, 1.5, 2.5, -0.5, -1.5])),
    op("maximum at ties", TIES, given([1, 2, 3, 0, 4])),
    op("clip at its ends", TIES, 0, 3),
    op("abs at zero", TIES),
    op("logaddexp at ties", TIES, given([1, 2, 3, 0, 4])),
    op("divide_no_nan by zero", X, TIES),
    op("heaviside at zero", TIES, ROW),
    op("nan_to_num", given([1, nan, inf, -inf]), nan=2.0, posinf=3.0, neginf=-4.0),
    case("nan_to_num largest", lambda x: ops.nan_to_num(x) / 1e37, SPECIAL),
    *each("sign isnan isinf isfinite isposinf isneginf isreal signbit logical_not", SPECIAL),
    *each("maximum minimum fmax logaddexp equal not_equal less less_equal", SPECIAL, SPECIAL_COLUMN),
    *each("greater greater_equal logical_and logical_or logical_xor isclose", SPECIAL, SPECIAL_COLUMN),
    op("isclose loosely", X, ROW, rtol=0.3, atol=0.2),
    op("allclose", SPECIAL, SPECIAL, equal_nan=True),
    *each("mod fmod floor_divide divide gcd lcm bitwise_and bitwise_or bitwise_xor", WHOLE, DIVISORS),
    *each("left_shift right_shift bitwise_left_shift bitwise_right_shift", WHOLE, ints(0, 40, 5)),
    *each("bitwise_invert bitwise_not sign exp", WHOLE),
    *each("add multiply maximum", bools(3, 5), bools(5)),
    op("add mixed dtypes", X.astype("float16"), WHOLE.astype("int8")),
    op("multiply by a number", X.astype("bfloat16"), 0.3),
    op("isin", WHOLE, DIVISORS),
]

CREATION = [
    *each("zeros ones empty", (3, 5)),
    *each("zeros_like ones_like empty_like ndim size", X),
    op("full", (3, 5), ROW),
    op("full_like", WHOLE, 7),
    case("arange", lambda: [ops.arange(*bounds) for bounds in [(7,), (2, 9, 3), (5, -4, -2), (3, 1)]]),
    op("arange of floats", 0.5, 3, 0.3),
    op("linspace", ROW, normal(3, 1), num=7, axis=1),
    op("linspace open", -1, 2, num=7, endpoint=False, retstep=True),
    op("linspace of one", 2, 3, num=1),
    op("logspace", ROW, ROW, num=3, base=3),
    op("geomspace", positive(3), positive(3), num=5),
    op("eye", 3, 5, k=1),
    op("identity", 3, dtype="int8"),
    op("tri", 5, 3, k=-1),
    *each("bartlett blackman hamming hanning", 7),
    op("kaiser", 9, 12.0),
    op("meshgrid", normal(3), ROW, normal(2)),
    op("meshgrid ij", normal(3), ROW, indexing="ij"),
]

REARRANGING = [
    *each("ravel transpose flip fliplr flipud", CUBE),
    op("reshape", CUBE, (7, -1)),
    op("expand_dims", X, (0, -1)),
    with_options("squeeze", normal(1, 3, 1, 5), (), (2,), ((0, -2),)),
    op("broadcast_to", normal(3, 1), (2, 3, 5)),
    op("transpose axes", CUBE, (1, -1, 0)),
    op("swapaxes", CUBE, 0, -1),
    op("moveaxis", CUBE, (0, 1), (-1, 0)),
    op("flip axis", CUBE, 1),
    with_options("rot90", CUBE, (1,), (2,), (-1, (2, 0)), (4,)),
    with_options("tile", X, (2,), ((2, 1, 3),), ((0, 1),)),
    with_options("repeat", X, (3,), (2, 0), ([1, 0, 3], 0)),
    with_options("roll", X, (4,), (-2, 1), ((1, 7), (0, 1)), (0, 0), (1, (0, 1))),
    op("roll by a tensor", X, given(-7, "int32"), axis=1),
    with_options("view", WHOLE.astype("int16").then(lambda x: x[:, :4]), ("uint8",), ("int32",), ("uint16",)),
    op("concatenate", [X, normal(3, 1), normal(3, 0), WHOLE], axis=-1),
    op("stack", [X, X, X], axis=1),
    op("append", X, ROW),
    *each("hstack vstack dstack column_stack", [ROW, ROW]),
    *each("hstack vstack dstack column_stack", [X, X]),
    with_options("split", normal(3, 9), (3, 1), ([2, 7, 9], -1)),
    op("array_split", CUBE, 3, axis=2),
    *each("hsplit vsplit dsplit", CUBE, [1, 2]),
    op("pad", X, ((1, 2), (0, 3))),
    op("pad with a tensor", X, ((1, 2), (0, 3)), constant_values=normal()),
    *(op(f"pad {mode}", X, ((1, 2), (3, 0)), mode=mode) for mode in ("reflect", "symmetric")),
    *(
        op(f"pad {mode} widely", normal(3, 1), ((7, 4), (2, 3)), mode=mode)
        for mode in ("reflect", "symmetric")
    ),
    *(with_options(name, normal(2, 3, 5), (), (1,), (-1,)) for name in ("tril", "triu")),
    with_options("diag", ROW, (), (2,), (-1,)),
    with_options("diag of a matrix", X, (), (3,), (-1,), (9,)),
    op("diagflat", normal(2, 3), 1),
    *(with_options(name, CUBE, (), (1, 2, 0), (-2, 1, 2)) for name in ("diagonal", "trace")),
]

AXES = [(), (1,), (-1, True), ((0, 2),), (None, True)]
REDUCTIONS = [
    *(with_options(name, CUBE, *AXES) for name in ("sum", "mean", "var", "std", "max", "min", "median")),
    *(with_options(name, CUBE, *AXES[1:3]) for name in ("prod", "amax", "amin", "ptp", "argmax", "argmin")),
    *(with_options(name, bools(3, 2, 3), *AXES) for name in ("any", "all")),
    *each("max min argmax argmin prod cumprod count_nonzero", TIES, axis=1),
    op("max initial", X, axis=0, initial=0.5),
    op("min of nothing", normal(3, 0), axis=1, initial=2.0),
    op("argmax flat", CUBE, keepdims=True),
    *each("max argmax argmin median", fixed(HOLES), axis=0),
    *each("sum prod cumsum mean", WHOLE.astype("int8"), axis=0),
    op("sum of bools", bools(3, 5)),
    op("sum of a long row", positive(70_001)),
    *each("mean var", uniform(200, 300, 3, 1001).astype("float16"), axis=1),
    op("var about a large mean", uniform(200, 204, 3, 37), axis=1),
    *(with_options(name, X, (), (0,), (-1,)) for name in ("cumsum", "cumprod")),
    *each("nansum nanprod nanmean nanvar nanstd nanmax nanmin nancumsum nancumprod", HOLES, axis=2),
    *each("nanargmax nanargmin nanmedian", HOLES, axis=2),
    op("nanquantile", HOLES, 0.3, axis=2),
    op("nanpercentile", HOLES, 30.0, axis=2),
    op("average", X, axis=1, weights=positive(5)),
    op("average of all", X, weights=positive(3, 5)),
    op("quantile", CUBE, uniform(0, 1, 3), axis=(0, 2), keepdims=True),
    *(
        op(f"quantile {m}", X, fixed(given([0.3, 0.9])), 1, m)
        for m in ("lower", "higher", "midpoint", "nearest")
    ),
    op("percentile", X, 37.0),
    with_options("diff", CUBE, (), (2, 1), (0,)),
    op("trapezoid", X, dx=0.3, axis=0),
    op("trapezoid at points", X, ROW),
    *each("cov corrcoef", X),
    op("histogram", fixed(normal(37)), bins=5),
]

EINSUMS = {
    "abc,cde->abde": [(2, 3, 5), (5, 3, 7)],
    "abcd,cde->abe": [(2, 3, 5, 7), (5, 7, 3)],
    "aecd,abcd->acbe": [(2, 3, 5, 7), (2, 9, 5, 7)],
    "acbe,aecd->abcd": [(2, 5, 9, 3), (2, 3, 5, 7)],
    "btkgh,bskh->bkgts": [(2, 3, 2, 3, 5), (2, 7, 2, 5)],
    "...ij,...jk->...ik": [(2, 1, 3, 5), (3, 5, 7)],
    "i...j,j": [(3, 2, 5), (5,)],
    "ij,jk,kl,l->i": [(3, 5), (5, 7), (7, 2), (2,)],
    "bi,bj,b->ji": [(3, 5), (3, 7), (3,)],
    "iij,jkk->ik": [(3, 3, 5), (5, 2, 2)],
    "iii": [(3, 3, 3)],
    "ba": [(3, 5)],
    "ij,ij->i": [(3, 5), (3, 1)],
    "ij,k->ki": [(3, 5), (7,)],
    ",i->i": [(), (3,)],
    "ij,jk->ik": [(3, 0), (0, 5)],
}
MATMULS = [((3, 5), (5, 7)), ((2, 3, 5), (5, 7)), ((2, 1, 3, 5), (3, 5, 7)), ((5,), (2, 5, 3)), ((5,), (5,))]
BYTES = ints(-128, 128, 3, 37).astype("int8")
PRODUCTS = [
    *(op(f"einsum {text}", text, *(normal(*shape) for shape in shapes)) for text, shapes in EINSUMS.items()),
    op("einsum of int8", "ik,jk->ij", BYTES, BYTES),
    op("einsum of int8 alone", "ik,ik->ik", BYTES, BYTES),
    *(op("matmul", normal(*a), normal(*b)) for a, b in MATMULS),
    op("matmul by a vector", CUBE, normal(7)),
    op("matmul of int8", BYTES, BYTES.then(np.transpose)),
    op("matmul of float16", X.astype("float16"), SQUARE.astype("float16")),
    op("dot", normal(2, 3, 5), CUBE),
    op("dot by a scalar", X, normal()),
    op("tensordot", CUBE, normal(7, 2, 3), axes=((0, 2), (2, 0))),
    op("tensordot of the last axes", CUBE, normal(5, 7, 2)),
    *each("inner vdot outer kron", X, X),
    op("kron of unlike ranks", ROW, X),
    op("cross", normal(5, 3), normal(3)),
    op("cross in the plane", normal(2, 5), normal(2, 5), axis=0),
    op("cross of unlike sizes", normal(5, 2), normal(5, 3), axisc=0),
    op("vander", ROW, 4),
    op("vander at zero", fixed(given([0, 2, -1])), increasing=True),  # JAX's gradient is NaN there.
    *(op(f"correlate {mode}", normal(9), normal(4), mode) for mode in ("valid", "same", "full")),
    op("slogdet", normal(2, 5, 5)),
    case("vectorize", lambda x, y: ops.vectorize(lambda a, b: a * ops.sin(b))(x, y), normal(3, 1), ROW),
    case("vectorize rows", lambda x, y: ops.vectorize(ops.matmul, signature="(n,m),(m)->(n)")(x, y), X, X),
]

SORTED = normal(9).then(np.sort)
SELECTION = [
    op("where", bools(3, 1), X, ROW),
    op("where with a number", WHOLE, 2, X),
    op("select", [bools(3, 5), bools(5)], [X, ROW], 2.0),
    op("take", CUBE, ints(-5, 5, 2, 9), axis=1),
    op("take flat", X, ints(0, 15)),
    op("take out of range", X, given([0, 3, -4, 2**30], "int32"), axis=0),
    op("take integers out of range", WHOLE, given([1, 99], "uint8")),
    op("take_along_axis", CUBE, ints(-5, 5, 3, 9, 1), axis=1),
    op("take_along_axis out of range", X, given([[5], [-6], [1]], "int32"), axis=-1),
    *(with_options(name, CUBE, (), (0,), (None,)) for name in ("sort", "argsort")),
    *each("sort argsort", TIES),
    *each("sort argsort", fixed(HOLES)),
    case("argpartition", lambda x: ops.argpartition(x, 2)[:, 2], X),
    op("searchsorted", SORTED, X),
    *(op(f"searchsorted {side}", given([-inf, 0, 0, 1.5, nan]), SPECIAL, side) for side in ("left", "right")),
    op("digitize", TIES, given([0, 2, 2, 3])),
    op("digitize falling", TIES, given([3, 2, 0])),
    op("unravel_index", ints(-20, 20, 7), (3, 5)),
    op("nonzero", TIES, compiles=False),
    op("where alone", bools(3, 5), compiles=False),
    op("repeat by a tensor", X, given([2, 0, 1], "int32"), axis=0, compiles=False),
    op("bincount", ints(0, 7, 19), normal(19), compiles=False),
    op("bincount rows", ints(0, 7, 3, 5), minlength=9, compiles=False),
    op("unique", fixed(TIES), return_index=True, return_inverse=True, return_counts=True, compiles=False),
    op("unique columns", ints(0, 2, 2, 9), return_inverse=True, axis=1, compiles=False),
    op("unique padded", TIES, return_index=True, return_inverse=True, return_counts=True, size=9),
    op("unique filled", TIES, size=9, fill_value=-7),
    op("unique cut", WHOLE, return_counts=True, size=3),
]

INDEXING = [
    case("get_item basic", lambda x: [x[1], x[-1, ::2, None], x[..., 5:1:-2], x[:, 9:], x[()]], CUBE),
    case("get_item array", lambda x, i: [x[i], x[:, i, 1], x[1, :, i]], CUBE, ints(-3, 3, 2, 4)),
    case("get_item arrays", lambda x, i, j: [x[i, j], x[i, :, j]], CUBE, ints(-3, 3, 4, 1), ints(0, 5, 3)),
    case("get_item scalar", lambda x, i: x[:, i], CUBE, ints(-5, 5)),
    case("get_item mask", lambda x, mask: x[mask], CUBE, bools(3, 5), compiles=False),
]

CASES = ELEMENTWISE + CREATION + REARRANGING + REDUCTIONS + PRODUCTS + SELECTION + INDEXING
