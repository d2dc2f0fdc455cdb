"""`keras.ops.numpy`, with the results, dtypes and gradients that it has on JAX.

Every op is built from `core.lax` and returns a new tensor object. For an op that is missing here, Keras has
its own implementation in terms of these.
"""

# ruff: noqa: F401, F403
from keras_gpubackend.src.ops.linalg import slogdet
from keras_gpubackend.src.ops.numpy.arithmetic import *
from keras_gpubackend.src.ops.numpy.contraction import *
from keras_gpubackend.src.ops.numpy.counting import *
from keras_gpubackend.src.ops.numpy.creation import *
from keras_gpubackend.src.ops.numpy.joining import *
from keras_gpubackend.src.ops.numpy.logic import *
from keras_gpubackend.src.ops.numpy.mapping import *
from keras_gpubackend.src.ops.numpy.matrices import *
from keras_gpubackend.src.ops.numpy.reductions import *
from keras_gpubackend.src.ops.numpy.selection import *
from keras_gpubackend.src.ops.numpy.shapes import *
from keras_gpubackend.src.ops.numpy.transcendental import *
