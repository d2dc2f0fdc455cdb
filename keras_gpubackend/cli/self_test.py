"""A few kernels of each kind against the reference. `doctor` runs this in a process of its own."""

import sys
from collections.abc import Callable

import numpy as np

from keras_gpubackend.compiler import families
from keras_gpubackend.core import bind, lax
from keras_gpubackend.core.tensor import Tensor
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.errors import DeviceError
from keras_gpubackend.transforms.top_k import top_k

TOLERANCE = 1e-4  # Relative L2 error.

CHECKS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "elementwise": lambda a, b, ids: lax.add(lax.tanh(a), lax.mul(lax.exp(a), 0.5)),
    "views": lambda a, b, ids: lax.pad(lax.flip(lax.transpose(a, (1, 0)), 0), [(1, 2), (3, 0)]),
    "reduction": lambda a, b, ids: lax.reduce("max", lax.sub(a, lax.sum(a, 0, keepdims=True)), 1),
    "matmul": lambda a, b, ids: lax.matmul(a, b),
    "gather": lambda a, b, ids: lax.take(b, ids),
    "running total": lambda a, b, ids: lax.cumulate("sum", a, 1),
    "scatter": lambda a, b, ids: bind("scatter", *map(_batched, (b, ids, lax.take(b, ids))), op="sum"),
    "sort": lambda a, b, ids: lax.argsort(b),
    "top k": lambda a, b, ids: top_k(a, k=3)[0],
}


def _batched(x: Tensor) -> Tensor:
    return lax.reshape(x, (1, *x.shape))


def _check_families(name: str) -> bool:
    """Those that fail are plain from now on, in the checks that follow too."""
    device = selection.open_device(name)
    assert device
    verdict = families.test(device)
    for family in families.FAMILIES:
        failure = verdict.failures.get(family)
        print(f"{family}: {f'WRONG ({failure}; the plain form is used)' if failure else 'ok'}", flush=True)
    families.adopt(device, verdict)
    return not verdict.failures


def check(name: str) -> bool:
    """Print each check's outcome on a device, and say whether all passed."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "float32") for shape in ((67, 131), (131, 45))]  # No tile fits.
    arrays.append(rng.integers(0, 131, 19, "int32"))
    passed = _check_families(name)
    for title, function in CHECKS.items():
        with selection.use_device(selection.REFERENCE):
            expected = function(*map(Tensor.of, arrays)).numpy()
        launches = counters.launches
        with selection.use_device(name):
            actual = function(*map(Tensor.of, arrays)).numpy()
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        is_right = bool(error < TOLERANCE) and counters.launches > launches
        print(f"{title}: {'ok' if is_right else 'WRONG'} (relative error {error:.1e})", flush=True)
        passed &= is_right
    return passed


if __name__ == "__main__":
    try:
        sys.exit(not check(sys.argv[1]))
    except DeviceError as error:
        sys.exit(str(error))
