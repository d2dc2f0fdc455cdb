"""What the code generator hands to a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MAX_INDEX = 2**31 - 1  # Kernels index with 32-bit integers.
# A kernel with this among its helpers is launched with its `local_bytes` of dynamic shared memory.
DYNAMIC_SHARED = "extern __shared__ __align__(16) uchar dynamic_shared[];"
Parameter = Literal["buffer", "int32", "uint32", "float32"]


@dataclass(frozen=True)
class Kernel:
    """One entry point, over a one-dimensional range of work-items.

    Its first two parameters are `int first, int end`, which the launch gate sets: work-item `first + global
    id` does nothing if it is `end` or more. So the gate may round a launch up, and cut it into parts at
    multiples of the group. `parameters` lists the ones after those two.
    """

    name: str  # Ends in a hash of the text, so equal names mean equal kernels.
    source: str
    helpers: tuple[str, ...]  # Definitions that go before `source`, in order; a program holds each once.
    parameters: tuple[Parameter, ...]
    group: int  # The work-items in a group. A smaller group is correct too, unless a flag below is set.
    cooperative: bool = False  # It uses barriers or shuffles; its launches are whole groups.
    local_bytes: int = 0
    states_group: bool = False  # Its source names the group, so a driver refuses any other.
    uses: tuple[str, ...] = ()  # What must have passed the self-test, such as "matmul:float16".


def program_source(kernels: Sequence[Kernel]) -> str:
    helpers = dict.fromkeys(helper for kernel in kernels for helper in kernel.helpers)
    return "\n".join([*helpers, *(kernel.source for kernel in kernels)]) + "\n"


def text_length(kernel: Kernel) -> int:
    """The time that a kernel takes to build goes roughly by this."""
    return sum(map(len, (kernel.source, *kernel.helpers)))
