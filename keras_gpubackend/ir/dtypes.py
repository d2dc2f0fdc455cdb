"""The element types. They are named by strings, as in Keras."""

import functools
import importlib

import numpy as np

FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64")
SIGNED = ("int32", "int16", "int8", "int64")
UNSIGNED = ("uint32", "uint16", "uint8", "uint64")
INTEGERS = SIGNED + UNSIGNED
ALL = (*FLOATS, *INTEGERS, "bool")
# Maps each 64-bit type to its 32-bit counterpart.
TYPES_64_BIT = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class _NumPyTypes(dict[str, np.dtype]):
    """Imports ml_dtypes only when one of its types is used, so that exported models can run without it."""

    def __missing__(self, name: str) -> np.dtype:
        if name in FLOATS and name not in np.sctypeDict:
            importlib.import_module("ml_dtypes")
        return self.setdefault(name, np.dtype(name))


NUMPY = _NumPyTypes()


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy recomputes this in Python on every access.


LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127


def finfo(dtype: str) -> np.finfo:
    return importlib.import_module("ml_dtypes").finfo(NUMPY[dtype])


def canonical(dtype: str | np.dtype) -> str:
    """Return the name of `dtype`, or raise TypeError if tensors cannot have it."""
    name = dtype if isinstance(dtype, str) else _name(dtype)
    if name not in ALL:
        remedy = "a pair of real tensors" if name.startswith("complex") else f"one of {', '.join(ALL)}"
        raise TypeError(f"The gpubackend backend has no tensors of dtype {name}. Use {remedy}.")
    return name


def narrowed(dtype: str) -> str:
    return TYPES_64_BIT.get(dtype, dtype)


def accumulator(dtype: str) -> str:
    """Return the type of 32 bits or more in which values of `dtype` are multiplied and summed."""
    return dtype if dtype in TYPES_64_BIT or dtype == "uint32" else "float32" if dtype in FLOATS else "int32"


def working_float(*dtypes: str) -> str:
    """Return the type for a formula of several steps, so that a narrow result is rounded only once."""
    return "float64" if "float64" in dtypes else "float32"


@functools.cache
def extremes(dtype: str) -> tuple[float, float]:
    """Return the lowest and the highest value of `dtype`."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == "bool":
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def check_fit(integers: np.ndarray, dtype: str) -> None:
    """Raise if `dtype` is an integer type that cannot hold all the `integers`."""
    if dtype in INTEGERS and integers.size:
        low, high = extremes(dtype)
        for n in (int(integers.min()), int(integers.max())):
            if not low <= n <= high:
                raise OverflowError(
                    f"{n} does not fit {dtype}. Give the tensor or the model's input a wider dtype (64 bits "
                    "need Keras's x64 mode 'explicit_x64'). To wrap values, keras.ops.cast an array."
                )


def identity(op: str, dtype: str) -> float:
    """Return the value that the reduction `op` gives for no elements."""
    lowest, highest = extremes(dtype)
    return {"sum": 0, "prod": 1, "max": lowest, "argmax": lowest, "min": highest, "argmin": highest}[op]


def missing(dtype: str) -> float:
    """Return what `gather` gives for an index out of range."""
    lowest, highest = extremes(dtype)
    return np.nan if dtype in FLOATS else lowest if dtype in SIGNED else highest


def is_float(x: np.ndarray) -> bool:
    return _name(x.dtype) in FLOATS


def widened(x: np.ndarray) -> np.ndarray:
    """Convert 8-bit and 16-bit floats to float32, since NumPy computes with them badly or not at all."""
    return x.astype(np.float32, copy=False) if x.itemsize < 4 and is_float(x) else x
