"""Keeps Keras from importing TensorFlow just to look at a shape.

Keras asks whether each shape given as a list is a `tf.TensorShape`, and imports TensorFlow to find out if
that is installed: seconds and hundreds of megabytes, at the first `a + b` of a functional model. No such
shape can exist before TensorFlow has been imported, so the answer is the same without.
"""

import sys
from typing import Any

from keras.src.backend.common import standardization
from keras.src.utils.module_utils import tensorflow


class _OnceImported:
    @property
    def available(self) -> bool:
        return "tensorflow" in sys.modules and tensorflow.available

    def __getattr__(self, name: str) -> Any:
        return getattr(tensorflow, name)


standardization.tf = _OnceImported()
