"""Eager execution. An eager tensor's data is on the host, on a device, or deferred (not computed yet)."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend import ir, reference
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.graph import graphs_of
from keras_gpubackend.ir.primitives import infer
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS
from keras_gpubackend.reference import check
from keras_gpubackend.reference.interpreter import Step
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.target.kernel import MAX_INDEX
from keras_gpubackend.target.sizes import check_dtype

# NumPy processes this many elements in about the time of one launch, and needs no kernel to be built.
HOST_ELEMENTS = 2**14
# Elementwise ops and views are deferred, to be fused into their consumer. This bounds that kernel's size.
MAX_DEFERRED_OPS = 48
# A longer chain is computed before it is broadcast, so that the bound above never materializes a broadcast.
MAX_REPEATED_OPS = 6
PROGRAMS_KEPT = 1024
REGION_PARAMS = ("starts", "shape")  # The parameters of views that tend to vary in Python loops.

_shape, _dtype, _resident = map(operator.attrgetter, ("shape", "dtype", "_resident"))


class Deferred(NamedTuple):
    op: str
    operands: tuple[Array, ...]
    params: dict[str, Any]
    origin: str
    ops: int  # This op and the deferred ops that it depends on. A shared one may be counted several times.


class Array:
    """An immutable row-major array. It may be held on the host and on a device at once."""

    __slots__ = ("__weakref__", "_deferred", "_host", "_resident", "dtype", "shape")

    def __init__(self, shape: ir.Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype
        self._host: np.ndarray | None = None
        self._resident: tuple[Device, Buffer] | None = None
        self._deferred: Deferred | None = None

    @staticmethod
    def on_host(array: np.ndarray) -> Array:
        """Wrap an array of a supported dtype that nobody will change."""
        result = Array(array.shape, dtypes.canonical(array.dtype))
        result._host = array
        return result

    @staticmethod
    def on_device(device: Device, buffer: Buffer, shape: ir.Shape, dtype: str) -> Array:
        result = Array(ir.to_static(shape), dtype)
        result._resident = device, buffer
        return result

    @staticmethod
    def of_batch(device: Device, array: np.ndarray) -> Array:
        """Upload data that one step will read, and keep no copy on the host."""
        buffer = device.upload(array, is_batch=True)
        return Array.on_device(device, buffer, array.shape, dtypes.canonical(array.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_on_host(self) -> bool:
        return self._host is not None

    @property
    def device(self) -> Device | None:
        """The device that holds a copy, if one does."""
        return self._resident[0] if self._resident else None

    def numpy(self) -> np.ndarray:
        """Return the values. The caller must not change them, unless `is_on_host` is then false."""
        self.realize()
        if (host := self._host) is not None:
            return host
        assert self._resident
        host = self._resident[0].download(self._resident[1], self.shape, dtypes.NUMPY[self.dtype])
        if host.size <= HOST_ELEMENTS:
            self._host = host
        return host

    def buffer(self, device: Device) -> Buffer:
        if self._deferred:
            self.realize()
        resident = self._resident
        if resident is None or resident[0] is not device:
            resident = self._resident = device, device.upload(self.numpy())
            if self.size > HOST_ELEMENTS:
                self._host = None
        return resident[1]

    def realize(self) -> None:
        """Launch the deferred computation, if there is one, and release its operands."""
        if deferred := self._deferred:
            [result] = _launch(deferred)
            self._host, self._resident, self._deferred = result._host, result._resident, None


def execute(op: str, operands: Sequence[Array], params: dict[str, Any]) -> list[Array]:
    """Apply a primitive in eager mode."""
    types, primitive = infer(op, operands, params), ir.PRIMITIVES[op]
    kind = primitive.kind
    if kind is ir.Kind.MARKER:
        return list(operands[: len(types)])
    device = current_device()
    if (
        device is None
        or primitive.calls_host
        or (not primitive.opaque and suits_host(op, operands, types, params))
    ):
        counters.host_ops += 1
        return evaluate_on_host(op, operands, params)
    if not dtypes.TYPES_64_BIT.keys().isdisjoint([x.dtype for x in operands]):
        if _converts_data(op, operands):
            return evaluate_on_host(op, operands, params)
        for x in operands:  # The result is not checked: it may be a cast that Keras makes for a layer.
            check_dtype(device.profile, x.dtype, ir.origin.get())
    defers, size = kind in (ir.Kind.ELEMENTWISE, ir.Kind.VIEW), math.prod(types[0].shape) if types else 0
    # A deferred view may never be materialized, like pooling windows or a broadcast, so it may be any size.
    if not defers or (size > MAX_INDEX and not (primitive.repeats or primitive.permutes)):
        for shape, dtype in types:
            device.check_size(shape, dtype)
    for x in operands:
        if (below := x._deferred) and (
            not _may_fuse_into(x, op) or (defers and x.size < size and below.ops > MAX_REPEATED_OPS)
        ):
            x.realize()
    ops = 1 + sum(deferred.ops for x in operands if (deferred := x._deferred))
    if (
        defers and ops > MAX_DEFERRED_OPS
    ):  # Recount exactly, since a polynomial counts its operand many times.
        ops = 1 + len(_deferred_arrays(operands))
    deferred = Deferred(op, tuple(operands), params, ir.origin.get(), ops)
    if not defers or ops > MAX_DEFERRED_OPS or _is_debugging():
        return _launch(deferred)
    result = Array(ir.to_static(types[0].shape), types[0].dtype)
    result._deferred = deferred
    return [result]


def is_conversion(op: str) -> bool:
    """Say whether `op` is one of those that typically slice, clip, compare or cast 64-bit input data."""
    primitive = ir.PRIMITIVES[op]
    is_plain_view = primitive.kind is ir.Kind.VIEW and (primitive.permutes or op == "slice")
    return is_plain_view or primitive.kind is ir.Kind.MARKER or op in ("cast", "max", "min", *COMPARISONS)


def _converts_data(op: str, operands: Sequence[Array]) -> bool:
    """64-bit data that is still on the host is converted there, so that the device need not have its type."""
    are_data = all(x.is_on_host and x.dtype in dtypes.TYPES_64_BIT for x in operands)
    return are_data and is_conversion(op) and sum(x.size > 1 for x in operands) <= 1


def _deferred_arrays(arrays: Sequence[Array]) -> set[Array]:
    """Return the deferred arrays among `arrays` and their dependencies."""
    found, rest = set(), list(arrays)
    while rest:
        if (x := rest.pop()) not in found and (deferred := x._deferred):
            found.add(x)
            rest += deferred.operands
    return found


def evaluate_on_host(op: str, operands: Sequence[Array], params: dict[str, Any]) -> list[Array]:
    return list(map(Array.on_host, _host_step()(op, [x.numpy() for x in operands], params)))


def _host_step() -> Step:
    return check.finite_step if settings.check() == "nan" else reference.evaluate


def _is_debugging() -> bool:
    """Say whether each op must run at once, so that an error can name its layer."""
    return settings.sync() or bool(settings.check())


def run(program: Program, arguments: Sequence[Array]) -> list[Array]:
    """Run a compiled graph."""
    device = program.device
    if device is None:
        counters.host_ops += len(program.graph.nodes)
        return [
            Array.on_host(y)
            for y in reference.run(program.graph, [x.numpy() for x in arguments], _host_step())
        ]
    return results_of(program, program.run(buffers_of(arguments, device)))


def buffers_of(arrays: Sequence[Array], device: Device) -> list[Buffer]:
    """A model has hundreds of weights, so the usual case takes no Python for each."""
    if arrays and all(residents := list(map(_resident, arrays))):
        devices, buffers = zip(*residents)
        if devices.count(device) == len(devices):
            return list(buffers)
    return list(map(Array.buffer, arrays, itertools.repeat(device)))


def results_of(program: Program, buffers: Sequence[Buffer]) -> list[Array]:
    devices, outputs = itertools.repeat(program.device), program.graph.outputs
    return list(map(Array.on_device, devices, buffers, map(_shape, outputs), map(_dtype, outputs)))  # type: ignore[arg-type]


def suits_host(
    op: str, operands: Sequence[ir.Typed], results: Sequence[ir.Typed], params: dict[str, Any]
) -> bool:
    """Say whether the op is small enough for NumPy. A while loop may be, which saves a sync at every step."""
    if op == "scan" or any(math.prod(x.shape) > HOST_ELEMENTS for x in (*operands, *results)):
        return False
    nodes = (node for graph in graphs_of(ir.PRIMITIVES[op], operands, params) for node in graph.nodes)
    return not settings.strict() and all(suits_host(x.op, x.inputs, x.outputs, x.params) for x in nodes)


def _may_fuse_into(x: Array, consumer: str) -> bool:
    """Only views fuse into a matmul. Its other operands must be in memory, so they are materialized."""
    deferred = x._deferred
    primitive = ir.PRIMITIVES[consumer]
    fuses = (
        primitive.reduces or primitive.decomposition or primitive.kind in (ir.Kind.ELEMENTWISE, ir.Kind.VIEW)
    )
    return bool(fuses) or deferred is None or ir.PRIMITIVES[deferred.op].kind is ir.Kind.VIEW


def _launch(root: Deferred) -> list[Array]:
    """Run `root` and the deferred ops that it depends on, as one program."""
    steps: list[tuple[Any, ...]] = []
    places: dict[Array, int] = {}
    _describe(root, steps, places)
    leaves = [x for x, place in places.items() if isinstance(steps[place], ir.Type)]
    modes, origin = (settings.math(), settings.check()), root.origin if _is_debugging() else ""
    return run(_program(current_device(), tuple(steps), origin, modes), leaves)


def _describe(root: Deferred, steps: list[tuple[Any, ...]], places: dict[Array, int]) -> None:
    """Append `root` to `steps`, after its operands. A closure would keep their memory alive in a cycle."""
    for x in root.operands:
        if x not in places:
            if deferred := x._deferred:
                _describe(deferred, steps, places)
            else:
                steps.append(ir.Type(x.shape, x.dtype))
            places[x] = len(steps) - 1
    steps.append((root.op, tuple(places[x] for x in root.operands), tuple(root.params.items())))


@functools.lru_cache(PROGRAMS_KEPT)
def _program(
    device: Device | None, steps: tuple[tuple[Any, ...], ...], origin: str, modes: object
) -> Program:
    """`modes` is only part of the cache key: it holds the settings that the compiler reads by itself."""
    made: list[tuple[ir.Value, ...]] = []
    token = ir.origin.set(origin)
    for step in _with_dynamic_regions(steps):
        if isinstance(step, ir.Type):
            made.append((ir.Value(*step),))
        else:
            op, places, params = step
            made.append(ir.apply_many(op, *(made[place][0] for place in places), **dict(params)))
    ir.origin.reset(token)
    inputs = [values[0] for values in made if values[0].node is None]
    return Program(ir.Graph(inputs, made[-1]), device, resident=False)


def _with_dynamic_regions(steps: tuple[Any, ...]) -> list[Any]:
    """Make the starts and sizes of views dynamic once they have been seen to vary for the same ops and types.

    A Python loop over slice bounds, paddings or shifts then builds only a few kernels.
    """

    def blank(params: Any) -> Any:
        return tuple((name, len(value) if name in REGION_PARAMS else value) for name, value in params)

    pattern = tuple(step if isinstance(step, ir.Type) else (*step[:2], blank(step[2])) for step in steps)
    seen, sizes = _placements(pattern), dict[int, int]()

    def dynamic(n: int, place: tuple[int, str, int]) -> int:
        if seen.setdefault(place, n) == n:
            return n
        seen[place] = None  # It varies.
        if place[1] == "starts":
            return ir.Dim.named(f"start{place[0]}_{place[2]}", n)
        # Equal sizes must share a symbol. 0 and 1 stay static, since they give a different kernel anyway.
        return n if n < 2 else sizes.setdefault(n, ir.Dim.named(f"size{len(sizes)}_", n))

    def placed(at: int, name: str, value: Any) -> Any:
        if name not in REGION_PARAMS or ir.PRIMITIVES[steps[at][0]].kind is not ir.Kind.VIEW:
            return value
        return tuple(dynamic(n, (at, name, axis)) for axis, n in enumerate(value))

    return [
        step if isinstance(step, ir.Type) else (*step[:2], [(k, placed(at, k, v)) for k, v in step[2]])
        for at, step in enumerate(steps)
    ]


@functools.lru_cache(PROGRAMS_KEPT)
def _placements(pattern: tuple[Any, ...]) -> dict[tuple[int, str, int], int | None]:
    return {}
