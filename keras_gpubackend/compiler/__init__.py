"""From a graph to a plan: simplify, lower, fuse, generate kernels, place buffers."""

from keras_gpubackend.compiler.program import Program

__all__ = ["Program"]
