"""Each skeleton's indices have the ranges that it promises the generator, and stay within its buffers."""

import pytest

from tests.support import promises, skeletons
from tests.support.poison import PoisonedDevice


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", skeletons.PROFILES)
def test_the_skeletons_keep_their_promises(profile):
    device = skeletons.trusted(PoisonedDevice(skeletons.imitating(profile)))
    with promises.asserting() as broken:
        kernels = skeletons.run_all(device)
    assert all("broken" in "".join([kernel.source, *kernel.helpers]) for kernel in kernels)
    assert (broken, device.overruns()) == ([], [])
