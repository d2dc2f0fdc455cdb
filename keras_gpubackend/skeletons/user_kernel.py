"""The skeleton for a user-written kernel. Its source becomes a function that is called for each index."""

import hashlib
import re
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir import Value
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig

GUESSED_WORK = 64  # Operations per element of the largest tensor. Long launches are split by this guess.


def lower(build: Lowering, *inputs: Value, **params: Any) -> list[Value]:
    return build.unexpanded("user_kernel", *map(build.stored, inputs), **params)


def emit(body: Body, group: Group) -> LaunchConfig:
    node, api = group.anchor, body.target.profile.api
    assert node
    if (source := dict(node.params["kernel"].sources).get(api)) is None:
        raise ValueError(f"This kernel has no source for {api}. Add one, or choose a device of another API.")
    tensors, words = [*node.inputs, *node.outputs], set(re.findall(r"\w+", source))
    parameters = {}
    for name, x in zip(node.params["kernel"].names, tensors):
        found = body.address(x, Index())
        memory, const = body.memory(found[0] if found else x), "const " * (x in node.inputs)
        parameters[f"{memory.space}{const}{memory.element} *{name}"] = memory.pointer
        sizes = {f"{name}_size": x.size} | {f"{name}_shape{axis}": n for axis, n in enumerate(x.shape)}
        parameters |= {f"const int {word}": body.text(n) for word, n in sizes.items() if word in words}
    body.written.update(node.outputs)
    text = f"({', '.join(['const int i', *parameters])}) {{\n{source}\n}}"
    function = f"user_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    body.define(f"void {function}{text}")
    count = node.outputs[0].size if node.params["items"] is None else node.params["items"]
    tiles = Tiles(count, block_rows=max(body.target.policy.elements_per_item // 16, 1))
    for i in tiles.each_row(body, body.global_id(tiles.items) * tiles.block_rows):
        body.line(f"{function}({', '.join([body.text(i), *parameters.values()])});")
    return LaunchConfig("user", tiles.items, GUESSED_WORK * max(x.size for x in tensors))
