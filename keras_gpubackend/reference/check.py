"""`GPUBACKEND_CHECK`: whether a kernel agrees with the reference, and which op makes the first NaN."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.ir import Graph, Kind, Value
from keras_gpubackend.ir.dtypes import finfo, is_float, widened
from keras_gpubackend.reference.interpreter import Arrays, Step, evaluate, run

JITTER = 2.0**-18  # The relative perturbation of a float32: above a long sum's rounding, far below any bug.
WHOLE_TRIALS = 6
TRIALS = 32  # A result on the edge between two values flips in about every second trial.


class WrongResultError(ArithmeticError):
    """A kernel differs from the reference."""


class Finding(NamedTuple):
    """How one result of a kernel compares with the reference."""

    layers: list[str]
    error: float  # The largest error, relative to the largest element.
    fault: str  # The error message, which is empty if rounding explains the difference.


def _raise(finding: Finding) -> None:
    if finding.fault:
        raise WrongResultError(finding.fault)


report: ContextVar[Callable[[Finding], None]] = ContextVar("report", default=_raise)


def compare(kernel: str, graph: Graph, inputs: Arrays, outputs: Arrays, tolerance: float) -> None:
    """`report` whether `outputs` are those of `graph`, within the relative `tolerance` or its rounding.

    Rounding errors can be large where terms cancel or a comparison is close. So an element passes if it is
    near the range of results that the reference gives when each of its steps is slightly perturbed.
    """
    actual, expected = (list(map(_comparable, graph.outputs, ys)) for ys in (outputs, run(graph, inputs)))
    lows, highs, rng = list(expected), list(expected), np.random.default_rng(0)
    wrong = [np.ones(y.shape, bool) for y in actual]
    for _ in range(TRIALS):
        for y, got, low, high, is_wrong in zip(graph.outputs, actual, lows, highs, wrong):
            is_wrong &= ~_is_near(y, got, low, high, tolerance)
        if not any(is_wrong.any() for is_wrong in wrong):
            break
        trial = list(map(_comparable, graph.outputs, run(graph, inputs, _jittered(rng))))
        lows, highs = list(map(np.fmin, lows, trial)), list(map(np.fmax, highs, trial))
    for y, got, wanted, is_wrong in zip(graph.outputs, actual, expected, wrong):
        nodes = sorted(Graph(graph.inputs, [y]).walk(), key=lambda node: node.kind is not Kind.HEAVY)
        layers, fault = list(dict.fromkeys(node.origin for node in nodes if node.origin)), ""
        if is_wrong.any():
            first = tuple(map(int, np.argwhere(is_wrong)[0]))
            fault = (
                f"Kernel {kernel}{_within(*layers)} differs from the reference in {is_wrong.sum()} of "
                f"{is_wrong.size} elements: at {first} it gave {got[first]:.7g} for {wanted[first]:.7g}. The "
                "driver may have miscompiled it. Try another driver or device, and please report this with "
                "the output of `python -m keras_gpubackend doctor`."
            )
        report.get()(Finding(layers, _distance(got, wanted, np.inf), fault))


def compare_whole(graph: Graph, inputs: Arrays, outputs: Arrays, tolerance: float) -> tuple[float, bool]:
    """Return the largest relative L2 error among a step's results, and whether they all agree.

    A result that is mostly rounding noise, like the gradient of a bias before a normalisation, may differ by
    as much as a slight perturbation changes the reference.
    """
    actual, expected = (list(map(_comparable, graph.outputs, ys)) for ys in (outputs, run(graph, inputs)))
    errors, rng = np.array(list(map(_distance, actual, expected))), np.random.default_rng(0)
    noise = np.zeros_like(errors)
    for _ in range(WHOLE_TRIALS):
        if (errors <= tolerance + 2 * noise).all():
            break
        trial = map(_comparable, graph.outputs, run(graph, inputs, _jittered(rng)))
        noise = np.fmax(noise, list(map(_distance, trial, expected)))
    is_right = errors <= tolerance + 2 * noise
    return float(errors[(errors <= tolerance) | ~is_right].max(initial=0)), bool(is_right.all())


def _distance(actual: np.ndarray, expected: np.ndarray, order: float = 2) -> float:
    with np.errstate(all="ignore"):
        same = (actual == expected) | np.isnan(actual) & np.isnan(expected)
        parts = np.where(same, 0, actual - expected), np.where(np.isfinite(expected), expected, 0)
        error, size = (np.linalg.norm(np.append(x, 0), order) for x in parts)
    return float(np.nan_to_num(error / (size or 1), nan=np.inf, posinf=np.inf))


def finite_step(op: str, operands: Arrays, params: dict[str, Any]) -> list[np.ndarray]:
    """Apply a primitive, and raise if it makes a NaN or an infinity from finite operands."""
    results = evaluate(op, operands, params, step=finite_step)
    # Ops reject a value, such as a label out of range, by selecting a scalar NaN. Report that too.
    given = [x for x in operands if not (op == "select" and _is_one_nan(x))]
    if not all(map(_is_finite, results)) and given and all(map(_is_finite, given)):
        made = "a NaN" if any(np.isnan(widened(y)).any() for y in results) else "an infinity"
        ranges = " and ".join(f"[{float(x.min()):.4g}, {float(x.max()):.4g}]" for x in given if x.size)
        raise FloatingPointError(
            f"`{params.get('op', op)}`{_within(ir.origin.get())} made {made} from finite values in {ranges}. "
            "Keep its operands in its domain, or lower the learning rate; or unset GPUBACKEND_CHECK."
        )
    return results


def _within(*origins: str) -> str:
    names = list(dict.fromkeys(filter(None, origins)))
    return f" of layer {' and '.join(map(repr, names))}" if names else ""


def _is_finite(x: np.ndarray) -> bool:
    return not is_float(x) or bool(np.isfinite(widened(x)).all())


def _is_one_nan(x: np.ndarray) -> bool:
    return is_float(x) and not any(x.strides) and bool(np.isnan(widened(x)).all())


def _comparable(y: Value, array: np.ndarray) -> np.ndarray:
    """Convert to float64, and sum over a split-K axis, since only the total is defined."""
    wide = np.asarray(widened(array), np.float64)
    if not (y.primitive.lowered and y.primitive.multiplies) or len(array) == 1:
        return wide
    return wide.sum(0) if is_float(array) else wide.sum(0) % 2**32


def _is_near(y: Value, actual: np.ndarray, low: np.ndarray, high: np.ndarray, tolerance: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        slack = high - low
        if y.dtype in ir.dtypes.FLOATS:
            # A device may flush what is below the normal range.
            limits = finfo(y.dtype)
            slack = slack + max(tolerance, float(limits.eps)) * np.abs(high) + float(limits.tiny)
        slack = np.where(np.isfinite(slack), slack, 0)
        return (low - slack <= actual) & (actual <= high + slack) | np.isnan(actual) & np.isnan(low)


def _jittered(rng: np.random.Generator) -> Step:
    def jitter(x: np.ndarray) -> np.ndarray:
        if not is_float(x):
            return x
        size = np.float32(max(JITTER, float(finfo(x.dtype.name).eps)))
        return np.asarray(widened(x) * (1 + size * rng.integers(-1, 2, x.shape, np.int8))).astype(x.dtype)

    def step(op: str, operands: Arrays, params: dict[str, Any]) -> list[np.ndarray]:
        kind = ir.PRIMITIVES[op].kind
        if kind is Kind.HEAVY:  # A rounded sum is the exact sum of slightly different terms.
            operands = [jitter(widened(x) if ir.PRIMITIVES[op].lowered else x) for x in operands]
        results = evaluate(op, operands, params, step=step)
        return list(map(jitter, results)) if kind in (Kind.HEAVY, Kind.ELEMENTWISE) else results

    return step
