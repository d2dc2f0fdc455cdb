"""The interface between the compiler and the skeletons, which are templates for kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.ir import Value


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
