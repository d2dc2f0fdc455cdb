"""The rules that choose an operator's layout and attributes. `operators` has the table of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core import lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.ir.open_sizes import formula, is_open
from keras_gpubackend.ir.primitives import COMPARISONS, Padding
from keras_gpubackend.onnx_export import expansions
from keras_gpubackend.onnx_export.graph import Operand
from keras_gpubackend.onnx_export.layout import View, channels_first, common_order
from keras_gpubackend.onnx_export.translation import COMPUTED_AS, Rule, Translator, held_as


def expanded(function: Callable[..., Any], **fixed: Any) -> Rule:
    """Return the rule that translates a function of tensors in the node's place."""
    return lambda t, node, *operands, **params: t.expand(function, operands, **params, **fixed)


def decomposed(t: Translator, node: ir.Node, *operands: View, **params: Any) -> None:
    """Decline, so that a composite is replaced by its decomposition."""


def refused(reason: str) -> Rule:
    def rule(t: Translator, node: ir.Node, *operands: View, **params: Any) -> list[View]:
        results = t.refused(reason, [y.dtype for y in node.outputs])
        return [View.of(result, y.shape) for result, y in zip(results, node.outputs)]

    return rule


def by_dtype(floats: Rule, integers: Rule, bools: Rule | None = None) -> Rule:
    def rule(t: Translator, node: ir.Node, *operands: View, **params: Any) -> Any:
        dtype = node.inputs[0].dtype
        if bools and dtype == "bool":
            return bools(t, node, *(t.converted(x, "bool") for x in operands), **params)
        return (floats if dtype in dtypes.FLOATS else integers)(t, node, *operands, **params)

    return rule


# Elementwise operators.


def elementwise(op: str, **attributes: Any) -> Rule:
    def rule(t: Translator, node: ir.Node, *operands: View) -> View:
        shape, dtype = node.outputs[0].shape, "bool" if node.op in COMPARISONS else operands[-1].dtype
        views = [x.broadcast(shape) for x in operands]
        order = common_order(views)
        y = t(op, *(x.arranged(t, order, unexpanded=order) for x in views), dtype=dtype, **attributes)
        varies = [any(x.axes[axis] is not None for x in views) for axis in range(len(shape))]
        return View.of(y, tuple(n if v else 1 for n, v in zip(shape, varies)), order).broadcast(shape)

    return rule


def activation(op: str, otherwise: Rule = decomposed, **fixed: Any) -> Rule:
    """Return an activation's rule, which applies if the opset has it and its parameter is a number."""

    def rule(t: Translator, node: ir.Node, x: View, **params: Any) -> Any:
        if (
            x.dtype == np.float64
            or not t.has(op)
            or not all(isinstance(p, int | float) for p in params.values())
        ):
            return otherwise(t, node, x, **params)
        attributes = {
            name: ("none", "tanh")[p] if type(p) is bool else float(p) for name, p in params.items()
        }
        return elementwise(op, **attributes, **fixed)(t, node, x)

    return rule


def select(t: Translator, node: ir.Node, condition: View, on_true: View, on_false: View) -> View:
    if isinstance(condition.data, np.ndarray) and condition.data.all() == condition.data.any():
        return (on_true if condition.data.all() else on_false).broadcast(node.outputs[0].shape)
    if on_true.dtype == np.uint64:  # ONNX Runtime has Where for the signed type only.
        on_true, on_false = t.converted(on_true, "int64"), t.converted(on_false, "int64")
    return elementwise("Where")(t, node, t.converted(condition, "bool"), on_true, on_false)  # type: ignore[return-value]


def integer_division(t: Translator, node: ir.Node, a: View, b: View) -> Any:
    is_safe = isinstance(b.data, np.ndarray) and (b.data > 0).all()
    return (elementwise("Div") if is_safe else expanded(expansions.integer_quotient))(t, node, a, b)


def cast(t: Translator, node: ir.Node, x: View, *, dtype: str, checked: bool = False) -> Any:
    """The translator casts each result to its node's dtype."""
    saturates = node.inputs[0].dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS
    return t.expand(expansions.float_to_integer, [x], dtype=dtype) if saturates else x


def bitcast(t: Translator, node: ir.Node, x: View, *, dtype: str) -> Any:
    source = node.inputs[0].dtype
    if source == dtype or {source, dtype} <= {*dtypes.INTEGERS}:
        return x
    if "float32" in (source, dtype):
        return t.expand(
            expansions.bits_of_float32 if source == "float32" else expansions.float32_from_bits, [x]
        )
    return refused(f"it reads the bits of {source} as {dtype}. Compute that op in float32")(t, node)


def operator(
    t: Translator, node: ir.Node, *operands: View, op: str, types: Sequence[str], attributes: Any
) -> View:
    [y] = node.outputs
    inputs = (t.converted(x, dtype).arranged(t) for x, dtype in zip(operands, types))
    return View.of(t(op, *inputs, dtype=y.dtype, **dict(attributes)), y.shape)


# Views.


def size(t: Translator, node: ir.Node, *, n: int) -> View:
    return View.of(t.scalar(n), ())


def iota(t: Translator, node: ir.Node, *, size: int) -> View:
    bounds = (t.cast(t.scalar(n), "int32") for n in (0, size, 1))
    return View.of(t("Range", *bounds), (size,))


def slice_(t: Translator, node: ir.Node, x: View, *, starts: Shape, steps: Shape, shape: Shape) -> View:
    order = x.order
    cuts = []
    for place, axis in enumerate(order):
        start, step, count, n = starts[axis], steps[axis], shape[axis], x.shape[axis]
        if x.axes[axis] is not None and list(map(formula, (start, step, count))) != [0, 1, formula(n)]:
            end = start + count * step
            if step < 0:  # An end of -1 would mean the last element.
                end = -(2**62) if formula(end) == -1 else end - n
            elif is_open(end) and not is_open(end - n):
                end = end - n if end < n else 2**62
            cuts.append(
                (
                    start - n if is_open(start) and not is_open(start - n) and start < n else start,
                    end,
                    place,
                    step,
                )
            )
    y = x.arranged(t, order, unexpanded=order)
    y = t("Slice", y, *map(t.sizes, zip(*cuts))) if cuts else y
    return View.of(y, tuple(1 if p is None else n for p, n in zip(x.axes, shape)), order).broadcast(shape)


def pad(
    t: Translator, node: ir.Node, x: View, fill: View, *, starts: Shape, steps: Shape, shape: Shape
) -> Any:
    if any(step != 1 for step in steps):
        return t.expand(expansions.spread, [x, fill], starts=starts, steps=steps, shape=shape)
    order, dtype = x.order, x.dtype.name
    widths = [starts[axis] for axis in order] + [shape[axis] - starts[axis] - x.shape[axis] for axis in order]
    if not any(map(formula, widths)):
        return x
    data, value = (t.converted(y, COMPUTED_AS.get(dtype, dtype)) for y in (x, fill))
    y = t("Pad", data.arranged(t, order), t.sizes(widths), value.arranged(t))
    return View.of(t.cast(y, dtype), shape, order)


def pad_with_copies(t: Translator, node: ir.Node, x: View, *, widths: Padding, mode: str) -> Any:
    """ONNX Runtime reflects an axis only once, and gives an error if an open axis is too short for that."""
    if mode in ("symmetric", "wrap"):
        return t.expand(expansions.repeating_pad, [x], widths=widths, is_mirrored=mode == "symmetric")
    is_long = all(is_open(n) or (not is_open(pair) and max(pair) < n) for pair, n in zip(widths, x.shape))
    if not (mode == "edge" or (mode == "reflect" and is_long)):
        return None
    sides = [widths[axis][side] for side in (0, 1) for axis in x.order]
    return View.of(
        t("Pad", x.arranged(t, x.order), t.sizes(sides), mode=mode), node.outputs[0].shape, x.order
    )


def concatenate(t: Translator, node: ir.Node, *parts: View, axis: int) -> View:
    kept = [x for x in parts if formula(x.shape[axis]) != 0]
    if len(kept) == 1:
        return kept[0]
    order = common_order(kept)
    y = t("Concat", *(x.arranged(t, order) for x in kept), axis=order.index(axis))
    return View.of(y, node.outputs[0].shape, order)


def take(t: Translator, node: ir.Node, x: View, indices: View, *, axis: int) -> View | None:
    """An index out of range is an error in ONNX, where the model would give NaN."""
    table, wanted = (value.dtype for value in node.inputs[2:])
    if wanted not in dtypes.INTEGERS or wanted == "uint64" or 0 in map(formula, x.shape):
        return None
    x = x if table in dtypes.FLOATS else t.converted(x, table)  # A quantized table stays narrow.
    return View.of(t("Gather", x.arranged(t), indices.arranged(t), axis=axis), node.outputs[0].shape)


# Reductions.


def reduce(t: Translator, node: ir.Node, x: View, *, op: str, axes: Shape) -> View:
    shape, order = node.outputs[0].shape, x.order
    if 0 in map(formula, x.shape):
        return View.constant(np.array(dtypes.identity(op, node.inputs[0].dtype), x.dtype)).broadcast(shape)
    data, places = x.arranged(t, order), sorted(map(order.index, axes))
    y: Operand
    if not axes:
        y = data
    elif op.startswith("arg"):
        y = t(f"Arg{op[3:].title()}", data, dtype="int64", axis=places[0])
    elif op == "mean" and len(order) > 3 and places == list(range(2, len(order))):
        y = t("GlobalAveragePool", data)
    else:
        y = t.reduce(f"Reduce{op.title()}", data, places)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    return View.of(y, kept, order).reshaped(t, shape)


def cumulate(t: Translator, node: ir.Node, x: View, *, op: str, axis: int, reverse: bool) -> Any:
    if op != "sum":
        return t.expand(expansions.running, [x], op=op, axis=axis, reverse=reverse)
    place = np.array(x.order.index(axis))
    return View.of(t("CumSum", x.arranged(t, x.order), place, reverse=int(reverse)), x.shape, x.order)


def top_k(t: Translator, node: ir.Node, x: View, *, k: int, largest: int = 1) -> View:
    _, indices = t.node("TopK", [x.arranged(t), t.sizes([k])], [x.dtype, "int64"], largest=largest)
    return View.of(indices, node.outputs[0].shape)


def along_one_axis(op: str) -> Rule:
    def rule(t: Translator, node: ir.Node, x: View, *, axes: Shape) -> View | None:
        if len(axes) != 1:
            return None
        return View.of(t(op, x.arranged(t, x.order), axis=x.order.index(axes[0])), x.shape, x.order)

    return rule


def normalization(op: str) -> Rule:
    """Return the rule for a norm with a scale of ones, which `fusion` replaces with the layer's own."""

    def rule(t: Translator, node: ir.Node, x: View, *, axes: Shape, epsilon: float) -> list[View] | None:
        sizes = [x.shape[axis] for axis in axes]
        if not (axes and t.has(op)) or is_open(sizes) or x.dtype == np.float64:
            return None
        order = [axis for axis in x.order if axis not in axes] + list(axes)
        y = t(op, x.arranged(t, order), np.ones(sizes, x.dtype), axis=-len(axes), epsilon=epsilon)
        return [View.of(y, x.shape, order), t.inline(node.graphs[0], [x])[1]]

    return rule


# Products and windows.


def matmul(t: Translator, node: ir.Node, a: View, b: View, *mask: View) -> View:
    shape, op = node.outputs[0].shape, "MatMul"
    if formula(a.shape[-1]) == 0:
        return View.constant(np.zeros((), a.dtype)).broadcast(shape)
    if (dtype := node.inputs[0].dtype) in ("int8", "uint8"):
        a, b, op = t.converted(a, dtype), t.converted(b, dtype), "MatMulInteger"
    result_type = "int32" if op == "MatMulInteger" else a.dtype
    rows = a.source
    if rows and len(rows.shape) > len(shape) == 2 and formula(rows.shape[-1]) == formula(a.shape[1]):
        # MatMul takes the leading axes, which were merged into rows, as they lie.
        last = len(rows.shape) - 1
        order = [axis for axis in rows.order if axis != last] + [last]
        if not any(map(is_one, rows.shape[1:last])):
            y = t(op, rows.arranged(t, order), b.arranged(t), dtype=result_type)
            return View.of(y, (*rows.shape[:-1], shape[1]), order).reshaped(t, shape)
    shared = [axis for axis in range(len(shape) - 2) if a.axes[axis] is not None]
    return View.of(t(op, a.arranged(t), b.arranged(t, unexpanded=shared), dtype=result_type), shape)


def attention(t: Translator, node: ir.Node, *operands: View, pattern: Any) -> list[View]:
    """It is expanded in the model's own types, so that it rounds where the model does."""
    held = [t.converted(x, held_as(value.dtype)) for x, value in zip(operands, node.inputs)]
    return t.expand_as(node.inputs, expansions.attention, held, pattern=pattern)


def conv(
    t: Translator, node: ir.Node, x: View, kernel: View, *, strides: Shape, padding: Padding, dilations: Shape
) -> View:
    window, order = kernel.shape[:-2], channels_first(len(x.shape))
    if not (pads := _pads(x, window, strides, padding)):
        [x] = t.expand(lambda x: lax.pad(x, [(0, 0), *padding, (0, 0)]), [x])
    groups = int(x.shape[-1]) // int(kernel.shape[-2])
    y = t(
        "Conv",
        x.arranged(t, order),
        _filters(t, kernel),
        group=groups,
        **_geometry(window, strides, dilations),
        **pads,
    )
    return View.of(y, node.outputs[0].shape, order)


def conv_transpose(
    t: Translator,
    node: ir.Node,
    x: View,
    kernel: View,
    *,
    shape: Shape,
    strides: Shape,
    padding: Padding,
    dilations: Shape,
) -> Any:
    window, order = kernel.shape[:-2], channels_first(len(x.shape))
    reach = [(m - 1) * s + (k - 1) * d + 1 for m, s, k, d in zip(x.shape[1:], strides, window, dilations)]
    beyond = [n + low + high - end for n, (low, high), end in zip(shape[1:], padding, reach)]
    if is_open([beyond, padding]):
        return refused("it differentiates a strided convolution of an open size. Fix that size")(t, node)
    attributes = _geometry(window, strides, dilations) | _pads(x, window, strides, padding)
    attributes |= {"group": int(shape[-1]) // int(kernel.shape[-2]), "output_padding": list(map(int, beyond))}
    return View.of(t("ConvTranspose", x.arranged(t, order), _filters(t, kernel), **attributes), shape, order)


def pool(op: str) -> Rule:
    def rule(
        t: Translator, node: ir.Node, x: View, *, window: Shape, strides: Shape, padding: Padding
    ) -> Any:
        pads, order = _pads(x, window, strides, padding), channels_first(len(x.shape))
        if not pads or node.inputs[0].dtype not in dtypes.FLOATS or len(window) > 3:
            return None
        y = t(op, x.arranged(t, order), kernel_shape=list(window), strides=list(strides), **pads)
        return View.of(y, node.outputs[0].shape, order)

    return rule


def _filters(t: Translator, kernel: View) -> Operand:
    rank = len(kernel.shape)
    return kernel.arranged(t, [rank - 1, rank - 2, *range(rank - 2)])


def _geometry(window: Shape, strides: Shape, dilations: Shape) -> dict[str, Any]:
    return {"kernel_shape": list(map(int, window)), "strides": list(strides), "dilations": list(dilations)}


def _pads(x: View, window: Shape, strides: Shape, padding: Padding) -> dict[str, Any]:
    """Only "same" makes padding depend on an open size. Runtimes disagree on it if windows leave gaps."""
    if not is_open(padding):
        return {"pads": [int(n) for side in zip(*padding) for n in side]}
    return {"auto_pad": "SAME_UPPER"} if all(k >= s for k, s in zip(window, strides)) else {}


def repeat(t: Translator, node: ir.Node, x: View, *, axis: int, repeats: int) -> View | None:
    """Repeating the rows or the columns of images is upsampling."""
    if len(x.shape) != 4 or axis not in (1, 2) or is_open(repeats) or not repeats:
        return None
    return _upsampled(t, x, lax.replaced((1, 1), axis - 1, repeats))


def resize(t: Translator, node: ir.Node, x: View, *, size: Shape, method: str, antialias: bool) -> Any:
    factors = [m // n for m, n in zip(size, x.shape[1:])]
    is_whole = not is_open(factors) and all(
        formula(m) == formula(n * factor) for m, n, factor in zip(size, x.shape[1:], factors)
    )
    if method == "nearest":
        return (is_whole and _upsampled(t, x, factors)) or t.expand(expansions.nearest, [x], size=size)
    attributes: dict[str, Any] = {"antialias": 1, "exclude_outside": 1} if antialias and not is_whole else {}
    if method == "bicubic":
        # ONNX Runtime may move channels last, where it needs antialiasing, which leaves an upsampling alone.
        if not (antialias or is_whole):
            return None
        attributes = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    if method not in ("bilinear", "bicubic") or x.dtype == np.float64 or not t.has("Resize", *attributes):
        return None
    order, shape = channels_first(4), node.outputs[0].shape
    target = [_scales(factors)] if is_whole else [None, t.sizes([shape[axis] for axis in order])]
    y = t("Resize", x.arranged(t, order), None, *target, mode=method.removeprefix("bi"), **attributes)
    return View.of(y, shape, order)


def _upsampled(t: Translator, x: View, factors: Sequence[int]) -> View | None:
    if x.dtype.name not in ("float32", "float16"):
        return None
    if math.prod(factors) == 1:
        return x
    order, (batch, height, width, channels) = channels_first(4), x.shape
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = t("Resize", x.arranged(t, order), None, _scales(factors), mode="nearest", **rounding)
    return View.of(y, (batch, height * factors[0], width * factors[1], channels), order)


def _scales(factors: Sequence[int]) -> np.ndarray:
    return np.array([1, 1, *factors], np.float32)
