"""How a kernel language spells the things that the code generator writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    workgroup_kernel: str = ""  # Replaces `kernel` to declare that a group has {workgroup} work-items.
    always_declares_group: bool = False  # Even kernels that do not cooperate use `workgroup_kernel`.
    outlined_function: str = ""  # If set, each kernel's statements go into a function with this prefix.
    private_array: str = ""  # The attributes of a private array.
    fast_fma: bool = False  # `fma` is one instruction, and never emulated.
    selects_bounds: bool = False  # `c > x ? c : x` is one instruction, and cheaper than the general `max`.
