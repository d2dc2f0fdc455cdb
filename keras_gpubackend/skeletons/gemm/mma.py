"""The tiled GEMM on matrix units, generated from a `MatrixInstruction`, with accumulators of 32 bits.

The main loop, the epilogue and the edges are those of `tiled.py`. `mma_tiles.py` lays out shared memory, and
`operands.py` splits float32 into bfloat16.

Tile  A work-item's `thread_m` x `thread_n` accumulators are a grid of the instruction's fragments of c. A
      subgroup's fragments are neighbours along N. Along M the subgroups alternate, one fragment at a time.
      With `mma.m16n8k16` a lane holds 2 x 2 of each fragment, so 8 x 16 accumulators are a 64 x 64 warp tile.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC
from keras_gpubackend.skeletons.gemm import heuristics, mma_tiles, operands, tiled
from keras_gpubackend.skeletons.gemm.common import node_of
from keras_gpubackend.skeletons.matrix_instruction import Fragment, MatrixInstruction
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile, Rates

VARIANT = "matmul_mma"
STEP_BYTES = 32  # The fragments that are loaded together reach this far along k.


@dataclass(frozen=True)
class Tiling(tiled.Tiling):
    """A target's table is written for 16-bit operands. `tilings` adapts it to each format."""

    instruction: MatrixInstruction = field(default=None)  # type: ignore[assignment]
    planes: int = 1  # Each operand's tiles in a stage: two where float32 is split into a high and a low part.
    PADDING: ClassVar[int] = 8

    @property
    def FRAGMENT(self) -> int:  # type: ignore[override]
        """The number of rows that a lane holds of one fragment of c."""
        return self.instruction.sums_shape[0]

    @property
    def itemsize(self) -> int:
        return self.instruction.itemsize

    @property
    def subgroup_tile(self) -> tuple[int, int]:
        """The rows and the columns of results that one subgroup holds."""
        (m, n, _), (rows, columns) = self.instruction.shape, self.instruction.sums_shape
        return self.thread_m // rows * m, self.thread_n // columns * n

    @property
    def step_bytes(self) -> int:
        return 4 * self.tile_words(self.block_m + self.block_n)

    def fits(self, profile: DeviceProfile) -> bool:
        """On CUDA this kernel's shared memory is dynamic, which has a higher limit."""
        return self.workgroup <= profile.max_group and self.local_bytes <= profile.usable_local_bytes

    def flops(self, peak: Rates) -> float:
        return 0.6 * peak.matrix_flops * 2 / self.itemsize / (1 + sum(8 / n for n in self.subgroup_tile))

    def tile_words(self, size: int) -> int:
        return self.planes * size * self.block_k * self.itemsize // 4


def tilings(
    table: Sequence[Tiling],
    instructions: Mapping[str, MatrixInstruction],
    profile: DeviceProfile,
    format: str,
) -> Iterator[Tiling]:
    """Yield the tilings of `table` that the device's `instructions` can run for operands of `format`."""
    is_split = len(ARITHMETIC[format].planes) > 1
    if VARIANT in profile.disabled or not (
        instruction := instructions.get("bfloat16" if is_split else format)
    ):
        return
    planes = 2 if is_split else 1  # A table may have rows of its own for two planes.
    for tiling in [x for x in table if x.planes == planes] or table:
        # A tile has the same number of bytes whatever its type.
        tiling = replace(tiling, block_k=tiling.block_k * 2 // instruction.itemsize, instruction=instruction)
        if is_split:
            least = min(tiling.block_k, 32) if profile.async_copies else 0  # `cp.async` needs no registers.
            tiling = replace(tiling, block_k=max(tiling.block_k // 2, least, 16 * tiling.slices), planes=2)
        # More than two stages need asynchronous copies, and must leave room for a second block if one fits.
        blocks = min(heuristics.groups_by_registers(tiling), 2)
        room = profile.usable_local_bytes // blocks if profile.async_copies else 0
        while tiling.stages > 2 and tiling.local_bytes > room:
            tiling = replace(tiling, stages=tiling.stages - 1)
        if tiling.fits(profile):
            yield tiling


class Writer(tiled.Writer):
    kind, loader = VARIANT, mma_tiles.TileLoader
    loaders: list[mma_tiles.TileLoader]  # type: ignore[assignment]
    tiling: Tiling

    def launch_config(self, workgroup: int = 0) -> LaunchConfig:
        return super().launch_config(workgroup)._replace(attributes=self.tiling.instruction.attributes)

    def thread_coordinates(self, local_id: Index) -> tuple[Index, Index]:
        """Return the first row and the first column of the work-item's subgroup."""
        instruction, width = self.tiling.instruction, self.tiling.subgroup_tile[1]
        y, x = divmod(local_id // instruction.lanes, self.tiling.block_n // width)
        return y * instruction.shape[0], x * width

    def declare_accumulators(self) -> None:
        """`sums` has the fragments by their row and their column, relative to the subgroup's first."""
        tiling, instruction = self.tiling, self.tiling.instruction
        rows = range(0, tiling.block_m, tiling.FRAGMENT * tiling.threads_m)
        columns = range(0, tiling.subgroup_tile[1], instruction.shape[1])
        self.sums = {row: {column: instruction.zeros(self.body) for column in columns} for row in rows}

    def multiply(self, stage: Index) -> None:
        tiling, instruction, sums = self.tiling, self.tiling.instruction, self.sums
        step, slice_k = STEP_BYTES // tiling.itemsize, tiling.block_k // tiling.slices
        for start in range(0, slice_k, step):
            depths = [self.slice * slice_k + start + k for k in range(0, step, instruction.shape[2])]
            corners = [(self.x + column, k) for column in sums[0] for k in depths]
            b = [x.fragments(stage, instruction.b, corners) for x in self.loaders[1::2]]
            for row, c in sums.items():
                corners = [(self.y + row, k) for k in depths]
                a = [x.fragments(stage, instruction.a, corners) for x in self.loaders[::2]]
                for plane_a, plane_b in self.arithmetic.planes:
                    for i, left in enumerate(a[plane_a]):
                        rights = b[plane_b][i :: len(depths)]
                        instruction.multiply(self.body, tiling.workgroup, [[*c.values()]], [left], rights)

    def _stage_accumulators(self, first: Index, count: int, pitch: int) -> None:
        body, tiling, instruction = self.body, self.tiling, self.tiling.instruction
        lane, width = body.local_id(tiling.workgroup) % instruction.lanes, instruction.sums_shape[1]

        def stage(top: Index, left: Index, sums: Fragment) -> None:
            for i in range(0, len(sums), width):
                row, column = instruction.c.at(lane, i)
                value = body.vector(self.memory.element, sums[i : i + width]) if width > 1 else sums[i]
                body.write(self.memory, (top + row) * pitch + left + column + Index.lanes(width), value)

        for start in range(0, tiling.block_m, count):
            with body.when(f"{body.text(first)} == {start}"):
                for row in (row for row in self.sums if start <= row < start + count):
                    for column, sums in self.sums[row].items():
                        stage(self.slice * count + self.y + (row - start), self.x + column, sums)


def skeleton(
    tilings: Callable[[DeviceProfile, str], Sequence[tiled.Tiling]], writer: type[Writer] = Writer
) -> GemmSkeleton:
    """Return a GEMM that uses matrix units where it can, and multiply-adds elsewhere.

    Given a profile and a format, `tilings` lists those of both kinds, the largest of each kind first.
    """

    def by_kind(profile: DeviceProfile, format: str) -> tuple[list[tiled.Tiling], list[tiled.Tiling]]:
        both = tilings(profile, format)
        return [x for x in both if isinstance(x, Tiling)], [x for x in both if not isinstance(x, Tiling)]

    def schedule(profile: DeviceProfile, problem: GemmProblem, **choices: int) -> GemmSchedule:
        on_units, plain = by_kind(profile, problem.dtype)
        is_allowed = problem.dtype != "float32" or problem.math == "fast"  # TF32 keeps 10 bits of 23.
        return heuristics.choose(on_units if on_units and is_allowed else plain, profile, problem, **choices)

    def alternatives(body: Body) -> list[tiled.Tiling]:
        return heuristics.alternatives(tilings(body.target.profile, node_of(body).params["format"]), body)

    def emit(body: Body, group: Group) -> LaunchConfig:
        return (writer if isinstance(node_of(body).params["tiling"], Tiling) else tiled.Writer)(body).write()

    prepare = functools.partial(operands.for_matrix_units, tilings=by_kind)
    return GemmSkeleton(
        schedule, emit, heuristics.CHOICES, is_tiled=True, alternatives=alternatives, prepare=prepare
    )
