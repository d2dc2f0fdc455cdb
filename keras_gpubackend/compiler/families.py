"""The self-test of each family of skeletons, and the plain forms for those that fail it.

An embedded GPU's compiler may report success for a kernel that it could not allocate. So such a GPU is
tested before its first kernel, and `doctor` tests any device. The verdict is kept with its kernels.
"""

import contextlib
import dataclasses
import json
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_gpubackend import reference
from keras_gpubackend.compiler.passes import compile
from keras_gpubackend.ir import Graph, Shape, Type, Value, apply, dtypes
from keras_gpubackend.runtime.cache import digest
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.errors import BuildError, DeviceLostError, DeviceWarning, ProfileChanged
from keras_gpubackend.runtime.loaded import Loaded
from keras_gpubackend.runtime.profile import DeviceProfile

GEOMETRY = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilations": (1, 1)}


class Verdict(NamedTuple):
    failures: dict[str, str]  # What each family did that failed.
    kernels: str = ""  # A digest of those that were tested; another release has others.


def _inputs(*shapes: Shape, dtype: str = "float32") -> list[Value]:
    return [Value(shape, dtype) for shape in shapes]


def _maps() -> Graph:
    x, y = _inputs((9, 36), (36, 9))
    total = apply("add", apply("mul", x, x), apply("transpose", y, permutation=(1, 0)))
    return Graph([x, y], [apply("cast", total, dtype="float16"), apply("abs", y)])


def _reductions() -> Graph:
    [x] = _inputs((37, 132))
    return Graph([x], [apply("reduce", x, op=op, axes=(axis,)) for op, axis in (("sum", 0), ("argmax", 1))])


def _convolutions(shape: Shape, kernel_shape: Shape) -> Graph:
    x, kernel = _inputs(shape, kernel_shape)
    y = apply("conv", x, kernel, **GEOMETRY)
    return Graph([x, kernel], [y, apply("conv_kernel_gradient", x, y, shape=kernel_shape, **GEOMETRY)])


def _products() -> Graph:
    pairs = [_inputs((21, 40), (40, 36), dtype=dtype) for dtype in ("float32", "float16", "int8")]
    pairs.append(_inputs((1, 260), (260, 260)))
    convolutions = _convolutions((1, 5, 7, 8), (3, 3, 8, 16))
    inputs = [*convolutions.inputs, *(x for pair in pairs for x in pair)]
    return Graph(inputs, [*convolutions.outputs, *(apply("matmul", *pair) for pair in pairs)])


# In this order, since the later ones need the earlier.
FAMILIES: dict[str, Callable[[], Graph]] = {
    "maps": _maps,
    "reductions": _reductions,
    "products": _products,
    "depthwise": lambda: _convolutions((1, 5, 14, 8), (3, 3, 1, 8)),
}
_decided: weakref.WeakSet[Device] = weakref.WeakSet()


def with_plain(profile: DeviceProfile, families: Sequence[str]) -> DeviceProfile:
    """A plain map or reduction has no vectors or workgroups. The other plain forms are reductions."""
    if profile.api == "opencl" and {"maps", "reductions"}.intersection(families):
        profile = dataclasses.replace(profile, family="mobile", vector_width=1, local_bytes=0)
    return dataclasses.replace(profile, plain=tuple(families))


def decide(device: Device) -> None:
    """Settle `plain` in the device's profile, the first time."""
    if device in _decided:
        return
    found = device.library.cache.find(_key(device))
    verdict = Verdict(*json.loads(found[1])) if found else Verdict({})
    if (verdict.failures or _is_embedded(device)) and verdict.kernels != _kernels(device.profile):
        verdict = test(device)
    adopt(device, verdict)


def adopt(device: Device, verdict: Verdict) -> None:
    _decided.add(device)
    if verdict.failures:
        device.profile = with_plain(device.profile, [*verdict.failures])
        failures = "; ".join(f"{family} {failure}" for family, failure in verdict.failures.items())
        warnings.warn(
            f"In the self-test of {device}, its {failures}. Their plain forms are used, which are slower. "
            "`python -m keras_gpubackend doctor` repeats the test; please report this with what it prints.",
            DeviceWarning,
            stacklevel=2,
        )


def test(device: Device) -> Verdict:
    """Test every family in its usual form, and keep the verdict."""
    verdict = Verdict({}, _kernels(device.profile))
    device.synchronize()  # An earlier kernel's fault is not the test's.
    for family, graph in FAMILIES.items():
        try:
            if not _is_exact(device, graph(), [*verdict.failures]):
                verdict.failures[family] = "gave wrong results"
        except BuildError:
            verdict.failures[family] = "did not compile"
        except DeviceLostError as error:
            verdict.failures[family] = "made the device fail"
            _keep(device, verdict)
            raise DeviceLostError(
                f"{error} This was a self-test; {family} will be plain from now on."
            ) from None
    _keep(device, verdict)
    return verdict


def _is_embedded(device: Device) -> bool:
    """Say whether it is such a GPU itself, and no imitation."""
    own = device.driver.profile
    return device.driver.is_gpu and own.family == "mobile" and own.name == device.profile.name


def _key(device: Device) -> str:
    return "verdict_" + digest(device.profile.name.encode())


def _keep(device: Device, verdict: Verdict) -> None:
    device.library.cache.store([_key(device)], json.dumps(verdict).encode())


def _kernels(profile: DeviceProfile) -> str:
    names = (kernel.name for graph in FAMILIES.values() for kernel in compile(graph(), profile).kernels())
    return digest(" ".join(names).encode())


def _is_exact(device: Device, graph: Graph, plain: Sequence[str]) -> bool:
    rng = np.random.default_rng(0)  # Small whole numbers have exact sums, in whatever order.
    arrays = [rng.integers(-3, 4, x.shape).astype(dtypes.NUMPY[x.dtype]) for x in graph.inputs]
    with device.running():
        while True:
            with contextlib.suppress(ProfileChanged):
                loaded = Loaded(compile(graph, with_plain(device.profile, plain)), device, resident=False)
                results = loaded.run(list(map(device.upload, arrays)))
                actual = device.fetch(results, [Type(y.shape, y.dtype) for y in graph.outputs])
                return all(map(np.array_equal, actual, reference.run(graph, arrays)))
