"""Search for the fastest matmul configurations on this device, and store them."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.cli import models
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.engine import trials, tuning_file
from keras_gpubackend.engine.program import Program
from keras_gpubackend.engine.tuning_file import Choices, Key
from keras_gpubackend.errors import BuildError, OutOfMemoryError, ProfileChanged
from keras_gpubackend.ir.primitives.lowered import BITS
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.target.executable import Executable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, default="some common layers")
    parser.add_argument(
        "--seconds", type=models.positive(float), default=120, help="time limit; default: 120"
    )


def run(arguments: argparse.Namespace) -> int:
    device = models.device_with_kernels()
    tuning_file.read()  # A file that cannot be added to is reported before the search.
    model = models.load(arguments.model) if arguments.model else common_layers()
    searches: dict[Key, Search] = {}

    def note(key: Key, a: ir.Value, b: ir.Value) -> Choices:
        searches.setdefault(key, Search(device, key, a, b))
        return {}

    with tuning_file.choosing(note):
        models.step_of(model, arguments).run()
    if not searches:
        print("The model has no matmul or convolution, so there is nothing to tune.")
        return 0
    try:
        search(sorted(searches.values(), key=lambda one: -one.a.size * one.b.shape[3]), arguments.seconds)
    except KeyboardInterrupt:
        print("\nStopped; keeping what has been found.", file=sys.stderr)
    measured = [one for one in searches.values() if one.tried]
    for one in measured:
        size, times = " x ".join(map(str, one.key[:4])), f"{one.first * 1e3:9.3f} -> {one.seconds * 1e3:9.3f}"
        print(f"{size:>26} {one.key.dtype} {times} ms  {one.best or ''}")
    tried = sum(one.tried for one in measured)
    print(f"Tried {tried} other configurations for {len(measured)} of {len(searches)} matmuls on {device}.")
    if any(one.has_improved for one in measured):
        # A matmul that did not improve gets an entry too, so that it does not use that of a nearby size.
        tuning_file.write(device.profile, {one.key: one.best for one in measured})
        print(f"The winners are in {tuning_file.path()}.")
    else:
        advice = "" if all(one.is_finished for one in searches.values()) else " Give it more --seconds."
        print(f"Found nothing faster, so nothing was written.{advice}")
    return 0


def search(searches: list["Search"], seconds: float) -> None:
    """Try one candidate for each matmul in turn, the largest first, until time or candidates run out."""
    bar = models.import_keras().utils.Progbar(100, unit_name="percent", interval=0.5)
    start, turns = time.monotonic(), [one.steps() for one in searches]
    while turns and time.monotonic() - start < seconds:
        if next(turn := turns.pop(0), False):
            turns.append(turn)
        bar.update(min(int(100 * (time.monotonic() - start) / seconds), 99))
    bar.update(100)


class Search:
    """Hill climbing for one matmul. It starts from the configuration in use, and changes one parameter."""

    def __init__(self, device: Device, key: Key, a: ir.Value, b: ir.Value) -> None:
        self.device, self.key, self.a, self.b, target = device, key, a, b, target_for(device.profile)
        self.allowed, self.best = target.gemm(key.dtype).choices, tuning_file.stored_choices(target, key)
        self.first = self.seconds = 0.0
        self.tried, self.has_improved, self.is_finished = 0, False, False

    def steps(self) -> Iterator[bool]:
        """Yield after each trial."""
        graph = self._graph()
        in_use = self._compiled(graph, self.best)
        seen = [in_use.main.steps]
        while not self.is_finished:
            start = self.best
            for name, value in ((name, value) for name, values in self.allowed.items() for value in values):
                candidate = self._compiled(graph, choices := self.best | {name: value})
                if candidate.main.steps not in seen:
                    seen.append(candidate.main.steps)
                    if self._wins(graph, in_use, candidate, choices):
                        in_use, self.best, self.has_improved = candidate, choices, True
                    yield True
            self.is_finished = self.best is start

    def _compiled(self, graph: ir.Graph, choices: Choices) -> Executable:
        invariant = [len(graph.inputs) - 1] * self.key.invariant
        with tuning_file.choosing(lambda *_: choices):
            return Program(graph, self.device, invariant, resident=False).compile()

    def _wins(self, graph: ir.Graph, in_use: Executable, candidate: Executable, choices: Choices) -> bool:
        try:
            outcome = trials.trial(self.device, in_use, candidate, graph.inputs, graph.outputs, exact=True)
        except (BuildError, OutOfMemoryError, ProfileChanged):
            return False
        if outcome.differs:
            print(f"\n{self.key} with {choices} gives other results; please report it.", file=sys.stderr)
        self.tried, self.first = self.tried + 1, self.first or outcome.seconds
        speed_up = outcome.seconds / outcome.candidate_seconds if outcome.has_won else 1
        self.seconds = (self.seconds or self.first) / speed_up
        return outcome.has_won

    def _graph(self) -> ir.Graph:
        """Return a graph of the matmul alone, from the buffers that its operands are views of."""
        inputs, operands = [], []
        for x in (self.a, self.b):
            base = viewed(x)
            inputs.append(ir.Value(base.shape, base.dtype))
            operands += ir.Graph([base], [x]).inline(inputs[-1:])
        return ir.Graph(inputs, [ir.apply("hamming" if self.key.dtype == BITS else "product", *operands)])


def common_layers() -> Any:
    keras = models.import_keras()
    layers = keras.layers
    stack = [
        layers.Conv2D(filters, 3, strides, "same")
        for filters, strides in ((16, 1), (32, 2), (64, 2), (128, 2))
    ]
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), *stack, layers.Flatten(), *map(layers.Dense, (512, 512, 10))]
    )
    model.compile("sgd", "mse")
    return model
