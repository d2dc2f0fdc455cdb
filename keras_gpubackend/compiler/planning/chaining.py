"""Consecutive small launches as one persistent kernel, for CPUs.

A token of a language model is hundreds of kernels of a few microseconds, and waking a sleeping core for each
takes as long again. A small network on one image is much the same. In a *chain* the cores stay awake. Each
launch becomes a *stage*, and its work-items become tasks, which are numbered through the chain. A worker
waits until all the tasks of earlier stages are done, and then claims the next task with an atomic operation.
Which worker runs a task changes no result.

OpenCL does not promise that work-items run at the same time, and a chain does not need it. A worker waits
only for tasks that others are running. If that takes long it leaves, and those others finish the chain.

A chain's kernel interprets a *table* of 32-bit words, so a model's repeated blocks are built once, and only
distinct buffers count towards the limit on arguments. It is the one kind of constant that kernels write to.

Counters  The table starts with the counts of claimed tasks, of finished tasks and of workers that have left,
          on a cache line each. The last worker to leave sets them to zero again.
Stages    Each has its length in words, the number of its part, its count of tasks, the place of each of its
          buffers among the kernel's, and its scalars. A length of zero ends the table.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.kernels import Argument, Part
from keras_gpubackend.ir import Dim, is_dynamic, nominal
from keras_gpubackend.target import LaunchConfig, Target
from keras_gpubackend.target.executable import STEP, Launch

MAX_WORK = 2**26  # A stage of more operations takes so long that its own launch costs little.
LONG_RUN = 16  # A GEMM in a chain cannot be tuned, so it joins only a run of at least this many launches.
PARTS_PER_KERNEL = 16
MAX_POINTERS = 256  # Of one kernel, whatever the device allows.
COUNTER_WORDS = 48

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
// them and return -1. A worker that has waited for a few milliseconds sets it to -1 for good.
__attribute__((noinline)) int claim_task(volatile __global int *counters, int *start, int count) {
  for (int waits = 0; *start >= 0; waits++) {
    int task = COUNT(counters);
    if (task >= *start + count) {
      *start += count;
      break;
    }
    if (COUNT(counters + 16) < *start) {
      if (waits > 1 << 17) *start = -1;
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
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def slots(self) -> tuple[int, ...]:
        return self.launch.arguments[: len(self.part.buffers)]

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
    if any(x.value is STEP for x in part.scalars):
        return False
    if not (anchor and anchor.primitive.streams):
        return nominal(part.config.work) <= MAX_WORK
    rows = anchor.inputs[0].shape[1]  # A prompt's matvecs gain too, and have no tilings to tune.
    return not isinstance(rows, Dim) and nominal(part.config.work) <= MAX_WORK * min(rows, 8)


def chained(
    steps: Sequence[Any], parts: Sequence[Part | None], first_table: int, target: Target
) -> tuple[list[Any], list[bytes]]:
    """Join consecutive steps that have a part. Also return tables, for the slots from `first_table` on."""
    joined: list[Any] = []
    tables: list[bytes] = []
    known: list[_Interpreter] = []
    for has_part, pairs in itertools.groupby(zip(steps, parts), lambda pair: pair[1] is not None):
        if not has_part:
            joined += (step for step, _ in pairs)
            continue
        for stages in _segments([Stage(step, part) for step, part in pairs if part]):
            if len(stages) == 1:
                joined.append(stages[0].launch)
                continue
            interpreter = next((x for x in known if all(stage.name in x.cases for stage in stages)), None)
            if not interpreter:
                known.append(interpreter := _Interpreter(stages, target))
            for chain in interpreter.cut(stages):
                joined.append(interpreter.launch(chain, first_table + len(tables)))
                tables.append(interpreter.table(chain))
    return joined, tables


def _segments(stages: list[Stage]) -> Iterator[list[Stage]]:
    """Divide a run among kernels. They are worth building only for many small GEMMs, and around matvecs."""
    if len(stages) >= LONG_RUN and sum(stage.multiplies for stage in stages) >= LONG_RUN // 2:
        yield from _disjoint(stages)
        return
    for multiplies, group in itertools.groupby(stages, lambda stage: stage.multiplies):
        alike = list(group)
        is_worthwhile = not multiplies and any(stage.streams for stage in alike)
        yield from _disjoint(alike) if is_worthwhile else ([stage] for stage in alike)


def _disjoint(stages: list[Stage]) -> Iterator[list[Stage]]:
    """Cut `stages` so that several kernels can be built in parallel, but no part has to be built twice."""
    last, start, names = {stage.name: i for i, stage in enumerate(stages)}, 0, set[str]()
    for i, stage in enumerate(stages):
        if len(names) >= PARTS_PER_KERNEL and all(last[name] < i for name in names):
            yield stages[start:i]
            start, names = i, set()
        names.add(stage.name)
    yield stages[start:]


class _Interpreter:
    """A kernel that runs any chain of certain parts. Its text depends on no size and on no buffer's slot."""

    def __init__(self, stages: list[Stage], target: Target) -> None:
        parts = {stage.name: stage.part for stage in stages}
        self.cases, self._cores = dict(zip(parts, itertools.count())), target.profile.compute_units
        self._pointers = min(sum(len(stage.slots) for stage in stages), _most_buffers(target))
        self._kernel = kernels.assemble(self._part(list(parts.values()), target), target)

    def cut(self, stages: list[Stage]) -> Iterator[list[Stage]]:
        """Cut `stages` into chains, wherever the kernel can take no more buffers."""
        start, slots = 0, set[int]()
        for i, stage in enumerate(stages):
            slots.update(stage.slots)
            if len(slots) > self._pointers:
                yield stages[start:i]
                start, slots = i, set(stage.slots)
        yield stages[start:]

    def launch(self, chain: list[Stage], table: int) -> Launch:
        launches, slots = [stage.launch for stage in chain], list(_places(chain))
        return Launch(
            self._kernel,
            arguments=(table, *slots, *[table] * (self._pointers - len(slots))),
            items=min(max(x.items for x in launches), self._cores),
            work=sum(x.work for x in launches),
            origin=", ".join(filter(None, dict.fromkeys(x.origin for x in launches))),
            bytes_moved=sum(x.bytes_moved for x in launches),
        )

    def table(self, chain: list[Stage]) -> bytes:
        places, records = _places(chain), [bytes(4 * COUNTER_WORDS)]
        for stage in chain:
            launch, count = stage.launch, len(stage.slots)
            words = 3 + len(launch.arguments), self.cases[stage.name], launch.items
            records.append(np.array([*words, *map(places.get, stage.slots)], "int32").tobytes())
            scalars = zip(launch.arguments[count:], launch.kernel.parameters[count:])
            with np.errstate(all="ignore"):
                records += (np.asarray(value).astype(dtype).tobytes() for value, dtype in scalars)
        return b"".join([*records, bytes(4)])

    def _part(self, parts: list[Part], target: Target) -> Part:
        """The buffers are not `restrict`, since stages pass them on."""
        call, space = kernels.Call(target), target.dialect.global_memory
        buffers = [Argument(f"b{i}", f"{space}char *", "buffer", None) for i in range(self._pointers)]
        cases = []
        for number, part in enumerate(parts):
            words = (f"stage[{i}]" for i in itertools.count(3))
            types = (x.ctype.removesuffix(target.dialect.restrict) for x in part.buffers)
            pointers = [f"({ctype})buffers[{word}]" for ctype, word in zip(types, words)]
            scalars = [f"as_{x.ctype}({word})" for x, word in zip(part.scalars, words)]
            cases.append(f"    case {number}: {call.part(part, 'task', pointers, scalars)} break;")
        lines = [
            f"{space}char *buffers[] = {{{', '.join(x.name for x in buffers)}}};",
            f"volatile {space}int *counters = table;",
            "int start = 0, task;",
            f"for ({space}const int *stage = table + {COUNTER_WORDS}; *stage; stage += *stage)",
            "  while ((task = claim_task(counters, &start, stage[2])) >= 0) {",
            "    switch (stage[1]) {",
            *cases,
            "    }",
            "    INCREMENT(counters + 16);",
            "  }",
            "if (INCREMENT(counters + 32) == end - 1) counters[0] = counters[16] = counters[32] = 0;",
        ]
        joined = call.finished(lines, LaunchConfig("chain", 0, 0), parts)
        table = Argument("table", f"{space}int *", "buffer", None)
        return joined._replace(buffers=[table, *buffers], helpers=(_SCHEDULER, *joined.helpers))


def _most_buffers(target: Target) -> int:
    """Return how many buffers a kernel can take beside its table, `first` and `end`."""
    return bisect.bisect(range(1, MAX_POINTERS), False, key=lambda n: target.room_for_scalars(n + 1) < 2)


def _places(chain: list[Stage]) -> dict[int, int]:
    """Number the distinct slots that a chain uses, in the order of the kernel's arguments."""
    return dict(zip(dict.fromkeys(slot for stage in chain for slot in stage.slots), itertools.count()))
