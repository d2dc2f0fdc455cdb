"""In-place updates of loop carries, so that writing one row of a table does not copy the whole table."""

import dataclasses
import itertools
from collections.abc import Mapping

from keras_gpubackend.codegen.group import Group
from keras_gpubackend.compiler.fusion.clusters import Cluster, Fusion
from keras_gpubackend.ir import Graph, Value
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.target import Target


class LoopFusion(Fusion):
    """Fusion for a loop body, whose first `carries` outputs are the next values of its first inputs.

    `in_place` lists the carries whose input and output must be one buffer, which the loop fills beforehand.
    `overwrites` maps each update of them to the value that it destroys, and `aliases` to the carry's output.
    Outside loops, `donations` maps outputs to the inputs that `planning/donation.py` may let them update.
    """

    def __init__(
        self, graph: Graph, target: Target, carries: int = 0, donations: Mapping[Value, Value] = {}
    ) -> None:
        chains = [_update_chain(x, y, graph) for x, y in zip(graph.inputs[:carries], graph.outputs)]
        # An operand that is computed from the table must be materialized before the update writes to it.
        materialized = [
            without_reshapes(x)
            for chain in chains + [_update_chain(x, y, graph) for y, x in donations.items()]
            for new in chain[1:]
            for x in (new.node.inputs[1:] if new.node else ())
            if any(chain[0] in node.inputs for node in Graph(graph.inputs, [x]).nodes)
        ]
        super().__init__(graph, target, materialized, in_loop=carries > 0)
        self.in_place = [
            k for k, chain in enumerate(chains) if chain and all(map(self._try_overwrite, chain, chain[1:]))
        ]
        self.overwrites = {new: old for k in self.in_place for old, new in itertools.pairwise(chains[k])}
        self.aliases = {x: chains[k][-1] for k in self.in_place for x in chains[k][1:-1]}

    def _try_overwrite(self, old: Value, new: Value) -> bool:
        """Order every other reader of `old` before the kernel that writes `new`, if that makes no cycle."""
        writer = self.cluster_of[new]
        readers = {self.cluster_of[node.outputs[0]] for node in self.readers[old]} - {writer}
        assert new.node
        if old in map(without_reshapes, new.node.inputs[1:]) or writer in _dependencies(readers):
            return False
        writer.needs |= readers
        for reader in readers:
            reader.needed_by.add(writer)
        return True

    def group(self, cluster: Cluster) -> Group:
        in_place = cluster.nodes[0].outputs[0] in self.overwrites
        return dataclasses.replace(super().group(cluster), in_place=in_place)


def _update_chain(carry: Value, output: Value, graph: Graph) -> list[Value]:
    """Return the updates that lead from `carry` to `output`, or nothing if an earlier one is an output."""
    chain = [output]
    while (node := chain[0].node) and node.primitive.updates:
        chain.insert(0, without_reshapes(node.inputs[0]))
    return chain if chain[0] is carry and set(graph.outputs).isdisjoint(chain[:-1]) else []


def _dependencies(clusters: set[Cluster]) -> set[Cluster]:
    """Return every cluster that one of `clusters` depends on, directly or not."""
    seen: set[Cluster] = set()
    while clusters := {x for cluster in clusters for x in cluster.needs} - seen:
        seen |= clusters
    return seen
