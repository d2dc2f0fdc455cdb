"""The intermediate representation (IR): an immutable, typed graph of a few primitives, like a jaxpr."""

# ruff: noqa: F401
from keras_gpubackend.ir.dim import Dim, Shape, is_dynamic, nominal, to_static
from keras_gpubackend.ir.graph import Graph, Node, Value, apply, apply_many, constant, origin
from keras_gpubackend.ir.primitives import PRIMITIVES, Kind, Type, Typed
