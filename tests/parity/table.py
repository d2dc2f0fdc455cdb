"""The words in which case tables are written.

    CASES = [
        op("tanh", normal(3, 5)),                          # keras.ops.tanh(x)
        op("image.resize up", normal(1, 5, 7, 3), size=(9, 11)),
        op("take", normal(7, 3), ints(0, 7, 5), axis=0),
        case("sum of a square", lambda x: ops.sum(x * x), normal(9)),
    ]

The first word of a name is the function of `keras.ops` that the case covers. The gradient is checked in
every float input, unless it is `fixed`.
"""

import dataclasses
import functools
import importlib
import operator
import zlib
from collections.abc import Callable
from pathlib import Path

import keras
import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
from keras import ops

# Two roundings, for a formula that we compute in float32 and round once, while JAX rounds after each step.
FLOAT16, BFLOAT16 = 2**-10, 2**-7
FLOAT64 = 1e-10
NOT_IN_64_BITS = (
    "dot_product_attention",  # JAX's softmax is float32.
    "image.perspective_transform",  # So is its homography.
    "image.elastic_transform",  # It draws other noise for float64.
    "image.affine_transform nearest planar",  # Some coordinates are within a rounding of a tie.
    "random.uniform",  # These two draw in `floatx`.
    "random.normal",
)


@dataclasses.dataclass(frozen=True)
class Input:
    draw: Callable  # From a NumPy generator to an array.
    dtype: str = "float32"
    varies: bool = True

    def astype(self, dtype):
        return dataclasses.replace(self, dtype=dtype)

    def then(self, change):
        """Pass the drawn array through a NumPy function, for example to sort it."""
        return dataclasses.replace(self, draw=lambda rng: change(self.draw(rng)))


def normal(*shape):
    return Input(lambda rng: rng.standard_normal(shape))


def uniform(low, high, *shape):
    return Input(lambda rng: rng.uniform(low, high, shape))


def positive(*shape):
    return uniform(0.2, 3, *shape)


def ints(low, high, *shape):
    """From `low` up to, but not including, `high`."""
    return Input(lambda rng: rng.integers(low, high, shape), "int32")


def bools(*shape):
    return Input(lambda rng: rng.random(shape) < 0.5, "bool")


def given(values, dtype="float32"):
    return Input(lambda rng: values, dtype)


def fixed(spec):
    """A float input in which no gradient is taken."""
    return dataclasses.replace(spec, varies=False)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable  # From tensors to a tensor, or to a nest of them.
    inputs: tuple[Input, ...]
    tolerance: (
        float  # Relative L2 error. The default is less than one missing rounding to 16 bits would give.
    )
    compiles: bool  # False where the shape of the result depends on the data.
    table: str = ""
    is_wide: bool = False

    @property
    def id(self):
        return f"{self.table}:{self.name}{' in 64 bits' * self.is_wide}"

    @property
    def seed(self):
        return zlib.crc32(self.id.encode())

    def arrays(self):
        rng = np.random.default_rng(self.seed)
        return [np.asarray(spec.draw(rng)).astype(spec.dtype) for spec in self.inputs]

    def widened(self):
        """Return the case with float64 and int64 in the place of its 32-bit inputs, if it has any."""
        inputs = tuple(spec.astype(spec.dtype.replace("32", "64")) for spec in self.inputs)
        if inputs == self.inputs:
            return None
        return dataclasses.replace(self, inputs=inputs, is_wide=True, tolerance=FLOAT64)

    def values(self, *tensors):
        return [ops.convert_to_tensor(y) for y in keras.tree.flatten(self.function(*tensors))]

    def values_and_gradients(self, *tensors):
        """Return the results, and the gradients of their sum under random weights."""
        values = self.values(*tensors)
        varied = tuple(i for i, spec in enumerate(self.inputs) if spec.varies and "float" in spec.dtype)
        if not varied or not any(map(_is_float, values)):
            return values, []

        def weighted_sum(*tensors):
            rng = np.random.default_rng(self.seed + 1)
            dtype = "float64" if self.is_wide else "float32"
            floats = [ops.cast(y, dtype) for y in self.values(*tensors) if _is_float(y)]
            return sum(ops.sum(y * rng.uniform(0.5, 1.5, tuple(y.shape)).astype(dtype)) for y in floats)

        return values, list(ops.grad(weighted_sum, argnums=varied)(*tensors))


def _is_float(x):
    return keras.backend.is_float_dtype(x.dtype)


def case(name, function, *inputs, tolerance=1e-4, compiles=True):
    return Case(name, function, inputs, tolerance, compiles)


def op(name, /, *arguments, tolerance=1e-4, compiles=True, **keywords):
    """Call the function that `name` begins with. Any argument may be an `Input`, or a list of them."""
    leaves = keras.tree.flatten((arguments, keywords))

    def function(*tensors):
        left = iter(tensors)
        filled = [next(left) if isinstance(leaf, Input) else leaf for leaf in leaves]
        positional, named = keras.tree.pack_sequence_as((arguments, keywords), filled)
        return covered_function(name)(*positional, **named)

    inputs = [leaf for leaf in leaves if isinstance(leaf, Input)]
    return case(name, function, *inputs, tolerance=tolerance, compiles=compiles)


def covered_function(name):
    return operator.attrgetter(name.split()[0])(keras if name.startswith("random.") else ops)


@functools.cache
def all_cases():
    """Return the cases of every table by id. A name that comes again in a table gets a number."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("cases_*.py")):
        for entry in importlib.import_module(f"{__package__}.{path.stem}").CASES:
            named, count = dataclasses.replace(entry, table=path.stem.removeprefix("cases_")), 1
            while named.id in found:
                count += 1
                named = dataclasses.replace(named, name=f"{entry.name} {count}")
            found[named.id] = named
    return found


@functools.cache
def wide_cases():
    """Return every case again, with 64-bit inputs."""
    cases = (case for case in all_cases().values() if not case.name.startswith(NOT_IN_64_BITS))
    return {wide.id: wide for case in cases if (wide := case.widened())}
