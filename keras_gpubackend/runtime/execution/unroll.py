"""Unrolling a plan's scans, so that each launch has the same arguments in every run."""

import dataclasses
from collections.abc import Iterator, Sequence

from keras_gpubackend.target.executable import STEP, Control, Launch, Plan


def unrolled(plan: Plan, room: int) -> Plan:
    """Unroll scans while there is `room` for their launches. Their constants follow the plan's own.

    A `while` gets a second copy of its body, because its carries alternate between two sets of buffers.
    """
    first_constant = plan.inputs + len(plan.outputs) + len(plan.scratch)
    constants: list[bytes] = []
    steps: list[Launch | Control] = []

    def with_constants(body: Plan, slots: Sequence[int]) -> list[int]:
        constants.extend(table for table in dict.fromkeys(body.constants) if table not in constants)
        return [*slots, *(first_constant + constants.index(table) for table in body.constants)]

    def unroll(body: Plan, slots: list[int], number: int) -> None:
        nonlocal room
        for step in body.steps:
            step = _placed(step, slots, number)
            if isinstance(step, Launch) or _count(step) > room:
                steps.append(step)
                room -= 1
            elif step.op == "scan":
                for inner_number, inner_slots in _iterations(step):
                    unroll(step.plans[0], with_constants(step.plans[0], inner_slots), inner_number)
            else:
                steps.append(step._replace(plans=tuple(unrolled(x, room) for x in _plans(step))))
                room -= _count(step)

    unroll(plan, with_constants(plan, range(first_constant)), 0)
    return dataclasses.replace(plan, constants=constants, steps=steps)


def _placed(step: Launch | Control, slots: list[int], number: int) -> Launch | Control:
    """Return a body's step for the iteration `number`, with the slots of the outermost plan."""
    if isinstance(step, Launch):
        pairs = zip(step.kernel.parameters, step.arguments)
        arguments = (slots[x] if kind == "buffer" else number if x is STEP else x for kind, x in pairs)
        return step._replace(arguments=tuple(arguments))
    inputs, outputs, temporaries = (
        tuple(slots[x] for x in each) for each in (step.inputs, step.outputs, step.temporaries)
    )
    return step._replace(inputs=inputs, outputs=outputs, temporaries=temporaries)


def _plans(step: Control) -> tuple[Plan, ...]:
    return step.plans + step.plans[:1] if step.op == "while" else step.plans


def _count(step: Launch | Control) -> int:
    """Return the number of steps that this becomes when it is fully unrolled."""
    if isinstance(step, Launch):
        return 1
    inside = sum(_count(x) for plan in _plans(step) for x in plan.steps)
    return int(step.params["length"]) * inside if step.op == "scan" else 1 + inside


def _iterations(scan: Control) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield each iteration's number and the body's slots in it, as `plan_runner._iterations` binds them."""
    length, carries = int(scan.params["length"]), scan.params["carries"]
    state, buffer_sets = scan.inputs[:carries], (scan.outputs[:carries], scan.temporaries[:carries])
    for left in range(length - 1, -1, -1):
        inputs, state = state + scan.inputs[carries:], buffer_sets[left % 2]
        slots = inputs + state + scan.outputs[carries:] + scan.temporaries[carries:]
        yield left if scan.params["reverse"] else length - 1 - left, slots
