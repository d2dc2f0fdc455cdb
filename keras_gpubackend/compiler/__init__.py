"""From a graph to an executable: lower, fuse, generate kernels and assign buffers. It opens no device."""

from keras_gpubackend.compiler.pipeline import compile

__all__ = ["compile"]
