"""Repeats the whole self-test of one device, or measures it again. `doctor` runs this in a child process."""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator

from keras_gpubackend import composites  # noqa: F401 - The cases of fused kernels use the ops that it defines.
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.engine import measure
from keras_gpubackend.engine.self_test import Tester
from keras_gpubackend.errors import DeviceError, ProfileChanged
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS, ELEMENTWISE
from keras_gpubackend.runtime import selection, settings
from keras_gpubackend.runtime.execution import known_answers
from keras_gpubackend.target.profile import DeviceProfile, Rates


def groups(profile: DeviceProfile) -> Iterator[tuple[str, list[str]]]:
    """Yield the title of each line of the report, with the uses that it stands for."""
    # A board that only runs exported files may not have ml_dtypes.
    floats = ["float32", "float16"]
    others = ["int8", *["bfloat16"] * bool(importlib.util.find_spec("ml_dtypes"))]
    yield "loads, stores and conversions", [f"elementwise:{dtype}" for dtype in (*floats, *others, "bool")]
    for dtype, other in (("float32", "int32"), ("int32", "float32"), ("uint32", "float32")):
        ops = [op for op, allowed in ELEMENTWISE.items() if dtype in allowed]
        uses = [f"{op}:{dtype}:{'bool' if op in COMPARISONS else dtype}" for op in ops]
        yield f"{dtype} ops", [*uses, f"cast:{dtype}:{other}"]
    variants: dict[str, list[str]] = defaultdict(list)
    for op, skeleton in target_for(profile).skeletons.items():
        for kind, case in skeleton.cases.items():
            formats = floats + others if op == "contract" else floats
            variants[case.variant or next(iter(skeleton.cases))] += [f"{kind}:{format}" for format in formats]
    yield from ((variant, uses) for variant, uses in variants.items() if variant != "elementwise")


def check(name: str) -> bool:
    """Print the outcome of each group of tests on a device, and say whether all passed."""
    device = selection.open_device(name)
    assert device
    tester = Tester(device, settings.math(), repeats=True)
    for title, uses in groups(device.profile):
        try:
            failures = "; ".join(map(str, tester.run(uses)))
        except ProfileChanged as error:
            print(f"{error} The test starts again with smaller ones.", flush=True)
            return check(name)
        if failures:
            known_answers.doubt(device)
        print(f"{title}: {f'WRONG: {failures}' if failures else 'ok'}", flush=True)
    return not tester.failures


def rates(name: str) -> bool:
    device = selection.open_device(name)
    assert device
    print(f"measured: {measure.rates(device, again=True)}")
    if (peak := device.driver.profile.peak) != Rates():
        print(f"in theory: {peak.flops / 1e9:,.1f} GFLOPS in float32")
    return True


if __name__ == "__main__":
    try:
        sys.exit(not {"check": check, "rates": rates}[sys.argv[1]](sys.argv[2]))
    except DeviceError as error:
        sys.exit(str(error))
