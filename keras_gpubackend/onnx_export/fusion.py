"""Merges a node into the one before it, where ONNX has one operator for both."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.onnx_export.graph import Graph, Node, Operand, Variable

Fused = tuple[str, list[Any], dict[str, Any]]  # An operator, its inputs and its attributes.
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")


def fuse(graph: Graph) -> None:
    uses = Counter(x for node in graph.walk() for x in node.inputs if isinstance(x, Variable))
    for part in (graph, *(sub for node in graph.walk() for sub in node.graphs)):
        own = set(part.nodes)
        for node in part.nodes:
            if node.op in ("Add", "Mul", "Max", "Min") and isinstance(node.inputs[0], np.ndarray):
                node.inputs.reverse()
            x = node.inputs[0] if node.inputs else None
            if isinstance(x, Variable) and uses[x] == 1 and x.node in own and x.node:
                rule = _RULES.get((x.node.op, node.op))
                if fused := rule and rule(x.node, node):
                    node.op, node.inputs, node.attributes = fused
                    node.origin = node.origin if x.node.op == "Pad" else x.node.origin
    graph.prune()
    for node in graph.walk():
        _tidy(node)


def _tidy(node: Node) -> None:
    if node.op == "Max" and _scalar(node) == 0:
        node.op, node.inputs = "Relu", node.inputs[:1]
    elif node.op in _BROADCASTING and any(isinstance(x, Variable) for x in node.inputs):
        node.inputs = [_without_leading_ones(x) if isinstance(x, np.ndarray) else x for x in node.inputs]


def _without_leading_ones(x: np.ndarray) -> np.ndarray:
    return _without_leading_ones(x[0, ...]) if x.shape[:1] == (1,) else x


def _scalar(node: Node) -> np.ndarray | None:
    """Return the second operand if it is one constant float."""
    x = node.inputs[1]
    return x.reshape(()) if isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind == "f" else None


def _along(node: Node, axis: int, sizes: tuple[int, ...]) -> np.ndarray | None:
    """Return the second operand as an array of `sizes`, if it is finite and varies only from `axis` on."""
    x = node.inputs[1]
    if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isfinite(x).all()):
        return None
    axis %= x.ndim
    shape = (1,) * axis + sizes + (1,) * (x.ndim - axis - len(sizes))
    return (
        np.broadcast_to(x, shape).reshape(sizes) if all(n in (1, m) for n, m in zip(x.shape, shape)) else None
    )


def _into_weights(first: Node, second: Node) -> Fused | None:
    """Fold each channel's scale or shift, such as BatchNormalization's, into the weights and the bias."""
    x, weights, *bias = first.inputs
    op, attributes = first.op, first.attributes
    only_adds_a_bias = second.op == "Add" and not bias and weights.shape
    if not (only_adds_a_bias or all(isinstance(y, np.ndarray) for y in (weights, *bias))):
        return None
    if op.endswith("Normalization"):
        axis, sizes, trailing = attributes["axis"], weights.shape, 0
    elif op in ("MatMul", "Gemm"):
        axis, sizes, trailing = -1, weights.shape[-1:], 0
    else:
        place = int(op == "ConvTranspose")
        axis, sizes, trailing = 1, weights.shape[place : place + 1], len(weights.shape) - 1 - place
    if (op == "ConvTranspose" and attributes["group"] > 1) or (values := _along(second, axis, sizes)) is None:
        return None
    if second.op == "Mul":
        return (
            op,
            [x, weights * values.reshape(values.shape + (1,) * trailing), *(y * values for y in bias)],
            attributes,
        )
    if op == "RMSNormalization" or (op == "MatMul" and len(x.shape or ()) != 2):
        return None
    return "Gemm" if op == "MatMul" else op, [x, weights, bias[0] + values if bias else values], attributes


def _batch_normalization(first: Node, second: Node) -> Fused | None:
    """Keep a scale and a shift that follow no convolution as one operator, which converters know."""
    x = first.inputs[0]
    if len(x.shape or ()) < 4 or x.dtype != np.float32 or type(channels := x.shape[1]) is not int:
        return None
    scale, shift = (_along(node, 1, (channels,)) for node in (first, second))
    if scale is None or shift is None or first.inputs[1].size == 1:
        return None
    epsilon = 2.0**-10  # Some readers refuse 0. This adds up with the variance to exactly 1.
    statistics = np.zeros_like(scale), np.full_like(scale, 1 - epsilon)
    return "BatchNormalization", [x, scale, shift, *statistics], {"epsilon": epsilon}


def _clip(first: Node, second: Node) -> Fused | None:
    low, high = map(_scalar, (first, second) if first.op == "Max" else (second, first))
    return (
        None if low is None or high is None or not low <= high else ("Clip", [first.inputs[0], low, high], {})
    )


def _transpose_first(pad: Node, transpose: Node) -> Fused | None:
    """Swap the two, so that the padding of a model's input can merge into its first convolution."""
    (x, widths, *fill), attributes = pad.inputs, pad.attributes
    if not isinstance(widths, np.ndarray):
        return None
    pad.op, pad.inputs, pad.attributes = "Transpose", [x], transpose.attributes
    [y] = pad.outputs
    y.shape = None
    return "Pad", [y, widths.reshape(2, -1)[:, transpose.attributes["perm"]].ravel(), *fill], attributes


def _into_padding(pad: Node, window: Node) -> Fused | None:
    if "mode" in pad.attributes:
        return None
    x, widths, fill = pad.inputs
    if not (isinstance(widths, np.ndarray) and isinstance(fill, np.ndarray)) or fill != 0:
        return None
    sides = widths.reshape(2, -1)
    if sides[:, :2].any() or "auto_pad" in window.attributes:
        return None
    pads = sides[:, 2:] + np.reshape(window.attributes.get("pads", 0 * sides[:, 2:]), (2, -1))
    # A zero changes no maximum of rectified values, unless the window holds nothing else.
    if window.op == "MaxPool" and not (_is_rectified(x) and (pads < window.attributes["kernel_shape"]).all()):
        return None
    return window.op, [x, *window.inputs[1:]], window.attributes | {"pads": pads.ravel().tolist()}


def _is_rectified(x: Operand) -> bool:
    node = x.node if isinstance(x, Variable) else None
    return node is not None and node.op == "Max" and _scalar(node) == 0


def _upsampling(first: Node, second: Node) -> Fused | None:
    if not first.attributes["mode"] == second.attributes["mode"] == "nearest":
        return None
    return "Resize", [*first.inputs[:2], first.inputs[2] * second.inputs[2]], first.attributes


_RULES: dict[tuple[str, str], Callable[[Node, Node], Fused | None]] = {
    **{
        (first, second): _into_weights
        for first in ("Conv", "ConvTranspose", "MatMul", "Gemm", "LayerNormalization", "RMSNormalization")
        for second in ("Mul", "Add")
    },
    ("Mul", "Add"): _batch_normalization,
    ("Max", "Min"): _clip,
    ("Min", "Max"): _clip,
    ("Pad", "Transpose"): _transpose_first,
    ("Pad", "Conv"): _into_padding,
    ("Pad", "MaxPool"): _into_padding,
    ("Resize", "Resize"): _upsampling,
}
