"""How a kernel language spells the things that the code generator writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dialect:
    """Kernels use OpenCL C's types and built-in functions. Another language defines them in its preamble."""

    preamble: str
    kernel: str  # The text before the name of an entry point.
    function: str  # The text before the return type of any other function.
    global_memory: str
    local_memory: str
    restrict: str
    global_id: str
    local_id: str
    barrier: str
    int64_preamble: str  # It defines the types i64 and u64, with as_i64 and as_u64.
    float64_preamble: str  # It enables `double`, and defines as_double and an uncontracted multiply_doubles.
    # The templates for vectors. A vector in memory need only be aligned as one of its elements is.
    vector: str = "({type}{width})({lanes})"
    lane: str = "{value}.s{lane:x}"  # The first four lanes also have a {letter}.
    load: str = "vload{width}(0, {pointer})"  # If this and `store` are empty, each lane is moved separately.
    store: str = "vstore{width}({value}, 0, {pointer})"
    aligned: str = ""  # An lvalue for a vector that is known to be aligned as a whole.
    pointer_cast: str = "({space} {type} *)"
    convert: str = "convert_{type}{width}({value})"
    lanewise: bool = False  # Vectors only move data, and each lane's arithmetic is written out.
    # A multiplication that is never contracted into an FMA, so that a recomputed value has the same bits.
    multiply: str = "{0} * {1}"
    # Scalar function bodies that use the hardware's instructions, replacing those in `codegen.functions`.
    instructions: Mapping[str, str] = field(default_factory=dict)
    # Replacements for built-in math functions that the driver does badly. Each defines a scalar own_OP.
    ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    byte_dot: str = ""  # If the device has the instruction, defines BYTE_DOT(x, y) for words of four int8.
    stored_bool: str = ""  # Converts a condition to 0 or 1, for a compiler that cannot simply cast it.
    shuffle: str = ""  # A butterfly shuffle: the {value} of the lane whose id is this lane's xor {distance}.
    subgroup: int = 1  # The number of lanes that `shuffle` reaches.
    workgroup_kernel: str = ""  # Replaces `kernel` to declare that a group has {workgroup} work-items.
    always_declares_group: bool = False  # Even kernels that do not cooperate use `workgroup_kernel`.
    outlined_function: str = ""  # If set, each kernel's statements go into a function with this prefix.
    cold_function: str = ""  # If set, a path that seldom runs goes into a function with this prefix.
    private_array: str = ""  # The attributes of a private array.
    fast_fma: bool = False  # `fma` is one instruction, and never emulated.
    selects_bounds: bool = False  # `c > x ? c : x` is one instruction, and cheaper than the general `max`.
