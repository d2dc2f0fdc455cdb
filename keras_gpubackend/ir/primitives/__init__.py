"""Every primitive, with all that the passes may ask of it: see `base.Primitive`.

Operands go by position and static parameters by keyword. Parameters are hashable (tuples, never lists), axes
are non-negative, and dtypes never promote: the callers see to all three. Gradients are in `transforms`.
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
