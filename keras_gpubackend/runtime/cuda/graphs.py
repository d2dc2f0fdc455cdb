"""Replaying launches as a CUDA graph.

A graph is built from kernel nodes and not by capturing a stream. Capture forbids some calls in every thread
of the process, other libraries' included, and one such call ruins it. Adding nodes touches no stream.
"""

import itertools
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime.cuda.binding import CardWithGraphs
from keras_gpubackend.runtime.driver import DriverError, LaunchCall, Replay


@dataclass
class _Handles:
    entries: list[Any]  # They keep their modules loaded until the graph has gone.
    graph: Any = None
    instance: Any = None


class Graphs:
    """One card's graphs. The thread that drops one may have no context, so it is destroyed later."""

    def __init__(self, card: CardWithGraphs) -> None:
        self.card = card
        self.dropped: list[_Handles] = []
        self.has_warned = False

    def replay(self, launches: Sequence[LaunchCall], stream: Any) -> Replay:
        return _Graph(self, launches, stream).launch

    def destroy_dropped(self) -> None:
        while self.dropped:
            handles = self.dropped.pop()
            if handles.instance is not None:
                self.card.destroy_instance(handles.instance)
            if handles.graph is not None:
                self.card.destroy_graph(handles.graph)


class _Graph:
    """A chain of nodes, built at its first launch. Later launches update changed nodes."""

    def __init__(self, graphs: Graphs, launches: Sequence[LaunchCall], stream: Any) -> None:
        self._graphs, self._card, self._stream = graphs, graphs.card, stream
        self._handles = _Handles([x.entry for x in launches])
        self._launches = [x._replace(entry=x.entry.function) for x in launches]
        self._arguments: list[bytearray] = [x.entry.arguments for x in launches]
        self._nodes: list[Any] = []
        self._node_arguments: list[bytes] = []

    def __del__(self) -> None:
        self._graphs.dropped.append(self._handles)

    def launch(self) -> tuple[int, DriverError | None]:
        try:
            if self._handles.instance is None:
                self._build()
            self._update()
            self._card.launch_graph(self._handles.instance, self._stream)
        except DriverError as error:
            return 0, self._earlier_fault(error)
        return len(self._nodes), None

    def _build(self) -> None:
        self._graphs.dropped.append(self._handles)  # Ctrl-C may have left one half built.
        self._handles = handles = _Handles(self._handles.entries)
        self._graphs.destroy_dropped()
        self._nodes, self._node_arguments = [], list(map(bytes, self._arguments))
        handles.graph = self._card.graph()
        for launch in self._launches:
            self._nodes.append(self._card.add_node(handles.graph, launch, after=self._nodes[-1:]))
        handles.instance = self._card.instantiate(handles.graph)

    def _update(self) -> None:
        differs = map(operator.ne, self._arguments, self._node_arguments)
        for index in itertools.compress(itertools.count(), differs):
            self._node_arguments[index] = b""  # In case of Ctrl-C half way.
            self._card.update_node(self._handles.instance, self._nodes[index], self._launches[index])
            self._node_arguments[index] = bytes(self._arguments[index])

    def _earlier_fault(self, error: DriverError) -> DriverError | None:
        """Return the fault of an earlier kernel that caused `error`, or None if only the graph has failed."""
        try:
            self._card.synchronize(self._stream)
        except DriverError as fault:
            return fault
        if not self._graphs.has_warned:
            self._graphs.has_warned = True
            warnings.warn(
                f"A CUDA graph failed on {self._card.name} ({error}), so its kernels are launched one by "
                "one. That gives the same results, more slowly.",
                DeviceWarning,
                stacklevel=2,
            )
        return None
