"""KerasHub compiles `generate()` only for the backends that it knows, and would run ours op by op."""

import functools
from collections.abc import Callable
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.jit import Jit
from keras_gpubackend.transforms.compiled import Compiled


class _Generation(Jit):
    """The length is dynamic. The batch size is static, because matmuls with few rows have special kernels."""

    def _build(self, function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> Compiled:
        lengths = dict.fromkeys(x.shape[1] for x in tensors if x.ndim == 2 and x.shape[1] > 1)
        dims = {n: ir.Dim.named(f"length{number}", n) for number, n in enumerate(lengths)}
        shapes = [(x.shape[0], dims.get(x.shape[1], x.shape[1])) if x.ndim == 2 else x.shape for x in tensors]
        return Compiled(function, [ir.Type(s, x.dtype) for s, x in zip(shapes, tensors)], current_device())


def compiling(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(make)
    def make_generate_function(model: Any) -> Any:
        if make(model) == model.generate_step and not model.run_eagerly:
            model.generate_function = _Generation(model.generate_step)
        return model.generate_function

    return make_generate_function
