"""The whole self-test of one device, afresh. `doctor` runs this in a process of its own."""

import importlib
import os
import sys
from collections.abc import Iterator

from keras_gpubackend.compiler.self_test import Tester
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS, ELEMENTWISE
from keras_gpubackend.runtime import known_answers, selection, settings
from keras_gpubackend.runtime.errors import DeviceError, ProfileChanged
from keras_gpubackend.runtime.profile import DeviceProfile

HALVES = "float16", "bfloat16"


def groups(profile: DeviceProfile) -> Iterator[tuple[str, list[str]]]:
    """Yield the title of each line of the report, with the uses that it stands for."""
    yield "loads, stores and conversions", [f"map:{dtype}" for dtype in ("float32", *HALVES, "int8", "bool")]
    for dtype, other in (("float32", "int32"), ("int32", "float32"), ("uint32", "float32")):
        ops = [op for op, allowed in ELEMENTWISE.items() if dtype in allowed]
        uses = [f"{op}:{dtype}:{'bool' if op in COMPARISONS else dtype}" for op in ops]
        yield f"{dtype} ops", [*uses, f"cast:{dtype}:{other}"]
    forms: dict[str, list[str]] = {}
    for skeleton in target_for(profile).skeletons.values():
        for kind, case in skeleton.cases.items():
            formats = ("float32", "float16") if case.form != "depthwise" else ("float32",)
            forms.setdefault(case.form or next(iter(skeleton.cases)), []).extend(
                f"{kind}:{x}" for x in formats
            )
    yield from ((form, uses) for form, uses in forms.items() if form != "map")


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


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "gpubackend"
    importlib.import_module("keras")  # Its ops define the composites.
    try:
        sys.exit(not check(sys.argv[1]))
    except DeviceError as error:
        sys.exit(str(error))
