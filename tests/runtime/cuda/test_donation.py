"""Updates in place on the stand-in. tests/runtime/test_donation.py has the rest, on OpenCL."""

import numpy as np

from keras_gpubackend.runtime import selection
from tests.standin.harness import on_each_binding, pooled_device


@on_each_binding()
def test_a_replayed_step_updates_in_place_and_follows_the_copy_of_a_held_value():
    from tests.runtime.test_donation import REPLAYED, Counter

    with selection.use_device(pooled_device()):
        counter = Counter(REPLAYED)
        blocks, held = counter.blocks(), counter.variables[0].value
        for _ in range(3):
            counter.step()
        assert [x is y for x, y in zip(counter.blocks(), blocks)] == [False, True]
        assert set(np.unique(held)) == {REPLAYED} and counter.count() == REPLAYED + 3
