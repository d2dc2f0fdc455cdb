"""The lowering and the C that are the same for the CPU's and the GPUs' fused attention."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Node, Shape, Value
from keras_gpubackend.ir.primitives.attention import MASKED, ScoreMod, of_kind
from keras_gpubackend.skeletons.lowering import Lowering

# A bias's gradient needs all of d_scores in memory. The fused kernels allow it this many bytes, or the
# bias's bytes times the batch size if that is more.
MAX_D_SCORES_BYTES = 2**28
ZERO, ONE, MASKED_SCORE = (literal(x, "float32") for x in (0, 1, MASKED))
Pair = Sequence[Index]  # The (batch, head, query, key) of a score.


def scores_shape(query: Value, key: Value) -> Shape:
    return query.shape[0], query.shape[2], query.shape[1], key.shape[1]


def lower_gradient(
    backward: Callable[..., Any], build: Lowering, *inputs: Value, wanted: Sequence[bool], **params: Any
) -> list[Value] | None:
    """Return the `wanted` gradients, or None. It is None if the scale wants one or d_scores is too large.

    `backward` takes attention's inputs and d_output. It returns dQ, dK, dV and, given a bias, d_scores; or
    None. It asks for the forward kernel again, which the builder merges with an equal node in this graph.
    """
    shape, biases = scores_shape(*inputs[:2]), list(itertools.compress(inputs[4:], wanted[4:]))
    limit = max([MAX_D_SCORES_BYTES, *(shape[0] * x.nbytes for x in biases)])
    if wanted[3] or (biases and 4 * math.prod(shape) > min(limit, build.target.profile.max_buffer_bytes)):
        return None
    if not (results := backward(build, *inputs, **params)):
        return None
    gradients = list(itertools.compress(results[:3], wanted))
    for bias, d_scores in zip(biases, results[3:]):
        broadcast_axes = [axis for axis, n in enumerate(bias.shape) if n == 1]
        gradients.append(build.reshape(build.sum(d_scores, broadcast_axes), *bias.shape))
    return gradients


class KernelOps:
    """The elementwise functions of `lax`, for C expressions. A number takes the other operands' type."""

    def __init__(self, body: Body) -> None:
        self.body = body

    def cast(self, x: Expr, dtype: str) -> Expr:
        return elementwise.emit(self.body, "cast", dtype, x)

    def __getattr__(self, op: str) -> Callable[..., Expr]:
        def emit(*operands: Expr | float) -> Expr:
            dtype = [x.dtype for x in operands if isinstance(x, Expr)][-1]
            typed = (x if isinstance(x, Expr) else literal(x, dtype) for x in operands)
            return elementwise.emit(self.body, op, "bool" if op in ("eq", "le", "lt") else dtype, *typed)

        return emit


class AttentionWriter:
    """The operands of one fused kernel. `composites/attention_passes.py` defines what each computes."""

    def __init__(self, body: Body, node: Node) -> None:
        self.body, self.ops = body, KernelOps(body)
        self.extras = node.inputs[4 if node.op == "attention_forward" else 8 :]
        self.pattern, self.tiling = node.params["pattern"], node.params["tiling"]
        self.query, self.key, self.value = node.inputs[:3]
        self.scale, self.shape = body.value(node.inputs[3], Index()), scores_shape(self.query, self.key)
        self.repeats = self.query.shape[2] // self.key.shape[2]  # The query heads that share a key head.
        self.has_masks = bool(of_kind(self.extras, "bool")) or self.pattern.masks_by_position
        # A fully masked query averages all the values, even those beyond the diagonal.
        # Any bias or mask may cause that. The extras of uint32 are dropout's, which masks no score.
        may_mask_a_row = any(x.dtype != "uint32" for x in self.extras) or self.pattern.window is not None
        self.may_need_skipped_tiles = (
            self.pattern.is_causal and may_mask_a_row and not self.pattern.zero_masked_rows
        )

    def position(self, x: Value, pair: Pair) -> Index:
        """Return the position in `x`, which broadcasts against the scores or their first three axes."""
        at = [i if n == full else Index() for i, n, full in zip(pair, x.shape, self.shape)]
        return flatten(at, x.shape)

    def read(self, x: Value, pair: Pair) -> Expr:
        return self.body.value(x, self.position(x, pair))

    def score_mod(self, pair: Pair, read: Callable[[Value], Expr] | None = None) -> ScoreMod:
        body, read = self.body, read or functools.partial(self.read, pair=pair)
        query, key = (body.integer(i) if i.width > 1 else Expr(body.text(i), "int32") for i in pair[2:])
        return ScoreMod(self.pattern, self.ops, self.extras, query, key, read)

    def score(self, mod: ScoreMod, dot: Expr, with_causal: bool = True) -> tuple[Expr, Expr | None]:
        """Return the masked score for the dot product of a query and a key, and the soft cap's tanh.

        `ops.mul` never joins a fused multiply-add, so the forward and backward kernels get the same bits.
        """
        score, tanh = mod.cap_and_bias(self.ops.mul(dot, self.scale))
        return mod.mask(score, mod.conditions(with_causal)), tanh

    def exp(self, x: str) -> Expr:
        return self.body.call("exp", "float32", self.body.snapshot(Expr(x, "float32")))

    def inv_sum(self, row_max: Expr, row_sum: Expr) -> Expr:
        one = f"({row_max} == {MASKED_SCORE} ? {ZERO} : {ONE})" if self.pattern.zero_masked_rows else ONE
        return self.body.let(f"{one} / {row_sum}", "float32")

    def flops(self, head_dims: int, skips_half: bool) -> int:
        """`head_dims` is the sum of the head dimensions of the kernel's matmuls."""
        return math.prod(self.shape) * head_dims * (1 if skips_half else 2)

    # For the slow path, which works on one pair at a time and skips those that are masked.

    def rolled_loop(self, count: int) -> contextlib.AbstractContextManager[Index]:
        self.body.line("#pragma nounroll")
        return self.body.loop(0, count, count - 1)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> None:
        self.body.accumulate(total, a, b)

    def dot(self, per_query: Value, per_key: Value, pair: Pair) -> Expr:
        """Return the dot product of the pair's row of `per_query` and its row of `per_key`."""
        body, (batch, head, query, key), total = self.body, pair, self.body.mutable(ZERO)
        with self.rolled_loop(per_key.shape[3]) as d:
            left = body.value(per_query, flatten([batch, query, head, d], per_query.shape))
            right = body.value(per_key, flatten([batch, key, head // self.repeats, d], per_key.shape))
            self.add_product(total, left, right)
        return total

    def dropped_weight(self, pair: Pair, row_max: Expr, inv_sum: Expr) -> Expr:
        """Return the weight by which a pair's value enters the output."""
        return self.score_mod(pair).dropout(self.unmasked_weight(pair, row_max, inv_sum, True)[0])[0]

    def unmasked_weight(
        self, pair: Pair, row_max: Expr, inv_sum: Expr, keeps_masked_rows: bool
    ) -> tuple[Expr, Expr | None]:
        """Return one pair's softmax weight and the soft cap's tanh. The C does `continue` if it is masked.

        With `keeps_masked_rows` the pairs of a fully masked query are not skipped, since it averages them.
        """
        body, mod, score = self.body, self.score_mod(pair), self.body.mutable(MASKED_SCORE)
        kept_tanh = None if self.pattern.soft_cap is None else body.mutable(ZERO)
        with body.when(*mod.conditions()):
            biased, tanh = mod.cap_and_bias(self.ops.mul(self.dot(self.query, self.key, pair), self.scale))
            body.assign(score, biased)
            if kept_tanh:
                body.assign(kept_tanh, tanh)
        # `fmax` ignores a score that is NaN, so only `inv_sum` shows that such a query attends to something.
        attends = f"({row_max} > {MASKED_SCORE} || {inv_sum} != {inv_sum})"
        may_average = keeps_masked_rows and not self.pattern.zero_masked_rows
        with body.when(f"{score} == {MASKED_SCORE}", attends if may_average else ""):
            body.line("continue;")
        return self.ops.mul(self.exp(f"{score} - {row_max}"), inv_sum), kept_tanh
