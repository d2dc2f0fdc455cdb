"""Choosing the tiled GEMM's tiling and its split-K, by a cost model. SM means a streaming multiprocessor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.ir import Dim, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, derived
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC, BITS
from keras_gpubackend.skeletons.gemm.common import min_splits, node_of, problem_of
from keras_gpubackend.skeletons.gemm.tiled import Tiling
from keras_gpubackend.target import GemmProblem, GemmSchedule
from keras_gpubackend.target.profile import DeviceProfile

MIN_SPLIT_K = 128  # The fewest terms in a split.
HALF_TERMS = 4  # A sum of halves may be this many times as long as others before accuracy calls for a split.
SPLIT_MARGIN = 1.25  # Split-K costs memory and the fused column sums, so where optional it must clearly pay.
SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 44, 64, 88, 128, 256, 512)
# These are estimates for one SM of a recent GPU. None has been measured.
SM_FLOPS, SM_REGISTERS, SM_THREADS = 5e11, 2**16, 2048
SM_BANDWIDTH = 1e11  # The bytes per second that it can take from L2,
SHARED_BANDWIDTH = 4e10  # and those that L2 can give it while every SM is reading.
LOAD_SECONDS = 5e-7  # The latency of loading one stage from global memory.
TILE_SECONDS = 2e-6  # The latency of starting a tile and of finishing it.
RESULT_SECONDS = 1e-10  # The epilogue's time for each result.

# These fit 64 work-items and 16 KiB of shared memory, which every device of the desktop family has.
SMALL_TILINGS = (
    Tiling(block_m=64, block_n=64, block_k=8, thread_m=8, thread_n=8),
    Tiling(block_m=32, block_n=32, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=64, block_n=16, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=16, block_n=64, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=128, block_n=8, block_k=8, thread_m=4, thread_n=4),
)
# With a large K and few results, sliced-K saves the launch that split-K needs to add up its splits.
SLICED_TILINGS = (
    Tiling(block_m=32, block_n=32, block_k=32, thread_m=4, thread_n=4, slices=4),
    Tiling(block_m=32, block_n=16, block_k=64, thread_m=4, thread_n=4, slices=8),
)
# These are for a driver that has refused even the small tilings.
LAST_RESORTS = tuple(Tiling(block_m=n, block_n=n, block_k=8, thread_m=4, thread_n=4) for n in (16, 4))

# tuning.json stores these names. "height" is block_m, "span" is block_n, and a "unit" is an SM.
_SIDES: tuple[int, ...] = (16, 32, 64, 128, 256)
CHOICES = {"height": _SIDES, "span": _SIDES, "groups_per_unit": (1, 2, 4, 8)}


def choose(
    tilings: Sequence[Tiling],
    profile: DeviceProfile,
    problem: GemmProblem,
    height: int = 0,
    span: int = 0,
    groups_per_unit: int = 2,
) -> GemmSchedule:
    """Return the tiling and the split-K that should be fastest, preferring those that match the `CHOICES`."""
    usable = _fitting(tilings, profile) or _fitting(SMALL_TILINGS, profile) or _fitting(LAST_RESORTS, profile)
    if problem.dtype == BITS and nominal(problem.columns) % WORD_BITS == 0:  # The epilogue may pack bits.
        usable = [t for t in usable if t.block_n % WORD_BITS == 0] or usable
    typical, fastest = _with_sizes(problem, nominal), functools.partial(_fastest, profile, groups_per_unit)
    is_nominal, k = is_dynamic(problem.batch, problem.rows, problem.columns), problem.runs * problem.run
    times = {t: fastest(t, typical, k, is_nominal) for t in usable}
    best = min(usable, key=lambda t: ((t.block_m != height) + (t.block_n != span), times[t]))
    if (splits := times[best][1]) == 1:
        return GemmSchedule(best)
    unit, axis = (best.block_k, "run") if problem.runs == 1 else (1, "runs")
    steps = ceil_div(getattr(typical, axis), splits * unit)
    # With dynamic dimensions the chunk is an argument, so it suits the actual sizes without a new kernel.
    if is_dynamic(*problem[:5]):
        actual_splits = derived(_split_rule(profile, groups_per_unit, best, typical), *problem[:5])
        steps = Dim.like(steps, derived(ceil_div, getattr(problem, axis), actual_splits * unit))
    return GemmSchedule(best, steps * unit)


def _fastest(
    profile: DeviceProfile,
    groups_per_unit: int,
    t: Tiling,
    sizes: GemmProblem,
    actual_k: int,
    is_nominal: bool,
) -> tuple[float, int]:
    """Return the least time with the tiling `t`, and the number of splits that gives it."""
    k, slack = sizes.runs * sizes.run, HALF_TERMS if sizes.dtype in NARROW_FLOATS else 1
    # The actual K decides whether a sum must be split, because accuracy is worth another build.
    least = max(min_splits(k, t.slices * slack), 1 + (min_splits(actual_k, t.slices * slack) > 1))
    # Once the work-groups fill the device a few times over, more splits only add work.
    most = min(k // MIN_SPLIT_K, 4 * groups_per_unit * _sm_count(profile) // _tiles(t, sizes))
    counts = [least, *(count for count in SPLITS if least < count <= most)]
    margin = SPLIT_MARGIN if min_splits(actual_k, slack) == 1 else 1
    return min((_seconds(t, n, profile, sizes, is_nominal) * margin ** (n > 1), n) for n in counts)


@functools.lru_cache(1024)
def _split_rule(profile: DeviceProfile, groups_per_unit: int, t: Tiling, like: GemmProblem) -> Any:
    """Return the best number of splits as a function of the sizes. Like GEMMs share it, and so a kernel."""

    def splits(*sizes: int) -> int:
        problem = GemmProblem._make((*sizes, *like[5:]))
        return _fastest(profile, groups_per_unit, t, problem, problem.runs * problem.run, is_nominal=False)[1]

    return splits


def alternatives(tilings: Sequence[Tiling], body: Body) -> list[Tiling]:
    """Return the `tilings` whose results are bit-identical to the current one's, the fastest first."""
    node, profile, problem = node_of(body), body.target.profile, _with_sizes(problem_of(body), nominal)
    own, splits = node.params["tiling"], nominal(node.outputs[0].shape[0])
    # A result's terms are added in the same order whatever these fields are. Any other may change its bits.
    free = {"block_m", "block_n", "block_k", "thread_m", "thread_n", "stages"}
    if own.slices > 1:  # `block_k` then decides which slice gets which terms.
        free -= {"block_k"}
    reductions = [x for x in body.group.members if x.primitive.reduces]
    sums_columns = any(x.primitive.lowered for x in reductions)
    if sums_columns:  # These decide which rows a work-item adds up, and in what order.
        free -= {"block_m", "thread_m", "thread_n"}

    def is_equivalent(t: Tiling) -> bool:
        fits = t.workgroup % t.block_n == 0 if sums_columns else not reductions or t.block_n % WORD_BITS == 0
        return fits and replace(t, **{name: getattr(own, name) for name in free}) == own

    found = filter(is_equivalent, _fitting(tilings, profile))
    return sorted(found, key=lambda t: _seconds(t, splits, profile, problem, is_nominal=True))


def groups_by_registers(t: Tiling) -> int:
    """Estimate how many work-groups the registers of an SM can hold."""
    return max(SM_REGISTERS // (t.workgroup * (t.thread_m * t.thread_n + 64)), 1)


def _fitting(tilings: Sequence[Tiling], profile: DeviceProfile) -> list[Tiling]:
    return [t for t in tilings if t.fits(profile)]


def _with_sizes(problem: GemmProblem, size: Callable[[int], int]) -> GemmProblem:
    batch, rows, runs, run, columns = map(size, problem[:5])
    return problem._replace(batch=batch, rows=rows, runs=runs, run=run, columns=columns)


def _tiles(t: Tiling, problem: GemmProblem) -> int:
    return problem.batch * ceil_div(problem.rows, t.block_m) * ceil_div(problem.columns, t.block_n)


def _sm_count(profile: DeviceProfile) -> int:
    """OpenCL's drivers disagree on what a compute unit is, so there the count follows from the peak rate."""
    return profile.compute_units if profile.api == "cuda" else math.ceil(profile.peak.flops / SM_FLOPS)


def _seconds(t: Tiling, splits: int, profile: DeviceProfile, problem: GemmProblem, is_nominal: bool) -> float:
    """Estimate a GEMM's time. If its sizes are nominal, the last wave of work-groups counts as half full."""
    peak, sms, results = profile.peak, _sm_count(profile), problem.batch * problem.rows * problem.columns
    steps, groups = ceil_div(problem.runs * problem.run, splits * t.block_k), _tiles(t, problem) * splits
    operations = 2 * t.block_m * t.block_n * t.block_k * len(ARITHMETIC[problem.dtype].planes)
    step = max(operations * sms / t.flops(peak), t.step_bytes / SM_BANDWIDTH)
    # One tile keeps an SM `busy` for this long, and takes `latency` if no other work-group hides its waits.
    busy = steps * step + t.block_m * t.block_n * t.slices * RESULT_SECONDS
    latency = TILE_SECONDS + busy + steps * max(LOAD_SECONDS / (t.stages - 1) - step, 0)
    limits = groups_by_registers(t), SM_THREADS // t.workgroup, profile.usable_local_bytes // t.local_bytes
    occupancy = max(min(limits), 1)

    def waves(width: int) -> float:
        return max(groups / width + 0.5, 1) if is_nominal else ceil_div(groups, width)

    # In a loop, split-K also keeps the step's elementwise ops out of the epilogue.
    reduction = peak.launch_seconds * (16 if problem.in_loop else 2) + 8 * splits * results / peak.bandwidth
    in_sms = max(waves(sms) * busy, waves(sms * occupancy) * latency)
    in_l2 = groups * steps * t.step_bytes / (sms * SHARED_BANDWIDTH)
    # The two never overlap perfectly, so this is a smooth maximum.
    return (in_sms**4 + in_l2**4) ** (1 / 4) + (splits > 1) * reduction
