"""Compiling a function's graph once for a whole range of sizes.

Each new size is traced, because Python may do anything with it. If the graph is then the same but for its
dynamic dimensions and its scalar arguments, the lowering, the fusion and the kernels of an earlier size are
reused, and only the buffers and the launches' numbers are worked out again.

A function's first size is compiled as usual. Later ones also record their `Assumptions`, which makes them
templates. A template is trusted with an axis or a scalar only after it has exactly reproduced the executable
that was compiled for another value of it.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_gpubackend.ir import Dim, Graph, Shape, Value
from keras_gpubackend.ir.assumptions import Assumptions, Resize, scalar_key
from keras_gpubackend.ir.builder import is_kernel_literal, uniform_element
from keras_gpubackend.ir.dim import Symbol
from keras_gpubackend.ir.dim_observer import observing
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import Control, Executable, Footprint, Launch, Plan

MAX_KEPT = 6  # A function keeps this many of its compilations. Each may serve another range of sizes.

_identity = operator.attrgetter("name", "nominals")  # Of a symbol, whatever its value.


class Outline(Protocol):
    """A compilation up to the assignment of buffers, in which sizes are still formulas."""

    def resized(self, resize: Resize) -> Outline: ...

    def finish(self) -> Executable: ...


def _may_vary(scalar: np.ndarray) -> bool:
    """Say whether all that the compiler does with the value of a constant is to pass it to kernels."""
    return scalar.itemsize <= 4 and not is_kernel_literal(scalar) and scalar.item() == scalar.item()


class _Signature:
    """A graph as its `structure`, which all sizes share, and the `dims` and `scalars` that fill it in."""

    def __init__(self, graph: Graph, context: Any) -> None:
        self.dims: list[Dim] = []
        self.scalars: list[np.ndarray] = []
        self.graphs: dict[int, tuple[int, Graph]] = {}  # Keyed by id, since a loop's body compares by value.
        self._shapes: dict[int, int] = {}
        self.structure: list[Any] = [context]
        self._number(graph)

    def _number(self, graph: Graph) -> int:
        if id(graph) not in self.graphs:
            self.graphs[id(graph)] = len(self.graphs), graph
            # A flat list is the fastest to build and to compare.
            add, places = self.structure.extend, dict[Value, int]()

            def declare(values: Sequence[Value]) -> None:
                for x in values:
                    places[x] = len(places)
                    add((self._shape(x.shape) if Dim in map(type, x.shape) else x.shape, x.dtype))

            declare(graph.inputs)
            for node in graph.nodes:
                add((node.op, node.origin, *map(places.__getitem__, node.inputs)))
                for name, x in node.params.items():
                    add((name, None if name == "rule" else self._described(x)))
                if node.primitive.decomposition:
                    add(self._described(tuple(node.graphs)))
                declare(node.outputs)
            add((None, *map(places.__getitem__, graph.outputs), None))
        return self.graphs[id(graph)][0]

    def _shape(self, shape: Shape) -> Any:
        """Many values share one tuple, whose dimensions need to be listed only once."""
        if id(shape) not in self._shapes:
            self._shapes[id(shape)] = len(self._shapes)
            return self._described(shape)
        return self._shapes[id(shape)]

    def _described(self, x: Any) -> Any:
        kind = type(x)
        if kind is Dim:
            self.dims.append(x)
            return x.factor, *map(_identity, x.symbols)
        if isinstance(x, tuple | list):
            return [y if type(y) is int else self._described(y) for y in x]
        if isinstance(x, Graph):
            return Graph, self._number(x)
        if isinstance(x, np.ndarray):
            if (scalar := uniform_element(x)) is None or not _may_vary(scalar):
                return x.dtype, x.shape, x.tobytes()
            self.scalars.append(scalar)
            return x.dtype, x.shape
        return kind, repr(x) if isinstance(x, float) else x


class _Compilation(NamedTuple):
    signature: _Signature
    facts: Any  # Of its executable.
    outline: Outline | None  # None if its assumptions were not recorded.
    assumptions: Assumptions
    confirmed: set[Any]  # The symbols and the scalars that it is trusted to vary.

    def resize_to(self, other: _Signature) -> tuple[Resize, set[Any]] | None:
        """Return the change to `other`'s sizes and what that varies, or None if it breaks an assumption."""
        ours, dims = self.signature, list(zip(self.signature.dims, other.dims))
        values: dict[Symbol, int] = {
            a: b.value
            for old, new in dims
            for a, b in zip(old.symbols, new.symbols)
            if a.value != b.value and not (a.terms or a.function)
        }
        resize = Resize(values, scalars := dict[Any, np.ndarray]())

        def replace(old: np.ndarray, new: np.ndarray) -> bool:
            """Equal scalars may have been merged, so they must stay equal."""
            is_allowed = scalar_key(old) == scalar_key(new) or (_may_vary(old) and _may_vary(new))
            return is_allowed and scalar_key(scalars.setdefault(scalar_key(old), new)) == scalar_key(new)

        holds = (
            self.outline is not None
            and all(resize.size(old) == new for old, new in dims)
            and all(map(replace, ours.scalars, other.scalars))
            and resize.satisfies(self.assumptions)
            and all(replace(y, fold(*map(resize, xs))) for fold, xs, y in self.assumptions.folds)
            and all(replace(x, x) for x in self.assumptions.fixed_scalars)
        )
        varied = {*values, *(key for key, new in scalars.items() if key != scalar_key(new))}
        return (resize, varied) if holds else None

    def check_against(self, other: _Compilation) -> None:
        if self.outline and (found := self.resize_to(other.signature)):
            if _facts(self.outline.resized(found[0]).finish()) == other.facts:
                self.confirmed.update(found[1])
            else:
                self.confirmed.difference_update(found[1])


class Templates:
    """The compilations of one function."""

    def __init__(self) -> None:
        self._kept: deque[_Compilation] = deque(maxlen=MAX_KEPT)

    def compile(
        self, outline: Callable[[], Outline], graph: Graph, target: Target, invariant: Collection[int]
    ) -> Executable:
        """Return `outline().finish()`, or the same from a template."""
        options = target.options._replace(tuned=None, observe=None)  # type: ignore[arg-type]
        signature = _Signature(graph, (target.profile, options, list(invariant)))
        alike = []
        for other in (x for x in self._kept.copy() if x.signature.structure == signature.structure):
            alike.append(other)
            if other.outline and other.confirmed and (found := other.resize_to(signature)):
                resize, varied = found
                if varied <= other.confirmed:
                    return other.outline.resized(resize).finish()
        assumptions = Assumptions(signature.graphs)
        with observing(assumptions) if alike else nullcontext():
            made = outline()
        executable = made.finish()
        new = _Compilation(signature, _facts(executable), made if alike else None, assumptions, set())
        for other in alike:
            new.check_against(other)
            other.check_against(new)
        self._kept.appendleft(new)
        return executable


def _facts(x: Any) -> Any:
    """Return all that a run of an executable depends on."""
    if isinstance(x, Executable):
        return x._replace(before=_facts(x.before), main=_facts(x.main))
    if isinstance(x, Plan):
        return dataclasses.replace(x, steps=list(map(_facts, x.steps)), refusals=[], footprint=Footprint())
    if isinstance(x, Control):
        return x._replace(plans=tuple(map(_facts, x.plans)))
    assert isinstance(x, Launch)
    return x._replace(kernel=x.kernel.name, recipe=None)  # type: ignore[arg-type]
