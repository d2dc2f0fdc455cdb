"""A graph made ready to run on one device."""

from collections.abc import Collection, Sequence

from keras_gpubackend import ir
from keras_gpubackend.runtime.device import Buffer, Device


class Program:
    """`device` is None for the reference, which interprets the graph as it stands.

    `steady` holds the positions of inputs that seldom change, such as the weights in prediction: what
    depends on them alone is kept until one of them is another buffer. A `resident` program keeps its
    scratch memory between runs.
    """

    def __init__(
        self, graph: ir.Graph, device: Device | None, steady: Collection[int] = (), resident: bool = True
    ) -> None:
        self.graph, self.device = graph, device

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        raise NotImplementedError
