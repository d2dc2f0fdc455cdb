"""Random bits, and the standard distributions that the samplers are made from."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from keras.src.random.seed_generator import draw_seed

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.src.convert import cast, to_dtype
from keras_gpubackend.src.ops.math import erfinv


def seed_dtype() -> str:
    return "uint32"


class Stream(NamedTuple):
    """A Threefry key, like JAX's PRNG key. Draws are one-dimensional, so one kernel serves every shape."""

    high: Tensor
    low: Tensor

    @staticmethod
    def of(seed: Any) -> Stream:
        """`seed` is None, an int, a `SeedGenerator`, or a key that was drawn from one."""
        key = cast(seed if isinstance(seed, Tensor) else draw_seed(seed), "uint32")
        if key.shape != (2,):
            raise ValueError(f"A seed must be an int, a SeedGenerator or a tensor of shape (2,), got {key}.")
        return Stream(*(lax.reshape(lax.slice_axis(key, 0, word, 1), ()) for word in range(2)))

    def fork(self, number: int) -> Stream:
        """Return an independent stream. Its key comes from the last counters, which no draw reaches."""
        return Stream(*(lax.threefry(*self, 2**32 - 1 - 2 * number - word) for word in range(2)))

    def split(self) -> tuple[Stream, Stream]:
        """Return the two streams that JAX splits this key into. Draw no more from this one."""

        def part(number: int) -> Stream:
            left = lax.threefry_left(*self, number)
            return Stream(left, lax.xor(left, lax.threefry(*self, number)))

        return part(0), part(1)

    def for_round(self, rounds: Tensor) -> Stream:
        """Return a stream for each of `rounds`, which broadcasts against a draw."""
        return Stream(self.high, lax.add(self.low, lax.cast(rounds, "uint32")))

    def bits(self, size: int) -> Tensor:
        return lax.threefry(*self, lax.cast(lax.iota(size), "uint32"))

    def wide_bits(self, size: int) -> Tensor:
        """Return 64 bits for each element: both words of the cipher's block, as JAX does."""
        left = lax.threefry_left(*self, lax.cast(lax.iota(size), "uint32"))
        high, low = (lax.cast(word, "uint64") for word in (left, lax.xor(left, self.bits(size))))
        return lax.or_(lax.shift_left(high, 32), low)

    def uniform(self, size: int, dtype: str = "float32") -> Tensor:
        """Values in [0, 1), on a grid that `dtype` holds exactly, so that none rounds up to 1."""
        if dtype == "float64":
            return lax.cast(lax.shift_right(self.wide_bits(size), 12), dtype) * 2.0**-52
        digits = dtypes.finfo(dtype).nmant
        bits = self.bits(size)
        if dtype != "float32":  # JAX takes these from the low end.
            bits = lax.shift_left(bits, 16 if digits >= 8 else 24)
        return lax.cast(lax.cast(lax.shift_right(bits, 32 - digits), "int32"), "float32") * 2.0**-digits

    def open_uniform(self, size: int) -> Tensor:
        """Values in (0, 1), whose logarithm is finite."""
        return self.uniform(size) + 2.0**-24

    def normal(self, size: int, bound: float = math.inf, dtype: str = "float32") -> Tensor:
        """Standard normal values, conditioned to lie within `bound` of zero."""
        lowest = max(-math.erf(bound / math.sqrt(2)), float(dtypes.finfo(dtype).epsneg) - 1)
        width = 2 * math.erf(bound / math.sqrt(2))
        return erfinv(self.uniform(size, dtype) * width + lowest) * math.sqrt(2)


def shape_of(shape: Any) -> Shape:
    """Return `shape` as a tuple of ints. Dynamic dimensions stay dynamic."""
    listed = [shape] if isinstance(shape, int) or getattr(shape, "ndim", 1) == 0 else shape
    if any(n is None or n < 0 for n in listed):
        raise ValueError(
            f"A sample's shape needs known sizes of 0 or more, got {shape}. Use keras.ops.shape."
        )
    return tuple(n if isinstance(n, int) else int(n) for n in listed)


def float_dtype(op: str, dtype: Any) -> str:
    name = to_dtype(dtype)
    if name not in dtypes.FLOATS:
        raise ValueError(f"[{op}] Needs a floating-point dtype, got {name}. Cast the sample afterwards.")
    return name


def per_element(name: str, parameter: Tensor, shape: Shape) -> Tensor:
    """Broadcast a distribution's parameter to `shape` and flatten it, to match the draws."""
    if parameter.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(parameter.shape[::-1], shape[::-1])
    ):
        raise ValueError(f"`{name}` of shape {parameter.shape} does not broadcast to the sample's {shape}.")
    return lax.reshape(lax.broadcast(parameter, shape), (math.prod(shape),)) if parameter.ndim else parameter
