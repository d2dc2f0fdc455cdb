"""The thresholds and strategies in which kinds of device differ. The compiler reads these, never a family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Policy:
    """The defaults are safe on any device, and suit a mobile GPU."""

    # Launch geometry.
    group: int = 64  # The size of a work-group whose work-items do not cooperate.
    items_per_unit: int = 256  # The work-items that keep one compute unit busy.
    elements_per_item: int = 1  # If above 1, a work-item loops over a block of about this many elements.
    fine_size_classes: bool = False  # Small batches get kernels of their own: see `ir.dim.size_classes`.

    # Vectors and private memory.
    wide_loads: bool = False  # Arithmetic is scalar, but large kernels load four elements at a time.
    shuffled_loads: int = 0  # A strided access may load this many vectors and permute their lanes.
    cheap_private_arrays: bool = False  # An array that a loop indexes stays in a fast cache.
    free_widening: bool = True  # Converting a half to float32 costs no more than loading it.
    # Given a `Group` and the profile's vector width, returns the width at which its kernel does not spill.
    lanes_without_spills: Callable[[Any, int], int] = lambda group, width: width

    # Fusion and launch order.
    smallest_materialized: int = (
        1  # A value must have more elements to be stored just to save memory traffic.
    )
    longest_recomputation: int = 0  # Up to this many operations are repeated to spare a kept activation.
    gemm_buffers: int = 0  # If not 0, the most buffers in a kernel that holds a tile of accumulators.
    argument_words: int = 0  # If not 0, the most 32-bit words of arguments in a horizontally fused kernel.
    fuses_matvecs: bool = False  # Matrix-vector products of one shape may share a loop.
    dequantizing_rows: int = 4  # The rows that fit in a GPU's registers beside a matvec's scales and codes.
    fuses_scans: bool = False  # A whole scan may be one kernel, in which each work-item takes some rows.
    chains_launches: bool = False  # Consecutive small launches may be one kernel.
    # If not 0, prediction loops over the images where one has results of this size for each compute unit.
    sample_bytes_per_unit: int = 0
    small_bytes_per_unit: int = 0  # The bytes that a compute unit moves in the time of one launch.
    hoists_small_kernels: bool = False  # A launch of small kernels also takes those that are needed later.

    # Reductions and scatters.
    workgroup_reductions: bool = False  # A work-group shares one row, through local memory.
    longest_serial_row: int = (
        2047  # One work-item reduces such a row sooner than a second launch would start.
    )
    online_softmax_from: int = 0  # If not 0, the length of row from which softmax keeps a running maximum.
    hides_row_length: bool = False  # A row's length is an argument, so that its loops are not unrolled.
    sorts_scatters: bool = True  # Many updates are sorted by index; else each chunk gets a partial table.

    # Convolutions.
    winograd: bool = False  # 3 x 3 convolutions use Winograd's method, where a cost model favours it.
    vectorizes_channels: bool = False  # Convolutions are rewritten until their channels fill a whole vector.
    few_filters: int = 1  # With at most this many filters, each tap of the window becomes a filter.
    depthwise_width: int = 7  # The widest window that the depthwise kernel unrolls.
    depthwise_min_taps: int = 1  # Smaller windows are memory-bound, so they use the fused reduction.
    depthwise_min_channels: int = 1
    depthwise_terms_per_tap: int = 0  # The least that a partial sum of the filter's gradient must cover.

    # Measuring the device.
    accumulators: int = 4  # The independent multiply-adds that hide their latency and still fit in registers.
    beyond_cache_bytes: int = 2**24  # The size of a buffer that is far larger than the device's caches.

    @property
    def loops_over_blocks(self) -> bool:
        return self.elements_per_item > 1


def desktop_policy(unified_memory: bool) -> Policy:
    """Return the policy of a GPU with fast local memory, which OpenCL and CUDA share."""
    return Policy(
        group=256,
        items_per_unit=1024,
        fine_size_classes=True,
        wide_loads=True,
        smallest_materialized=2**12,
        longest_recomputation=48,
        fuses_matvecs=True,
        small_bytes_per_unit=2**15,
        hoists_small_kernels=True,
        workgroup_reductions=True,
        longest_serial_row=0,
        online_softmax_from=2048,  # A shorter row is read again from the nearest cache.
        few_filters=3,
        depthwise_width=63,
        depthwise_min_taps=10,
        depthwise_terms_per_tap=2,  # The partial sums are then smaller than the images.
        accumulators=8,
        beyond_cache_bytes=2**26 if unified_memory else 2**28,
    )
