"""Carries that a loop updates where they lie, so that writing a row of a table does not copy the table."""

import dataclasses
import itertools

from keras_gpubackend.codegen.group import Group
from keras_gpubackend.compiler.fusion.clusters import Cluster, Fusion
from keras_gpubackend.ir import Graph, Value
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.target import Target


class LoopFusion(Fusion):
    """For a graph whose first `carries` outputs are the next values of its first inputs.

    The loop must give the carries at the positions `in_place` one buffer for both, and fill it beforehand.
    `replaced` maps each update of them to the value whose memory it takes, and `homes` to the carry's output.
    """

    def __init__(self, graph: Graph, target: Target, carries: int = 0) -> None:
        chains = [_chain(x, y, graph) for x, y in zip(graph.inputs[:carries], graph.outputs)]
        # What an update reads of the table itself must have been read before any of it is written.
        early = [
            without_reshapes(x)
            for chain in chains
            for new in chain[1:]
            for x in (new.node.inputs[1:] if new.node else ())
            if any(chain[0] in node.inputs for node in Graph(graph.inputs, [x]).nodes)
        ]
        super().__init__(graph, target, early, in_loop=carries > 0)
        self.in_place = [
            k for k, chain in enumerate(chains) if chain and all(map(self._overwrite, chain, chain[1:]))
        ]
        self.replaced = {new: old for k in self.in_place for old, new in itertools.pairwise(chains[k])}
        self.homes = {x: chains[k][-1] for k in self.in_place for x in chains[k][1:-1]}

    def _overwrite(self, old: Value, new: Value) -> bool:
        """Have every other reader of `old` run before the kernel of `new`, if that can be."""
        writer = self.home[new]
        readers = {self.home[node.outputs[0]] for node in self.readers[old]} - {writer}
        assert new.node
        if old in map(without_reshapes, new.node.inputs[1:]) or any(_waits(x, writer) for x in readers):
            return False
        writer.needs |= readers
        for reader in readers:
            reader.needed_by.add(writer)
        return True

    def group(self, cluster: Cluster) -> Group:
        return dataclasses.replace(
            super().group(cluster), in_place=cluster.nodes[0].outputs[0] in self.replaced
        )


def _chain(carry: Value, output: Value, graph: Graph) -> list[Value]:
    """Return the values from `carry` to `output`, if each is an update of the one before and no output."""
    chain = [output]
    while (node := chain[0].node) and node.primitive.updates:
        chain.insert(0, without_reshapes(node.inputs[0]))
    return chain if chain[0] is carry and set(graph.outputs).isdisjoint(chain[:-1]) else []


def _waits(cluster: Cluster, other: Cluster) -> bool:
    seen, waiting = set[Cluster](), [cluster]
    while waiting and other not in seen:
        waiting += (new := waiting.pop().needs - seen)
        seen |= new
    return other in seen
