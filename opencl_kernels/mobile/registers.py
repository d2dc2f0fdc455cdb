"""What the mobile skeletons share: loops that stay as written, and tiles of sums.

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
CHEAP_FINISH = 16  # Fused maps of up to so many operations are written out for each vector of a tile.


def is_scalar(profile: DeviceProfile) -> bool:
    """Say whether the GPU has 64 registers of one float, and not 16 of four, the guess for an unknown one."""
    return profile.generation in ("bifrost", "valhall")


@contextlib.contextmanager
def loop(body: Body, start: object, stop: object, high: int, step: int = 1) -> Iterator[Index]:
    """A loop that a compiler must not unroll, since its body fills the registers already."""
    if type(stop) is int:  # Mesa heeds no pragma, but cannot count up to an argument.
        stop = Dim.named(f"end{stop}", stop)
    body.line("#pragma nounroll")
    with body.loop(start, stop, high, step) as i:
        yield i


def turns(body: Body, start: Index, stop: Any, run: int, most: int) -> Iterator[tuple[Index, int]]:
    """Loop along a run in turns of `most` steps, then in shorter ones. Yields the place and the steps."""
    first: Any = start
    for depth in (n for n in dict.fromkeys([most, min(most, WIDTH), 1]) if isinstance(run, Dim) or n <= run):
        if divides(depth, run):
            last = stop
        else:
            last = stop // depth * depth if type(stop) is int else body.let(f"{body.text(stop)} & -{depth}")
        if not (type(last) is int and last == first):
            with loop(body, first, last, run - depth, depth) as k:
                yield k, depth
        if last is stop or (type(last) is int and last == stop):
            return
        first = last


def in_stretches(body: Body, group: Group, counter: Index, count: int) -> Iterator[int]:
    """Count the steps of one turn of a loop, whose `counter` is never negative.

    Mesa's compiler for Midgard starts all the loads of a block at once, and then spills. So there a condition
    that always holds ends the block after two steps, or after one if many pointers wait for the loop's end.
    """
    length = 2 if len(group.inputs) + len(group.outputs) <= FEW_BUFFERS else 1
    with contextlib.ExitStack() as blocks:
        for step in range(count):
            if step and step % length == 0 and body.target.profile.generation == "midgard":
                blocks.enter_context(body.block(f"if ({body.text(counter)} > -{step})"))
            yield step


def only_if(body: Body, tests: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    return body.block(f"if ({' && '.join(tests)})" if tests else "")


def each_sum(body: Body, group: Group, sums: Sequence[Expr]) -> Iterator[tuple[Index, Expr]]:
    """Loop over a tile's sums, which move up to the first one's place. Yields the number and the sum."""
    is_cheap = group.cost <= CHEAP_FINISH and len(group.outputs) == 1
    # Written out, they keep what they load for a column, such as its bias, from the first row to the last.
    is_cheap &= not is_scalar(body.target.profile) or len(group.inputs) <= 5
    if is_cheap:
        body.line("#pragma unroll")
    with (body.loop if is_cheap else functools.partial(loop, body))(0, len(sums), len(sums) - 1) as number:
        yield number, body.snapshot(sums[0])
        body.line(" ".join(f"{first} = {second};" for first, second in itertools.pairwise(sums)))


def each_lane(body: Body, vector: Expr) -> Iterator[tuple[Index, Expr]]:
    """Loop over the lanes of a variable in the same way."""
    with loop(body, 0, vector.width, vector.width - 1) as lane:
        yield lane, body.snapshot(Expr(body.lane(vector, 0), vector.dtype))
        body.line(f"{vector} = {vector}.s1230;")
