"""Converts users' data to tensors, and promotes dtypes by Keras's rules."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras.src.backend import config
from keras.src.backend.common import KerasTensor, KerasVariable, result_type, standardize_dtype

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.core.array import Array
from keras_gpubackend.core.tensor import DLPACK_HOST
from keras_gpubackend.ir import Dim, dtypes
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.runtime.selection import current_device

# Python numbers are weakly typed: they take the dtype of the other operand. NumPy's scalars keep their own.
_WEAK: dict[type, Any] = {bool: "bool", int: int, Dim: int, float: float}
_INT32_LIMIT = 2**31
_INTEGERS_64 = "int64", "uint64"
_WIDER_INTEGERS = "int16", "int32", "int64", "uint64"  # Tried in turn for an int that does not fit.


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def is_array(x: Any) -> bool:
    """Say whether `x` supports NumPy's array protocol or DLPack."""
    return hasattr(x, "__array__") or hasattr(x, "__dlpack__")


def to_dtype(dtype: Any) -> str:
    """Return the name of the supported type for any spelling that Keras accepts; None is `floatx`."""
    if type(dtype) is str and dtype in dtypes.ALL:
        return _allowed(dtype)
    name = standardize_dtype(dtype)
    if name == "string":
        raise _no_strings()
    return _allowed(dtypes.canonical(name))


def _allowed(dtype: str) -> str:
    return dtypes.narrowed(dtype) if config.x64_mode() == "off" else dtype


def convert_to_tensor(
    x: Any, dtype: Any = None, sparse: bool | None = None, ragged: bool | None = None
) -> Tensor:
    """Returns `x` itself if it is a tensor of that dtype, so that it keeps its mask. `sparse` is ignored.

    Unlike `cast`, this refuses to wrap the values of 64-bit integer data.
    """
    if ragged:
        raise no_ragged()
    dtype = None if dtype is None else to_dtype(dtype)
    if isinstance(x, KerasVariable):
        x = x.value
        if isinstance(x, Tensor):
            x.variable = None  # This is one read. Unlike `x.value`, a tape does not take it for the variable.
    if isinstance(x, Tensor):
        if x.dtype in _INTEGERS_64 and dtype in dtypes.INTEGERS and dtype != x.dtype:
            return bind("cast", x, dtype=dtype, checked=True)
        return x if dtype is None else lax.cast(x, dtype)
    if type(x) in _WEAK:
        return _scalar(x, dtype) if dtype else promote(x)[0]
    if isinstance(x, list | tuple) and _holds_tensors(x):
        return lax.stack([convert_to_tensor(item, dtype) for item in x] if dtype else promote(*x))
    array = to_host(x)
    if dtype is None and not hasattr(x, "dtype") and not is_array(x):  # A list of Python's numbers.
        if array.dtype == np.float64:
            dtype = to_dtype(None)
        elif array.dtype == np.int64:
            dtype = _dtype_to_fit("int32", [int(array.min(initial=0)), int(array.max(initial=0))])
    dtype = dtype or _allowed(dtypes.canonical(array.dtype))
    if array.dtype.kind in "iu" and array.itemsize == 8 and array.dtype != dtypes.NUMPY[dtype]:
        dtypes.check_fit(array, dtype)
    return Tensor.of(array, dtype)


def cast(x: Any, dtype: Any) -> Tensor:
    if dtype is not None and isinstance(x, np.ndarray | np.generic):
        return Tensor.of(to_host(x), to_dtype(dtype))
    is_tensor = isinstance(x, Tensor | KerasVariable) and dtype is not None
    return lax.cast(convert_to_tensor(x), to_dtype(dtype)) if is_tensor else convert_to_tensor(x, dtype)


def as_indices(x: Any) -> Tensor:
    """Return `x` as int32. A 64-bit integer saturates, so that one out of range stays out of range."""
    x = convert_to_tensor(x, None if is_array(x) else "int32")
    if x.dtype in _INTEGERS_64:
        x = lax.minimum(lax.maximum(x, -_INT32_LIMIT) if x.dtype == "int64" else x, _INT32_LIMIT - 1)
    return lax.cast(x, "int32")


def convert_to_numpy(x: Any) -> np.ndarray:
    if isinstance(x, KerasVariable):
        x = x.value
    if isinstance(x, Tensor):
        return x.numpy()
    return np.array(_for_numpy(x))


def promote(*operands: Any, also: Any = None) -> list[Tensor]:
    """Convert the operands to their common dtype. `also` takes part: `float` promotes integers to floats.

    float64 is merely NumPy's default, so NumPy data of that type counts as float32 next to a tensor of
    narrower floats. A NumPy scalar also does so next to narrower integers.
    """
    values = [x if type(x) is Tensor or type(x) in _WEAK else _operand(x, operands, also) for x in operands]
    types = [_WEAK.get(type(x)) or x.dtype for x in values]
    if types.count("float32") == len(types) and (also is None or also is float):  # This is most of all ops.
        return values
    settings = config.floatx(), config.x64_mode()
    dtype = _common_dtype(tuple(types), *settings)
    if also:  # As in Keras, 64-bit integers are promoted to float64.
        dtype = "float64" if dtype in _INTEGERS_64 else _common_dtype((*types, also), *settings)
    elif dtype in dtypes.INTEGERS:
        dtype = _dtype_to_fit(dtype, [x for x in values if not isinstance(x, Tensor)])
    return [lax.cast(x, dtype) if isinstance(x, Tensor) else _scalar(x, dtype) for x in values]


def _operand(x: Any, operands: Sequence[Any], also: Any) -> Tensor:
    if isinstance(x, np.ndarray | np.generic) and (x.dtype == np.float64 or (also and x.dtype == np.int64)):
        others = {y.dtype for y in operands if isinstance(y, Tensor | KerasVariable)}
        is_weak = not others.isdisjoint(dtypes.FLOATS if x.ndim else dtypes.ALL)
        if is_weak and others.isdisjoint(dtypes.TYPES_64_BIT) and also != "float64":
            return Tensor.of(x, "float32")
    return convert_to_tensor(x)


def _dtype_to_fit(dtype: str, integers: Sequence[int]) -> str:
    """Return `dtype` if it holds the `integers`, and else the narrowest type that holds those and `dtype`."""
    low, high = dtypes.extremes(dtype)
    if all(low <= n <= high for n in integers):
        return dtype
    least, most = min(low, *integers), max(high, *integers)
    for wider in map(_allowed, _WIDER_INTEGERS):
        low, high = dtypes.extremes(wider)
        if low <= least and most <= high:
            return wider
    return dtype  # The conversion will refuse them.


def floating(x: Any) -> Tensor:
    return promote(x, also=float)[0]


def to_device(x: Any, dtype: str | None = None) -> Tensor:
    """Convert data that a program is about to read, without keeping a copy on the host.

    64-bit data stays on the host for now, because the program may need it narrowed before the upload.
    """
    if isinstance(x, Tensor) or (device := current_device()) is None:
        return convert_to_tensor(x, dtype)
    array = to_host(x)
    dtype = dtype or _allowed(dtypes.canonical(array.dtype))
    if dtype in dtypes.TYPES_64_BIT:
        return Tensor(Array.on_host(array.astype(dtype, order="C")))
    device.check_size(array.shape, dtype)
    if array.dtype.kind in "iu" and array.itemsize == 8:
        dtypes.check_fit(array, dtype)
    return Tensor(Array.of_batch(device, array.astype(dtypes.NUMPY[dtype], copy=False)))


def to_host(x: Any) -> np.ndarray:
    """Return foreign data as a NumPy array of numbers, without a copy where that is possible."""
    if type(x) is not np.ndarray:
        x = _from_foreign(x)
    if x.dtype.kind in "USO":
        if x.dtype.kind != "O" or any(isinstance(item, str | bytes) for item in x.flat):
            raise _no_strings()
        x = np.array(x.tolist())  # A pandas frame of mixed columns holds its numbers as objects.
        if x.dtype.kind == "O":
            raise ValueError(f"Cannot make a tensor of {x.flat[0]!r}. Pass numbers, lists or arrays.")
    return x


def _from_foreign(x: Any) -> np.ndarray:
    if isinstance(x, KerasTensor):
        raise ValueError(
            f"{x} is symbolic and has no value. Pass it to layers and keras.ops functions only, or wrap "
            "this computation in a layer."
        )
    if type(x).__name__ == "RaggedTensor":
        raise no_ragged()
    try:
        return np.asarray(_for_numpy(x))
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise no_ragged() from None
        raise


def _library(x: Any) -> str:
    """Tells foreign tensors apart without importing their libraries."""
    return type(x).__module__.partition(".")[0]


def _for_numpy(x: Any) -> Any:
    """Return `x` as something that `np.asarray` accepts. DLPack is the last resort."""
    if _library(x) == "torch":
        return _from_torch(x)
    if _library(x) == "tensorflow" and type(x).__name__ == "SparseTensor":
        sparse = sys.modules["tensorflow"].sparse
        return sparse.to_dense(sparse.reorder(x))
    if _library(x) in ("scipy", "jax") and hasattr(x, "todense"):
        return x.todense()
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        return np.from_dlpack(x) if x.__dlpack_device__() == DLPACK_HOST else np.from_dlpack(x, device="cpu")
    return x


def _from_torch(x: Any) -> Any:
    if not hasattr(x, "detach"):
        return x
    x = x.detach().cpu().to_dense()
    return x.float().numpy().astype(dtypes.NUMPY["bfloat16"]) if "bfloat16" in str(x.dtype) else x.numpy()


def _holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        isinstance(x, Tensor | KerasVariable)
        or (isinstance(x, list | tuple) and _holds_tensors(x))
        or is_open(x)
        for x in items
        if type(x) not in _WEAK or type(x) is Dim
    )


def _scalar(x: float, dtype: str) -> Tensor:
    if type(x) is Dim and is_open(x):
        return lax.scalar(x, dtype)
    if dtype in ("float32", "int32") and -_INT32_LIMIT <= x < _INT32_LIMIT:
        return Tensor(Array.on_host(np.array(x, dtypes.NUMPY[dtype])))
    if dtype in dtypes.INTEGERS and (isinstance(x, int) or math.isfinite(x)):
        dtypes.check_fit(np.array(int(x), object), dtype)
    return Tensor.of(float(x) if dtype in dtypes.FLOATS else x, dtype)


@functools.cache
def _common_dtype(types: tuple[Any, ...], floatx: str, x64_mode: str) -> str:
    """Keras's answer depends on the two settings, so they are part of the cache's key."""
    strong = {dtype for dtype in types if dtype is not int and dtype is not float}
    if len(strong) == 1 and (dtype := next(iter(strong))) in dtypes.FLOATS:
        return _allowed(dtype)  # Keras refuses float8 even with itself.
    dtype = dtypes.canonical(result_type(*types))
    if dtype == "float32" and floatx == "float64" and set(types).isdisjoint(dtypes.FLOATS):
        return _allowed(floatx)  # Keras would round Python's floats to float32, whatever `floatx` is.
    # Under a 16-bit floatx Keras would make Python's integers int16, too narrow for a size.
    return "int32" if dtype == "int16" and set(types) <= {int, "bool"} else dtype


def no_ragged() -> ValueError:
    return ValueError(
        "The gpubackend backend has no ragged tensors. Pad the rows to one length with "
        "keras.utils.pad_sequences, and mask the padding."
    )


def _no_strings() -> TypeError:
    return TypeError(
        "The gpubackend backend has no tensors of strings. Turn text into integers before the model, for "
        "example with TextVectorization or StringLookup in the data pipeline."
    )


def virtual_zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
    """Return zeros that take no memory."""
    return Tensor(Array.on_host(np.broadcast_to(np.zeros((), dtypes.NUMPY[dtypes.canonical(dtype)]), shape)))
