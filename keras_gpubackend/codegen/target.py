"""What a kernel is generated for: a device's profile, its dialect and its skeletons."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import divides, nominal
from keras_gpubackend.runtime.profile import DeviceProfile

MAX_BUFFERS = 32  # A kernel with more streams than this outruns the prefetchers and the registers.
WIDE = 4  # The floats in a desktop GPU's widest load.
RESERVED_SCALARS = 24  # The room among a kernel's arguments that buffers leave for its range and for sizes.


@dataclass(frozen=True)
class Dialect:
    """Kernels are written in OpenCL C's words. Another language defines those words in its preamble."""

    preamble: str
    kernel: str  # What goes before the name of an entry point,
    function: str  # and before the return type of a function.
    global_memory: str
    local_memory: str
    restrict: str
    global_id: str
    local_id: str
    barrier: str
    # What a kernel with such values needs first: the types i64 and u64 with their as_TYPE; and beside those,
    # `double` with as_double and multiply_doubles, which is as `multiply`.
    int64_preamble: str
    float64_preamble: str
    # Vectors of {width} of {type}. In memory they are at a {pointer} into {space}, aligned as an element is.
    vector: str = "({type}{width})({lanes})"  # From one value for each lane.
    lane: str = "{value}.s{lane:x}"  # The first four also have a {letter}.
    load: str = "vload{width}(0, {pointer})"  # If this and `store` are empty, each lane goes by itself.
    store: str = "vstore{width}({value}, 0, {pointer})"
    aligned: str = ""  # The vector itself, to read or assign, where it is known to be aligned as a whole.
    convert: str = "convert_{type}{width}({value})"
    lanewise: bool = False  # Vectors only move data, and each lane's arithmetic is written out.
    # A product that is rounded, and never fused with a sum: a value computed twice must come out the same.
    multiply: str = "{0} * {1}"
    # Bodies that take the places of those in `functions`, for one lane: the hardware's own instructions.
    instructions: Mapping[str, str] = field(default_factory=dict)
    # For ops of floats that the driver does badly: definitions that end in own_OP, a function of one lane.
    ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stored_bool: str = ""  # The 0 or 1 of a {value} of {width}, where a compiler cannot just convert it.
    # The {value} of the work-item whose number is this one's xor {distance}, within `subgroup` neighbours.
    shuffle: str = ""
    subgroup: int = 1  # The profile's.
    workgroup_kernel: str = (
        ""  # In the place of `kernel`, where a group is sure to be a {workgroup} of work-items.
    )


class Geometry(NamedTuple):
    """What a skeleton says of the kernel that it has written."""

    kind: str
    items: int
    work: int  # Operations in all, roughly.
    workgroup: int = 0  # If not 0, the work-items that cooperate in each group.


class Case(NamedTuple):
    """The self-test of one kind of kernel: a small graph that reaches its real paths."""

    results: Callable[..., Sequence[Value]]  # Of a dtype. They are computed from `skeletons.cases.sample`s.
    form: str = ""  # What joins the profile's `plain` if this fails. Empty if there is nothing simpler.
    by_dtype: bool = False  # It is run for each dtype of operand in use, and not just for float32.
    choices: Mapping[str, int] = {}  # For a product's `schedule`, to force its tiling.
    chunk: int = 0  # If not 0, a product's sum is split after so many terms.


class Skeleton(NamedTuple):
    """How the kernel for one primitive is written."""

    emit: Callable[..., Geometry]  # Of a `Body` and its `Group`.
    # For a composite: given a `Lowering` and the node's arguments, returns the results, or None to decline.
    lower: Callable[..., Any] | None = None
    # The self-test of each `Geometry.kind` that it writes; a target takes no skeleton without one. If it has
    # several forms, the best comes first. Once the last is given up, the skeleton is no longer used.
    cases: Mapping[str, Case] = {}
    is_general: bool = False  # It assumes nothing of an element's size, so it also takes the 64-bit types.


class Product(NamedTuple):
    """The sizes of a `contract`, which may be tagged."""

    batch: int
    rows: int
    runs: int
    run: int
    columns: int
    dtype: str  # The operands' format: their dtype, or BITS.
    invariant: bool  # The right operand stays the same from one call to the next.
    transposed: bool  # Its columns are not neighbours in memory.
    in_loop: bool = False
    math: str = "default"  # As GPUBACKEND_MATH.


class Schedule(NamedTuple):
    """How a skeleton wants a product laid out."""

    tiling: Any  # Hashable; comes back as the node's `tiling`.
    chunk: int = 0  # As in `contract`.
    panel: int = 0  # If not 0, the right operand is first packed into panels of this many columns.


class ProductSkeleton(NamedTuple):
    schedule: Callable[..., Schedule]  # Of a profile and a product, and any of `choices` by keyword.
    emit: Callable[..., Geometry]
    choices: dict[str, tuple[int, ...]]  # What `tune` may try. Users' files hold these names and values.
    # A workgroup has each tile in local memory. So the product can read through padding with zeros, sum its
    # columns, and hand a map several gates of a recurrent step.
    is_tiled: bool = False
    # Given a `Lowering`, both operands and the `Product`: the operands as it wants them, and their format.
    prepare: Callable[..., tuple[list[Any], str]] = lambda build, a, b, product: ([a, b], product.dtype)
    alignment: int = 1  # It is faster if the left operand's rows are padded to multiples of this.
    # Given a product's `Body`: the tilings that give the very bits of its own, the most promising first.
    alternatives: Callable[..., Sequence[Any]] = lambda body: ()


class Options(NamedTuple):
    """All that a compilation depends on, beside the graph and the profile."""

    math: str = "default"  # As GPUBACKEND_MATH.
    checks: bool = False  # Launches keep their meaning, for GPUBACKEND_CHECK.
    verifies: bool = False  # The result of each pass is verified.
    tuned: Callable[..., dict[str, int]] = lambda product, a, b: {}  # Choices for a product's `schedule`.
    observe: Callable[[str, Any], None] = lambda name, graph: None  # It is shown the graph after each pass.
    recipes: bool = False  # Matrix products keep what their kernels were generated from, for tuning.
    chunk: int = 0  # As in `Case`.


@dataclass(frozen=True)
class Target:
    profile: DeviceProfile
    dialect: Dialect
    skeletons: Mapping[str, Skeleton]  # By the name of a primitive or a composite; "map" where there is none.
    products: Mapping[str, ProductSkeleton]  # By the operands' format; "" for any other.
    options: Options = Options()  # noqa: RUF009 - It is immutable.

    def __post_init__(self) -> None:
        if untested := [name for name, skeleton in self.skeletons.items() if not skeleton.cases]:
            raise ValueError(
                f"The skeleton for {untested[0]} has no case for the self-test. Give it `cases`, as "
                '"Adding a fused kernel" in docs/architecture.rst shows.'
            )

    def offers(self, op: str) -> bool:
        """Say whether there is a skeleton for `op` that the self-test has not given up."""
        skeleton = self.skeletons.get(op)
        return skeleton is not None and [*skeleton.cases.values()][-1].form not in self.profile.plain

    def product(self, format: str) -> ProductSkeleton:
        return self.products.get(format) or self.products[""]

    @property
    def is_cpu(self) -> bool:
        return self.profile.family == "cpu"

    @property
    def on_one_core(self) -> Target:
        return replace(self, profile=replace(self.profile, compute_units=1))

    @cached_property
    def for_64_bits(self) -> Target:
        """The target of a node that `is_wide`: the general skeletons alone, with one lane and no shuffles."""
        return replace(
            self,
            profile=replace(self.profile, vector_width=1, plain=(*self.profile.plain, "vectors")),
            dialect=replace(self.dialect, subgroup=1),
            skeletons={name: skeleton for name, skeleton in self.skeletons.items() if skeleton.is_general},
            products={"": self.product("")._replace(is_tiled=False, alignment=1)},
        )

    def room_for_scalars(self, buffers: int) -> int:
        """Return how many scalars a kernel may take beside so many buffers, counting its range."""
        profile = self.profile
        return min(
            (profile.argument_bytes - buffers * profile.pointer_bytes) // 4, profile.max_arguments - buffers
        )

    @cached_property
    def max_buffers(self) -> int:
        return max(n for n in range(MAX_BUFFERS + 1) if self.room_for_scalars(n) >= RESERVED_SCALARS)

    @property
    def group(self) -> int:
        """The work-items in a group, where they don't cooperate. A CPU's work-item has loops instead."""
        return min(self.profile.max_group, {"cpu": 1, "mobile": 64, "desktop": 256}[self.profile.family])

    def width(self, size: int, row: int) -> int:
        """Return the lanes for going over `size` elements in rows of `row`, in words that every dialect has.

        A desktop GPU gains from whole vectors only, and only once it has work-items to spare.
        """
        if self.profile.family != "desktop":
            return self.profile.vector_width
        is_wide = divides(WIDE, row) and nominal(size) >= 2 * self.enough_items
        return WIDE if is_wide and "vectors" not in self.profile.plain else 1

    def workgroup(self, length: int) -> int:
        """Return the work-items that share a reduction's row of `length`: a power of two."""
        can_share = self.profile.family == "desktop" and "workgroup reductions" not in self.profile.plain
        if not can_share or length < 64 or self.group < self.dialect.subgroup:
            return 1
        return 1 << min(self.group, max(length // 4, 32)).bit_length() - 1

    @property
    def enough_items(self) -> int:
        """The work-items that keep the whole device busy."""
        return self.profile.compute_units * {"cpu": 4, "mobile": 256, "desktop": 1024}[self.profile.family]
