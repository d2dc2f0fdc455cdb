"""The steps of a random function, as templates: see `tests.support.random_graphs` and `functions.Fields`."""

from tests.support.random_graphs import STEPS as PRIMITIVES

ELEMENTWISE = [
    "ops.{relu|relu6|gelu|silu|elu|softplus|leaky_relu|hard_sigmoid|sigmoid|sin|erf|square}({x})",
    "ops.{floor|ceil|round|sign|abs|negative}({x} * {1|3})",
    "ops.{sqrt|rsqrt|log|log1p|reciprocal}(ops.abs({x}) + 0.5)",
    "ops.{exp|expm1}(ops.minimum({x}, 3))",
    "ops.{add|subtract|multiply|maximum|minimum}({x}, {{z}|{z}|{weight {x}.shape[-1:]}|3|0.3})",
    "{x} * {z} + {y}",
    "ops.{divide|mod|floor_divide}({x}, ops.abs(ops.clip({z}, -9, 9)) + 1)",
    "ops.clip({x}, {-1|0}, {1|5})",
    "ops.stop_gradient({x}) * {y}",
]
TYPES = [
    "ops.cast({x}{| * 20}, '{any_dtype}')",
    "ops.cast({x}, '{float16|bfloat16}') * {0.3|3|ops.cast({z}, 'float16')}",
    "ops.cast({x}, 'float32') {+|*} {z}",
    "ops.{isinf|isfinite}(ops.square(ops.cast({x}, 'float16') * 200))",
    "ops.cast({x}, '{int64|uint64}') * (2**{33|50} + 1)",
    "ops.cast({x}, 'float64') {+|*} {0.3|{z}}",
    "ops.bitwise_{and|or|xor}({x}, {{y}|5})",
    "ops.{left|right}_shift({x}, {1|3})",
]
MASKS = [
    "ops.{greater|less_equal|equal|not_equal}({x}, {{z}|0|1})",
    "ops.logical_{and|or|xor}({x} > 0, {z})",
    "ops.where({{z} > 0|{x} < {z}|ops.cast({z}, 'bool')}, {x}, {{y}|0|-1})",
    "ops.where({x} > 0, {z}, {y})",
    "ops.{any|all}({x} > {0|-1|1}, {axes}, keepdims={False|True})",
    "ops.{tril|triu}({x}, {-1|0|1})",
    "ops.one_hot({indices}, {width})",
]
VIEWS = [
    "ops.swapaxes({x}, 0, 1)",
    "ops.roll({x}, {1|-2|5}, {axis})",
    "ops.repeat({x}, {2|3}, {axis})",
    "ops.tile({x}, {2|(2, 1)})",
    "ops.pad({x}, {widths}, '{reflect|symmetric}')",
    "ops.stack([{x}, {same}{|, {x}}], {{axis}|-1})",
    "ops.concatenate([{x}, ops.flip({same}, {any_axis}){|, {x}[..., :1]|, {x}[..., ::2]}], -1)",
    "ops.swapaxes(ops.concatenate([{x}, ops.flip({same}, 0)], {{axis}|-1}), 0, 1)",
    "{x}[{before}{0|-1|1:|:-1|1::2|::-2|1:4|None}]",
]
REDUCTIONS = [
    "ops.{sum|mean|max|min|var|logsumexp}({x}, {{axes}|-1}, keepdims={False|True})",
    "ops.prod(ops.clip({x}, -1, 2), {axis})",
    "ops.{argmax|argmin|cumsum|cumsum}({x}, {axis})",
    "ops.{softmax|log_softmax}({x}, {{axis}|-1})",
    "ops.softmax(ops.where({z} > 0, {x}, -1e4))",
    "ops.{layer|rms}_normalization({x}, {None|{weight {x}.shape[-1:]}}, epsilon=1e-3)",
    "ops.normalize({x}, {axis}, epsilon=1e-3)",
]
INDEXING = [
    "ops.{sort|argsort}({x}, {axis})",
    "ops.top_k({x}, min({1|2|5}, {x}.shape[-1]))[{0|1}]",
    "ops.take({x}, ops.reshape({indices}, (-1,))[:{width}], {axis})",
    "ops.take_along_axis({x}, {ops.argsort({same}, {axis})|{indices}}, {axis})",
    "ops.take({weight (5, {width})}, ops.cast({x} * 3, 'int32') % 5, 0)",
    "ops.scatter_update({x}, {rows}[:, None], {same}, {None|'add'|'max'|'min'})",
    "ops.segment_{sum|max}({x}, {rows}, {x}.shape[0])",
    "ops.slice_update({x}, {starts}, {same}[{before}:{1|2|3}])",
    "ops.slice({x}, {starts}, lax.replaced({x}.shape, {axis}, {1|2|3}))",
]
PRODUCTS = [
    "{x} @ {weight ({x}.shape[-1], {{width}|{x}.shape[-1]})}",
    "ops.{relu|tanh}({x} @ {weight ({x}.shape[-1], {width})} + {weight ({width},)})",
    "{x} @ ops.transpose({weight ({{width}|{x}.shape[-1]}, {x}.shape[-1])})",
    "{x} @ ({square} @ {square}) {+|*} ops.sum({square}, {0|1})",
    "{x} * ops.{sum|max}({{square}|{square} @ {square}}, {0|1})",
    "ops.einsum('{b...i,b...j->bij|b...i,b...i->b...|a...i,b...i->ab|b...,b...->...}', {x}, {same})",
    "ops.dot_product_attention({x}[:, :, None], {same}[:, :, None], {x}[:, :, None], is_causal={False|True})",
    "ops.conv({x}, {weight (*{window}, {x}.shape[-1], {width})}, {1|1|2}, '{same|valid}')",
    "ops.depthwise_conv({x}, {weight (*{window}, {x}.shape[-1], {1|2})}, {1|2}, '{same|valid}')",
    "ops.conv_transpose({x}, {weight (*{window}, {width}, {x}.shape[-1])}, {1|2}, '{same|valid}')",
    "ops.{max|average}_pool({x}, {2|3}, {1|2}, '{same|valid}')",
    "ops.image.resize({x}, ({3|4|11}, {2|4|7}), '{nearest|bilinear|bicubic}')",
    "ops.image.extract_patches({x}, {2|3})",
]
# An extent as a number, as an index, and without its tag.
SIZES = [
    "{x} {+|*|/} {extent}",
    "{x} * {x}[..., {extent} % {x}.shape[-1], None]",
    "{x} * {x}[..., {extent} : {extent} + 1]",
    "{x}[{before}{:{extent}|{extent}:|-{extent}:}]",
    "ops.roll({x}, {extent}, {axis})",
    "ops.where(ops.arange({x}.shape[-1]) < {extent}, {x}, {y})",
    "{x} + ops.arange({x}.shape[{0|-1}], dtype='float32'){|[:, None]}",
    "ops.reshape({x}, [int(n) for n in {x}.shape]) + {y}",
    "ops.reshape({x}, {x}.shape[::-1])",
    "{x} + ops.swapaxes({same}, {any_axis}, {any_axis})",
]
# Every large program may have these. They make the longest sums, and reach skeletons that small ones do not.
LONG_AXES = [
    "ops.{sum|mean|max|min|var|logsumexp}({x}, keepdims=True)",
    "ops.{sum|mean|max|var}({x}{| * {z}}, {tuple(range({rank} - 1))|tuple(range(1, {rank}))}, keepdims=True)",
    "{x} - ops.mean({x}{| * {y}})",
    "ops.{argmax|argmin|cumsum|softmax|argsort}(ops.reshape({x}, ({1|{x}.shape[0]}, -1)), -1)",
    "ops.top_k({x}, min({width}, {x}.shape[-1]))[{0|1}]",
    "ops.segment_{sum|max}(ops.ravel({x}), ops.ravel(ops.cast({same} * 999, 'int32') % {width}), {width})",
    "ops.reshape({x}, (-1, {x}.shape[-1]))[:{1|2|4}] @ {weight ({x}.shape[-1], {width})}",
    "ops.reshape({x}, (-1, {x}.shape[-1]))[:{1|3}] @ ops.transpose({weight ({width}, {x}.shape[-1])})",
    "ops.transpose(ops.reshape({x}, (-1, {x}.shape[-1]))) @ ops.reshape({same}, (-1, {x}.shape[-1]))",
    "ops.dot_product_attention({x}{||[:, :1]}, {same}, {x}, is_causal={False|True})",
    "ops.{rfft({x})|fft(({x}, {same}))}[{0|1}]",
]

KINDS = [PRIMITIVES, ELEMENTWISE, TYPES, MASKS, VIEWS, REDUCTIONS, INDEXING, PRODUCTS, SIZES]
