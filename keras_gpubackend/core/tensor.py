"""The tensor that users hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core.array import Array
from keras_gpubackend.ir import dtypes

DLPACK_HOST = 1, 0  # DLPack's device type kDLCPU, and the device index.


class TracedValueError(TypeError):
    """Python needed the concrete value of a traced tensor."""


class Tensor:
    """An immutable array. `value` is an `Array` in eager mode, or an `ir.Value` of `trace` while tracing.

    Each op returns a new object, because tapes tell tensors apart by identity and Keras attaches masks to
    them. `lax` adds plain arithmetic operators, and `src.operators` adds indexing and Keras's promotion.
    """

    __array_priority__ = 100  # This makes `ndarray + tensor` call the tensor's operator.

    variable: Any = None  # The Keras variable whose `value` this is.

    if TYPE_CHECKING:  # These operators are added later, as the docstring says.

        def _binary(self, other: Any) -> Tensor: ...

        def __neg__(self) -> Tensor: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _binary
        __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = _binary

    def __init__(self, value: Array | ir.Value, trace: Any = None) -> None:
        self.value, self.trace = value, trace
        self.shape: ir.Shape = value.shape
        self.dtype: str = value.dtype

    @staticmethod
    def of(data: Any, dtype: str | None = None) -> Tensor:
        """Copy a number, a nested list or a NumPy array into a tensor. Only `dtype` makes it 64-bit."""
        array = np.asarray(int(data) if type(data) is ir.Dim else data)  # NumPy would read a `Dim` unnoticed.
        target = dtypes.NUMPY[dtype or dtypes.narrowed(dtypes.canonical(array.dtype))]
        with np.errstate(all="ignore"):
            return Tensor(Array.on_host(array.astype(target, order="C")))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> Array:
        if isinstance(self.value, ir.Value):
            raise TracedValueError(
                f"{self} has no value, because it belongs to a function that is being compiled. Use "
                "keras.ops.cond, where or while_loop to act on values, or compile with run_eagerly=True."
            )
        return self.value

    def numpy(self) -> np.ndarray:
        """Return a copy of the values."""
        values = self.array.numpy()
        return values.copy() if self.array.is_on_host else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Export a copy in host memory, because the consumer may write to it and tensors are immutable."""
        if copy is False:
            raise BufferError(
                "A tensor is immutable, so DLPack can only hand over a copy. Leave out copy=False."
            )
        if dtypes.NUMPY[self.dtype].kind not in "biuf" or self.dtype.startswith("float8"):
            raise BufferError(f"NumPy cannot put {self.dtype} into DLPack. Cast the tensor to float32 first.")
        return self.numpy().__dlpack__(**{key: x for key, x in options.items() if x is not None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST

    def item(self, *index: int) -> Any:
        return self.array.numpy().item(*index)

    def __bool__(self) -> bool:
        return bool(self.array.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.shape:
            raise TypeError(f"Only an integer scalar can be an index, not {self.dtype} of {self.shape}.")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no len().")
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        return Tensor.of, (self.numpy(), self.dtype)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return repr(self) if self.trace else str(self.array.numpy())

    def __repr__(self) -> str:
        if self.trace:
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        return f"Tensor({np.array2string(self.array.numpy(), prefix='Tensor(')}, dtype={self.dtype})"
