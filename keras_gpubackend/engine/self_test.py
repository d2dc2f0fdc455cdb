"""The self-test: before a GPU first uses a kind of kernel or an elementwise op, it runs a test case for it.

Each kernel lists the kinds and ops that it `uses`. Cases that have not yet passed are joined into as few
graphs as possible, since building is what takes time. Only a graph that fails is bisected. The kernel variant
or feature at fault is added to the profile's `disabled`, so that the compiler avoids it.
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
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.compiler.pipeline import compile
from keras_gpubackend.compiler.targets import FEATURES, target_for
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.errors import DeviceError, DeviceWarning, ProfileChanged
from keras_gpubackend.ir import Graph, Kind, Value, apply, dtypes, origin
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.build.cache import digest
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution.known_answers import (
    PASSED,
    WRONG,
    KnownAnswers,
    Outcomes,
    is_tested,
    pass_key,
)
from keras_gpubackend.skeletons import cases
from keras_gpubackend.target import Case, Options
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import DeviceProfile

OP_TOLERANCES = 1e-4, 1e-5  # Relative and absolute, for each result of an elementwise op.
FLOAT64_TOLERANCE = 1e-12  # As a share of the largest result.
NARROW_ULPS = 4  # The error allowed of a narrow float's sum, in units of the largest result's last place.
REPORT = "`python -m keras_gpubackend doctor` repeats the test; please report this with what it prints."

# The uses that have passed, by their key in the cache, which may not be writable.
_passed: weakref.WeakKeyDictionary[Device, dict[str, set[str]]] = weakref.WeakKeyDictionary()


class Test(NamedTuple):
    """A case with its arguments. The `better` variants must be disabled, or the compiler would pick them."""

    name: str
    case: Case
    arguments: tuple[str, ...]
    better: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} ({' to '.join(dict.fromkeys(self.arguments[-2:]))})"


class Failure(NamedTuple):
    subject: str
    outcome: str
    disables: tuple[str, ...] | None  # None if nothing helps, and empty if no one case is at fault.

    def __str__(self) -> str:
        if self.disables is None:
            return f"{self.subject} {self.outcome}, and there is no simpler kernel to use"
        if not self.disables:
            remedy = "check your model with `python -m keras_gpubackend check`"
            return f"{self.subject} {self.outcome} together but not separately, so {remedy}"
        variants = " and ".join(self.disables)
        return f"{self.subject} {self.outcome}, so slower kernels take the place of {variants}"


def compile_tested(
    graph: Graph,
    device: Device,
    invariant: Collection[int],
    options: Options,
    templates: Templates | None = None,
) -> Executable:
    """Compile `graph` to kernels whose cases are right on `device`, or raise `DeviceError`."""
    if not is_tested(device):
        return compile(graph, device.profile, invariant, options, templates)
    tester = Tester(device, options.math)
    while True:
        executable = compile(graph, profile := tester.profile, invariant, options, templates)
        with contextlib.suppress(ProfileChanged):  # The device now has a lower work-group limit.
            tester.run_new(executable.kernels())
        if tester.failures and tester.failures[-1].disables is None:
            raise DeviceError(
                f"{device} cannot compute this correctly: in its self-test, {tester.failures[-1]}. Update "
                f"its driver, or choose another device with GPUBACKEND_DEVICE. {REPORT}"
            )
        if tester.profile == profile:
            break
    if tester.failures:
        device.profile, failures = profile, "; ".join(map(str, tester.failures))
        warnings.warn(f"In the self-test of {device}, {failures}. {REPORT}", DeviceWarning, stacklevel=2)
    return executable


class Tester:
    """Runs tests on one device, and collects their failures. For `repeats`, see `Outcomes`."""

    def __init__(self, device: Device, math: str, repeats: bool = False) -> None:
        self._device, self._math, self._outcomes = device, math, Outcomes(device, repeats)
        self.failures: list[Failure] = []

    @property
    def profile(self) -> DeviceProfile:
        return _without(self._device.profile, [name for x in self.failures for name in x.disables or ()])

    def run_new(self, kernels: Sequence[Kernel]) -> None:
        """Test those uses of `kernels` that have not passed with this profile and this code."""
        # Some drivers report the memory that happens to be free.
        profile = dataclasses.replace(self.profile, memory_bytes=0, max_buffer_bytes=0, measured=None)
        cache = self._device.library.cache
        key = pass_key(self._device, f"{_code_version()} {profile} {self._math}")
        if (passed := _passed.setdefault(self._device, {}).get(key)) is None:
            found = cache.find(key)
            passed = _passed[self._device][key] = set(found[1].decode().splitlines() if found else ())
        if (new := uses_of(kernels) - passed) and not self.run(new, kernels):
            passed |= new
            cache.store([key], "\n".join(sorted(passed)).encode())

    def run(self, uses: Iterable[str], upcoming: Iterable[Kernel] = ()) -> list[Failure]:
        """Test `uses` until one fails with no fallback, and return the new failures."""
        before, batches = len(self.failures), _batches(_tests(uses, self.profile))
        tests = [_compiled(batch, self.profile, self._math) for batch in batches]
        for batch, outcome in zip(batches, self._outcomes.of(tests, upcoming)):
            if outcome != PASSED and not self._search(batch):
                break
        return self.failures[before:]

    def _outcome(self, tests: Sequence[Test], without: Sequence[str] = ()) -> str:
        return self._outcomes.of([_compiled(tests, _without(self.profile, without), self._math)])[0]

    def _search(self, tests: Sequence[Test]) -> bool:
        """Find the failing tests, disabling each one's cause in turn. Say whether all have a fallback."""
        tests = [test for test in tests if test.case.variant not in self.profile.disabled]
        if not tests or (outcome := self._outcome(tests)) == PASSED:
            return True
        if len(tests) == 1:
            self.failures.append(Failure(str(tests[0]), outcome, remedy := self._remedy(tests[0])))
            return remedy is not None
        before = len(self.failures)
        if not all(map(self._search, _parts(tests))):
            return False
        if outcome == WRONG and len(self.failures) == before:  # Perhaps a race, or too long a kernel.
            self.failures.append(Failure(", ".join(dict.fromkeys(test.name for test in tests)), outcome, ()))
        return True

    def _remedy(self, test: Test) -> tuple[str, ...] | None:
        if test.case.variant:
            return (test.case.variant,)
        features = tuple(name for name in FEATURES if name not in self.profile.disabled)
        choices = [*((name,) for name in features), features]
        return next((names for names in choices if self._outcome([test], names) == PASSED), None)


def uses_of(kernels: Iterable[Kernel]) -> set[str]:
    return {use for kernel in kernels for use in kernel.uses}


def known_answers(uses: Iterable[str], profile: DeviceProfile, math: str) -> list[KnownAnswers]:
    """Return the tests of `uses` as data, for an exported file to carry."""
    return [_compiled(batch, profile, math) for batch in _batches(_tests(uses, profile))]


def _tests(uses: Iterable[str], profile: DeviceProfile) -> list[Test]:
    """Return the tests of `uses`, each after those that it relies on: loads and stores, ops, the rest."""
    tables = {kind: row.cases for row in target_for(profile).skeletons.values() for kind in row.cases}
    tests: list[Test] = []
    for name, *types in (use.split(":") for use in sorted(uses)):
        if name in tables:
            case, variants = tables[name][name], [each.variant for each in tables[name].values()]
            better = tuple(dict.fromkeys(variants[: variants.index(case.variant)]))
            is_own = case.by_dtype or types[0] in dtypes.TYPES_64_BIT
            test = Test(name, case, (types[0] if is_own else "float32",), better)
        else:
            test = Test(name, Case(cases.elementwise), (name, *types))
        if all(test[1:] != other[1:] for other in tests):
            tests.append(test)
    return sorted(
        tests, key=lambda test: (test.name != "elementwise", test.name in tables, bool(test.case.variant))
    )


def _batches(tests: Sequence[Test]) -> list[list[Test]]:
    """Tests can share a graph unless they ask different things of the compiler."""
    groups: dict[Any, list[Test]] = defaultdict(list)
    for test in tests:
        groups[test.better, test.case.chunk, *test.case.choices.items()].append(test)
    indifferent = groups.pop(((), 0), [])
    first, *others = list(groups.values()) or [[]]
    return [batch for batch in (indifferent + first, *others) if batch]


def _parts(tests: Sequence[Test]) -> list[Sequence[Test]]:
    """Elementwise tests are many and seldom fail, so they are bisected. Each other test runs alone."""
    count = sum(test.name == "elementwise" or test.case.results is cases.elementwise for test in tests)
    if count == len(tests):
        return [tests[: count // 2], tests[count // 2 :]]
    return [tests[:count], *([test] for test in tests[count:])]


def _compiled(tests: Sequence[Test], profile: DeviceProfile, math: str) -> KnownAnswers:
    """Compile the cases of `tests` as one graph, and have the reference compute their answers."""
    token = origin.set("the self-test")  # Not the layer that happens to be running.
    try:
        return _with_answers(tests, profile, math)
    finally:
        origin.reset(token)


def _with_answers(tests: Sequence[Test], profile: DeviceProfile, math: str) -> KnownAnswers:
    # The heavy cases come first, so that a matmul's split-K reduction can share a kernel with the rest.
    results = [y for test in reversed(tests) for y in test.case.results(*test.arguments)]
    # Results are compared as floats, which would hide a 64-bit integer's low bits.
    results += [apply("cast", y, dtype="uint32") for y in results if y.dtype in ("int64", "uint64")]
    inputs = list(dict.fromkeys(x for node in Graph([], results).nodes for x in node.inputs if not x.node))
    arrays = [x.array for x in inputs if isinstance(x, cases.Sample)]
    # Narrow floats come back as float32, because a loaded file has to do without ml_dtypes.
    outputs = [apply("cast", y, dtype="float32") if y.dtype in NARROW_FLOATS else y for y in results]
    graph = Graph(inputs, outputs)
    last = tests[-1]  # If any test asks something of the compiler, this one does.
    options = Options(math, tuned=lambda problem, a, b: dict(last.case.choices), chunk=last.case.chunk)
    # On a small device whose launches and copies cost nothing, small cases take the paths of large work.
    free = dataclasses.replace(profile.peak, bandwidth=np.inf, launch_seconds=0)
    profile = dataclasses.replace(
        _without(profile, last.better), compute_units=cases.COMPUTE_UNITS, peak=free
    )
    data = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    answers = reference.run(graph, arrays)
    tolerances = np.array(list(map(_tolerances, results, answers)))
    return KnownAnswers(compile(graph, profile, (), options), data, answers, tolerances)


def _tolerances(y: Value, answer: np.ndarray) -> tuple[float, float]:
    """An elementwise op's tolerance is relative to each result, and a sum's to the largest result."""
    narrows = y.op == "cast" and y.dtype != "float32"
    if y.dtype not in dtypes.FLOATS or y.primitive.kind is Kind.VIEW or y.primitive.exact or narrows:
        return 0.0, 0.0
    if y.dtype == "float64":
        return 0.0, FLOAT64_TOLERANCE * float(np.abs(answer).max())
    if y.primitive.kind is Kind.ELEMENTWISE:
        return OP_TOLERANCES
    rounding = NARROW_ULPS * 2.0 ** -NARROW_FLOATS[y.dtype][1] if y.dtype in NARROW_FLOATS else 0
    return 0.0, max(settings.tolerance(), rounding) * float(np.abs(answer).max())


def _without(profile: DeviceProfile, names: Sequence[str]) -> DeviceProfile:
    return dataclasses.replace(profile, disabled=tuple(sorted({*profile.disabled, *names})))


@functools.cache
def _code_version() -> str:
    """Return a hash of the sizes and times, which are quick to read, of the files that generate kernels."""
    package = Path(__file__).parents[1]
    folders = [package / name for name in ("ir", "codegen", "skeletons", "compiler", "composites", "target")]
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
