"""What a kernel is generated for: a device's profile, its policy, its dialect and its skeletons."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from keras_gpubackend.ir.dim import divides, nominal
from keras_gpubackend.target.dialect import Dialect
from keras_gpubackend.target.policy import Policy
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.target.skeleton import GemmSkeleton, Skeleton

MAX_BUFFERS = 32  # A kernel with more buffers would exhaust the prefetchers and the registers.
WIDEST_LOAD = 4  # The floats in a desktop GPU's widest load.
RESERVED_SCALARS = 24  # Buffers must leave room for this many scalar arguments.


class Options(NamedTuple):
    """All that a compilation depends on, beside the graph and the profile."""

    math: str = "default"  # The value of GPUBACKEND_MATH.
    checks: bool = False  # Each launch keeps the graph that it computes, for GPUBACKEND_CHECK.
    verifies: bool = False  # The result of each pass is verified.
    tuned: Callable[..., dict[str, int]] = lambda product, a, b: {}  # Choices for a GEMM's `schedule`.
    observe: Callable[[str, Any], None] = lambda name, graph: None  # It receives each pass's result.
    recipes: bool = False  # GEMM launches keep what their kernels were generated from, for tuning.
    chains: bool = True  # Small launches may be joined into one, which hides what each layer costs.
    chunk: int = 0  # If not 0, every GEMM uses split-K with this many terms in each split.
    memory: int = 0  # The most bytes that a run may hold, with its inputs. 0 stands for the profile's memory.
    # Pairs of an input's and an output's position. The output may take the input's buffer.
    donations: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Target:
    profile: DeviceProfile
    policy: Policy
    dialect: Dialect
    skeletons: Mapping[
        str, Skeleton
    ]  # By the name of a primitive or a composite; "elementwise" where there is none.
    gemms: Mapping[str, GemmSkeleton]  # By the operands' format; "" for any other.
    options: Options = Options()  # noqa: RUF009 - It is immutable.

    def __post_init__(self) -> None:
        if untested := [name for name, skeleton in self.skeletons.items() if not skeleton.cases]:
            raise ValueError(
                f"The skeleton for {untested[0]} has no case for the self-test. Give it `cases`, as "
                '"Adding a fused kernel" in docs/contributing/extending.rst shows.'
            )

    def offers(self, op: str) -> bool:
        """Say whether there is a skeleton for `op` that the self-test has not disabled."""
        skeleton = self.skeletons.get(op)
        return skeleton is not None and [*skeleton.cases.values()][-1].variant not in self.profile.disabled

    def gemm(self, format: str) -> GemmSkeleton:
        return self.gemms.get(format) or self.gemms[""]

    @property
    def on_one_core(self) -> Target:
        return replace(self, profile=replace(self.profile, compute_units=1))

    @cached_property
    def for_64_bits(self) -> Target:
        """The target of a 64-bit node: the general skeletons alone, with one lane and no shuffles."""
        return replace(
            self,
            profile=replace(self.profile, vector_width=1, disabled=(*self.profile.disabled, "vectors")),
            dialect=replace(self.dialect, subgroup=1),
            skeletons={name: skeleton for name, skeleton in self.skeletons.items() if skeleton.is_general},
            gemms={"": self.gemm("")._replace(is_tiled=False, alignment=1)},
        )

    def room_for_scalars(self, buffers: int) -> int:
        """Return how many scalars a kernel may take beside `buffers`, counting `first` and `end`."""
        profile = self.profile
        return min(
            (profile.argument_bytes - buffers * profile.pointer_bytes) // 4, profile.max_arguments - buffers
        )

    @cached_property
    def max_buffers(self) -> int:
        return max(n for n in range(MAX_BUFFERS + 1) if self.room_for_scalars(n) >= RESERVED_SCALARS)

    @property
    def group(self) -> int:
        """The size of a work-group whose work-items do not cooperate."""
        return min(self.profile.max_group, self.policy.group)

    def width(self, size: int, row: int) -> int:
        """Return the vector width for a kernel over `size` elements in rows of `row`.

        Wide loads pay only if they divide the rows, and only once the device has work-items to spare.
        """
        if not self.policy.wide_loads:
            return self.profile.vector_width
        is_wide = divides(WIDEST_LOAD, row) and nominal(size) >= 2 * self.saturating_items
        return WIDEST_LOAD if is_wide and "vectors" not in self.profile.disabled else 1

    def workgroup(self, length: int, rows: float = math.inf, passes: int = 1) -> int:
        """Return how many work-items share the reduction of a row of `length`. It is a power of two.

        If the `rows` are too few to fill the device, latency decides. For several `passes` each element then
        gets a work-item. One pass over a short row gets no work-group, so it can share a launch with others.
        """
        can_share = self.policy.workgroup_reductions and "workgroup reductions" not in self.profile.disabled
        if not can_share or length < 16 or self.group < self.dialect.subgroup:
            return 1
        widest = 1 << min(self.group, max(2 * length - 1, 32)).bit_length() - 1
        is_idle = rows * widest <= self.saturating_items
        if is_idle and passes > 1 and self.dialect.subgroup > 1:
            return widest
        if length < 64 or (length == 64 and is_idle and passes == 1):
            return 1
        return 1 << min(self.group, max(length // 4, 32)).bit_length() - 1

    @property
    def saturating_items(self) -> int:
        """The work-items that keep the whole device busy."""
        return self.profile.compute_units * self.policy.items_per_unit
