"""The skeleton for `repair`: an elementwise kernel, with a loop that only a NaN or an infinity enters."""

import functools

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

BLOCK = 256  # Terms that are summed apart, for accuracy. After each block, a sum that is NaN stops.


def any_lane(body: Body, x: Expr) -> str:
    """Return C for whether any lane of a bool is true."""
    while x.width > 4:  # The upper half goes lane by lane, since Oclgrind takes `.hi` for uninitialised.
        half = x.width // 2
        upper = body.vector("int", [body.lane(x, half + lane) for lane in range(half)])
        x = body.let(f"{x}.lo | {upper}", "bool", half)
    return " | ".join(map(str, body.lanes(x, x.width)))


def _repaired(body: Body, position: Index, y: Value, a: Value, b: Value, *masks: Value) -> Expr:
    dtype, width, depth = dtypes.working_float(y.dtype), position.width, a.shape[2]
    compute, test = (functools.partial(_apply, body, result) for result in (dtype, "bool"))
    zero, fast = body.splat(literal(0, dtype), width), body.splat(body.value(y, position), width)
    is_suspect, result = test("ne", compute("sub", fast, fast), zero), body.snapshot(fast)
    with body.block(f"if ({any_lane(body, is_suspect)})"):
        (batch, row, column), total = unflatten(position, y.shape), body.snapshot(zero)
        body.line("#pragma nounroll")
        with body.loop(0, depth, depth - 1, BLOCK) as first:
            part, stop = body.snapshot(zero), f"min({body.text(first + BLOCK)}, {body.text(depth)})"
            body.line("#pragma nounroll")
            with body.loop(first, stop, depth - 1) as k:
                left, right = flatten([batch, row, k], a.shape), flatten([batch, k, column], b.shape)
                term = compute("mul", body.value(a, left), body.value(b, right))
                for mask in masks:
                    term = compute("select", body.value(mask, left), term, zero)
                body.line(f"{part} = {compute('add', body.snapshot(part), term)};")
            so_far = compute("add", body.snapshot(total), part)
            body.line(f"{total} = {so_far};")
            body.line(f"if (!({any_lane(body, test('and', is_suspect, test('eq', so_far, so_far)))})) break;")
        exact = elementwise.rounded(body, total._replace(dtype=y.dtype))
        body.line(f"{result} = {compute('select', is_suspect, exact, fast)};")
    return result


def _apply(body: Body, dtype: str, op: str, *operands: Expr) -> Expr:
    return elementwise.emit(body, op, dtype, *operands)


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    operands, [y] = group.anchor.inputs, group.anchor.outputs
    tiles = Tiles.over(body, y.size, y.shape[2], width=body.target.width(y.size, y.shape[2]))
    for position in tiles.positions(body, body.global_id(tiles.items)):
        body.bound[y] = _repaired(body, position, *operands)
        body.finish(group.members, position)
    return LaunchConfig("repair", tiles.items, y.size * (group.cost + 1))


def _case(dtype: str) -> list[Value]:
    y, a, b = (sample(*shape, dtype=dtype) for shape in ((2, 5, 12), (2, 5, 300), (2, 300, 12)))
    y.array.flat[::7] = np.nan
    return [apply("repair", y, a, b, Sample(sample(2, 5, 300, seed=1).array > 0))]


SKELETON = Skeleton(emit, cases={"repair": Case(_case)}, is_general=True)
