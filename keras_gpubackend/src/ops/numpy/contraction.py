"""Matmul, tensordot and einsum. Each becomes batched matmuls between views of its operands."""

import functools
import itertools
import math
import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes, is_dynamic, nominal
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.numpy import reductions
from keras_gpubackend.src.ops.numpy.arguments import as_number, axes_of
from keras_gpubackend.src.ops.numpy.matrices import diagonal
from keras_gpubackend.src.ops.numpy.shapes import ravel

_Labels = tuple[Hashable, ...]


class _Term(NamedTuple):
    """A tensor with a label on each axis."""

    tensor: Tensor
    labels: _Labels

    def arranged(self, labels: Iterable[Hashable]) -> Tensor:
        axes = [self.labels.index(label) for label in labels]
        return self.tensor if axes == sorted(axes) else lax.transpose(self.tensor, axes)


def _promoted(*operands: Any) -> tuple[list[Tensor], str]:
    """Return the promoted operands and the result's dtype. Quantised layers need int32 from int8."""
    tensors = promote(*operands)
    is_quantised = tensors[0].dtype == "int8" and all(convert_to_tensor(x).dtype == "int8" for x in operands)
    return tensors, "int32" if is_quantised else tensors[0].dtype


def matmul(x1: Any, x2: Any) -> Tensor:
    (a, b), dtype = _promoted(x1, x2)
    if not a.shape or not b.shape:
        raise ValueError(f"[matmul] Cannot take a scalar, got shapes {a.shape} and {b.shape}. Use multiply.")
    left = lax.expand_dims(a, 0) if a.ndim == 1 else a
    right = lax.expand_dims(b, 1) if b.ndim == 1 else b
    product = lax.matmul(as_number(left), as_number(right))
    if a.ndim == 1 or b.ndim == 1:
        columns = b.shape[-1:] if b.ndim > 1 else ()
        product = lax.reshape(product, (*product.shape[:-2], *a.shape[-2:-1], *columns))
    return lax.cast(product, dtype)


def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    a, b = promote(x1, x2)
    a_axes, b_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a_axes, b_axes = axes_of("tensordot", a_axes, a.ndim), axes_of("tensordot", b_axes, b.ndim)
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(
            f"[tensordot] Axes {a_axes} of shape {a.shape} and axes {b_axes} of shape {b.shape} are summed "
            "together, so they need the same sizes."
        )
    shared = dict(zip(b_axes, a_axes))
    a_labels, b_labels = tuple(range(a.ndim)), tuple(shared.get(i, a.ndim + i) for i in range(b.ndim))
    output = tuple(label for label in a_labels + b_labels if label not in a_axes)
    return _contract([_Term(a, a_labels), _Term(b, b_labels)], output, a.dtype)


def dot(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.shape and b.shape else 0)


def inner(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return tensordot(a, b, (-1, -1) if a.shape and b.shape else 0)


def vdot(x1: Any, x2: Any) -> Tensor:
    return tensordot(ravel(x1), ravel(x2), 1)


def einsum(subscripts: str, *operands: Any, **kwargs: Any) -> Tensor:
    """Hints such as `optimize` and `precision` are accepted, and change nothing."""
    tensors, dtype = _promoted(*operands)
    inputs, output = _parse(subscripts, tuple([x.ndim for x in tensors]))
    return _contract(list(map(_Term, tensors, inputs)), output, dtype)


@functools.lru_cache(1024)
def _parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[_Labels], _Labels]:
    """Return the labels of the inputs and the output. An ellipsis is labelled ..., -2, -1, to broadcast."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"[einsum] {reason} Got {subscripts!r} for operands of {ranks} dimensions.")

    def labels(term: str, hidden: int) -> _Labels:
        if not re.fullmatch(r"[^\W\d]*(\.\.\.)?[^\W\d]*", term):
            raise refuse("A term consists of letters and at most one '...'.")
        front, ellipsis, back = term.partition("...")
        return (*front, *range(-hidden if ellipsis else 0, 0), *back)

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = list(map(labels, terms, hidden))
    if tuple(map(len, inputs)) != ranks or len(terms) != len(ranks):
        raise refuse("Needs one term for each operand, and in it one letter for each axis.")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c not in ",." and left.count(c) == 1))
    output = labels(right, max(hidden))
    if len(set(output)) < len(output) or not set(output) <= set().union(*inputs):
        raise refuse("Each letter of the output must appear there once, and in an input.")
    return inputs, output


def _contract(terms: list[_Term], output: _Labels, dtype: str) -> Tensor:
    """Multiply the terms, and sum over the labels that are not in `output`."""
    sizes = _sizes(terms)
    terms = [_without_repeats(_without_broadcasts(term, sizes)) for term in terms]

    def needed_without(*used: int) -> set[Hashable]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in used))

    def result_size(pair: tuple[int, int]) -> int:
        labels = needed_without(*pair) & {label for i in pair for label in terms[i].labels}
        return math.prod(nominal(sizes[label]) for label in labels)

    terms = [_summed(term, needed_without(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:  # Greedily contract the pair with the smallest result first.
        i, j = min(itertools.combinations(range(len(terms)), 2), key=result_size) if terms[2:] else (0, 1)
        terms[i] = _contract_pair(terms[i], terms[j], needed_without(i, j), output, sizes)
        del terms[j]
    return lax.identity(lax.cast(terms[0].arranged(output), dtype))


def _sizes(terms: list[_Term]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, n in zip(term.labels, term.tensor.shape):
            size = sizes.setdefault(label, n)
            if n != size and 1 not in (n, size):
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                name = repr(label) if isinstance(label, str) else "'...'"
                raise ValueError(f"[einsum] {name} stands for both {size} and {n} in shapes {shapes}.")
            if (size == 1 and n != 1) or (n == size and is_dynamic(n)):
                sizes[label] = n
    return sizes


def _without_broadcasts(term: _Term, sizes: dict[Hashable, int]) -> _Term:
    """Drop the axes of size 1 that broadcast, including against a dynamic dimension that happens to be 1."""
    kept = [
        (label, n)
        for label, n in zip(term.labels, term.tensor.shape)
        if n != 1 or (sizes[label] == 1 and is_dynamic(n) == is_dynamic(sizes[label]))
    ]
    x = as_number(term.tensor)
    x = x if len(kept) == x.ndim else lax.reshape(x, [n for _, n in kept])
    return _Term(x, tuple([label for label, _ in kept]))


def _without_repeats(term: _Term) -> _Term:
    x, labels = term
    while len(set(labels)) < len(labels):
        label = next(label for label in labels if labels.count(label) > 1)
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        x = diagonal(x, 0, *pair)
        labels = (*(other for axis, other in enumerate(labels) if axis not in pair), label)
    return _Term(x, labels)


def _summed(term: _Term, needed: set[Hashable]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    return _Term(reductions.sum(term.tensor, axes), tuple(label for label in term.labels if label in needed))


def _contract_pair(
    a: _Term, b: _Term, needed: set[Hashable], output: _Labels, sizes: dict[Hashable, int]
) -> _Term:
    """Contract by one (*batch, m, k) x (*batch, k, n) matmul, with axes as close to `output`'s as can be."""
    if output and output[-1] in a.labels and output[-1] not in b.labels:
        a, b = b, a
    kept = [x for x in dict.fromkeys(output + a.labels + b.labels) if x in needed]
    batch = [x for x in kept if x in a.labels and x in b.labels]
    rows = [x for x in kept if x in a.labels and x not in b.labels]
    columns = [x for x in kept if x in b.labels and x not in a.labels]
    contracted = [x for x in b.labels if x not in needed]
    if not contracted:  # An outer product is elementwise, so it fuses and takes any layout.
        labels = tuple(x for x in kept if x in a.labels or x in b.labels)
        left, right = (
            lax.reshape(
                term.arranged(x for x in labels if x in term.labels),
                [sizes[x] if x in term.labels else 1 for x in labels],
            )
            for term in (a, b)
        )
        left = left if left.dtype in dtypes.FLOATS else lax.cast(left, dtypes.accumulator(left.dtype))
        return _Term(lax.mul(*promote(left, right)), labels)

    def folded(term: _Term, *groups: list[Hashable]) -> Tensor:
        x = term.arranged(itertools.chain(batch, *groups))
        if all(len(group) == 1 for group in groups):
            return x
        return lax.reshape(
            x, (*x.shape[: len(batch)], *(math.prod(map(sizes.__getitem__, g)) for g in groups))
        )

    product = lax.matmul(*promote(folded(a, rows, contracted), folded(b, contracted, columns)))
    labels = (*batch, *rows, *columns)
    return _Term(lax.reshape(product, [sizes[x] for x in labels]), labels)
