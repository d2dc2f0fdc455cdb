"""Consecutive small launches as one persistent kernel, for CPUs.

A token of a language model is hundreds of kernels of a few microseconds, and waking a sleeping core for each
takes as long again. A small network on one image is much the same. In a *chain* the cores stay awake. Each
launch becomes a *stage*, and its work-items become tasks, which are numbered through the chain. A worker
waits until all the tasks of earlier stages are done, and then claims the next task with an atomic operation.
Which worker runs a task changes no result.

OpenCL does not promise that work-items run at the same time, and a chain does not need it. A worker waits
only for tasks that others are running. If that takes long it leaves, and those others finish the chain.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.kernels import Argument, Part
from keras_gpubackend.ir import Dim, is_dynamic, nominal
from keras_gpubackend.target import LaunchConfig, Target
from keras_gpubackend.target.executable import Launch

MAX_WORK = 2**26  # A stage of more operations takes so long that its own launch costs little.
LONG_RUN = 16  # A GEMM in a chain cannot be tuned, so it joins only a run of at least this many launches.
# The counts of claimed tasks, of finished tasks and of workers that have left, on a cache line each. The last
# worker to leave sets them to zero again. This is the one constant of a plan that kernels write to.
# Equal constants share a buffer, so it ends in a label, which sets it apart from an array of zeros.
COUNTERS = bytes(3 * 64) + b"The counters of chains."

_SCHEDULER = """#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define COUNT(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define INCREMENT(p) __atomic_fetch_add(p, 1, __ATOMIC_ACQ_REL)
#define CLAIM(p, n) __sync_bool_compare_and_swap(p, n, n + 1)
#else
#define COUNT(p) (*(p))
#define INCREMENT(p) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_inc(p))
#define CLAIM(p, n) (atomic_cmpxchg(p, n, n + 1) == n && (mem_fence(CLK_GLOBAL_MEM_FENCE), 1))
#endif
#if defined(__clang__) && defined(__x86_64__)
#define PAUSE __asm__ volatile("pause")
#elif defined(__clang__) && defined(__aarch64__)
#define PAUSE __asm__ volatile("isb")
#else
#define PAUSE
#endif
// Claim one of the `count` tasks from `*start` on, and return its offset. If none is left, move `*start` past
// them and return -1. A worker that has waited for about a millisecond sets it to -1 for good.
__attribute__((noinline)) int claim_task(volatile __global int *counters, int *start, int count) {
  for (int waits = 0; *start >= 0; waits++) {
    int task = COUNT(counters);
    if (task >= *start + count) {
      *start += count;
      break;
    }
    if (COUNT(counters + 16) < *start) {
      if (waits > 1 << 15) *start = -1;
      PAUSE;
    } else if (CLAIM(counters, task)) return task - *start;
  }
  return -1;
}"""


class Stage(NamedTuple):
    """A launch that may join a chain, and the part that its kernel was assembled from."""

    launch: Launch
    part: Part

    @property
    def streams(self) -> bool:
        """Whether it has a matmul with a few rows."""
        return any(node.primitive.streams for graph in self.part.graphs for node in graph.nodes)

    @property
    def multiplies(self) -> bool:
        return any(node.primitive.multiplies for graph in self.part.graphs for node in graph.nodes)


def may_chain(group: Group, part: Part, target: Target) -> bool:
    """Say whether a kernel may be a stage. Under a checker each launch must be seen on its own."""
    anchor, options = group.anchor, target.options
    if (
        not (target.policy.chains_launches and options.chains)
        or options.checks
        or target.profile.exact_buffers
    ):
        return False
    if anchor and (anchor.primitive.opaque or (anchor.primitive.multiplies and is_dynamic(part.config.work))):
        return False
    has_many_rows = anchor and anchor.primitive.streams and isinstance(anchor.inputs[0].shape[1], Dim)
    return not has_many_rows and nominal(part.config.work) <= MAX_WORK


def chained(
    steps: Sequence[Any], parts: Sequence[Part | None], counters: int, target: Target
) -> Iterator[Any]:
    """Join the consecutive steps that have a part. `counters` is the slot that holds `COUNTERS`."""
    for has_part, pairs in itertools.groupby(zip(steps, parts), lambda pair: pair[1] is not None):
        if has_part:
            yield from _run([Stage(step, part) for step, part in pairs if part], counters, target)
        else:
            yield from (step for step, _ in pairs)


def _run(stages: list[Stage], counters: int, target: Target) -> Iterator[Launch]:
    """Chains are worth building only among many small GEMMs, and around matmuls with a few rows."""
    if len(stages) >= LONG_RUN and sum(stage.multiplies for stage in stages) >= LONG_RUN // 2:
        yield from _launches(_longest(stages, target), counters, target)
        return
    for multiplies, group in itertools.groupby(stages, lambda stage: stage.multiplies):
        alike = list(group)
        if not multiplies and any(stage.streams for stage in alike):
            yield from _launches(_cut(alike, target), counters, target)
        else:
            yield from (stage.launch for stage in alike)


def _launches(chains: Iterable[list[Stage]], counters: int, target: Target) -> Iterator[Launch]:
    """A chain that is the beginning of an earlier one, as a model's last block may be, reuses its kernel."""
    known: dict[tuple[str, ...], tuple[list[Stage], Any]] = {}
    for chain in chains:
        if len(chain) == 1:
            yield chain[0].launch
            continue
        names = tuple(stage.launch.kernel.name for stage in chain)
        key = next((other for other in known if other[: len(names)] == names), names)
        if key not in known:
            known[key] = chain, kernels.assemble(_joined([stage.part for stage in chain], target), target)
        longer, kernel = known[key]
        launches = [stage.launch for stage in chain]
        # The stages that it lacks get no tasks, and any buffer for their arguments.
        idle = [
            (0, [counters] * len(stage.part.buffers), [0] * len(stage.part.scalars))
            for stage in longer[len(chain) :]
        ]
        own = [
            (x.items, x.arguments[: len(part.buffers)], x.arguments[len(part.buffers) :]) for x, part in chain
        ]
        buffers = [slot for _, slots, _ in own + idle for slot in slots]
        scalars = [value for items, _, values in own + idle for value in (items, *values)]
        yield Launch(
            kernel,
            arguments=(counters, *buffers, *scalars),
            items=min(max(x.items for x in launches), target.profile.compute_units),
            work=sum(x.work for x in launches),
            origin=", ".join(filter(None, dict.fromkeys(x.origin for x in launches))),
            bytes_moved=sum(x.bytes_moved for x in launches),
        )


def _cut(stages: list[Stage], target: Target) -> Iterator[list[Stage]]:
    """Cut `stages` into chains, so that a model's repeated blocks get the same ones, which are built once.

    A chain ends before a kernel that has begun one, and where the kernels start or cease to repeat.
    """
    counts, starts, chain = Counter(stage.launch.kernel.name for stage in stages), set[str](), list[Stage]()
    for stage in stages:
        name = stage.launch.kernel.name
        if chain and (
            name in starts
            or (counts[name] > 1) != (counts[chain[-1].launch.kernel.name] > 1)
            or not _fits([x.part for x in (*chain, stage)], target)
        ):
            yield chain
            chain = []
        if not chain:
            starts.add(name)
        chain.append(stage)
    yield chain


def _longest(stages: list[Stage], target: Target) -> Iterator[list[Stage]]:
    """Cut `stages` only where a kernel can take no more arguments. A network's blocks seldom repeat."""
    chain = list[Stage]()
    for stage in stages:
        if chain and not _fits([x.part for x in (*chain, stage)], target):
            yield chain
            chain = []
        chain.append(stage)
    yield chain


def _fits(parts: list[Part], target: Target) -> bool:
    scalars = 2 + sum(1 + len(part.scalars) for part in parts)
    return scalars <= target.room_for_scalars(1 + sum(len(part.buffers) for part in parts))


def _joined(parts: list[Part], target: Target) -> Part:
    """Each stage has arguments of its own. They are not `restrict`, since stages pass buffers on."""
    call, space = kernels.Call(target), target.dialect.global_memory
    buffers, lines = (
        [Argument("counters", f"volatile {space}int *", "buffer", None)],
        ["int start = 0, task;"],
    )
    for part in parts:
        own = [
            x._replace(name=f"b{len(buffers) + i}", ctype=x.ctype.removesuffix(target.dialect.restrict))
            for i, x in enumerate(part.buffers)
        ]
        buffers += own
        tasks, scalars = call.scalar(None), [call.scalar(None, x.parameter) for x in part.scalars]
        statement = call.part(part, "task", [x.name for x in own], scalars)
        lines += [
            f"while ((task = claim_task(counters, &start, {tasks})) >= 0) {{",
            f"  {statement}",
            "  INCREMENT(counters + 16);",
            "}",
        ]
    lines.append("if (INCREMENT(counters + 32) == end - 1) counters[0] = counters[16] = counters[32] = 0;")
    joined = call.finished(lines, LaunchConfig("chain", 0, 0), parts)
    return joined._replace(buffers=buffers, helpers=(_SCHEDULER, *joined.helpers))
