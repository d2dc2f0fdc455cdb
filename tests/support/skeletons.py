"""A small, ragged case of every skeleton, for slow checkers and for profiles that no device here has."""

import dataclasses
import functools
import os
from unittest import mock

import numpy as np

from keras_gpubackend.compiler.lowering import matvec as lowering
from keras_gpubackend.compiler.lowering import sorting as sorting_rules
from keras_gpubackend.compiler.targets.opencl_kernels.cpu import matvec
from keras_gpubackend.composites.fourier import dft
from keras_gpubackend.composites.top_k import top_k
from keras_gpubackend.core import Trace, bind, bind_many, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution import known_answers
from keras_gpubackend.skeletons import reductions, vectorization
from keras_gpubackend.skeletons.gemm import common
from keras_gpubackend.target import Target
from tests.support import attention
from tests.support.graphs import check, random

# Midgard and Valhall have different register tiles, and the VideoCore has the tightest limits.
PROFILES = ("cpu-8", "cpu-16", "mali-t628", "mali-g610", "videocore-iv", "intel-hd630")


def profile_like(real, name):
    """`name` is a known device, or cpu-N for two cores with vectors of N floats."""
    if not name.startswith("cpu-"):
        return limits.imitate(real, name)
    return dataclasses.replace(real, family="cpu", vector_width=int(name[4:]), compute_units=2, local_bytes=0)


def trusted(device):
    """Skip the device's self-test, which would replace a wrong kernel by its fallback."""
    known_answers._is_tested[device] = False
    return device


def imitating(name):
    real = selection.open_device("opencl")
    return trusted(Device(real.label, real.driver, profile_like(real.driver.profile, name)))


def maps(device):
    def function(x, row, indices):
        y = lax.tanh(lax.add(x, row))
        views = lax.concatenate([lax.pad(y, [(1, 0), (0, 2)]), lax.pad(x, [(0, 1), (0, 0)])], 1)
        return [y, views, lax.cast(lax.transpose(x, (1, 0)), "float16"), lax.lt(x, row), lax.take(x, indices)]

    return check(device, function, random(3, 37), random(37), np.int32([2, -1, 3, 0]), tags=["batch"])


def row_reductions(device):
    """Rows of 131 take a work-group on a desktop GPU, and those of 7 do not."""

    def function(*inputs):
        centred = [lax.sub(x, lax.sum(x, 1, keepdims=True)) for x in inputs]
        return [*centred, lax.reduce("argmax", inputs[0], 1)]

    return check(device, function, random(2, 131), random(5, 7))


def column_reductions(device):
    """A short column is unrolled, one of 67 is streamed on a CPU, and one of 1031 is cut into chunks."""
    inputs = random(3, 37), random(67, 19), random(1031, 2)
    return check(device, lambda *inputs: [lax.reduce("max", x, 0) for x in inputs], *inputs)


def cumulative(device):
    return check(
        device, lambda x: [lax.cumulate("sum", x, 0), lax.cumulate("max", x, 1, True)], random(5, 19)
    )


def long_running_totals(device):
    """On a desktop GPU a work-group shares each row."""
    return check(
        device, lambda x: [lax.cumulate("sum", x, 1), lax.cumulate("max", x, 1, True)], random(1, 67, 2)
    )


def wide_loads(device):
    """A desktop GPU takes vectors only in large kernels, unless it is told that these are."""

    def function(x, row):
        shifted = lax.pad(lax.slice_axis(lax.cast(x, "float32"), 1, 1, 128), [(0, 0), (4, 0)])
        return [lax.lt(shifted, row), lax.sum(x, 0), lax.sub(x, lax.reduce("max", x, 1, keepdims=True))]

    with mock.patch.object(Target, "saturating_items", 1):
        return check(device, function, random(2, 132, dtype="float16"), random(132))


def scatter(device):
    operands = random(2, 5, 19), np.int32([[0, 4, -1, 5, 4], [1] * 5]), random(2, 5, 19, seed=1)
    return check(device, lambda *operands: bind("scatter", *operands, op="sum"), *operands)


def sorting(device):
    return check(device, lax.argsort, random(2, 13))


def radix_sorting(device):
    return check(device, lax.argsort, random(2, 131))


def butterflies(device):
    """Along rows, which are transposed on their way in and out, and then down columns."""
    return check(device, lambda x: dft(dft([x], 1, 24, 19), 0, 3, 3, parts=1), random(3, 17))


def sorted_scatter(device):
    """With blocks of 4, the segment of 41 updates uses partial sums from two levels."""
    indices = np.random.default_rng(0).permutation(np.int32([-1, 0, 0, *[2] * 41, 4, 5, 9]))[None]
    operands = random(1, 5, 4), indices, random(1, 47, 4)
    with mock.patch.multiple(sorting_rules, FEW_INDICES=0, BLOCK=4, MAX_BLOCKS=4):
        return check(device, lambda *xs: [bind("scatter", *xs, op=op) for op in ("sum", "set")], *operands)


def largest(device):
    return check(device, lambda x: top_k(x, k=3), np.round(random(1, 261)))


def products(device):
    def function(a, b, bias, c, d):
        transposed = lax.matmul(lax.transpose(c, (1, 0)), lax.transpose(d, (1, 0)))
        return [lax.maximum(lax.add(lax.matmul(a, b), bias), 0), transposed]

    halves = random(12, 20, dtype="float16"), random(8, 12, dtype="float16")  # Aligned, so read in vectors.
    return check(device, function, random(17, 19), random(19, 21), random(21), *halves, invariant=[1])


def split_k(device):
    length = {"cpu": 2053, "desktop": 131, "mobile": 37}[device.profile.family]  # Tiles are slow to simulate.
    with mock.patch.object(common, "MAX_SERIAL_TERMS", 16):
        program = check(device, lax.matmul, random(2, length), random(length, 3))
    assert [kernel.name.split("_")[0] for kernel in program.executable.kernels()][-1] == "reduce"
    return program


def unpacked(x, bits=4):
    """Return the signed or unsigned fields of each byte of `x` along its rows, as Keras computes them."""
    fields = [
        lax.and_(bind("shift_right", x, lax.full(x.shape, shift, x.dtype)), 2**bits - 1)
        for shift in range(0, 8, bits)
    ]
    if x.dtype == "int8":
        half = lax.full(x.shape, 2 ** (bits - 1), "int8")
        fields = [lax.sub(bind("xor", field, half), half) for field in fields]
    codes = lax.concatenate([lax.expand_dims(field, 2) for field in fields], 2)
    return lax.reshape(codes, (x.shape[0], len(fields) * x.shape[1]))


def any_bytes(*shape, dtype="int8", seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def check_matvecs(device, function, a, *weights, tags=()):
    """Check matmuls however small they are, and that no copy of their weights is kept."""
    with mock.patch.object(lowering, "LARGE", 0), mock.patch.object(matvec, "MIN_PARALLEL_WORK", 0):
        program = check(device, function, a, *weights, tags=tags, invariant=range(1, 1 + len(weights)))
    assert not program.executable.before.steps
    text = "".join(text for x in program.executable.kernels() for text in (x.name, *x.helpers))
    assert "matvec" in text and "matmul" not in text
    return program


def few_row_matmuls(device, m=1, k=72, n=40):
    """Two of one shape, then int8, and int4 in groups, in the layouts of a `Dense` and an embedding."""

    def function(a, gate, up, across, along, scales, zeros, groups, codes):
        def dequantized(codes):
            points = lax.cast(lax.take(zeros, groups, 0), "float32")
            return lax.mul(lax.take(scales, groups, 0), lax.sub(lax.cast(codes, "float32"), points))

        a_half, a_bytes = lax.cast(a, "float16"), lax.cast(lax.mul(a, 15), "int8")
        return [
            lax.mul(*(lax.cast(lax.matmul(a_half, b), "float32") for b in (gate, up))),
            lax.matmul(a, dequantized(unpacked(across))),
            lax.matmul(a, dequantized(lax.transpose(unpacked(along), (1, 0)))),
            lax.matmul(a_bytes, codes),
            lax.matmul(a_bytes, lax.transpose(lax.reshape(codes, (n, k)), (1, 0))),
        ]

    halves = (random(k, n, dtype="int32", seed=seed).astype("float16") for seed in range(2))
    nibbles, count = (any_bytes(k, n // 2), any_bytes(n, k // 2)), k // 37 + 1
    parameters = random(count, n), random(count, n, dtype="int8"), np.int32(np.arange(k) // 37)
    a = random(m, k, dtype="int32").astype("float32")
    return check_matvecs(device, function, a, *halves, *nibbles, *parameters, any_bytes(k, n))


def convolve(device, shape, kernel_shape, stride, dtype="float32", invariant=(), **others):
    geometry = {"strides": (stride, stride), "padding": ((1, 1), (1, 0)), "dilations": (1, 1), **others}

    def three(x, kernel):
        y = bind("conv", x, kernel, **geometry)
        back = bind("conv_input_gradient", y, kernel, shape=x.shape, **geometry)
        return [y, back, bind("conv_kernel_gradient", x, y, shape=kernel.shape, **geometry)]

    operands = random(*shape, dtype=dtype), random(*kernel_shape, dtype=dtype)
    return check(device, three, *operands, tags=["batch"], invariant=invariant)


def convolutions(device):
    return convolve(device, (2, 5, 4, 3), (3, 2, 3, 4), 2)


def depthwise(device):
    return convolve(device, (2, 4, 11, 8), (3, 3, 1, 8), 2)


def wide_depthwise(device):
    return convolve(device, (2, 4, 9, 4), (2, 5, 1, 4), 2)


def narrow_convolutions(device):
    """On a CPU the filters of all the groups share a vector."""
    return convolve(device, (1, 3, 10, 12), (2, 3, 2, 12), 1)


def short_rows(device):
    """A CPU's vectors run on across rows of three, and across the ends of what is padded or joined."""

    def function(x, y):
        joined = lax.concatenate([x, lax.pad(y, [(0, 0), (1, 2), (0, 0)])], 1)
        scaled = lax.mul(joined, lax.reduce("max", x, (0, 1)))
        return [scaled, lax.sub(x, lax.sum(x, 2, keepdims=True)), lax.sum(joined, (1, 2))]

    with (
        mock.patch.object(vectorization, "MIN_ELEMENTS", 0),
        mock.patch.object(reductions, "MANY_SHORT_ROWS", 0),
    ):
        return check(device, function, random(2, 29, 3), random(2, 11, 3), tags=["batch"])


def winograd(device):
    with mock.patch.dict(os.environ, GPUBACKEND_MATH="fast"):
        return convolve(device, (1, 4, 5, 33), (3, 3, 33, 36), 1, invariant=[1])


def repairs(device):
    y, mask = random(2, 5, 19), random(2, 5, 7, dtype="bool")
    y.flat[::23] = np.nan
    return check(device, lambda *xs: bind("repair", *xs), y, random(2, 5, 7), random(2, 7, 19), mask)


def loops(device):
    def step(h, row, weights):
        return [lax.tanh(lax.add(lax.matmul(h, weights), row))] * 2

    def function(x, weights):
        h = lax.slice_axis(x, 1, 0, 9)
        with Trace() as traced:
            body, _ = traced.graph(step(*(traced.argument(x.shape, x.dtype) for x in (h, h, weights))))
        rows = lax.transpose(lax.reshape(x, (h.shape[0], 3, 9)), (1, 0, 2))
        return bind_many("scan", h, rows, weights, body=body, length=3, carries=1, sequences=1, reverse=False)

    return check(device, function, random(4, 27), random(9, 9), tags=["batch"])


def column_statistics(device, rows=37, columns=19, dtype="float32"):
    """These are BatchNormalization's statistics. On a desktop GPU each tile sums its own rows."""

    def function(a, b, bias):
        y = lax.add(lax.cast(lax.matmul(a, b), "float32"), bias)
        centred = lax.sub(y, lax.div(lax.sum(y, 0, keepdims=True), y.shape[0]))
        return [y, lax.sum(lax.mul(centred, centred), 0), lax.sum(lax.maximum(y, 0), 0)]

    operands = random(rows, 5, dtype=dtype), random(5, columns, dtype=dtype), random(columns)
    return check(device, function, *operands, tags=["batch"])


def gated_loops(device, batch=3, units=5, gates=3, dtype="float32"):
    """One loop has gates after its matmul, as a GRU has; the other has them before, as its gradient has."""

    def forward(h, row, weights):
        z = lax.add(lax.matmul(h, weights), row)
        first, *others = (lax.slice_axis(z, 1, gate * units, units) for gate in range(gates))
        return [lax.tanh(functools.reduce(lax.add, others, lax.mul(first, h))), h, z]

    def backward(h, row, weights):
        z = lax.mul(lax.concatenate([lax.tanh(lax.add(h, gate)) for gate in range(gates)], 1), row)
        return [lax.sub(lax.matmul(z, lax.transpose(weights, (1, 0))), h), z]

    def function(h, rows, weights):
        rows = lax.reshape(rows, (2, h.shape[0], gates * units))
        for step in (forward, backward):
            with Trace() as traced:
                shapes = h.shape, rows.shape[1:], weights.shape
                body, _ = traced.graph(step(*(traced.argument(shape, dtype) for shape in shapes)))
            params = {"length": 2, "carries": 1, "sequences": 1, "reverse": step is backward}
            yield from bind_many("scan", h, rows, weights, body=body, **params)

    shapes = (batch, units), (2, batch, gates * units), (units, gates * units)
    operands = [(random(*shape) / 4).astype(dtypes.NUMPY[dtype]) for shape in shapes]
    return check(device, lambda *operands: list(function(*operands)), *operands, tags=["batch"])


def fused_attention(device):
    case = attention.case(9, 35, heads=(1, 1), masks=attention.padding(1, 9, 35), is_causal=True)
    return attention.check(device, *case)


def attention_of_one_query(device):
    case = attention.case(1, 259, (8, 12), heads=(1, 1), masks=[np.arange(259) % 3 > 0])
    program = attention.check(device, lambda *operands: case[0](*operands)[0], *case[1:])
    assert attention.kinds(program.executable) == ["attention_row"]
    return program


def general_skeletons(device, dtype="float64"):
    """These are the skeletons that take the 64-bit types. The integers have bits in both of their words."""

    def function(x, column, image, kernel, indices):
        top = lax.reduce("max", x, 1, keepdims=True)
        mapped = lax.select(
            lax.lt(x, top),
            lax.add(lax.mul(x, 3), top),
            lax.pad(lax.slice_axis(x, 1, 1, 130), [(0, 0), (1, 0)], 7),
        )
        sums = lax.sum(column, 0), lax.reduce("argmax", x, 1), lax.cumulate("sum", x, 1)
        moved = lax.take(x, indices, 1), lax.scatter("sum", lax.transpose(x, (1, 0)), indices, column)
        conv = bind("conv", image, kernel, strides=(1,), padding=((1, 1),), dilations=(1,))
        gram = lax.matmul(lax.transpose(x, (1, 0)), x)
        return [mapped, lax.cast(mapped, "float32"), *sums, *moved, lax.argsort(x), conv, gram]

    factor = np.array(1 if dtype == "float64" else 2**40 + 1, dtype)
    arrays = [random(*shape, dtype=dtype) * factor for shape in ((2, 131), (1031, 2), (2, 9, 4), (3, 1, 4))]
    return check(device, function, *arrays, np.arange(1031, dtype="int32") * 7 % 133, tags=["batch"])


CASES = [maps, row_reductions, column_reductions, cumulative, scatter, sorting, sorted_scatter, largest]
CASES += [long_running_totals, wide_loads, repairs]
CASES += [products, split_k, few_row_matmuls, convolutions, depthwise, loops]


def run_all(device):
    """Check each case against the reference, and return the kernels."""
    own = {
        "cpu": [winograd, narrow_convolutions, short_rows, radix_sorting, butterflies, fused_attention],
        "mobile": [],
        "desktop": [column_statistics, gated_loops, fused_attention, attention_of_one_query, wide_depthwise],
    }
    cases = CASES + own[device.profile.family]
    cases += [general_skeletons] * (not device.profile.missing_types)
    return [kernel for case in cases for kernel in case(device).executable.kernels()]
