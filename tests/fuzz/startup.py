"""What a worker does before all else. Workers are forked from a process that has imported this."""

import os
import sys
import warnings

os.environ.update(
    KERAS_BACKEND="gpubackend", GPUBACKEND_STRICT="1", GPUBACKEND_TUNE="0", OPENBLAS_NUM_THREADS="1"
)
# Keras imports these if it can, which takes seconds.
sys.modules.update(dict.fromkeys(["tensorflow", "jax", "torch", "matplotlib", "scipy", "pandas"]))
warnings.simplefilter("ignore")

import keras_gpubackend  # noqa: E402, F401 - It must come before Keras.
from tests.fuzz import programs  # noqa: E402, F401
