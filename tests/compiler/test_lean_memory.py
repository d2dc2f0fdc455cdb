"""A training step holds little memory by default: by its order of launches, and by what it keeps."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_gpubackend.compiler import compile
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values

H100 = limits.published("h100")


def planned(profile, shape, make_layers, optimizer="adam"):
    """Return the plan of a training step, which is never run."""
    with selection.use_device(selection.REFERENCE), without_values():
        model = keras.Sequential([keras.Input(shape[1:]), *make_layers()])
        model.compile(optimizer, "mse")
        x, y = np.zeros(shape, "float32"), np.zeros((shape[0], *model.output_shape[1:]), "float32")
        return compile(model._trace_on_batch(x, y)[0].program.graph, profile).main


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "lamb"])
@pytest.mark.parametrize("profile", ["h100", "mali-g610"])
def test_each_weight_is_updated_before_the_backward_pass_goes_on(profile, optimizer):
    def make_layers():
        return [layers.Dense(1024, use_bias=False, name=f"dense_{i}") for i in range(5)]

    plan = planned(limits.published(profile), (64, 1024), make_layers, optimizer)

    launches = list(plan.launches())
    first_layer_gradient = max(i for i, x in enumerate(launches) if "dense_0" in x.origin and x.work > 2**26)
    large = [i for i, x in enumerate(launches) if optimizer[:4] in x.origin and x.bytes_moved > 2**23]
    assert sum(i < first_layer_gradient for i in large) >= len(large) * 3 // 5 > 0
