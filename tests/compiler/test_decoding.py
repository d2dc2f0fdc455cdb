"""One token of a language model reads each weight once, as it is stored, and updates its cache in place."""

import dataclasses
import shutil
import subprocess
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend.codegen import kernels
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering import matvec as lowering
from keras_gpubackend.compiler.planning import chaining
from keras_gpubackend.compiler.targets.opencl_kernels.cpu import byte_dots
from keras_gpubackend.core import lax
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.launch.private_memory import private_bytes
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.skeletons import lowering as skeleton_lowering
from keras_gpubackend.target.executable import executed
from keras_gpubackend.target.profile import DeviceProfile
from tests.support import skeletons
from tests.support.graphs import check, random, run, trace

pytestmark = pytest.mark.usefixtures("on_reference")
WIDTH, LENGTH = 256, 24
FORMATS = ["float32", "bfloat16", "int8", "int4"]


class Decoder(keras.Model):
    """It keeps its cache as KerasHub's models do: sliced by layer and kind, updated, and stacked again."""

    def __init__(self, format, depth=2):
        super().__init__(dtype=(dtype := format if "float" in format else "float32"))
        self.embedding = layers.ReversibleEmbedding(300, WIDTH, embeddings_initializer="normal", dtype=dtype)
        self.blocks = [layers.Dense(2 * WIDTH, dtype=dtype) for _ in range(depth)]
        for layer in (self.embedding, *self.blocks):
            layer.build((None, WIDTH))
            if format != dtype:
                layer.quantize(format)

    def step(self, i, token, cache, _):
        x, caches = self.embedding(token), []
        for number, block in enumerate(self.blocks):
            new = ops.split(block(x), 2, axis=2)
            key, value = (ops.slice_update(cache[:, number][:, n], (0, i, 0), new[n]) for n in range(2))
            x += ops.softmax(x @ ops.swapaxes(key, 1, 2)) @ value
            caches.append(ops.stack([key, value], 1))
        logits = ops.cast(self.embedding(x, reverse=True), "float32")
        return i + 1, (token * 7 + 1) % 300, ops.stack(caches, 1), logits

    def call(self, token):
        cache = ops.zeros((len(token), len(self.blocks), 2, LENGTH, WIDTH), self.compute_dtype)
        first = 0, token, cache, ops.zeros((len(token), 1, 300))
        return ops.while_loop(lambda i, *_: i < 3, self.step, first)[2:]


def executable_for(model, profile):
    compiled = keras_gpubackend.jit(model.call).trace(np.int32([[5]]))[0]
    return compile(compiled.program.graph, profile, compiled.invariant)


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_moves_little_more_than_the_stored_weights_and_keeps_no_copy_of_them(format):
    model = Decoder(format)
    stored, cache = sum(w.numpy().nbytes for w in model.weights), 2 * 2 * LENGTH * WIDTH * 4
    for name in ("h100", "mali-g610"):
        executable = executable_for(model, limits.published(limits.known_device(name)))
        [loop] = [step for step in executable.main.steps if hasattr(step, "plans")]
        assert sum(x.bytes_moved for x, _ in executed(loop.plans[0].steps)) < 1.3 * stored + 1.5 * cache
        assert not executable.before.outputs and sum(executable.main.scratch) < stored / 4 + 3 * cache


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_agrees_with_the_reference(kernel_device, format):
    keras.utils.set_random_seed(0)
    model, token = Decoder(format), np.int32([[5]])
    actual = keras_gpubackend.jit(model.call)(token)
    with use_device(None):
        expected = model.call(ops.convert_to_tensor(token))
    for got, wanted in zip(*([y.numpy().astype("float32") for y in ys] for ys in (actual, expected))):
        # A rounding to 8 bits, of a bfloat16 or of an int8 activation, may fall the other way.
        assert np.linalg.norm(got - wanted) < (1e-2 if format in FORMATS[1:3] else 1e-5) * np.linalg.norm(
            wanted
        )


@pytest.mark.parametrize(
    ("profile", "sizes"),
    [
        ("cpu-4", (2, 134, 34)),
        ("cpu-8", (3, 64, 2052)),
        ("cpu-16", (13, 164, 100)),
        ("mali-g610", (7, 144, 40)),
        ("intel-hd630", (2, 1028, 36)),
    ],
)
def test_matmuls_with_a_few_rows_at_aligned_and_ragged_sizes(profile, sizes):
    skeletons.few_row_matmuls(skeletons.imitating(profile), *sizes)


def grouped(a, codes, scales, zeros, groups, bits=4, transposed=False):
    """Multiply by weights that are dequantized as Keras's are. GPTQ's are `transposed`, scales and all."""
    scales, zeros = (lax.cast(lax.take(x, groups, int(transposed)), a.dtype) for x in (scales, zeros))
    weights = lax.mul(scales, lax.sub(lax.cast(skeletons.unpacked(codes, bits), a.dtype), zeros))
    return lax.matmul(a, lax.transpose(weights, (1, 0)) if transposed else weights)


@pytest.mark.parametrize("rows", [1, 25, pytest.param(150, marks=pytest.mark.exhaustive)])
def test_a_cpu_multiplies_any_number_of_rows_by_quantized_weights_as_they_are_stored(rows):
    """The first groups are whole runs, and the rest are shuffled as by GPTQ. The bytes include -128."""
    groups = np.int32([0] * 70 + [3] * 70 + [1, 2, 2, 0, 3] * 4)

    def function(a, codes, *parameters):
        return [grouped(a, codes, *parameters), lax.matmul(lax.cast(lax.mul(a, 90), "int8"), codes)]

    weights = skeletons.any_bytes(160, 68), random(4, 136), random(4, 136, dtype="int8"), groups
    device, names = skeletons.imitating("cpu-16"), set()
    for m in (rows, rows + 7):
        program = skeletons.check_matvecs(device, function, random(m, 160), *weights, tags=["rows"])
        names |= {kernel.name for kernel in program.executable.kernels()}
    assert len(names) == len(program.executable.kernels())


@pytest.mark.parametrize("profile", ["cpu-8", pytest.param("mali-g610", marks=pytest.mark.exhaustive)])
def test_other_quantized_formats_are_read_as_they_are_stored(profile):
    """Unsigned fields of two bits along K, int4 rounded to bfloat16, and a divisor for each column."""

    def function(a, along, across, scales, zeros, groups):
        turned = lax.transpose(scales, (1, 0)), lax.cast(lax.transpose(lax.abs(zeros), (1, 0)), "uint8")
        divisors = lax.slice_axis(scales, 0, 0, 1)
        return [
            grouped(a, along, *turned, groups, bits=2, transposed=True),
            grouped(lax.cast(a, "bfloat16"), across, scales, zeros, groups),
            lax.matmul(a, lax.div(lax.cast(skeletons.unpacked(across), "float32"), divisors)),
        ]

    codes = skeletons.any_bytes(48, 40, dtype="uint8"), skeletons.any_bytes(160, 24)
    parameters = random(3, 48), random(3, 48, dtype="int8"), np.int32(np.arange(160) // 64)
    with mock.patch.object(lowering, "LARGE", 0):
        check(skeletons.imitating(profile), function, random(2, 160), *codes, *parameters)


def test_an_infinity_times_a_quantized_zero_is_nan_and_a_column_of_zeros_sums_to_zero(kernel_device):
    codes, zeros = skeletons.any_bytes(64, 32), random(2, 64, dtype="int8")
    codes[:, 0], zeros[:, :2] = 0x33, 3
    a = random(2, 64) * 1000
    a[1, 5] = np.inf
    arrays = a, codes, random(2, 64), zeros, np.int32(np.arange(64) // 32)
    [result] = run(skeletons.check_matvecs(kernel_device, grouped, *arrays), arrays)
    assert not result[0, :2].any() and np.isnan(result[1, :2]).all() and np.isinf(result[1]).any()


def test_a_short_prompt_reads_float_weights_as_they_are_stored_unless_a_packed_copy_is_kept():
    device, arrays = skeletons.imitating("cpu-16"), (random(32, 260), random(260, 270))
    [kernel] = check(device, lax.matmul, *arrays).executable.kernels()
    assert kernel.name.startswith("matvec")
    assert compile(trace(lax.matmul, *arrays)[0], device.profile, [1]).before.steps


def test_a_prompt_is_divided_by_rows_where_its_columns_would_leave_a_core_idle():
    device = skeletons.imitating("cpu-16")
    device.profile = dataclasses.replace(device.profile, compute_units=2)
    program = skeletons.check_matvecs(
        device, lax.matmul, skeletons.any_bytes(50, 72), skeletons.any_bytes(72, 64)
    )
    assert [launch.items for launch in program.executable.main.steps] == [2]


@pytest.mark.parametrize("profile", ["cpu-4", "cpu-8", "cpu-16"])
def test_int8_is_exact_on_a_cpu_without_dot_products(profile):
    """On x86 that leaves pmaddwd, and for the narrowest vectors plain C."""
    define = byte_dots.definitions
    undefined = "".join(
        f"#undef {x}\n" for x in ("HOST_AVX512_VNNI", "HOST_AVX_VNNI", "HOST_ASIMDDP", "__SSE2__")
    )
    a, b = np.full((2, 64), -128, "int8"), skeletons.any_bytes(64, 64)
    a[1], b[:, 0], b[:, 1] = b[7], -128, 127
    with mock.patch.object(byte_dots, "definitions", lambda width: undefined + define(width)):
        skeletons.check_matvecs(skeletons.imitating(profile), lax.matmul, a, b)


@pytest.mark.skipif(not shutil.which("clang-15"), reason="This needs the Clang that PoCL 3 uses.")
def test_sdot_is_encoded_for_a_generic_arm_cpu_as_the_assembler_encodes_it_for_a_later_one():
    def machine_code(source, *options):
        command = ["clang-15", "--target=aarch64-linux-gnu", "-O2", "-c", "-xcl", "-o-", "-", *options]
        words = subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout
        return {int(x) for x in np.frombuffer(words, "<u4") if x & 0xFFE0FC00 == 0x4E809400}

    header = "int4 function(int4 total, int4 unused, int4 a, int4 b)"
    ours = byte_dots.definitions(4) + f"\n{header} {{ return add_dots_x4(total, a, b); }}"
    theirs = (
        header + '{ __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b)); return total; }'
    )
    [expected] = machine_code(theirs, "-mcpu=cortex-a76")
    assert expected in machine_code(ours, "-DHOST_ASIMDDP") and not machine_code(ours)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cpu_keeps_no_copy_of_a_large_models_weights_for_a_prompt(format, monkeypatch):
    monkeypatch.setattr(skeleton_lowering, "MAX_PACKED_BYTES", 2**16)
    model = Decoder(format)

    def read(x):
        return [model.embedding(x, reverse=True), *(block(x) for block in model.blocks)]

    compiled = keras_gpubackend.jit(read).trace(ops.zeros((1, 40, WIDTH), model.compute_dtype))[0]
    profile = DeviceProfile(family="cpu", vector_width=8, compute_units=2, argument_bytes=1024)
    executable = compile(compiled.program.graph, profile, compiled.invariant)
    assert sum(executable.before.outputs) + sum(executable.main.scratch) < WIDTH * WIDTH


def blocks(x, *weights):
    for w in weights:
        x = lax.add(lax.tanh(lax.matmul(x, w)), x)
        x = lax.div(x, lax.reduce("max", lax.abs(x), 1, keepdims=True))
    return x


@pytest.mark.parametrize(("argument_bytes", "launches"), [(1024, 1), (256, 2)])
def test_a_cpu_chains_launches_and_builds_one_kernel_for_all_the_blocks(argument_bytes, launches):
    """Its 64 workers are far more than run at once, so most find the work done or wait in vain."""
    device = skeletons.imitating("cpu-8")
    device.profile = dataclasses.replace(device.profile, compute_units=64, argument_bytes=argument_bytes)
    arrays = random(1, 256), *(random(256, 256, seed=seed) / 16 for seed in range(32))
    program = check(device, blocks, *arrays)
    [kernel] = program.executable.kernels()
    assert kernel.name.startswith("chain") and len(program.executable.main.steps) == launches
    with mock.patch.object(chaining, "may_chain", lambda *_: False):
        separate = check(device, blocks, *arrays)
    assert len(separate.executable.main.steps) == 64
    [expected] = run(separate, arrays)
    for _ in range(20):
        np.testing.assert_array_equal(run(program, arrays)[0], expected)


def test_a_cpu_chains_a_long_run_of_small_gemms_unless_their_sizes_vary_or_each_must_be_seen(monkeypatch):
    def layers(x, *weights):
        for w in weights:
            x = lax.tanh(lax.matmul(x, w))
        return x

    device, count = skeletons.imitating("cpu-8"), chaining.LONG_RUN
    arrays = random(150, 48), *(random(48, 48, seed=seed) / 4 for seed in range(count))
    program = check(device, layers, *arrays)
    assert len(program.executable.main.steps) == 1
    for graph, _ in trace(layers, *arrays, tags=["batch"]), trace(layers, *arrays[:-1]):
        assert not any("chain" in x.name for x in compile(graph, device.profile).kernels())
    monkeypatch.setenv("GPUBACKEND_SYNC", "1")
    separate = check(device, layers, *arrays)
    assert len(separate.executable.main.steps) == count
    [chain], [gemm] = program.executable.kernels(), separate.executable.kernels()
    assert private_bytes(chain) == private_bytes(gemm) > 0
    np.testing.assert_array_equal(run(program, arrays)[0], run(separate, arrays)[0])


def test_a_batch_of_matmuls_with_one_row_takes_any_length(kernel_device):
    def attend(values, weights):
        return lax.matmul(lax.reshape(weights, (3, 1, values.shape[0])), lax.transpose(values, (1, 0, 2)))

    names = set()
    for length in (33, 40, 61):
        program = check(kernel_device, attend, random(length, 3, 36), random(3, length), tags=["length"])
        names |= {kernel.name for kernel in program.executable.kernels()}
    assert len(names) == len(program.executable.kernels()) and any("matvec" in name for name in names)


def test_a_scan_whose_carry_is_concatenated_from_its_own_parts(device):
    def step(state, x):
        return ops.concatenate([state[40:] + x, state[:40] * 2]), ops.sum(state[3])

    check(device, lambda *xs: list(ops.scan(step, *xs)), random(80, 64), random(3, 64))


def test_repeated_blocks_are_generated_once(monkeypatch):
    generated, generate, counts = [], kernels.generate, []
    monkeypatch.setattr(kernels, "generate", lambda *args: generated.append(1) or generate(*args))
    for depth in (3, 9):
        graph, _ = trace(
            lambda x, *ws: [x := ops.softmax(x @ w + 0.25) for w in ws], *[random(9, 9)] * (1 + depth)
        )
        compile(graph, limits.published(limits.known_device("h100")))
        counts.append(len(generated))
    assert counts[1] == 2 * counts[0]


def test_idle_memory_from_the_set_up_is_freed_when_a_step_is_first_run():
    with use_device(device := skeletons.imitating("cpu-8")):
        float(ops.sum(ops.cumsum(ops.ones((4096, 4096)), axis=0)))
        assert device.pool.held_bytes >= 2**26
        keras_gpubackend.jit(ops.square)(random(9))
    assert device.pool.held_bytes < 2**25
