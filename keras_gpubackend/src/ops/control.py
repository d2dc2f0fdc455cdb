"""`keras.ops`' control flow and gradients, on nested structures. As on JAX, None is an empty structure."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree
from keras.src.backend.common.backend_utils import standardize_argnums

from keras_gpubackend.core import Tensor, TracedValueError, bind, current_trace, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import as_indices, convert_to_tensor, promote
from keras_gpubackend.transforms import control
from keras_gpubackend.transforms.gradient import vjp
from keras_gpubackend.transforms.vectorize import leading_size, vmap

Function = Callable[..., Any]


class Nest:
    """Flattens a nested structure of tensors, and remembers the structure in order to rebuild it."""

    def __init__(self) -> None:
        self.spec: Any = None

    def flatten(self, structure: Any) -> list[Tensor]:
        return [convert_to_tensor(x) for x in self.leaves(structure)]

    def leaves(self, structure: Any) -> list[Any]:
        leaves, self.spec = optree.tree_flatten(structure, namespace="keras")
        return leaves

    def pack(self, tensors: Sequence[Any]) -> Any:
        return self.spec.unflatten(tensors)


class _Carries(Nest):
    """Loop variables. One that starts as a Python number takes on the dtype that the body gives it."""

    class Promoted(Exception):
        pass

    def __init__(self, op: str, structure: Any) -> None:
        leaves = self.leaves(structure)
        self.op, self.first = op, [convert_to_tensor(x) for x in leaves]
        self._numbers = {i: x for i, x in enumerate(leaves) if isinstance(x, int | float)}

    def updated(self, structure: Any) -> list[Tensor]:
        leaves = Nest().leaves(structure)
        if len(leaves) != len(self.first):
            raise TypeError(
                f"[{self.op}] The body takes {len(self.first)} loop variables, as {self.spec}, but returns "
                f"{len(leaves)}. Return the same structure."
            )
        tensors = [
            promote(x, old)[0] if isinstance(x, int | float) else convert_to_tensor(x)
            for x, old in zip(leaves, self.first)
        ]
        changed = [i for i in self._numbers if tensors[i].dtype != self.first[i].dtype]
        for i in changed:
            self.first[i] = promote(self._numbers.pop(i), tensors[i])[0]
        if changed:
            raise self.Promoted
        return tensors

    def run(self, loop: Callable[[list[Tensor]], Any]) -> Any:
        """Call `loop`, and start again whenever its body promotes the dtype of a loop variable."""
        while True:
            try:
                return loop(list(self.first))
            except self.Promoted:
                continue


def _scalar(op: str, name: str, x: Any, dtype: str) -> Tensor:
    tensor = convert_to_tensor(x, dtype)
    if tensor.size != 1:
        raise ValueError(f"[{op}] {name} must be a scalar, got shape {tensor.shape}. Reduce it first.")
    return lax.reshape(tensor, ()) if tensor.shape else tensor


def _known(n: Any) -> int | None:
    """Return `n` as an int or a dynamic dimension, or None if it is traced."""
    if isinstance(n, int):
        return n
    tensor = convert_to_tensor(n)
    return None if tensor.trace else int(tensor)


def cond(pred: Any, true_fn: Function, false_fn: Function) -> Any:
    return switch(_scalar("cond", "pred", pred, "bool"), [false_fn, true_fn])


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    if not branches:
        raise ValueError("[switch] Needs at least one branch.")
    inputs, results = Nest(), Nest()
    tensors = inputs.flatten(operands)

    def flat(branch: Function) -> list[Tensor]:
        other, outputs = results.spec, results.flatten(branch(*inputs.pack(tensors)))
        if other is not None and other.paths() != results.spec.paths():
            raise TypeError(
                f"[cond] The branches must return the same structure, got {other} and {results.spec}."
            )
        return outputs

    index = _scalar("switch", "index", as_indices(index), "int32")
    return results.pack(control.cond(index, [functools.partial(flat, branch) for branch in branches]))


def scan(
    f: Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: Any = 1
) -> tuple[Any, Any]:
    """`f` runs for each step if `unroll` is True or covers them all. Otherwise the loop stays a loop."""
    if not callable(f):
        raise TypeError(f"[scan] `f` should be a callable, got {f!r}.")
    if not isinstance(unroll, bool) and (not isinstance(unroll, int) or unroll < 1):
        raise ValueError(f"[scan] `unroll` must be an positive integer or boolean, got {unroll!r}.")
    carries, inputs, outputs = _Carries("scan", init), Nest(), Nest()
    sequences = inputs.flatten(xs)
    if not sequences and length is None:
        raise ValueError("[scan] Got no `xs` to scan over and `length` not provided. Pass one of them.")
    steps = (
        leading_size("scan", sequences) if sequences else length if isinstance(length, int) else int(length)
    )
    if steps < 0 or (length is not None and int(length) != steps):
        raise ValueError(
            f"[scan] `length` is {length}; it must be the size of the first axis of `xs`, or None."
        )

    def body(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = f(carries.pack(state), inputs.pack(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"[scan] `f` must return a pair (carry, output), got {result!r}.")
        return carries.updated(result[0]), outputs.flatten(result[1])

    is_unrolled = unroll is True or unroll >= max(steps, 2)
    finals, stacks = carries.run(
        lambda first: control.scan(body, first, sequences, steps, reverse, is_unrolled)
    )
    return carries.pack(finals), outputs.pack(stacks)


def map(f: Function, xs: Any) -> Any:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def vectorized_map(function: Function, elements: Any) -> Any:
    inputs, outputs = Nest(), Nest()
    try:
        results = vmap(lambda *rows: outputs.flatten(function(inputs.pack(rows))), inputs.flatten(elements))
    except TracedValueError:
        if current_trace():
            raise
        return map(function, elements)
    return outputs.pack(results)


def while_loop(cond: Function, body: Function, loop_vars: Any, maximum_iterations: Any = None) -> Any:
    is_sequence = isinstance(loop_vars, tuple | list)
    limit = counter = bound = None
    if maximum_iterations is not None:
        limit, counter = _scalar("while_loop", "The limit", maximum_iterations, "int32"), Tensor.of(0)
        bound = _known(maximum_iterations)
    carries = _Carries("while_loop", (tuple(loop_vars) if is_sequence else (loop_vars,), counter))

    def test(state: list[Tensor]) -> Tensor:
        variables, count = carries.pack(state)
        continues = _scalar("while_loop", "The result of `cond`", cond(*variables), "bool")
        return continues if limit is None else lax.and_(continues, lax.lt(count, limit))

    def step(state: list[Tensor]) -> list[Tensor]:
        variables, count = carries.pack(state)
        return carries.updated((body(*variables), None if count is None else lax.add(count, 1)))

    bound = 0 if bound and bound < 0 else bound
    variables, _ = carries.pack(carries.run(lambda first: control.while_loop(test, step, first, bound)))
    return variables if is_sequence else variables[0]


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    """With known bounds this is a scan, and so has a gradient."""

    def step(i: Tensor, value: Any) -> tuple[Tensor, Any]:
        return lax.add(i, 1), body_fun(i, value)

    start, first, last = _scalar("fori_loop", "lower", lower, "int32"), _known(lower), _known(upper)
    if first is None or last is None:
        end = _scalar("fori_loop", "upper", upper, "int32")
        return while_loop(lambda i, _: lax.lt(i, end), step, (start, init_val))[1]
    return scan(lambda state, _: (step(*state), None), (start, init_val), length=max(last - first, 0))[0][1]


def associative_scan(f: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Combine adjacent pairs, scan the pairs recursively, and then fill in the elements between them."""
    if not callable(f):
        raise TypeError(f"[associative_scan] `f` should be a callable, got {f!r}.")
    nest = Nest()
    tensors = nest.flatten(elems)
    axis = lax.axis_of(axis, tensors[0].ndim)
    if len({x.shape[axis : axis + 1] for x in tensors}) != 1:
        raise ValueError(
            "Array inputs to associative_scan must have the same first dimension, or size along `axis`. "
            f"Got shapes {[x.shape for x in tensors]} and axis {axis}."
        )

    def part(xs: list[Tensor], start: int, count: int, step: int = 1) -> list[Tensor]:
        return [lax.slice_axis(x, axis, start, count, step) for x in xs]

    def combined(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        return Nest().flatten(f(nest.pack(left), nest.pack(right)))

    def prefixes(xs: list[Tensor], n: int) -> list[Tensor]:
        if n < 2:
            return xs
        odd = prefixes(combined(part(xs, 0, n // 2, 2), part(xs, 1, n // 2, 2)), n // 2)
        even = [lax.cast(x, y.dtype) for x, y in zip(part(xs, 0, 1), odd)]
        if count := (n - 1) // 2:
            later = combined(part(odd, 0, count), part(xs, 2, count, 2))
            even = [lax.concatenate(pair, axis) for pair in zip(even, later)]
        return [_interleaved(a, b, axis) for a, b in zip(even, odd)]

    def ordered(xs: list[Tensor]) -> list[Tensor]:
        return [lax.flip(x, axis) if reverse else lax.identity(x) for x in xs]

    return nest.pack(ordered(prefixes(ordered(tensors), tensors[0].shape[axis])))


def _interleaved(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    n, origin = even.shape[axis] + odd.shape[axis], (0,) * even.ndim
    layout = {"steps": lax.replaced((1,) * even.ndim, axis, 2), "shape": lax.replaced(even.shape, axis, n)}
    spread = [
        bind("pad", x, Tensor.of(0, x.dtype), starts=lax.replaced(origin, axis, start), **layout)
        for start, x in enumerate((even, odd))
    ]
    return lax.select(lax.eq(lax.and_(lax.iota(n, axis, even.ndim), 1), 0), *spread)


def remat(f: Function) -> Function:
    @functools.wraps(f)
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        nest = Nest()
        outputs = control.remat(lambda: nest.flatten(f(*args, **kwargs)))
        return nest.pack(outputs)

    return rematerialized


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        positions, nest = standardize_argnums(argnums, len(args)), Nest()
        primals = nest.flatten(tuple(args[position] for position in positions))
        if others := [x.dtype for x in primals if x.dtype not in dtypes.FLOATS]:
            raise TypeError(f"[grad] Only floats have gradients, got {others[0]}. Cast the argument first.")

        def of_primals(*tensors: Tensor) -> list[Tensor]:
            arguments = dict(enumerate(args)) | dict(zip(positions, nest.pack(tensors)))
            return [convert_to_tensor(f(*arguments.values(), **kwargs))]

        [output], pullback = vjp(of_primals, *primals)
        gradients = nest.pack(pullback([Tensor.of(1, output.dtype)]))
        return gradients[0] if isinstance(argnums, int) else gradients

    return gradient
