"""Each skeleton's indices have the ranges that it promises the generator, and stay within its buffers."""

import re

import pytest

from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.engine import self_test
from keras_gpubackend.runtime import limits
from tests.support import promises, skeletons
from tests.support.poison import PoisonedDevice

SNAPSHOT = re.compile(r"const \w+ (\w+) =")
# A variable, or one of its lanes, before an assignment operator; or an output of inline assembly.
ASSIGNED = re.compile(r'(?<![*\w])(?<!\w )(\w+)(?:\.\w+)? ?(?:[-+*/&|^]?=(?!=)|\+\+|--)|"[=+]\w"\((\w+)')


@pytest.mark.parametrize("name", ["cpu-16", "mali-t860", "mali-g610", "intel-hd630", "tesla-t4", "h100"])
def test_no_kind_of_kernel_assigns_to_a_snapshot(name):
    """This reads the text, so it needs no build, and also covers the kernels that no device here can run."""
    profile = skeletons.profile_like(limits.SAFE, name) if "cpu" in name else limits.published(name)
    kinds = {kind for skeleton in target_for(profile).skeletons.values() for kind in skeleton.cases}
    uses = {f"{kind}:{dtype}" for kind in kinds for dtype in ("float32", "float16")}
    with promises.asserting():
        tests = self_test.known_answers(uses, profile, "default")
    kernels = [kernel for test in tests for kernel in test.executable.kernels()]
    functions = [(kernel.name, text) for kernel in kernels for text in (kernel.source, *kernel.helpers)]
    assert any(SNAPSHOT.search(text) and ASSIGNED.search(text) for _, text in functions)
    for kernel, text in functions:
        assert {a or b for a, b in ASSIGNED.findall(text)} & set(SNAPSHOT.findall(text)) == set(), kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", skeletons.PROFILES)
def test_the_skeletons_keep_their_promises(profile):
    device = skeletons.trusted(PoisonedDevice(skeletons.imitating(profile)))
    with promises.asserting() as broken:
        kernels = skeletons.run_all(device)
    assert all("broken" in "".join([kernel.source, *kernel.helpers]) for kernel in kernels)
    assert (broken, device.overruns()) == ([], [])
