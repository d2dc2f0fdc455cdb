"""Checks that an ONNX graph holds for every size of its open axes.

Python may turn a size into a number, or branch on it. So the model is traced at several sizes, and each trace
must give the same graph. The sizes are a fixed ladder, and then whichever change the outcome of a comparison
that a layer or an op has made. A size at which the model itself raises an error proves nothing. After
`int(n)` no comparison can be seen, so a user's layer that converts a size is refused.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from keras_gpubackend.core import TracedValueError
from keras_gpubackend.ir import Dim, origin
from keras_gpubackend.ir.dim_observer import Compare, observing
from keras_gpubackend.ir.open_sizes import Formula, formula, is_open, value_of
from keras_gpubackend.onnx_export.graph import Graph, first_difference
from keras_gpubackend.src.scopes import failed_scope

# A rung is the size of the first axis, and the step to the next axis's. Some models need short axes, and some
# need multiples of a stride.
LENGTHS = (37, 6), (3, 1), (8, 4), (96, 32), (224, 224), (1031, 12), (6720, 1344)
BATCHES = (7, 2), (1, 1), (12, 12), (69120, 1920)
# The sizes among which one is sought that changes the outcome of a comparison.
SEARCHED = (*range(1, 2**11), *(2**power + offset for power in range(11, 25) for offset in (0, 1)))
MAX_TRACES = 100
_REMEDY = "Use keras.ops on the sizes from keras.ops.shape, or fix that axis with input_signature"
_LIBRARIES = "keras", "keras_hub", "keras_gpubackend", "numpy"  # The traces alone check their conversions.

Sizes = dict[str, int]
# It takes a name and a size for each open axis. Axes that must be equal are given the same name.
Translate = Callable[[dict[str, tuple[str, int]]], Graph]


class Refusal(ValueError):
    """The model cannot be written as ONNX."""


def refusal(layer: str, reason: str) -> Refusal:
    return Refusal(f"{f'Layer {layer!r}' if layer else 'The model'} cannot be exported to ONNX: {reason}.")


class Guard(NamedTuple):
    """A comparison of an open size."""

    compare: Compare
    left: Formula
    right: Formula

    def holds(self, sizes: Sizes) -> bool | None:
        with suppress(ZeroDivisionError):
            return self.compare(value_of(self.left, sizes), value_of(self.right, sizes))
        return None


def proven(translate: Translate, batches: Sequence[str], lengths: Sequence[str]) -> Graph:
    """Return the graph for these open axes, or raise a `Refusal` that names the layer which fixes a size."""
    prober = _Prober(translate, [*batches, *lengths])
    if len(batches) > 1 or len(lengths) > 1:
        batches, lengths = prober.tie(batches, lengths)
    for batch in _rungs(batches, BATCHES):
        if not prober.passed:
            for length in _rungs(lengths, LENGTHS):
                prober.check(batch | length)
        else:
            prober.check(min(prober.passed, key=lambda sizes: [sizes[name] for name in lengths]) | batch)
    while prober.passed and (sizes := prober.untried()):
        prober.check(sizes)
    if not prober.graph or any(
        len({sizes[name] for sizes in prober.passed}) < 2 for name in (*batches, *lengths)
    ):
        layer, error = prober.errors[0]
        if not (batches or lengths):
            raise error
        reason = f"it fails at most sizes of an open axis. {_REMEDY}. The first error was:\n{error}"
        raise refusal(layer, reason.rstrip(". \n")) from error
    return prober.graph


def _rungs(names: Sequence[str], ladder: Sequence[tuple[int, int]]) -> Iterator[Sizes]:
    """Neighbouring rungs order the axes differently, so that neither is always the longer one."""
    for rung, (first, step) in enumerate(ladder if names else ladder[:1]):
        yield {name: first + step * n for n, name in enumerate(names[:: -1 if rung % 2 else 1])}


class _Prober:
    def __init__(self, translate: Translate, axes: Sequence[str]) -> None:
        self.graph: Graph | None = None
        self.passed: list[Sizes] = []
        self.errors: list[tuple[str, Exception]] = []  # Each with its layer.
        self._translate, self._names = translate, {axis: axis for axis in axes}
        self._tried: list[Sizes] = []
        self._guards: dict[Guard, str] = {}  # Each with its layer.
        self._settled: set[Guard] = set()

    def tie(self, batches: Sequence[str], lengths: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
        """Give one name to axes that must be equal, such as those of a sequence and of its mask.

        Return the names that are left.
        """

        def works(rungs: Sequence[tuple[int, int]], longer: Sequence[str] = ()) -> bool:
            kinds = zip((batches, lengths), rungs)
            sizes = {x: (x, first + step * (x in longer)) for axes, (first, step) in kinds for x in axes}
            return self._traced(sizes) is not None

        rungs = next(filter(works, itertools.product(BATCHES[:1], LENGTHS if lengths else LENGTHS[:1])), None)
        for rest in list(batches), list(lengths):
            count = 1
            while rest:  # Split off the smallest group that may differ from the others.
                groups = itertools.combinations(rest, count) if rungs and count <= len(rest) // 2 else None
                group = next((x for x in groups if rungs and works(rungs, x)), ()) if groups else tuple(rest)
                self._names |= {axis: group[0] for axis in group}
                rest, count = [axis for axis in rest if axis not in group], count + (not group)
        return [x for x in batches if self._names[x] == x], [x for x in lengths if self._names[x] == x]

    def check(self, sizes: Sizes) -> None:
        self._tried.append(sizes)
        with observing(uses := _Uses(self._guards)):
            graph = self._traced({axis: (name, sizes[name]) for axis, name in self._names.items()})
        if graph and uses.converters:
            raise refusal(uses.converters[0], f"it converts an open size to a Python number. {_REMEDY}")
        if graph and self.graph and (nodes := first_difference(self.graph, graph)):
            first = self.passed[0]
            changed = [name for name in sizes if sizes[name] != first[name]]
            between = " and ".join(f"({', '.join(f'{n}={x[n]}' for n in changed)})" for x in (first, sizes))
            # If a layer has more nodes at one of the sizes, the other graph has gone on to the next layer.
            a, b = (Counter(node.origin for node in x.walk()) for x in (self.graph, graph))
            layer = max((node.origin for node in nodes), key=lambda x: (a[x] != b[x], len(x)))
            raise refusal(
                layer, f"it depends on the value of an open size, and differs between {between}. {_REMEDY}"
            )
        if graph:
            self.graph = self.graph or graph
            self.passed.append(sizes)

    def untried(self) -> Sizes | None:
        """Return the nearest sizes at which some comparison has an outcome that no trace has shown yet."""
        base = self.passed[0]
        for guard in [guard for guard in self._guards if guard not in self._settled]:
            self._settled.add(guard)
            if len(outcomes := {guard.holds(sizes) for sizes in self.passed}) > 1:
                continue
            names = [name for name in base if repr(name) in repr(guard)]
            nearest = sorted(
                itertools.product(names, SEARCHED), key=lambda pair: abs(pair[1] - base[pair[0]])
            )
            others = (base | {name: n} for name, n in nearest)
            sizes = next((sizes for sizes in others if guard.holds(sizes) not in (*outcomes, None)), None)
            if sizes and sizes not in self._tried:
                if len(self._tried) >= MAX_TRACES:
                    raise refusal(
                        self._guards[guard], f"it makes too many decisions on an open size. {_REMEDY}"
                    )
                return sizes
        return None

    def _traced(self, sizes: dict[str, tuple[str, int]]) -> Graph | None:
        failed_scope.set("")
        try:
            return self._translate(sizes)
        except Refusal:
            raise
        except TracedValueError as error:
            reason = "Python needs a tensor's value. Use keras.ops.cond, where or while_loop to act on values"
            reason += ". If it is a size, fix that axis with input_signature" * bool(sizes)
            raise refusal(failed_scope.get(), reason) from error
        except Exception as error:  # A model may fail in any way at a size that it was not made for.
            self.errors.append((failed_scope.get(), error))
            return None


class _Uses:
    """Records the comparisons of open sizes, `min` and `max` included, and the layers that convert one.

    The packages below `src` are left out, since they compare sizes only to check them.
    """

    def __init__(self, guards: dict[Guard, str]) -> None:
        self._guards = guards
        self.converters: list[str] = []

    def compared(self, compare: Compare, a: Dim, b: Any, outcome: bool) -> None:
        module = _observed_module()
        if (module[0] != "keras_gpubackend" or module[1:2] == ["src"]) and is_open((a, b)):
            left, right = formula(a), b if isinstance(b, float) else formula(b)
            if left != right:
                self._guards.setdefault(Guard(compare, left, right), origin.get())  # type: ignore[arg-type]

    def decayed(self, n: Dim, method: str) -> None:
        if method in ("__int__", "__float__") and _observed_module()[0] not in _LIBRARIES and is_open(n):
            self.converters.append(origin.get())


def _observed_module() -> list[str]:
    """Return the parts of the name of the module whose code has caused a call to a method of `_Uses`."""
    return str(sys._getframe(3).f_globals.get("__name__")).split(".")
