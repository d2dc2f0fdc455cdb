"""The composite `dft`, as a CPU's FFT kernel and as a GPU's matmuls, against NumPy in float64."""

import numpy as np
import pytest

from keras_gpubackend import reference
from keras_gpubackend.compiler import compile
from keras_gpubackend.composites.fourier import dft
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import limits
from tests.support.graphs import random, run, trace
from tests.support.skeletons import imitating, profile_like

# The shape and number of operands (1 if real), the axis, the FFT's length, and the bins and parts to return.
CASES = {
    "every kind of butterfly": ((19, 360), 2, 1, 360, 360, 2),
    "a zero-padded real signal": ((3, 50), 1, 1, 128, 65, 2),
    "a real result, shorter than a vector": ((33, 2), 2, 1, 3, 3, 1),
    "ragged columns of a large prime": ((2, 127, 21), 2, 1, 127, 127, 2),
    "three columns": ((12, 3), 2, 0, 12, 7, 2),
    "one element": ((5, 1), 2, 1, 1, 1, 2),
    "no element": ((5, 0), 1, 1, 300, 151, 2),
    "a length too long for one kernel": ((2, 2900), 1, 1, 3000, 1501, 2),
    "Bluestein's algorithm": ((3, 66), 2, 1, 131, 131, 1),
    "Bluestein's algorithm with no spare padding": ((3, 129), 1, 1, 131, 129, 2),
}


def transformed(device, shape, count, axis, n, bins, parts):
    z = [random(*shape, seed=seed) for seed in range(count)]
    graph, arrays = trace(lambda *z: dft(z, axis, n, bins, parts), *z)
    spectrum = np.fft.fft(sum(x * np.complex128(1j) ** i for i, x in enumerate(z)), n, axis)
    spectrum = spectrum.take(range(bins), axis)
    actual = run(Program(graph, device), arrays) if device else reference.run(graph, arrays)
    return np.array(actual), np.array([spectrum.real, spectrum.imag][:parts])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "profile",
    ["", "cpu-16", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("cpu-4", "cpu-8", "mali-g610"))],
)
def test_a_transform_is_accurate_to_float32(profile, case):
    actual, expected = transformed(profile and imitating(profile), *CASES[case])
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-6 * np.linalg.norm(expected)


def test_a_nan_stays_in_its_own_row():
    x = random(3, 50)
    x[1, 7] = np.nan
    graph, arrays = trace(lambda x: dft([x], 1, 128, 65), x)
    real, imag = run(Program(graph, imitating("cpu-16")), arrays)
    assert np.isnan(real + imag).sum(1).tolist() == [0, 65, 0]


@pytest.mark.parametrize(("n", "launches"), [(400, 1), (2048, 1), (44100, 2), (2**17, 2), (1009, 3)])
def test_a_cpu_takes_few_launches_and_the_same_kernels_for_any_batch(n, launches):
    def names(batch):
        graph, _ = trace(lambda *z: dft(z, 1, n, n), *np.zeros((2, batch, n), "float32"), tags=["batch"])
        executable = compile(graph, profile_like(limits.SAFE, "cpu-8"))
        return [launch.kernel.name for launch in executable.main.launches()]

    assert len(names(3)) == launches
    assert names(3) == names(16)
