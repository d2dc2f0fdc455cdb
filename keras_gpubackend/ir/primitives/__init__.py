"""The primitives. `base.Primitive` lists the facts that each one declares.

Operands are passed by position and static parameters by keyword. Callers must pass hashable parameters
(tuples, never lists) and non-negative axes, and promote dtypes first. The vjp rules are in `transforms`.
"""

from keras_gpubackend.ir.primitives import control, depthwise, lowered, reductions, repair, views  # noqa: F401 - They register.
from keras_gpubackend.ir.primitives.base import PRIMITIVES, Kind, Link, Type, Typed, broadcast_shapes, infer
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS, ELEMENTWISE
from keras_gpubackend.ir.primitives.products import WORD_BITS, Padding

__all__ = [
    "COMPARISONS",
    "ELEMENTWISE",
    "PRIMITIVES",
    "WORD_BITS",
    "Kind",
    "Link",
    "Padding",
    "Type",
    "Typed",
    "broadcast_shapes",
    "infer",
]
