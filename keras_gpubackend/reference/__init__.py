"""Every primitive in plain NumPy: the oracle for the kernels, and a device of its own.

Results may be views of the operands, with any strides. Nothing here changes an operand.
"""

from keras_gpubackend.reference.interpreter import evaluate, run

__all__ = ["evaluate", "run"]
