"""The table from primitives, composites and labelled ops to ONNX's operators."""

import functools

from keras_gpubackend.core import lax
from keras_gpubackend.onnx_export import control, expansions, rules
from keras_gpubackend.onnx_export.layout import View
from keras_gpubackend.onnx_export.rules import (
    activation,
    by_dtype,
    decomposed,
    elementwise,
    expanded,
    refused,
)
from keras_gpubackend.onnx_export.translation import Rule

_SAME_NAME = (
    "abs floor ceil round sqrt exp log erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
)
_SAME_NAME += "add sub mul pow max min"

# Every primitive that a trace can hold has a row, except for the markers, which change no value.
OPERATORS: dict[str, Rule] = {
    **{name: elementwise(name.title()) for name in _SAME_NAME.split()},
    **{
        name: expanded(getattr(expansions, name))
        for name in ["rsqrt", "trunc", "expm1", "log1p", "atan2", "erfc", "lgamma"]
    },
    **{
        name: by_dtype(bitwise := elementwise(f"Bitwise{name.title()}"), bitwise, elementwise(name.title()))
        for name in ("not", "and", "or", "xor")
    },
    "neg": by_dtype(elementwise("Neg"), expanded(lambda x: lax.sub(0, x))),
    "div": by_dtype(elementwise("Div"), rules.integer_division),
    "rem": by_dtype(elementwise("Mod", fmod=1), expanded(expansions.integer_remainder)),
    "logistic": elementwise("Sigmoid"),
    "eq": elementwise("Equal"),
    "ne": expanded(expansions.not_equal),
    "lt": elementwise("Less"),
    "le": elementwise("LessOrEqual"),
    "shift_left": expanded(expansions.shift, direction="LEFT"),
    "shift_right": expanded(expansions.shift, direction="RIGHT"),
    "threefry": expanded(lambda *xs: lax.xor(*expansions.threefry_words(*xs))),
    "threefry_left": expanded(lambda *xs: expansions.threefry_words(*xs)[0]),
    "select": rules.select,
    "cast": rules.cast,
    "bitcast": rules.bitcast,
    # Views.
    "constant": lambda t, node, value: View.constant(value),
    "iota": rules.iota,
    "reshape": lambda t, node, x, shape: x.reshaped(t, shape),
    "transpose": lambda t, node, x, permutation: x.transposed(permutation),
    "broadcast": lambda t, node, x, shape: x.broadcast(shape),
    "slice": rules.slice_,
    "pad": rules.pad,
    "concatenate": rules.concatenate,
    "unfold": expanded(expansions.unfold),
    "gather": expanded(expansions.gather),
    # Reductions and products.
    "fold": expanded(expansions.fold),
    "scatter": expanded(expansions.scatter),
    "reduce": rules.reduce,
    "cumulate": rules.cumulate,
    "argsort": lambda t, node, x: rules.top_k(t, node, x, k=x.shape[-1], largest=0),
    "matmul": rules.matmul,
    "hamming": expanded(expansions.hamming),
    "conv": rules.conv,
    "conv_input_gradient": rules.conv_transpose,
    "conv_kernel_gradient": expanded(expansions.conv_kernel_gradient),
    # Composites. One whose rule declines is decomposed.
    "softmax": rules.along_one_axis("Softmax"),
    "log_softmax": rules.along_one_axis("LogSoftmax"),
    "standardize": rules.normalization("LayerNormalization"),
    "unit_rms": rules.normalization("RMSNormalization"),
    "top_k": rules.top_k,
    "masked_matmul": rules.matmul,
    "attention": rules.attention,
    "dft": decomposed,
    **dict.fromkeys(
        ("attention_vjp", "attention_forward", "attention_dq", "attention_dkdv", "attention_dqkv"), decomposed
    ),
    # Control flow.
    "scan": control.scan,
    "while": control.while_,
    "cond": control.cond,
    "user_kernel": refused(
        "ONNX has no operator for a kernel of your own. Write it with keras.ops for export"
    ),
    "host": refused("it has an op that runs on the host, in Python. Compute that outside the exported model"),
    "collective": refused("it communicates with other ranks. Export the model outside the distribution"),
}

# The ops that `core.labels` marks. Where a rule declines, the op's primitives are translated instead.
LABELS: dict[str, Rule] = {
    "size": rules.size,
    "operator": rules.operator,
    "take": rules.take,
    "mean": functools.partial(rules.reduce, op="mean"),
    "max_pool": rules.pool("MaxPool"),
    "average_pool": rules.pool("AveragePool"),
    "pad": rules.pad_with_copies,
    "repeat": rules.repeat,
    "resize": rules.resize,
    "leaky_relu": activation("LeakyRelu"),
    "elu": activation("Elu"),
    "softplus": activation("Softplus"),
    "hard_sigmoid": activation("HardSigmoid", alpha=1 / 6),
    "hard_silu": activation("HardSwish"),
    "gelu": activation("Gelu", expanded(expansions.gelu)),
}
