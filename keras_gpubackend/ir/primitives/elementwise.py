"""The elementwise primitives. They broadcast, and mean what NumPy's functions of these names mean, except:

round           to the nearest, halves to even
div, rem        on integers truncate towards zero, as in C; by zero they give 0. rem on floats is fmod
shift_*         by the type's width or more, or a negative count, shift everything out
and/or/xor/not  are logical on bool and bitwise on integers
threefry        (key0, key1, counter): the xor of the two words of Threefry-2x32-20 of (0, counter)
threefry_left   the first of those words alone

A narrow float is computed in float32 and then rounded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dtypes import is_float, widened
from keras_gpubackend.ir.primitives import special
from keras_gpubackend.ir.primitives.base import (
    Kind,
    Type,
    Typed,
    broadcast_shapes,
    need,
    primitive,
    same_dtype,
)

COMPARISONS = ("eq", "ne", "lt", "le")
ELEMENTWISE: dict[str, tuple[str, ...]] = {}  # The dtypes that each primitive made by `_define` accepts.


def _define(allowed: tuple[str, ...], functions: dict[str, Callable[..., Any]], **facts: Any) -> None:
    for name, function in functions.items():

        def rule(*operands: Typed, compares: bool = name in COMPARISONS) -> Type:
            dtype = same_dtype(*operands)
            need(dtype in allowed, "This dtype has no such operation; cast it first.")
            return Type(broadcast_shapes(*[x.shape for x in operands]), "bool" if compares else dtype)

        def reference(*operands: np.ndarray, function: Callable[..., Any] = function) -> np.ndarray:
            result = np.asarray(function(*map(widened, operands)))
            return result.astype(operands[0].dtype, copy=False) if is_float(result) else result

        rule.__name__, ELEMENTWISE[name] = name, allowed
        primitive(Kind.ELEMENTWISE, reference=reference, **facts)(rule)


def _numpy(names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(np, f"arc{name[1:]}" if name[0] == "a" else name) for name in names.split()}


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if is_float(a) else (a - np.fmod(a, b)) // b


def _threefry(key0: np.ndarray, key1: np.ndarray, counter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    left, right = key0, counter + key1
    for block in range(1, 6):
        for rotation in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            left = left + right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left, right = left + keys[block % 3], right + (keys[(block + 1) % 3] + block)
    return left, right


_FLOATS, _NUMBERS, _BITS = dtypes.FLOATS, dtypes.FLOATS + dtypes.INTEGERS, (*dtypes.INTEGERS, "bool")
_define(_FLOATS, _numpy("floor ceil trunc") | {"round": np.rint}, exact=True)
_define(_FLOATS, {"sqrt": np.sqrt}, cost=6)
_define(_FLOATS, {"rsqrt": lambda x: 1 / np.sqrt(x)}, cost=10)
_define(
    _FLOATS, _numpy("exp tanh") | {"logistic": lambda x: 1 / (1 + np.exp(-x)), "erf": special.erf}, cost=18
)
_define(
    _FLOATS, _numpy("expm1 log log1p sin cos tan sinh cosh asin acos atan asinh acosh atanh atan2"), cost=40
)
_define(_FLOATS, {"pow": np.power, "erfc": special.erfc, "lgamma": special.lgamma}, cost=40)
_define(_NUMBERS, {"neg": np.negative}, exact=True, linear=True)
_define(_NUMBERS, {"abs": np.abs}, exact=True)
_define(_NUMBERS, {"add": np.add, "sub": np.subtract}, linear=True)
_define(_NUMBERS, {"mul": np.multiply})
_define(_NUMBERS, {"div": _divide}, cost=4, divides=True)
_define(_NUMBERS, {"rem": np.fmod}, cost=20, divides=True, exact=True)
_define((*_NUMBERS, "bool"), {"max": np.maximum, "min": np.minimum}, exact=True)
_define((*_NUMBERS, "bool"), dict(zip(COMPARISONS, (np.equal, np.not_equal, np.less, np.less_equal))))
_define(_BITS, {"not": np.invert, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor})
_define(dtypes.INTEGERS, {"shift_left": np.left_shift, "shift_right": np.right_shift})
_define(("uint32",), {"threefry": lambda *x: np.bitwise_xor(*_threefry(*x))}, cost=100)
_define(("uint32",), {"threefry_left": lambda *x: _threefry(*x)[0]}, cost=100)


@primitive(Kind.ELEMENTWISE, reference=np.where)
def select(condition: Typed, on_true: Typed, on_false: Typed) -> Type:
    need(condition.dtype == "bool", "The condition must be bool.")
    shape = broadcast_shapes(condition.shape, on_true.shape, on_false.shape)
    return Type(shape, same_dtype(on_true, on_false))


def _cast(x: np.ndarray, *, dtype: str, checked: bool = False) -> np.ndarray:
    if checked:
        dtypes.check_fit(x, dtype)
    x = widened(x)  # ml_dtypes has no casts between some of its types.
    if is_float(x) and dtype in dtypes.INTEGERS:
        x, (low, high) = x.astype(np.float64), dtypes.extremes(dtype)
        # No float equals the highest 64-bit integer, so saturate to that bound after converting.
        inside = np.where(x < float(high + 1), np.maximum(x, float(low)), 0).astype(dtype)
        return np.where(x >= float(high + 1), np.array(high, dtype), inside)
    if dtype in dtypes.FLOATS:
        x = x.astype(dtypes.working_float(dtype), copy=False)
    return x.astype(dtypes.NUMPY[dtype], copy=False)


@primitive(Kind.ELEMENTWISE, reference=_cast, linear=True)
def cast(x: Typed, *, dtype: str, checked: bool = False) -> Type:
    """Floats become integers by truncating and saturating, with NaN as 0. Integers wrap.

    If `checked`, an integer that would wrap raises an error on the host, where users' data is cast.
    """
    return Type(x.shape, dtype)


@primitive(Kind.ELEMENTWISE, reference=lambda x, dtype: x.view(dtypes.NUMPY[dtype]))
def bitcast(x: Typed, *, dtype: str) -> Type:
    need(dtypes.NUMPY[x.dtype].itemsize == dtypes.NUMPY[dtype].itemsize, "{} differs in width.", dtype)
    need("bool" not in (x.dtype, dtype), "bool has no bit pattern; cast it instead.")
    return Type(x.shape, dtype)
