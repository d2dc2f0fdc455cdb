"""Tensors, and `bind`, through which every primitive is either run eagerly or traced."""

# ruff: noqa: F401
from keras_gpubackend.core.cell import Cell
from keras_gpubackend.core.tensor import Tensor, TracedValueError
from keras_gpubackend.core.trace import Tape, Trace, bind, bind_many, current_trace, replay
