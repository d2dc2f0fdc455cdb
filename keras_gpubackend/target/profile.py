"""All that the compiler knows of a device."""

from dataclasses import dataclass
from typing import Literal

# The smallest work-group and local memory with which the desktop family's tiled kernels are worth using.
DESKTOP_GROUP = 64
DESKTOP_LOCAL_BYTES = 2**14


@dataclass(frozen=True)
class Rates:
    """How fast a device is. The defaults are those of a small embedded GPU."""

    flops: float = 5e10  # float32 operations a second, of which a multiply-add is two.
    bandwidth: float = 1e10  # The bytes a second that are read from or written to its memory.
    launch_seconds: float = 2e-5  # The time of each empty launch in a long sequence.
    matrix_flops: float = 0  # The matrix units' rate for halves. It is 0 without them, and never measured.

    def __str__(self) -> str:
        speeds = f"{self.flops / 1e9:,.1f} GFLOPS in float32, {self.bandwidth / 1e9:,.1f} GB/s"
        return f"{speeds}, {self.launch_seconds * 1e6:,.1f} microseconds a launch"


@dataclass(frozen=True)
class DeviceProfile:
    """The defaults are the safe profile: what any device that can run a kernel at all will accept."""

    name: str = "unknown"
    known_as: str = ""  # Where the driver's `name` is a code name, the one that people know.
    vendor: str = ""
    api: Literal["opencl", "cuda"] = "opencl"  # Picks the dialect.
    family: Literal["cpu", "mobile", "desktop"] = "mobile"  # Picks the target.
    generation: Literal["", "midgard", "bifrost", "valhall"] = ""  # A Mali's architecture.
    compute_units: int = 1
    vector_width: int = 4  # Floats in one of the kernels' vectors: 1, 2, 4, 8 or 16.
    max_group: int = 8  # Work-items in a one-dimensional group; not always a power of two.
    local_bytes: int = 0  # 0 where there is none, or where it is only global memory by another name.
    most_local_bytes: int = 0  # What a CUDA kernel gets if it asks for more than `local_bytes`.
    argument_bytes: int = 256
    max_arguments: int = 128  # Drivers cap their number too, and no query tells at what.
    pointer_bytes: int = 8
    memory_bytes: int = 2**28
    max_buffer_bytes: int = 2**27
    unified_memory: bool = False
    exact_division: bool = False  # Quotients and roots are correctly rounded; else they may be 3 ulp off.
    denormals: bool = False  # float32 keeps them; else they may be flushed to zero.
    subgroup: int = 1  # The smallest subgroup (warp) within which work-items can shuffle values.
    half_arithmetic: bool = False  # The hardware has float16 as a type. In OpenCL, that is cl_khr_fp16.
    missing_types: tuple[str, ...] = ()  # The 64-bit types that it lacks.
    integer_dot: bool = False  # One instruction sums four products of int8.
    amd_builtins: bool = False  # Its compiler has the functions __builtin_amdgcn_*.
    # The matrix instructions that an OpenCL driver can build. Intel's come in subgroups of 8 or of 16.
    matrix_unit: Literal["", "rdna3", "rdna4", "xmx8", "xmx16"] = ""
    emulates_matrix_unit: bool = False  # A CPU imitates the device, and runs those instructions as OpenCL C.
    compute_capability: tuple[int, int] = (0, 0)  # CUDA only.
    async_copies: bool = False  # It has `cp.async`, which fills local memory without using registers.
    disabled: tuple[str, ...] = ()  # The kernel variants and features that have failed the self-test.
    watchdog_seconds: float = 0.5  # A watchdog's time limit, if there is one. The default is Panfrost's.
    kernel_timeout: bool = False  # CUDA only: the card has a watchdog, as one that drives a display does.
    # The theoretical rates, from published or queried facts. They never vary, so schedules may rest on them.
    peak: Rates = Rates()
    # These vary from run to run. Nothing that changes a result's bits, such as a sum's order, may read them.
    measured: Rates | None = None
    exact_buffers: bool = False  # Under a memory checker: each value gets a buffer of its own, of its size.

    @property
    def usable_local_bytes(self) -> int:
        return max(self.local_bytes, self.most_local_bytes)

    @property
    def float_bits(self) -> int:
        return 32 if "float64" in self.missing_types else 64

    @property
    def integer_bits(self) -> int:
        return 32 if "int64" in self.missing_types else 64

    @property
    def title(self) -> str:
        return self.known_as or self.name

    @property
    def rates(self) -> Rates:
        """The best that is known of the device's speed. The caution about `measured` holds for it too."""
        return self.measured or self.peak
