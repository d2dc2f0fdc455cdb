"""From a seed to a program, and from a program to its verdict."""

import contextlib
import dataclasses
import functools
import traceback
from random import Random
from unittest import mock

from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.fitting import input_bytes
from keras_gpubackend.engine import self_test
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.selection import open_device, use_device
from tests.fuzz import functions, large, models, prelude, worker
from tests.fuzz.oracle import Oracle
from tests.support import promises, skeletons
from tests.support.poison import PoisonedDevice

FAMILIES = ("cpu-4", "cpu-8", "cpu-16", "cpu-16", "mali-t628", "mali-g610", "intel-hd630", "intel-hd630")
FAMILIES += ("cpu-8", "videocore-iv", "amd-rx5500xt")
# A model has several times a function's kernels, and an eager run builds a program for each op and shape.
MODELS, EAGER_FUNCTIONS, EAGER_MODELS = 0.06, 0.07, 0.03
LARGE_MODELS = 0.15
# Kernels and memory as users have them; those kernels among poison; kernels that also assert their promises;
# and kernels among poison, in plans that must fit less memory.
GUARDS = ("bare", "poison", "asserts", "asserts", "tight", "tight")
BUDGET = 2**27  # For the reference's run of a whole program, as in `large.budget`.


@functools.cache
def _device(family, guard):
    """Each guard has its own, since eager ops keep their programs by device."""
    device = skeletons.imitating(family) if family in FAMILIES else open_device(family)
    if family in FAMILIES:  # Each family's skeletons must be right on a device that has the 64-bit types.
        device.profile = dataclasses.replace(device.profile, missing_types=())
    return skeletons.trusted(device if guard == "bare" else PoisonedDevice(device))


def generate(seed):
    rng, is_large = Random(seed), worker.is_large(seed)
    family, guard = rng.choice(FAMILIES), rng.choice(GUARDS)
    is_model = rng.random() < (LARGE_MODELS if is_large else MODELS)
    eager_too = rng.random() < (EAGER_MODELS if is_model else EAGER_FUNCTIONS)
    while True:
        with use_device(None):
            source = (models if is_model else functions).program(rng, 1 if eager_too else 3, is_large)
        if not is_large or _is_affordable(source):
            break
    kind = "large-" * is_large + ("model" if is_model else "function")
    return worker.Program(kind, settings.device() or family, guard, eager_too, source)


def _is_affordable(source):
    try:
        with large.budget(BUDGET):
            prelude.run(source, None, eagerly=True)
    except Exception as error:  # Any other is for `judge` to report.
        return not isinstance(error, large.TooCostly)
    return True


@contextlib.contextmanager
def _short_of_memory(source):
    """Plan each graph for a part of the scratch memory that it wants. If it cannot fit, it still runs."""
    share = Random(source).uniform(0.3, 0.9)

    def tightly(graph, profile, invariant, options, templates):
        roomy = compile(graph, profile, invariant, options)
        limit = roomy.peak_bytes(input_bytes(graph)) - int((1 - share) * sum(roomy.main.scratch))
        return (
            compile(graph, profile, invariant, options._replace(memory=limit))
            if roomy.main.scratch
            else roomy
        )

    with mock.patch.object(self_test, "compile", tightly):
        yield


def judge(program):
    """Return the verdict and its reason."""
    device = _device(program.family, program.guard)
    guards = {"asserts": promises.asserting, "tight": functools.partial(_short_of_memory, program.source)}
    with guards.get(program.guard, contextlib.nullcontext)() as broken:
        verdict = _compare(program, device)
    if broken:
        return "broken", "; ".join(broken)
    if verdict[0] == "ok" and program.guard != "bare" and (sizes := device.overruns()):
        return "broken", f"a kernel wrote past the end of buffers of {sizes} bytes"
    return verdict


def _compare(program, device):
    source = program.source
    try:
        eager = Oracle(lambda: prelude.run(source, None, eagerly=True))
    except Exception as error:
        return "invalid", _described(error)
    # A traced branch sums its own gradients first, and an eager one does not. With halves that order shows.
    order_shows = "with_gradients" in source and "float16" in source
    for mode in ["compiled", "eager"][: 1 + program.eager_too]:
        try:
            results, oracle = prelude.run(source, device, eagerly=mode == "eager"), eager
            if order_shows and mode == "compiled":
                oracle = Oracle(lambda: prelude.run(source, None, eagerly=False))
        except Exception as error:
            return "error", f"{mode}: {_described(error)}"
        if objection := oracle.objection(results):
            return "wrong", f"{mode}: {objection}"
    return "ok", ""


def _described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "/".join(frame.filename.split("/")[-2:])
    text = " ".join(str(error).split())
    text = text[max(text.find(" error: "), 0) :]  # Of a compiler's log, start at the first complaint.
    return f"{type(error).__name__} at {place}:{frame.lineno}: {text.strip()[:400]}"
