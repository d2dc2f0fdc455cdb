"""Ops that stay one node in a graph, so that a target may have a fused kernel for them.

Importing this package adds all of them to `ir.PRIMITIVES`, the table in which the compiler looks up each
node. It does not import Keras.
"""

from . import attention, attention_passes, fourier, masked_matmul, norms, softmax, top_k

__all__ = ["attention", "attention_passes", "fourier", "masked_matmul", "norms", "softmax", "top_k"]
