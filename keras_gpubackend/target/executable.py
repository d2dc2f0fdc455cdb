"""A compiled graph as plain data: kernels, buffers, and launches and control flow over numbered slots."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_gpubackend import files
from keras_gpubackend.ir import PRIMITIVES, Graph, Value
from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import Rates

MAX_NESTING = 100  # The limit on the JSON's depth. A loop inside another takes four levels.
SMALLEST_BYTES = 256  # Of an allocation.
STEP = None  # As a launch's argument, this stands for the iteration number of the enclosing loop.


class Meaning(NamedTuple):
    """What a launch computes. `positions` gives each value's argument, and a loop's step indexes `rows`."""

    graphs: tuple[Graph, ...]
    positions: dict[Value, int]
    rows: Collection[Value]


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]  # A slot for each buffer; else a number, or STEP.
    items: int
    work: int
    origin: str
    bytes_moved: int  # The distinct bytes that it reads, plus those that it writes.
    meaning: Meaning | None = None  # Only under GPUBACKEND_CHECK.
    recipe: Any = None  # A `retiling.Recipe`, if this is a GEMM that may be tuned.

    @property
    def uses_matrix_units(self) -> bool:
        return "mma" in self.kernel.name.split("_")

    def least_seconds(self, rates: Rates) -> float:
        """The roofline model: a launch is bound by its arithmetic, its memory traffic or its overhead."""
        flops = max(rates.flops, rates.matrix_flops * self.uses_matrix_units)
        return max(self.work / flops, self.bytes_moved / rates.bandwidth, rates.launch_seconds)


class Control(NamedTuple):
    """A scan, while, cond, host call or collective. Its plans take their scratch from `temporaries`."""

    op: str
    params: dict[str, Any]
    plans: tuple[Plan, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    temporaries: tuple[int, ...]  # For a loop, these start with room for the carries between steps.
    origin: str


class Footprint(NamedTuple):
    """How a plan uses memory, and what it would have taken without a limit. This is only for messages."""

    scratch_bytes: int = 0  # Without the limit.
    work: int = 0  # Without the limit.
    recomputes: bool = False
    is_in_blocks: bool = False
    live: Sequence[tuple[Value, str]] = ()  # The temporaries at the peak, each with its layer.


@dataclass
class Plan:
    """The slots are numbered through the inputs, the outputs, the scratch and the constants.

    `donations` holds pairs of an input's slot and an output's slot that must be given the same buffer.
    """

    inputs: int
    outputs: list[int]  # The size of each, in bytes.
    scratch: list[int]
    constants: list[bytes]
    steps: list[Launch | Control]
    refusals: list[str]  # Why neighbouring kernels were not fused.
    donations: Sequence[tuple[int, int]] = ()
    footprint: Footprint = dataclasses.field(default=Footprint(), compare=False)

    def own_outputs(self) -> dict[int, int]:
        """Return the size of each output that needs a buffer of its own, by its slot."""
        donated = {slot for _, slot in self.donations}
        return {slot: size for slot, size in enumerate(self.outputs, self.inputs) if slot not in donated}

    def first_write_in_place(self) -> int:
        """Return the number of steps before any input is overwritten. The others are launches and scans."""
        donated = {slot for _, slot in self.donations}
        writes = (i for i, step in enumerate(self.steps) if not donated.isdisjoint(_slots_of(step)))
        return next(writes) if donated else len(self.steps)

    def launches(self) -> Iterator[Launch]:
        for step in self.steps:
            if isinstance(step, Launch):
                yield step
            else:
                for plan in step.plans:
                    yield from plan.launches()

    def slots_used(self) -> set[int]:
        return {slot for step in self.steps for slot in _slots_of(step)}


def executed(steps: Iterable[Launch | Control]) -> list[tuple[Launch, int]]:
    """Return each launch and how often it runs. A `while` counts once, and a `cond` as its longest branch."""
    found: list[tuple[Launch, int]] = []
    for step in steps:
        if isinstance(step, Launch):
            found.append((step, 1))
        else:
            inner = [executed(plan.steps) for plan in step.plans]
            for each in [max(inner, key=len)] if step.op == "cond" else inner:
                found += [(launch, times * int(step.params.get("length", 1))) for launch, times in each]
    return found


def _slots_of(step: Launch | Control) -> Iterable[int]:
    if isinstance(step, Control):
        return step.inputs
    return (slot for slot, kind in zip(step.arguments, step.kernel.parameters) if kind == "buffer")


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
    """Return what the allocator takes: one of 32 sizes for each power of two, which wastes 3% at most."""
    step = max(SMALLEST_BYTES, (1 << nbytes.bit_length()) // 64)
    return max(step, -(-nbytes // step) * step)


class Executable(NamedTuple):
    """`before` computes what depends on the `invariant` inputs alone. `main` takes all the inputs, then those
    results. `outputs` are positions among the inputs and outputs of `main`."""

    invariant: list[int]
    before: Plan
    main: Plan
    outputs: list[int]

    def kernels(self) -> list[Kernel]:
        return list(
            {x.kernel.name: x.kernel for plan in (self.before, self.main) for x in plan.launches()}.values()
        )

    def peak_bytes(self, input_bytes: int) -> int:
        """Return the most device memory in use during a run whose inputs take `input_bytes`."""
        before, main = self.before, self.main
        kept = [*before.outputs, *map(len, before.constants + main.constants)]
        phases = before.scratch, [*main.own_outputs().values(), *main.scratch]
        return input_bytes + max(sum(map(size_class, kept + sizes)) for sizes in phases)

    def to_json(self) -> str:
        def plain(x: Any) -> Any:
            if isinstance(x, Control) and PRIMITIVES[x.op].calls_host:
                raise ValueError(f"{x.origin or 'The function'} has an op that runs on the host, in Python.")
            if isinstance(x, Launch):
                x = x._replace(kernel=x.kernel.name, meaning=None)  # type: ignore[arg-type]
            if isinstance(x, Plan):
                omitted = ("footprint",) if x.donations else ("footprint", "donations")  # As in format 1.
                return {name: value for name, value in vars(x).items() if name not in omitted} | {
                    "constants": [base64.b64encode(c).decode() for c in x.constants],
                    "steps": plain(x.steps),
                }
            if isinstance(x, Launch | Control | Executable):
                return {name: plain(value) for name, value in x._asdict().items() if name != "recipe"}
            return list(map(plain, x)) if isinstance(x, list | tuple) else x

        return json.dumps(plain(self) | {"kernels": list(map(dataclasses.asdict, self.kernels()))})

    @staticmethod
    def from_json(text: str | bytes) -> Executable:
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}

        def step(fields: dict[str, Any]) -> Launch | Control:
            if "kernel" in fields:
                return Launch(**fields)._replace(kernel=kernels[fields["kernel"]])
            return Control(**fields)._replace(plans=tuple(map(plan, fields["plans"])))

        def plan(fields: dict[str, Any]) -> Plan:
            fields["constants"] = list(map(base64.b64decode, fields["constants"]))
            fields["steps"] = [step(frozen(each)) for each in fields["steps"]]
            fields["donations"] = tuple(map(tuple, fields.get("donations", ())))
            return Plan(**fields)

        whole = files.parsed(text.encode() if isinstance(text, str) else text, MAX_NESTING)
        kernels = {fields["name"]: Kernel(**frozen(fields)) for fields in whole["kernels"]}
        return Executable(whole["invariant"], plan(whole["before"]), plan(whole["main"]), whole["outputs"])
