"""The primitives. `base.Primitive` lists the facts that each one declares.

Operands are passed by position and static parameters by keyword. Callers must pass hashable parameters
(tuples, never lists) and non-negative axes, and promote dtypes first. The vjp rules are in `transforms`.
"""

# ruff: noqa: F401
# Importing a module registers its primitives.
from keras_gpubackend.ir.primitives import control, depthwise, lowered, reductions, repair, views
from keras_gpubackend.ir.primitives.base import PRIMITIVES, Kind, Link, Type, Typed, broadcast_shapes, infer
from keras_gpubackend.ir.primitives.contractions import WORD_BITS, Padding
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS, ELEMENTWISE
