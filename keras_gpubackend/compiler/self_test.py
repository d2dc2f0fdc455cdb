"""The self-test: before a GPU first uses a kind of kernel or an elementwise op, it runs that one's case.

Each kernel lists its `uses`. The cases of those not yet known to pass are joined into as few graphs as
possible, since building them is what costs time. Only if one of those fails is it halved until the case at
fault is found. What that case then gives up is added to the profile's `plain`, which the compiler obeys.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend import reference
from keras_gpubackend.codegen.target import Case, Options
from keras_gpubackend.compiler.passes import compile
from keras_gpubackend.compiler.targets import FEATURES, target_for
from keras_gpubackend.ir import Graph, Kind, Value, apply, dtypes
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.cache import digest
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.errors import DeviceError, DeviceWarning, ProfileChanged
from keras_gpubackend.runtime.executable import Executable
from keras_gpubackend.runtime.profile import DeviceProfile
from keras_gpubackend.runtime.trial import PASSED, Outcomes, Trial
from keras_gpubackend.skeletons import cases

DOUBTED = "doubted"  # In the cache of a device in which `doctor` has found a fault.
NARROW_ULPS = 4  # The error allowed of a narrow float's sum, in units of the largest result's last place.
REPORT = "`python -m keras_gpubackend doctor` repeats the test; please report this with what it prints."

_passed: weakref.WeakKeyDictionary[Device, dict[str, set[str]]] = weakref.WeakKeyDictionary()
_is_tested: weakref.WeakKeyDictionary[Device, bool] = weakref.WeakKeyDictionary()


class Test(NamedTuple):
    """A case with its arguments. The `better` forms would take the case from the one that it is to test."""

    name: str
    case: Case
    arguments: tuple[str, ...]
    better: tuple[str, ...] = ()


class Failure(NamedTuple):
    test: Test
    outcome: str
    given_up: tuple[str, ...]  # Empty if nothing helps.

    def __str__(self) -> str:
        return f"{self.test.name} ({' to '.join(dict.fromkeys(self.test.arguments[-2:]))}) {self.outcome}"


def compile_tested(graph: Graph, device: Device, invariant: Collection[int], options: Options) -> Executable:
    """Compile `graph` to kernels whose cases are right on `device`, or raise `DeviceError`."""
    if not is_tested(device):
        return compile(graph, device.profile, invariant, options)
    session = Session(device, options.math)
    while True:
        executable, passed = compile(graph, session.profile, invariant, options), session.passed()
        new = {use for kernel in executable.kernels() for use in kernel.uses} - passed
        if not new:
            break
        if not (failures := session.run(new)):
            session.keep(passed | new)
            break
        if hopeless := [str(failure) for failure in failures if not failure.given_up]:
            raise DeviceError(
                f"{device} cannot compute this correctly. In its self-test, {'; '.join(hopeless)}, and there "
                "is no simpler kernel to use. Update its driver, or choose another device with "
                f"GPUBACKEND_DEVICE. {REPORT}"
            )
    if session.failures:
        device.profile = session.profile
        warnings.warn(
            f"In the self-test of {device}, {'; '.join(map(str, session.failures))}. Simpler kernels are "
            f"used, which are right but slower (turned off: {', '.join(session.given_up)}). {REPORT}",
            DeviceWarning,
            stacklevel=2,
        )
    return executable


def is_tested(device: Device) -> bool:
    """A CPU is trusted, unless it imitates another device or has failed under `doctor`."""
    if device not in _is_tested:
        imitates = device.profile.name != device.driver.profile.name
        _is_tested[device] = device.driver.is_gpu or imitates or bool(_doubt(device))
    return _is_tested[device]


def _doubt(device: Device) -> bytes:
    found = device.library.cache.find(DOUBTED)
    return found[1] if found else b""


class Session:
    """Tests on one device, and what they have given up so far. For `repeats`, see `Outcomes`."""

    def __init__(self, device: Device, math: str, repeats: bool = False) -> None:
        self._device, self._math, self._outcomes = device, math, Outcomes(device, repeats)
        self.failures: list[Failure] = []

    @property
    def given_up(self) -> list[str]:
        return [name for failure in self.failures for name in failure.given_up]

    @property
    def profile(self) -> DeviceProfile:
        return _without(self._device.profile, self.given_up)

    def passed(self) -> set[str]:
        """Return the uses that have passed with this profile and this code. No case is generated for it."""
        key, known = self._key(), _passed.setdefault(self._device, {})
        if key not in known:
            found = self._device.library.cache.find(key)
            known[key] = set(found[1].decode().splitlines() if found else ())
        return known[key]

    def keep(self, uses: set[str]) -> None:
        _passed[self._device][key := self._key()] = uses
        self._device.library.cache.store([key], "\n".join(sorted(uses)).encode())

    def doubt(self) -> None:
        """Have later processes look up the outcome of each trial again, even on a CPU."""
        self._device.library.cache.store([DOUBTED], os.urandom(8))

    def _key(self) -> str:
        # Some drivers report the memory that happens to be free.
        profile = dataclasses.replace(self.profile, memory_bytes=0, max_buffer_bytes=0, measured=None)
        return "passed_" + digest(
            f"{_code_version()} {profile} {self._math} {_doubt(self._device)!r}".encode()
        )

    def run(self, uses: Iterable[str]) -> list[Failure]:
        """Test `uses`, and return the new failures."""
        before, tests = len(self.failures), tests_of(uses, self.profile)
        while True:
            with contextlib.suppress(ProfileChanged):  # The device has refused a workgroup, and now has less.
                batches = _batches(tests)
                outcomes = self._outcomes.of([trial(batch, self.profile, self._math) for batch in batches])
                for batch, outcome in zip(batches, outcomes):
                    if outcome != PASSED:
                        self._search(batch)
                return self.failures[before:]

    def _outcome(self, tests: Sequence[Test], without: Sequence[str] = ()) -> str:
        return self._outcomes.of([trial(tests, _without(self.profile, without), self._math)])[0]

    def _search(self, tests: Sequence[Test]) -> None:
        """Find the tests that fail, in their order, and give up what each calls for before the next."""
        tests = [test for test in tests if test.case.form not in self.profile.plain]
        if not tests or (outcome := self._outcome(tests)) == PASSED:
            return
        if len(tests) > 1:
            self._search(tests[: len(tests) // 2])
            self._search(tests[len(tests) // 2 :])
            return
        [test], features = tests, tuple(name for name in FEATURES if name not in self.profile.plain)
        choices = [*((name,) for name in features), features]
        remedies = (names for names in choices if self._outcome(tests, names) == PASSED)
        self.failures.append(
            Failure(test, outcome, (test.case.form,) if test.case.form else next(remedies, ()))
        )


def tests_of(uses: Iterable[str], profile: DeviceProfile) -> list[Test]:
    """Return the tests of `uses`, each after those that it relies on: maps, then ops, then the rest."""
    tables = {kind: row.cases for row in target_for(profile).skeletons.values() for kind in row.cases}
    tests: list[Test] = []
    for name, *types in (use.split(":") for use in sorted(uses)):
        if name in tables:
            case, forms = tables[name][name], [each.form for each in tables[name].values()]
            better = tuple(dict.fromkeys(forms[: forms.index(case.form)]))
            test = Test(name, case, (types[0] if case.by_dtype else "float32",), better)
        else:
            test = Test(name, Case(cases.elementwise), (name, *types))
        if all(test[1:] != other[1:] for other in tests):
            tests.append(test)
    return sorted(tests, key=lambda test: (test.name != "map", test.name in tables, bool(test.case.form)))


def _batches(tests: Sequence[Test]) -> list[list[Test]]:
    """Tests can share a graph unless they ask different things of the compiler."""
    groups: dict[Any, list[Test]] = defaultdict(list)
    for test in tests:
        groups[test.better, test.case.chunk, *test.case.choices.items()].append(test)
    indifferent = groups.pop(((), 0), [])
    first, *others = list(groups.values()) or [[]]
    return [indifferent + first, *others]


def trials(uses: Iterable[str], profile: DeviceProfile, math: str) -> list[Trial]:
    """Return the trials of `uses`, for an exported file to carry."""
    return [trial(batch, profile, math) for batch in _batches(tests_of(uses, profile)) if batch]


def trial(tests: Sequence[Test], profile: DeviceProfile, math: str) -> Trial:
    """Compile the cases of `tests` as one graph, and have the reference compute their answers."""
    results = [y for test in tests for y in test.case.results(*test.arguments)]
    inputs = list(dict.fromkeys(x for node in Graph([], results).nodes for x in node.inputs if not x.node))
    arrays = [x.array for x in inputs if isinstance(x, cases.Sample)]
    # Narrow floats come back as float32, because a loaded file has to do without ml_dtypes.
    graph = Graph(
        inputs, [apply("cast", y, dtype="float32") if y.dtype in dtypes.FLOATS else y for y in results]
    )
    last = tests[-1]  # If any test of a batch asks something of the compiler, this one does.
    options = Options(math, tuned=lambda product, a, b: dict(last.case.choices), chunk=last.case.chunk)
    profile = dataclasses.replace(_without(profile, last.better), compute_units=cases.COMPUTE_UNITS)
    lows, highs = zip(*map(_bounds, results, reference.run(graph, arrays)))
    data = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    return Trial(compile(graph, profile, (), options), data, list(lows), list(highs))


def _bounds(y: Value, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An op may err by a share of each result, and a sum by a share of the largest."""
    if y.dtype not in dtypes.FLOATS or y.primitive.kind is Kind.VIEW or y.primitive.exact or y.op == "cast":
        return expected, expected
    if y.primitive.kind is Kind.ELEMENTWISE:
        error = 1e-4 * (np.abs(expected) + 0.01)
    else:
        share = (
            settings.tolerance() if y.dtype == "float32" else NARROW_ULPS * float(dtypes.finfo(y.dtype).eps)
        )
        error = max(share, settings.tolerance()) * np.abs(expected).max()
    return (expected - error).astype(np.float32), (expected + error).astype(np.float32)


def _without(profile: DeviceProfile, names: Sequence[str]) -> DeviceProfile:
    return dataclasses.replace(profile, plain=tuple(sorted({*profile.plain, *names})))


@functools.cache
def _code_version() -> str:
    """Return what changes with any file that has a part in a kernel. Sizes and times are quick to read."""
    package = Path(__file__).parents[1]
    folders = [package / name for name in ("ir", "codegen", "skeletons", "compiler")]
    folders += [package.parent / f"{api}_kernels" for api in ("opencl", "cuda")]
    paths = sorted(
        os.path.join(parent, name)
        for folder in folders
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith(".py")
    )
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    return digest(repr(stamps).encode() if stamps else os.urandom(8))  # A frozen program has no such files.
