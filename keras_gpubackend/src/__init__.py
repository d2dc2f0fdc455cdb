"""What Keras loads for `KERAS_BACKEND=gpubackend`."""

from keras.src.backend.common import get_keras_mask, set_keras_mask

from keras_gpubackend.runtime import selection

# `operators` and `patches` are imported for their effects.
from keras_gpubackend.src import distribution_lib, operators, ops, patches, random, rnn  # noqa: F401
from keras_gpubackend.src.scopes import device_scope, name_scope
from keras_gpubackend.src.symbolic import compute_output_spec
from keras_gpubackend.src.variable import Variable

selection.expect_builds()  # Most of Keras's import is still to come.

# A batch's logs are immutable tensors, so Keras may read them on a worker thread during the next step.
IS_THREAD_SAFE = True
SUPPORTS_COMPLEX_DTYPES = False
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]
