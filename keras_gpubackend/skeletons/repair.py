"""The skeleton for `repair`: it copies a matmul's finite results, and recomputes the others term by term."""

import numpy as np

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value, apply, dtypes
from keras_gpubackend.skeletons.cases import Sample, sample
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import Case, LaunchConfig, Skeleton

BLOCK = 256  # The sum runs in blocks of this many terms, for accuracy. It stops early once it is NaN.


def _any_lane(body: Body, x: Expr) -> str:
    """Return a C expression that is nonzero if any lane of the bool `x` is true."""
    while x.width > 4:  # The upper half is built lane by lane, since Oclgrind reports `.hi` as uninitialised.
        half = x.width // 2
        upper = body.vector("int", [body.lane(x, half + lane) for lane in range(half)])
        x = body.let(f"{x}.lo | {upper}", "bool", half)
    return " | ".join(map(str, body.lanes(x, x.width)))


def _repaired(body: Body, position: Index, y: Value, a: Value, b: Value, *masks: Value) -> Expr:
    dtype, width, k_size = dtypes.working_float(y.dtype), position.width, a.shape[2]

    def compute(op: str, *operands: Expr) -> Expr:
        return elementwise.emit(body, op, "bool" if op in ("eq", "ne", "and") else dtype, *operands)

    zero, given = body.splat(literal(0, dtype), width), body.splat(body.value(y, position), width)
    not_finite, result = compute("ne", compute("sub", given, given), zero), body.mutable(given)
    with body.when(_any_lane(body, not_finite)):
        (batch, row, column), total = unflatten(position, y.shape), body.mutable(zero)
        body.line("#pragma nounroll")
        with body.loop(0, k_size, k_size - 1, BLOCK) as first:
            part, stop = body.mutable(zero), body.minimum(first + BLOCK, k_size)
            body.line("#pragma nounroll")
            with body.loop(first, stop, k_size - 1) as k:
                left, right = flatten([batch, row, k], a.shape), flatten([batch, k, column], b.shape)
                term = compute("mul", body.value(a, left), body.value(b, right))
                for mask in masks:
                    term = compute("select", body.value(mask, left), term, zero)
                body.assign(part, compute("add", part, term))
            so_far = compute("add", total, part)
            body.assign(total, so_far)
            unfinished = compute("and", not_finite, compute("eq", so_far, so_far))
            body.line(f"if (!({_any_lane(body, unfinished)})) break;")
        exact = elementwise.rounded(body, total._replace(dtype=y.dtype))
        body.assign(result, compute("select", not_finite, exact, given))
    return body.freeze(result)


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    operands, [y] = group.anchor.inputs, group.anchor.outputs
    tiles = Tiles.over(body, y.size, y.shape[2], width=body.target.width(y.size, y.shape[2]))
    for position in tiles.positions(body, body.global_id(tiles.items)):
        body.computed[y] = _repaired(body, position, *operands)
        body.store_outputs(group.members, position)
    return LaunchConfig("repair", tiles.items, y.size * (group.cost + 1))


def _case(dtype: str) -> list[Value]:
    y, a, b = (sample(*shape, dtype=dtype) for shape in ((2, 5, 12), (2, 5, 300), (2, 300, 12)))
    y.array.flat[::7] = np.nan
    return [apply("repair", y, a, b, Sample(sample(2, 5, 300, seed=1).array > 0))]


SKELETON = Skeleton(emit, cases={"repair": Case(_case)}, is_general=True)
