"""The interface between the compiler and the skeletons, which are templates for kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.ir import Value


class LaunchConfig(NamedTuple):
    """How to launch the kernel that a skeleton has written."""

    kind: str  # The start of the kernel's name, and its key in the skeleton's `cases`.
    items: int  # The total number of work-items.
    work: int  # A rough count of its operations.
    workgroup: int = 0  # If not 0, the number of work-items that cooperate in each group.
    attributes: str = ""  # Goes before the kernel's declaration, such as to require a size of subgroup.


class Case(NamedTuple):
    """The self-test of one kind of kernel: a small graph that reaches all its code paths."""

    results: Callable[..., Sequence[Value]]  # Given a dtype, builds the graph from `skeletons.cases.sample`s.
    variant: str = ""  # The name that is disabled if this fails. It is empty if there is no fallback kernel.
    by_dtype: bool = False  # The case runs for each operand dtype in use, and not just for float32.
    choices: Mapping[str, int] = {}  # Arguments for a GEMM's `schedule`, to force its tiling.
    chunk: int = 0  # If not 0, a GEMM uses split-K with this many terms in each split.


class Skeleton(NamedTuple):
    """How the kernel for one primitive is written."""

    emit: Callable[..., LaunchConfig]  # Writes the kernel, given a `Body` and its `Group`.
    # Given a `Lowering` and the node's arguments, returns the results. For a composite, None declines it.
    lower: Callable[..., Any] | None = None
    # The self-test of each kind of kernel that it writes, the best variant first. A target refuses a skeleton
    # that has none, and stops using one whose last variant is disabled.
    cases: Mapping[str, Case] = {}
    is_general: bool = False  # It assumes nothing of an element's size, so it also takes the 64-bit types.


class GemmProblem(NamedTuple):
    """The sizes of a matrix product. K is `runs` stretches of `run` terms, as in a convolution's window."""

    batch: int
    rows: int
    runs: int
    run: int
    columns: int
    dtype: str  # The operands' format: their dtype, or a packed format such as BITS.
    invariant: bool  # The right operand stays the same from one call to the next.
    transposed: bool  # The right operand's columns are not neighbours in memory.
    in_loop: bool = False
    math: str = "default"  # The value of GPUBACKEND_MATH.


class GemmSchedule(NamedTuple):
    """A skeleton's choices for one matrix product."""

    tiling: Any  # Any hashable value. The skeleton gets it back as the node's parameter `tiling`.
    chunk: int = 0  # If not 0, the product uses split-K with this many terms in each split.
    panel: int = 0  # If not 0, the right operand is first packed into panels of this many columns.


class GemmSkeleton(NamedTuple):
    schedule: Callable[..., GemmSchedule]  # It takes a profile, a problem, and any of `choices` by keyword.
    emit: Callable[..., LaunchConfig]
    choices: dict[str, tuple[int, ...]]  # What `tune` may try. Users' files hold these names and values.
    # Whether a work-group has each tile in local memory. If so, the prologue can read through zero padding,
    # and the epilogue can sum columns and combine the gates of a recurrent step.
    is_tiled: bool = False
    # Given a `Lowering`, both operands and the problem, returns the operands to use and their format.
    prepare: Callable[..., tuple[list[Any], str]] = lambda build, a, b, problem: ([a, b], problem.dtype)
    alignment: int = 1  # The kernel is faster if the left operand's rows are padded to multiples of this.
    # Given the kernel's `Body`, returns the tilings with bit-identical results, the most promising first.
    alternatives: Callable[..., Sequence[Any]] = lambda body: ()
