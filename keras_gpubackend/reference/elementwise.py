"""The elementwise primitives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.reference import special

FLOATS = frozenset(dtypes.NUMPY[name] for name in dtypes.FLOATS)
NARROW_FLOATS = FLOATS - {np.dtype("float32")}


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype in NARROW_FLOATS else x


def cast(x: np.ndarray, *, dtype: str) -> np.ndarray:
    x = widened(x)  # ml_dtypes has no casts between some of its types.
    if x.dtype in FLOATS and dtype in dtypes.INTEGERS:
        x = np.clip(np.where(np.isnan(x), 0, x.astype(np.float64)), *dtypes.extremes(dtype))
    elif dtypes.NUMPY[dtype] in NARROW_FLOATS:
        x = x.astype(np.float32, copy=False)
    return x.astype(dtypes.NUMPY[dtype], copy=False)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _threefry(key0: np.ndarray, key1: np.ndarray, counter: np.ndarray) -> np.ndarray:
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    left, right = key0, counter + key1
    for block in range(1, 6):
        for rotation in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            left = left + right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left, right = left + keys[block % 3], right + (keys[(block + 1) % 3] + block)
    return left ^ right


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let `function` take narrow floats, and round its result to their type."""

    def compute(*operands: np.ndarray) -> Any:
        if operands[0].dtype not in NARROW_FLOATS:
            return function(*operands)
        result = np.asarray(function(*map(widened, operands)))
        return result if result.dtype == bool else result.astype(operands[0].dtype)

    return compute


_AS_IN_NUMPY = "floor ceil trunc sqrt exp expm1 log log1p abs add sin cos tan sinh cosh tanh"
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "atan2": np.arctan2,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.lgamma,
    "pow": np.power,
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _in_float32(function) for name, function in _ARITHMETIC.items()},
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "threefry": _threefry,
    "select": np.where,
    "cast": cast,
    "bitcast": lambda x, dtype: x.view(dtypes.NUMPY[dtype]),
}
