"""Show where a step of a model spends its time."""

import argparse
import json
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from keras_gpubackend import files
from keras_gpubackend.cli import models
from keras_gpubackend.cli.timing import seconds_for
from keras_gpubackend.engine import measure
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution.plan_runner import watcher
from keras_gpubackend.target.executable import Launch, Plan
from keras_gpubackend.target.profile import Rates

REPEATS = 5


class Event(NamedTuple):
    launch: Launch
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("--rows", type=models.positive(int), default=25, help="rows per table; default: 25")
    parser.add_argument("--timeline", type=Path, help="default: MODEL.trace.json in the current folder")


def run(arguments: argparse.Namespace) -> int:
    device = models.device_with_kernels()
    step = models.step_of(models.load(arguments.model), arguments)
    whole = seconds_for(step.run, device, least=0.3)
    before = counters.launches
    step.run()
    launches = counters.launches - before
    step.forget()  # Under the watcher it is compiled again, with no launches joined.
    events, refusals = record(step.run, device)
    rates = measure.rates(device)
    print(f"One {step.kind} step on {device}: {whole * 1e3:.2f} ms, {launches} launches.")
    print(f"Measured peak: {rates}.")
    print("Below, each launch is waited for, so its time includes the device's latency.")
    total = sum(event.seconds for event in events)
    names: dict[str, Callable[[Launch], str]] = {
        "Layer": lambda launch: launch.origin.split(", ")[0] or "(none)",
        "Kernel": lambda launch: (
            f"{launch.kernel.name.rpartition('_')[0]} {launch.kernel.name[-20:-14]}  {launch.origin}"
        ),
    }
    for title, name in names.items():
        print("", *table(title, name, events, rates, total)[: arguments.rows + 1], sep="\n")
    if generic := [event for event in events if event.launch.kernel.name.startswith("generic")]:
        print("\nThese run as a slow generic reduction. If you can, write them as matmul, einsum or conv:")
        print(*table("Layer", names["Layer"], generic, rates, total), sep="\n")
    path = arguments.timeline or Path(f"{Path(arguments.model).stem}.trace.json")
    try:
        trace = {"traceEvents": list(timeline(events)), "refusals": refusals}
        files.write(path, [json.dumps(trace).encode()])
    except OSError as error:
        raise ValueError(f"Cannot write the timeline: {error}. Choose a place with --timeline.") from None
    print(f"\nThe timeline is in {path}; open it at https://ui.perfetto.dev.")
    return 0


def record(step: Callable[[], Any], device: Device) -> tuple[list[Event], list[str]]:
    """Return each launch of a step with its median time, and the reasons why kernels were not fused."""
    runs: list[list[Event]] = []
    refusals: dict[int, list[str]] = {}

    @contextmanager
    def watch(plan: Plan, launch: Launch) -> Iterator[None]:
        refusals[id(plan)] = plan.refusals
        device.synchronize()
        start = time.perf_counter()
        yield
        device.synchronize()
        runs[-1].append(Event(launch, time.perf_counter() - start))

    token = watcher.set(watch)
    try:
        for _ in range(REPEATS):
            runs.append([])
            step()
    finally:
        watcher.reset(token)
    alike = [events for events in runs if len(events) == len(runs[-1])]
    events = [Event(same[0].launch, statistics.median(e.seconds for e in same)) for same in zip(*alike)]
    return events, [refusal for each in refusals.values() for refusal in each]


def table(
    title: str, name: Callable[[Launch], str], events: list[Event], rates: Rates, total: float
) -> list[str]:
    """A row's share of the peak is that of its arithmetic or of its memory traffic, whichever is higher."""
    groups = defaultdict(list)
    for event in events:
        groups[name(event.launch)].append(event)
    times = Counter({key: sum(event.seconds for event in group) for key, group in groups.items()})
    lines = [f"{'ms':>9} {'step':>5} {'runs':>5} {'GFLOPS':>8} {'MB':>9} {'GB/s':>7} {'peak':>5}  {title}"]
    for key, seconds in times.most_common():
        launches = [event.launch for event in groups[key]]
        work, moved = sum(launch.work for launch in launches), sum(launch.bytes_moved for launch in launches)
        share = max(work / rates.flops, moved / rates.bandwidth) / seconds
        lines.append(
            f"{seconds * 1e3:9.3f} {seconds / total:5.0%} {len(launches):5} "
            f"{work / seconds / 1e9:8.1f} {moved / 1e6:9.2f} {moved / seconds / 1e9:7.1f} "
            f"{share:5.0%}  {key[:70]}"
        )
    return lines


def timeline(events: list[Event]) -> Iterator[dict[str, Any]]:
    """Yield the launches end to end, in the Trace Event format."""
    now = 0.0
    for launch, seconds in events:
        details = {"kernel": launch.kernel.name, "operations": launch.work, "bytes": launch.bytes_moved}
        name = launch.origin or launch.kernel.name
        yield {"name": name, "ph": "X", "ts": now, "dur": seconds * 1e6, "pid": 1, "tid": 1, "args": details}
        now += seconds * 1e6
