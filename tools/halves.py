"""Multiplies halves on the device. Tensor cores that fail their self-test only warn; here that fails."""

import os
import warnings

import numpy as np
from keras import ops

from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime.selection import current_device

if __name__ == "__main__":
    os.environ["GPUBACKEND_STRICT"] = "1"
    device = current_device()
    warnings.simplefilter("error", DeviceWarning)
    rng = np.random.default_rng(0)
    a, b = rng.integers(-1, 2, (150, 200)), rng.integers(-1, 2, (200, 137))  # Every sum is exact.
    for dtype in ("float16", "bfloat16"):
        product = ops.matmul(ops.cast(a, dtype), ops.cast(b, dtype))
        np.testing.assert_array_equal(ops.convert_to_numpy(ops.cast(product, "float32")), a @ b)
        print(f"{dtype}: ok")
    print("tensor cores:", "on" if device and device.profile.compute_capability >= (8, 0) else "off")
