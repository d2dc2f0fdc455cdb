"""Running a plan on a device."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend import reference
from keras_gpubackend.ir import Type, Value, dtypes, to_static
from keras_gpubackend.reference import check
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.device import BoundKernel, Buffer, Device
from keras_gpubackend.runtime.launch.gate import charged_work
from keras_gpubackend.runtime.launch.sequence import LaunchSequence, in_sequences
from keras_gpubackend.target.executable import STEP, Control, Launch, Plan

# While it is set, each launch runs inside the context that it returns. The profiler times launches with it.
watcher: ContextVar[Callable[[Plan, Launch], AbstractContextManager[None]] | None] = ContextVar(
    "watcher", default=None
)

_handle = operator.attrgetter("handle")


class PlanRunner:
    """Runs a plan's steps in order, with a `BoundKernel` for each launch.

    The runners of one plan share the buffers of its constants through `tables`. With `replays`, consecutive
    launches are enqueued by one call, so nothing can watch, check or wait for them one by one.

    `call` runs the steps before the first write in place, if there is one, and `finish` runs the rest.
    """

    def __init__(
        self, plan: Plan, device: Device, tables: dict[bytes, Buffer] | None = None, replays: bool = False
    ) -> None:
        self.plan, self.device, self._replays = plan, device, replays
        self.tables: dict[bytes, Buffer] = {} if tables is None else tables
        first_constant = self._first_constant = plan.inputs + len(plan.outputs) + len(plan.scratch)
        self._slots: list[Any] = [None] * (first_constant + len(plan.constants))
        self._handles = self._slots.copy()  # The memory that the kernels' arguments now point to.
        self._uses: list[list[tuple[Callable[[int, Any], None], int]]] = [[] for _ in self._slots]
        self._iteration = 0  # Of the enclosing scan.
        self._step_uses: list[tuple[BoundKernel, int]] = []
        self._bound: list[BoundKernel | list[PlanRunner]] = []  # For each step, its kernel or its runners.
        self._split = plan.first_write_in_place()
        self._head, self._tail = map(self._prepare, (plan.steps[: self._split], plan.steps[self._split :]))
        for table in set(plan.constants) - set(self.tables):
            self.tables[table] = device.upload(np.frombuffer(table, np.uint8))
        self.bind([self.tables[table] for table in plan.constants], first_constant)

    def bind(self, buffers: Sequence[Buffer], first: int = 0) -> None:
        """Put `buffers` in the slots from `first` on, and set the kernel arguments that this changes."""
        handles, end = self._handles, first + len(buffers)
        self._slots[first:end] = buffers
        have_moved = map(operator.is_not, handles[first:end], map(_handle, buffers))
        for slot, buffer in itertools.compress(enumerate(buffers, first), have_moved):
            handles[slot] = None  # In case of Ctrl-C half way.
            for set_argument, position in self._uses[slot]:
                set_argument(position, buffer)
            handles[slot] = buffer.handle

    def release(self) -> None:
        """Drop the references to the buffers, except for the constants."""
        self._slots[: self._first_constant] = [None] * self._first_constant

    def run(self) -> None:
        self._run(self._head, 0)

    def _run(self, steps: list[Callable[[PlanRunner], None]], first: int) -> None:
        watch = watcher.get()
        if watch is None:
            for step in steps:
                step(self)
            return
        for step, planned in zip(steps, self.plan.steps[first:]):
            with watch(self.plan, planned) if isinstance(planned, Launch) else nullcontext():
                step(self)

    def _prepare(self, steps: list[Any]) -> list[Callable[[PlanRunner], None]]:
        prepared: list[Callable[[PlanRunner], None]] = []
        for kind, group in itertools.groupby(steps, type):
            alike = list(group)
            prepared += map(self._control, alike) if kind is Control else self._launches(alike)
        return prepared

    def _launches(self, steps: Iterable[Launch]) -> list[Callable[[PlanRunner], None]]:
        if not self._replays:
            return list(map(self._launch, steps))
        return list(map(_as_step, in_sequences(map(self._bind_kernel, steps), self.device.queue)))

    def _launch(self, step: Launch) -> Callable[[PlanRunner], None]:
        bound = self._bind_kernel(step)
        if step.meaning:
            return functools.partial(PlanRunner._checked, bound=bound, step=step)
        return _as_step(bound)

    def _bind_kernel(self, step: Launch) -> BoundKernel:
        work = charged_work(step, self.device.profile)
        bound = self.device.prepare(step.kernel, step.items, work, step.origin)
        for position, (parameter, argument) in enumerate(zip(step.kernel.parameters, step.arguments)):
            if parameter == "buffer":
                self._uses[argument].append((bound.set, position))
            elif argument is STEP:
                self._step_uses.append((bound, position))
            else:
                bound.set(position, argument)
        self._bound.append(bound)
        return bound

    def _checked(self, bound: BoundKernel, step: Launch) -> None:
        """Launch a kernel, and check it by repeating its work on the reference."""
        assert step.meaning
        graphs, positions, rows = step.meaning
        slots = {x: step.arguments[position] for x, position in positions.items()}

        def download(x: Value) -> np.ndarray:
            shape, dtype, row = to_static(x.shape), dtypes.NUMPY[x.dtype], self._iteration * (x in rows)
            if x not in slots:  # The kernel does not read it.
                return np.zeros(shape, dtype)
            return self.device.download(self._slots[slots[x]], (row + 1, *shape), dtype)[row, ...]

        inputs = [list(map(download, graph.inputs)) for graph in graphs]
        bound.launch()
        for graph, arrays in zip(graphs, inputs):
            counters.host_ops += len(graph.nodes)
            if settings.check() == "nan":
                reference.run(graph, arrays, check.finite_step)
            else:
                outputs = list(map(download, graph.outputs))
                check.compare(step.kernel.name, graph, arrays, outputs, settings.tolerance())

    def _control(self, step: Control) -> Callable[[PlanRunner], None]:
        replays = self._replays and step.op != "scan"  # A scan's body has new arguments in each iteration.
        runners = [PlanRunner(plan, self.device, self.tables, replays) for plan in step.plans]
        self._bound.append(runners)

        # The parent is an argument, since a closure over it would be a cycle that keeps buffers alive.
        def control(parent: PlanRunner) -> None:
            try:
                _CONTROL[step.op](parent._call_of(step, runners), **step.params)
            finally:
                for runner in runners:
                    runner.release()

        return control

    def _call_of(self, step: Control, runners: list[PlanRunner]) -> _Call:
        slots = step.inputs, step.outputs, step.temporaries
        return _Call(self.device, runners, *([self._slots[slot] for slot in each] for each in slots))

    def call(self, inputs: list[Buffer], outputs: list[Buffer], scratch: list[Buffer]) -> None:
        try:
            self.bind(inputs + outputs + scratch[: len(self.plan.scratch)])
            self.run()
        finally:
            self.release()

    def finish(self, buffers: list[Buffer]) -> None:
        """Run the steps from the first write in place on. `buffers` are the inputs, outputs and scratch."""
        try:
            self.bind(buffers)
            self._run(self._tail, self._split)
        finally:
            self.release()

    def dry_run(self, buffers: list[Buffer]) -> None:
        """Have the driver accept each launch of `finish`, without computing anything."""
        tried: set[BoundKernel] = set()
        with self._bound_to(buffers):
            for bound in self._each_launch(self._split):
                if bound not in tried:
                    tried.add(bound)
                    bound.dry_run()

    def resume(self, buffers: list[Buffer], items_done: int) -> None:
        """Go on with a `finish` that failed after it had enqueued this many work-items."""
        with self._bound_to(buffers):
            for bound in self._each_launch(self._split):
                bound.launch_in_chunks(None, first=max(items_done, 0))
                items_done -= bound.items

    @contextmanager
    def _bound_to(self, buffers: list[Buffer]) -> Iterator[None]:
        try:
            self.bind(buffers)
            yield
        finally:
            self.release()

    def _each_launch(self, first: int) -> Iterator[BoundKernel]:
        """Yield the kernel of each launch from the step `first` on, with its arguments set."""
        for step, bound in zip(self.plan.steps[first:], self._bound[first:]):
            if isinstance(bound, BoundKernel):
                yield bound
                continue
            assert isinstance(step, Control) and step.op == "scan"
            try:
                for body in _iterations(self._call_of(step, bound), **step.params):
                    yield from body._each_launch(0)
            finally:
                bound[0].release()

    def set_iteration(self, iteration: int) -> None:
        self._iteration = iteration
        for bound, position in self._step_uses:
            bound.set(position, iteration)


def _as_step(bound: BoundKernel | LaunchSequence) -> Callable[[PlanRunner], None]:
    return lambda _: bound.launch()


class _Call(NamedTuple):
    """One execution of a `Control` step."""

    device: Device
    runners: list[PlanRunner]
    inputs: list[Buffer]
    outputs: list[Buffer]
    temporaries: list[Buffer]


def _scan(call: _Call, **params: Any) -> None:
    for body in _iterations(call, **params):
        body.run()


def _iterations(call: _Call, length: int, carries: int, reverse: bool) -> Iterator[PlanRunner]:
    """Yield a scan's body, bound for each iteration. The carries alternate between two sets of buffers."""
    _, [body], inputs, outputs, temporaries = call
    state, buffer_sets = inputs[:carries], (outputs[:carries], temporaries[:carries])
    body.bind(inputs + outputs + temporaries[carries:])
    for left in range(length - 1, -1, -1):
        body.bind(state)
        body.bind(state := buffer_sets[left % 2], len(inputs))
        body.set_iteration(left if reverse else length - 1 - left)
        yield body


def _while(call: _Call) -> None:
    """The first carry is the condition. The trip count is unknown, so the final carries are copied out.

    The runners are the body and the copy. A replay adds a second body, so each keeps its own arguments.
    """
    device, runners, inputs, outputs, temporaries = call
    bodies, copy, count = itertools.cycle(runners[::2]), runners[1], len(outputs)
    state, scratch = inputs[:count], temporaries[2 * count :]
    buffer_sets = itertools.cycle([temporaries[count : 2 * count], temporaries[:count]])
    while device.download(state[0], (), dtypes.NUMPY["bool"]):
        arguments, state = state + inputs[count:], next(buffer_sets)
        next(bodies).call(arguments, state, scratch)
    copy.call(state, outputs, scratch)


def _cond(call: _Call) -> None:
    device, runners, inputs, outputs, temporaries = call
    index = int(device.download(inputs[0], (), dtypes.NUMPY["int32"]))
    runners[min(max(index, 0), len(runners) - 1)].call(inputs[1:], outputs, temporaries)


def _host(call: _Call, operands: list[Type], **params: Any) -> None:
    device, [copy], inputs, outputs, temporaries = call
    counters.host_ops += 1
    arrays = [device.download(b, shape, dtypes.NUMPY[dtype]) for b, (shape, dtype) in zip(inputs, operands)]
    copy.call([device.upload(y) for y in reference.evaluate("host", arrays, params)], outputs, temporaries)


def _collective(call: _Call, operands: list[Type], function: Any, meanwhile: Any, results: Any) -> None:
    """The first input and output are empty tokens that order collectives. Only other inputs need a wait."""
    device, _, inputs, outputs, _ = call
    device.submit()
    arguments = []
    if inputs[1:]:
        meanwhile(device.is_busy)
        arguments = device.fetch(inputs[1:], operands[1:])
    if arrays := function(*arguments):
        device.overwrite(outputs[1:], arrays)


_CONTROL: dict[str, Callable[..., None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "host": _host,
    "collective": _collective,
}
