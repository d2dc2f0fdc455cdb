"""Each primitive's kernels against the reference, at sizes 0, 1, primes and either side of a tile."""

import itertools

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.core import bind, bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import COMPARISONS, ELEMENTWISE
from tests.support.graphs import TOLERANCES, check, check_each, random, run, trace

SIZES = (0, 1, 7, 63, 64, 65, 131)
BINARY = ("add", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "and", "or", "xor", *COMPARISONS)
BINARY += ("shift_left", "shift_right")
EDGES = np.float32([0, -0.0, 0.5, 1, -1, 1.5, 2.5, -7.25, 20, -20, 100, -100, np.inf, -np.inf, np.nan])


def operands(dtype):
    """Every pair of awkward values; their number is no multiple of a vector."""
    if dtype in dtypes.FLOATS:
        values = EDGES.astype(dtypes.NUMPY[dtype])
    else:
        low, high = dtypes.extremes(dtype)
        values = np.append(
            np.array([0, 1, -1, 2, 3, 7, -5, 31, 32, 63, 64]).astype(dtype), np.array([low, high], dtype)
        )
    return [x.ravel() for x in np.meshgrid(values, values)]


@pytest.mark.parametrize(
    "dtype", ["float32", "int32", "uint32", "int8", "uint16", "bool", *dtypes.TYPES_64_BIT]
)
def test_elementwise_primitives_agree_on_every_pair_of_awkward_values(device, dtype):
    def everything(a, b):
        counts = {name: 3 if "threefry" in name else 1 + (name in BINARY) for name in ELEMENTWISE}
        results = [bind(op, *(a, b, a)[:n]) for op, n in counts.items() if dtype in ELEMENTWISE[op]]
        return [*results, lax.select(lax.lt(a, b), a, b)]

    graph, arrays = trace(everything, *operands(dtype))
    results = zip(graph.outputs, run(Program(graph, device), arrays), run(Program(graph, None), arrays))
    for value, actual, expected in results:
        if dtype in dtypes.FLOATS:
            rtol = TOLERANCES[dtype]
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-36, err_msg=value.op)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=value.op)


@pytest.mark.parametrize("op", ["exp", "tanh", "erf", "logistic"])
def test_our_own_functions_are_accurate_over_their_whole_range(device, op):
    sizes = np.concatenate(
        [np.geomspace(1e-20, 1e20, 300), np.linspace(0, 12, 1000), np.linspace(12, 90, 200)]
    )
    graph, arrays = trace(lambda x: bind(op, x), np.float32([*sizes, *-sizes]))
    [actual], [expected] = run(Program(graph, device), arrays), run(Program(graph, None), arrays)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-38)


@pytest.mark.parametrize(
    "dtype", ["float32", "int32", "uint32", "uint8", "float16", "bool", *dtypes.TYPES_64_BIT]
)
def test_casts_saturate_wrap_and_round_as_the_reference_does(device, dtype):
    x = operands(dtype)[0]
    x = (
        np.array([*x, 3e9, -3e9, 5e9, 2**31, 255.9, -0.9, 2.0**63, 2.0**64], dtype)
        if dtype in ("float32", "float64")
        else x
    )
    others = [other for other in dtypes.ALL if not (device and other in device.profile.missing_types)]
    graph, arrays = trace(lambda x: [bind("cast", x, dtype=other) for other in others], x)
    for actual, expected in zip(run(Program(graph, device), arrays), run(Program(graph, None), arrays)):
        np.testing.assert_array_equal(*map(dtypes.widened, (actual, expected)), str(expected.dtype))


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_narrow_floats_convert_exactly_with_subnormals_and_ties(device, dtype):
    kind = dtypes.NUMPY[dtype]
    narrow = np.arange(0, 2 ** (8 * kind.itemsize), 61 if kind.itemsize == 2 else 1).astype(
        f"u{kind.itemsize}"
    )
    with np.errstate(all="ignore"):
        wide, above = narrow.view(kind).astype("float32"), (narrow + 1).view(kind).astype("float32")
        halves = np.concatenate([wide + (above - wide) * part for part in (0.49, 0.5, 0.51)])
        halves = halves[~(np.abs(halves) < 1e-37)]  # Many GPUs have no subnormal float32.
        rounded = halves.astype(kind).astype("float32")
    graph, arrays = trace(
        lambda a, b: [lax.cast(a, "float32"), lax.cast(b, dtype)], narrow.view(kind), halves
    )
    widened, narrowed = run(Program(graph, device), arrays)
    np.testing.assert_array_equal(widened, wide)
    np.testing.assert_array_equal(narrowed.astype("float32"), rounded)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fused_narrow_float_is_rounded_after_every_op(device, dtype):
    def chain(x, y):
        square, total = lax.mul(x, x), lax.sum(lax.round(y), 1, keepdims=True)
        small = lax.sub(lax.add(lax.mul(y, 0.3), 100), 100)
        return [lax.div(square, x), small, lax.cast(total, "float32"), lax.cast(square, "float32")]

    arrays = [(random(3, 37, seed=seed) * 300).astype(dtypes.NUMPY[dtype]) for seed in (0, 1)]
    graph, arrays = trace(chain, *arrays)
    actual, expected = run(Program(graph, device), arrays), run(Program(graph, None), arrays)
    assert dtype != "float16" or np.isinf(expected[0]).any()
    for pair in zip(actual, expected):
        np.testing.assert_array_equal(*(y.astype("float32") for y in pair))


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_stored_flags_combine_with_computed_ones(device, dtype):
    def masked(x, flags):
        rows = lax.lt(lax.cast(lax.iota(x.shape[0], 0, 2), "float32"), 5.5)
        flags = flags if dtype == "bool" else lax.ne(lax.and_(flags, 1), 0)
        return lax.select(lax.and_(lax.lt(x, 1.5), lax.and_(rows, flags)), x, 9)

    check_each(device, masked, [(random(7, n), np.ones(n, dtype)) for n in (2, 4, 8)])


@pytest.mark.parametrize("widths", [(4, 4), (2, 2), (5, 6, 7)])
def test_narrow_views_are_concatenated_with_dynamic_dimensions(device, widths):
    def joined(x):
        ends = np.cumsum([0, *widths]).tolist()
        parts = [
            lax.transpose(lax.slice_axis(x, 2, a, b - a), (1, 0, 2)) for a, b in itertools.pairwise(ends)
        ]
        return lax.concatenate([lax.flip(part, 1) if n else part for n, part in enumerate(parts)], 2)

    check(device, joined, random(7, 5, sum(widths)), tags=["batch", "time"])


def test_broadcasting_at_every_size(device):
    cases = [(random(3, n), random(n), random(3, 1)) for n in SIZES]
    check_each(device, lambda x, row, column: lax.mul(lax.add(x, row), column), cases)


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 9, 16), (1, 33, 1), (4, 0, 3)])
def test_views_alone_and_stacked(device, shape):
    def views(x):
        y, (_, rows, columns) = lax.exp(x), x.shape
        wide = bind(
            "pad",
            y,
            lax.full((), 2, "float32"),
            starts=(1, 0, 2),
            steps=(2, 1, 3),
            shape=(9, rows, 3 * columns + 1),
        )
        return [
            lax.reshape(lax.transpose(x, (2, 0, 1)), (columns, x.shape[0] * rows)),
            lax.flip(lax.slice_axis(y, 1, rows // 2, (rows + 1) // 4, 2), 2),
            lax.transpose(lax.pad(y, [(0, 1), (2, 1), (0, 0)], -1), (1, 0, 2)),
            lax.concatenate([x, y, lax.neg(x)], 2),
            lax.flip(lax.concatenate([y, lax.pad(x, [(0, 0), (1, 0), (0, 0)])], 1), 1),
            lax.add(lax.cast(lax.iota(columns, 2, 3), "float32"), lax.broadcast(x, (2, *x.shape))),
            wide,
        ]

    check(device, views, random(*shape))


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "argmax", "argmin"])
def test_reductions_of_rows_and_of_columns(device, op):
    sizes = [n for n in (0, 1, 7, 64, 131) if n or op in ("sum", "prod")]
    cases = [(np.float32(1 + 0.25 * np.round(random(n, 19))),) for n in sizes]  # Rounded, so with ties.
    check_each(device, lambda x: [lax.reduce(op, x, 0), lax.reduce(op, lax.transpose(x, (1, 0)), 1)], cases)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_reductions_over_any_axes_keep_nan(device, dtype):
    x = random(5, 3, 4, 37, dtype=dtype)
    x[2, 1, 3, 20] = x[2, 1, 3, 35] = np.nan if dtype in dtypes.FLOATS else 1

    def reductions(x):
        results = [lax.reduce("max", x, axes) for axes in ((0, 2), (1, 3), None)]
        results += [lax.reduce("argmin", x, 3), lax.reduce("argmax", x, 0), lax.reduce("min", x, (0, 1, 2))]
        return results if dtype == "bool" else [*results, lax.sum(x, (0, 3))]

    check(device, reductions, x)


@pytest.mark.parametrize("columns", [300, 1024, 2051])
def test_long_columns_of_wide_rows(device, columns):
    check(device, lambda x: [lax.sum(x, 0), lax.reduce("max", x, 0)], random(2053, columns))


def test_long_sums_are_added_as_trees(device):
    x = np.full((20_011, 3), 0.1, "float32")  # One accumulator would be off by 2e-4.
    check(
        device,
        lambda x: [lax.sum(x), lax.sum(x, 0), lax.cumulate("sum", x, 0), lax.reduce("argmax", x, 0)],
        x,
    )


def test_a_sum_is_a_tree_at_the_largest_batch_of_a_class_too(device):
    x = np.full((1024, 16, 15), 0.1, "float32")  # At the nominal batch of 64 neither sum is long.
    check(device, lambda x: [lax.sum(x), lax.sum(x, (0, 1))], x, tags=["batch"])


@pytest.mark.parametrize("tags", [[], ["batch"]])
@pytest.mark.parametrize("shape", [(7, 5000), (16, 5001), (4, 50, 50, 3)])
def test_a_chunk_that_starts_within_a_vector_counts_each_element_once(device, shape, tags):
    """On a CPU a chunk is whole rows. The batch of 16 is whole vectors, though none of its chunks is."""
    x = np.float32(np.arange(np.prod(shape)).reshape(shape) % 7)  # Every partial sum is exact.
    graph, arrays = trace(lambda x: [lax.sum(x), lax.reduce("min", lax.add(x, 1), None)], x, tags=tags)
    assert run(Program(graph, device), arrays) == [x.sum(dtype="float64"), 1]


@pytest.mark.parametrize("shape", [(5, 10), (3, 131), (2, 1024)])
def test_a_row_is_normalised_by_its_own_sums(device, shape):
    def softmax_and_more(x, scale):
        e = lax.exp(lax.sub(x, lax.reduce("max", x, 1, keepdims=True)))
        total = lax.sum(e, 1, keepdims=True)
        return [lax.mul(lax.div(e, total), scale), lax.log(total), lax.reduce("argmax", x, 1)]

    check(device, softmax_and_more, random(*shape), random(shape[1]))


def test_a_multiplication_that_is_computed_twice_rounds_the_same_both_times(device):
    def below_row_max(x, scale):  # A fused multiply-add would leave the product's rounding error.
        return lax.sub(y := lax.mul(x, scale), lax.reduce("max", y, 1, keepdims=True))

    graph, arrays = trace(below_row_max, random(70, 131) * np.float32(1e10), np.asarray(0.3, "float32"))
    np.testing.assert_array_equal(run(Program(graph, device), arrays)[0].max(1), 0)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_cumulative_reductions(device, op):
    cases = [(1 + random(*shape) / 100,) for shape in [(2, 0, 3), (2, 7, 19), (1, 1100, 1)]]
    check_each(device, lambda x: [lax.cumulate(op, x, 1), lax.cumulate(op, x, 1, reverse=True)], cases)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint32", "bool"])
def test_sorting_is_stable_with_nan_last(device, dtype):
    cases = [(random(3, n, dtype=dtype),) for n in (0, 1, 2, 13, 65)]
    check_each(device, lax.argsort, [*cases, (operands(dtype)[0],)])


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_gather_reads_nothing_out_of_range(device, dtype):
    indices = np.int32([[0, 4, -1, 5, 2**31 - 1, -(2**31), 3] * 3] * 2)
    cases = [(random(2, rows, n, dtype=dtype), indices) for rows, n in [(5, 1), (5, 19), (5, 32), (0, 3)]]
    check_each(device, lambda x, i: bind("gather", x, i), cases)


@pytest.mark.parametrize("op", ["set", "sum", "prod", "max", "min"])
def test_scatter_applies_equal_indices_in_order_and_drops_bad_ones(device, op):
    indices = np.int32([[0, 4, -1, 23, 2**31 - 1, -(2**31), 4, 22, 4], [1] * 9])
    cases = [(random(2, 23, n), indices[:, :m], random(2, m, n)) for m, n in [(9, 1), (9, 19), (0, 3)]]
    check_each(device, lambda *operands: bind("scatter", *operands, op=op), cases)


@pytest.mark.parametrize(("op", "expected"), [("sum", [True, False, True]), ("prod", [False, False, True])])
def test_a_scatter_of_bools_sums_by_or_and_multiplies_by_and(device, op, expected):
    operands = np.array([True, False, True]), np.int32([0, 0, 2]), np.array([False, True, True])
    graph, arrays = trace(lambda *xs: lax.scatter(op, *xs), *operands)
    assert run(Program(graph, device), arrays)[0].tolist() == expected


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (0, 3, 4),
        (3, 0, 4),
        (1, 1, 1),
        (1, 37, 131),
        (29, 37, 1),
        (5, 2, 15),
        (6, 16, 16),
        (7, 17, 17),
        (67, 259, 65),
        (9, 2311, 10),
    ],
)
def test_matmul_in_every_layout(device, m, k, n):
    def matmuls(a, b, a_transposed, b_transposed, bias):
        transposed = lax.matmul(lax.transpose(a_transposed, (1, 0)), lax.transpose(b_transposed, (1, 0)))
        return [lax.maximum(lax.add(lax.matmul(a, b), bias), 0), transposed]

    check(device, matmuls, random(m, k), random(k, n), random(k, m, seed=1), random(n, k, seed=1), random(n))


@pytest.mark.parametrize(("rows", "steps"), [(5, 3), (16, 16), (33, 9), (37, 71), (3, 1025)])
def test_a_weight_gradient_and_its_update_with_one_block_of_k_several_blocks_and_split_k(device, rows, steps):
    def update(states, upstream, weights):
        left = lax.reshape(lax.transpose(states, (2, 1, 0)), (19, steps * states.shape[0]))
        gradient = lax.matmul(left, lax.reshape(lax.transpose(upstream, (1, 0, 2)), (-1, 37)))
        return [lax.sub(weights, gradient), lax.mul(gradient, weights)]

    check(device, update, random(rows, steps, 19), random(rows, steps, 37), random(19, 37), tags=["batch"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "uint8", "uint16", "int32"])
def test_batched_matmul_of_each_type_with_invariant_weights(device, dtype):
    a, b, weights = random(3, 13, 21, dtype=dtype), random(3, 21, 9, dtype=dtype), random(21, 35, dtype=dtype)
    check(
        device,
        lambda a, b, w: [lax.matmul(a, b), lax.matmul(a, w)],
        a,
        b,
        weights,
        invariant=[2],
        tags=["batch"],
    )


CONVOLUTIONS = {  # The input, the kernel, strides, padding, dilations.
    "same": ((2, 7, 6, 5), (3, 3, 5, 17), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "aligned": ((3, 8, 8, 16), (3, 3, 16, 16), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "winograd_4": ((2, 11, 12, 36), (3, 3, 36, 72), (1, 1), ((1, 1), (0, 1)), (1, 1)),
    "winograd_2": ((2, 2, 5, 48), (3, 3, 48, 80), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "one_channel": ((3, 9, 9, 1), (3, 3, 1, 8), (1, 1), ((0, 0), (0, 0)), (1, 1)),
    "strided": ((2, 9, 8, 3), (3, 2, 3, 7), (2, 3), ((0, 1), (2, 0)), (1, 1)),
    "overlapping": ((2, 12, 11, 3), (5, 7, 3, 4), (2, 3), ((1, 2), (3, 0)), (1, 1)),
    "overlapping_in_groups": ((2, 21, 6), (9, 3, 4), (2,), ((0, 1),), (1,)),
    "padded_beyond_its_window": ((1, 6, 9, 2), (2, 5, 2, 3), (1, 2), ((4, 0), (1, 1)), (2, 1)),
    "pointwise": ((2, 5, 5, 9), (1, 1, 9, 16), (2, 2), ((0, 0), (0, 0)), (1, 1)),
    "dilated": ((1, 19, 4), (3, 4, 5), (2,), ((5, 1),), (3,)),
    "grouped": ((2, 6, 5, 6), (2, 3, 2, 9), (1, 1), ((1, 0), (1, 1)), (1, 1)),
    "grouped_strided": ((2, 11, 6), (3, 3, 4), (2,), ((1, 1),), (1,)),
    "depthwise": ((2, 7, 7, 19), (3, 3, 1, 19), (2, 2), ((1, 1), (0, 1)), (1, 1)),
    "depthwise_doubled": ((1, 6, 5, 4), (3, 3, 1, 8), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "depthwise_wide": ((2, 40, 21), (17, 1, 21), (1,), ((8, 8),), (1,)),
    "groups_of_4": ((2, 6, 11, 24), (3, 3, 4, 24), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "to_one_filter": ((2, 40, 53, 24), (3, 3, 24, 1), (1, 1), ((1, 1), (0, 2)), (2, 1)),
    "to_three_filters": ((2, 41, 50, 7), (5, 4, 7, 3), (2, 1), ((2, 2), (1, 2)), (1, 3)),
    "to_one_strided": ((2, 61, 66, 2), (7, 7, 2, 1), (2, 2), ((3, 2), (3, 3)), (1, 1)),
    "to_one_in_groups": ((2, 40, 43, 22), (3, 3, 11, 2), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "from_three_channels": ((2, 15, 14, 3), (3, 3, 3, 9), (2, 2), ((0, 1), (1, 0)), (1, 1)),
    "one_to_one": ((2, 9, 37, 1), (3, 5, 1, 1), (1, 1), ((1, 1), (2, 2)), (1, 1)),
    "depthwise_of_three": ((2, 8, 23, 3), (3, 3, 1, 3), (1, 2), ((1, 1), (0, 1)), (1, 1)),
    "volume": ((1, 4, 5, 3, 2), (2, 3, 2, 2, 3), (1, 2, 1), ((1, 0), (1, 1), (0, 0)), (1, 1, 1)),
    "filter_as_large_as_the_image": ((2, 24, 24, 5), (22, 22, 5, 3), (1, 1), ((0, 0), (0, 0)), (1, 1)),
    "empty": ((0, 5, 5, 2), (3, 3, 2, 4), (1, 1), ((1, 1), (1, 1)), (1, 1)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_both_its_gradients(device, name, monkeypatch):
    # On CUDA, which has no Winograd, fast math would only round the operands to TF32.
    if name.startswith("winograd") and not (device and device.profile.api == "cuda"):
        monkeypatch.setenv("GPUBACKEND_MATH", "fast")
    shape, kernel_shape, strides, padding, dilations = CONVOLUTIONS[name]
    geometry = {"strides": strides, "padding": padding, "dilations": dilations}

    def three(x, kernel):
        y = bind("conv", x, kernel, **geometry)
        back = bind("conv_input_gradient", y, kernel, shape=x.shape, **geometry)
        return [y, back, bind("conv_kernel_gradient", x, y, shape=kernel.shape, **geometry)]

    check(
        device,
        three,
        random(*shape),
        random(*kernel_shape),
        tags=["batch"] * (shape[0] > 1),
    )
    if name.startswith("winograd"):  # Prediction has a forward pass of its own.
        check(
            device,
            lambda *xs: bind("conv", *xs, **geometry),
            random(*shape),
            random(*kernel_shape),
            invariant=[1],
        )


@pytest.mark.parametrize(
    ("window", "strides", "dilations"),
    [((2, 2), (2, 2), (1, 1)), ((3, 4), (2, 1), (1, 1)), ((2, 3), (3, 2), (2, 2))],
)
def test_windows_and_their_adjoint(device, window, strides, dilations):
    def pool(x):
        windows = bind("unfold", x, window=window, strides=strides, dilations=dilations)
        return [
            lax.reduce("max", windows, (3, 4)),
            bind("fold", windows, sizes=x.shape[1:3], strides=strides, dilations=dilations),
        ]

    check_each(device, pool, [(random(2, 7, 9, channels),) for channels in (3, 16)])


def subgraph(function, *like):
    return trace(function, *(np.zeros(ir.to_static(shape), dtype) for shape, dtype in like))[0]


@pytest.mark.parametrize(("length", "reverse"), [(0, False), (1, False), (4, False), (5, True)])
def test_scan_carries_state_and_stacks_rows(device, length, reverse):
    def step(h, unchanged, row, weights):
        new = lax.tanh(lax.add(lax.matmul(h, lax.exp(weights)), row))
        return [new, unchanged, new, row]

    state = (3, 9), "float32"
    body = subgraph(step, state, state, state, ((9, 9), "float32"))

    def loop(h, rows, weights):
        return bind_many(
            "scan", h, h, rows, weights, body=body, length=length, carries=2, sequences=1, reverse=reverse
        )

    check(device, loop, random(3, 9), random(length, 3, 9), random(9, 9) - 3)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_while_cond_and_host_calls(device, count):
    scalar, matrix = ((), "int32"), ((5, 5), "float32")
    test = subgraph(lambda i, x, n: lax.lt(i, n), scalar, matrix, scalar)
    body = subgraph(lambda i, x, n: [lax.add(i, 1), lax.tanh(lax.matmul(x, x))], scalar, matrix, scalar)
    cheap = tuple(subgraph(f, matrix) for f in (lax.neg, lax.exp, lax.identity))
    costly = (cheap[2], subgraph(lambda x: lax.matmul(x, x), matrix))

    def control(n, x):
        return [
            *bind_many("while", lax.full((), 0, "int32"), x, n, test=test, body=body),
            bind("cond", n, x, branches=cheap),
            bind("cond", n, x, branches=costly),
            lax.exp(bind("host", lax.neg(x), function=lambda x: [x.T], results=(ir.Type(*matrix),))),
        ]

    check(device, control, np.asarray(count, "int32"), random(5, 5))


def test_more_operands_than_a_kernel_has_arguments(device):
    def join(*parts):
        total = parts[0]
        for part in parts[1:]:
            total = lax.add(total, lax.mul(part, 0.3))
        return [lax.concatenate(parts, 1), total]

    check(device, join, *(random(2, 3, seed=seed) for seed in range(140)))
