"""What `keras_gpubackend` offers beyond Keras's own interface."""

from collections.abc import Callable
from typing import Any

from keras_gpubackend.src.derivatives import value_and_grad
from keras_gpubackend.src.exporting import export
from keras_gpubackend.src.jit import Jit
from keras_gpubackend.src.printing import debug_print
from keras_gpubackend.src.tape import GradientTape
from keras_gpubackend.src.user_kernel import kernel

__all__ = ["GradientTape", "debug_print", "export", "jit", "kernel", "value_and_grad"]


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function or a method, with the variables that it reads and assigns.

    Tensors and arrays among the arguments, nested or not, are the program's inputs. Any other argument is
    static: the Python body runs once for each combination of static values, shapes and dtypes, and later
    calls run the compiled program alone. Assignments to variables take effect together, when a call ends.

    A function that needs a tensor's value in Python runs op by op after one warning, or raises under
    `GPUBACKEND_STRICT=1`.
    """
    if not callable(function):
        raise TypeError(f"jit needs a function, not {function!r}. Write @keras_gpubackend.jit above one.")
    return Jit(function)
