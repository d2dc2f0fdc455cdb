"""What the mobile skeletons share: loops that are not unrolled, and accumulators that stay in registers.

A Mali compiler puts an array that a loop indexes in memory, so nothing here is an array.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Dim
from keras_gpubackend.ir.dim import divides
from keras_gpubackend.target.profile import DeviceProfile

WIDTH = 4
FEW_BUFFERS = 4
CHEAP_EPILOGUE = 16  # An epilogue of up to this many operations is unrolled over the accumulators.


def is_scalar(profile: DeviceProfile) -> bool:
    """Say whether the GPU has 64 scalar registers. Any other is taken to have 16 vectors of four."""
    return profile.generation in ("bifrost", "valhall")


@contextlib.contextmanager
def loop(body: Body, start: object, stop: object, high: int, step: int = 1) -> Iterator[Index]:
    """Open a loop that the compiler must not unroll, since its body already fills the registers."""
    if type(stop) is int:  # Mesa ignores the pragma, so pass the bound as an argument.
        stop = Dim.named(f"end{stop}", stop)
    body.line("#pragma nounroll")
    with body.loop(start, stop, high, step) as i:
        yield i


def turns(body: Body, start: Index, stop: Any, run: int, most: int) -> Iterator[tuple[Index, int]]:
    """Loop along a run, unrolled `most` times and then less for the remainder. Yields k and the factor."""
    first: Any = start
    for unroll in (n for n in dict.fromkeys([most, min(most, WIDTH), 1]) if isinstance(run, Dim) or n <= run):
        if divides(unroll, run):
            last = stop
        elif type(stop) is int:
            last = stop // unroll * unroll
        else:
            last = body.let(f"{body.text(stop)} & -{unroll}")
        if not (type(last) is int and last == first):
            with loop(body, first, last, run - unroll, unroll) as k:
                yield k, unroll
        if last is stop or (type(last) is int and last == stop):
            return
        first = last


def unrolled_steps(body: Body, group: Group, counter: Index, count: int) -> Iterator[int]:
    """Yield the steps of one unrolled iteration of a loop whose `counter` is never negative.

    Mesa's compiler for Midgard hoists all the loads of a basic block, and then spills. So there a condition
    that always holds ends the block after two steps, or after one if the epilogue's pointers take registers.
    """
    length = 2 if len(group.inputs) + len(group.outputs) <= FEW_BUFFERS else 1
    with contextlib.ExitStack() as blocks:
        for step in range(count):
            if step and step % length == 0 and body.target.profile.generation == "midgard":
                blocks.enter_context(body.when(f"{body.text(counter)} > -{step}"))
            yield step


def each_accumulator(body: Body, group: Group, sums: Sequence[Expr]) -> Iterator[tuple[Index, Expr]]:
    """Loop over accumulators by shifting them into the first one. Yields the number and the value."""
    is_cheap = group.cost <= CHEAP_EPILOGUE and len(group.outputs) == 1
    # Unrolled, the epilogue keeps what it loads for a column, such as its bias, in registers for all rows.
    is_cheap &= not is_scalar(body.target.profile) or len(group.inputs) <= 5
    if is_cheap:
        body.line("#pragma unroll")
    with (body.loop if is_cheap else functools.partial(loop, body))(0, len(sums), len(sums) - 1) as number:
        yield number, body.mutable(sums[0])
        for first, second in itertools.pairwise(sums):
            body.assign(first, second)


def each_lane(body: Body, vector: Expr) -> Iterator[tuple[Index, Expr]]:
    """Loop over the lanes of a mutable vector in the same way, by rotating it."""
    with loop(body, 0, vector.width, vector.width - 1) as lane:
        yield lane, body.snapshot(Expr(body.lane(vector, 0), vector.dtype))
        body.assign(vector, f"{vector}.s1230")
