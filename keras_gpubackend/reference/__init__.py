"""Runs graphs with the primitives' NumPy implementations. It is the kernels' oracle, and also a device."""

from keras_gpubackend.reference.interpreter import evaluate, run  # noqa: F401
