"""A data-parallel step: each rank of a job computes its own rows of the batch."""

import itertools
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import optree
from keras.src.backend.common import global_state

from keras_gpubackend import ir
from keras_gpubackend.core import Cell, Tensor, current_trace
from keras_gpubackend.core.array import Array
from keras_gpubackend.distribution.exchange import Exchange
from keras_gpubackend.distribution.partition import BatchShards, partition
from keras_gpubackend.distribution.world import RankError, World
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import to_host
from keras_gpubackend.src.jit import Jit
from keras_gpubackend.src.trainer.batches import is_text, map_leaves, upload
from keras_gpubackend.transforms.compiled import Compiled

# For each cell, the value that all ranks are known to hold. Any other value was set by one rank's own code.
synchronized: "weakref.WeakKeyDictionary[Cell, weakref.ref[Array]]" = weakref.WeakKeyDictionary()


def checksum(value: Any) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def synchronize(world: World, topic: str, cells: Sequence[Cell]) -> None:
    """Give every rank rank 0's value of each of `cells` that any rank has set since the last call."""
    changed = [
        i
        for i, cell in enumerate(cells)
        if not (known := synchronized.get(cell)) or known() is not cell.array
    ]
    for position in sorted(set().union(*world.gather(topic, changed))):
        cell = cells[position]
        values = np.array(cell.array.numpy(), order="C")
        world.broadcast(values)
        if world.rank:
            cell.array = Array.on_host(values)
        synchronized[cell] = weakref.ref(cell.array)


def synchronize_model(world: World, topic: str, model: Any) -> None:
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *(optimizer.variables if optimizer else ()), *model.metrics_variables]
    cells = [variable.cell for variable in variables if variable.cell]
    synchronize(world, f"{topic} (variables {checksum(_types(cell.array for cell in cells))})", cells)


def has_data_per_rank() -> bool:
    return not global_state.get_global_attribute("distribution").auto_shard_dataset


def to_numpy(x: Any) -> np.ndarray:
    if isinstance(x, Tensor):
        return x.numpy()
    return np.asarray(x) if is_text(x) else to_host(x.toarray() if hasattr(x, "toarray") else x)


def count_rows(batch: Any) -> tuple[int, tuple[int, ...]]:
    """Return the rows of the first array in `batch`, and the positions of the arrays with as many."""
    shapes = [x.shape[:1] for x in optree.tree_leaves(batch, namespace="keras")]
    rows = next(filter(None, shapes), (0,))
    return rows[0], tuple(position for position, shape in enumerate(shapes) if shape == rows)


def with_rows(batch: Any, positions: Sequence[int], change: Callable[[np.ndarray], np.ndarray]) -> Any:
    counter = itertools.count()
    return map_leaves(lambda x: change(x) if next(counter) in positions else x, batch)


def _types(values: Iterable[ir.Typed]) -> list[tuple[ir.Shape, str]]:
    return [(ir.to_static(x.shape), x.dtype) for x in values]


class DistributedStep(Jit):
    """`run` is traced for the whole batch, so that the counts which Python sees are those of one process.

    `local` is the single-process step, from which this one takes its name and its dynamic axes.
    """

    def __init__(self, run: Callable[[Any], Any], model: Any, local: Any, world: World) -> None:
        super().__init__(self._traced_or_replicated)
        self.__name__: str = local.__name__
        self._run, self._model, self._local, self._world = run, model, local, world
        self._shares = BatchShards((), ())

    def run(self, batch: Any) -> Any:
        batch = map_leaves(to_numpy, batch)
        batch, self._shares = self._gather_counts(batch) if has_data_per_rank() else self._slice_rows(batch)
        if self._model.run_eagerly or any(map(is_text, optree.tree_leaves(batch, namespace="keras"))):
            return self._run_replicated(batch)
        self.context, self.open_axes = self._shares, self._local.open_axes
        return self(upload(batch, self._model))

    def _slice_rows(self, batch: Any) -> tuple[Any, BatchShards]:
        (rows, positions), size, rank = count_rows(batch), self._world.size, self._world.rank
        counts = tuple(rows // size + (other < rows % size) for other in range(size))
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        return with_rows(batch, positions, lambda x: x[own]), BatchShards(counts, positions)

    def _gather_counts(self, batch: Any) -> tuple[Any, BatchShards]:
        rows, positions = count_rows(batch)
        arrays = optree.tree_leaves(batch, namespace="keras")
        shapes = [x.shape[position in positions :] for position, x in enumerate(arrays)]
        counts, others = zip(*self._world.gather(self.__name__, (rows, shapes)))
        if any(other != shapes for other in others):
            raise RankError(
                f"The ranks' rows do not make up one batch: by rank, their shapes are {list(others)}. "
                "Pad them to the same shape on every rank."
            )
        return batch, BatchShards(counts, positions)

    def _traced_or_replicated(self, batch: Any) -> Any:
        return self._run(batch) if current_trace() else self._run_replicated(map_leaves(to_numpy, batch))

    def _run_replicated(self, own: Any) -> Any:
        """Without a graph to partition, each rank computes the whole batch and takes rank 0's results."""
        warnings.warn(
            f"{self.__name__} runs op by op, so every rank computes the whole batch and none saves time.",
            stacklevel=2,
        )
        world, positions, counter = self._world, self._shares.inputs, itertools.count()
        batch = map_leaves(
            lambda *parts: np.concatenate(parts) if next(counter) in positions else parts[0],
            *world.gather(self.__name__, own),
        )
        leaves, tree = optree.tree_flatten(self._run(upload(batch, self._model)), namespace="keras")
        synchronize_model(world, self.__name__, self._model)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        firsts = iter(world.gather(self.__name__, None if world.rank else tensors)[0] or ())
        return tree.unflatten([next(firsts) if isinstance(x, Tensor) else x for x in leaves])

    def _build(self, function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> Compiled:
        shares = self._shares
        whole = [
            ir.Type((sum(shares.counts), *x.shape[1:]) if position in shares.inputs else x.shape, x.dtype)
            for position, x in enumerate(tensors)
        ]
        return _RankProgram(
            function, self._tagger.tag(whole, self.open_axes()), shares, self._world, self.__name__
        )


class _RankProgram(Compiled):
    """This rank's part of a step."""

    def __init__(
        self, function: Any, types: list[ir.Type], shares: BatchShards, world: World, name: str
    ) -> None:
        self._shares, self._world = shares, world
        self._exchanges: list[Exchange] = []
        super().__init__(function, types, current_device())
        signature = _types(cell.array for cell in self.reads), [_types(x.pieces) for x in self._exchanges]
        self._topic = f"{name} of {sum(shares.counts)} rows (graph {checksum((_types(types), signature))})"

    def _rewritten(self, graph: ir.Graph) -> ir.Graph:
        graph, self._exchanges = partition(super()._rewritten(graph), self._shares, self._world)
        return graph

    def __call__(self, arguments: Sequence[Array]) -> list[Tensor]:
        synchronize(self._world, self._topic, self.reads)
        try:
            results = super().__call__(arguments)
        except BaseException as error:
            self._world.leave(f"failed in a step ({type(error).__name__}: {error})", in_mid_call=True)
            raise
        for exchange in self._exchanges:
            exchange.reset()
        for cell in self.writes:
            synchronized[cell] = weakref.ref(cell.array)
        return results
