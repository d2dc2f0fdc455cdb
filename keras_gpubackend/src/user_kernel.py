"""`kernel`: an op from a user's own OpenCL C or CUDA."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras.src import tree

from keras_gpubackend.core import Tensor, bind_many, lax
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import Dim, Type, dtypes
from keras_gpubackend.ir.primitives.control import UserKernel
from keras_gpubackend.src.convert import convert_to_tensor, to_dtype
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.rules import RULES, Gradients

APIS = ("opencl", "cuda")


def kernel(
    source: str | Mapping[str, str],
    outputs: Callable[..., Mapping[str, tuple[Sequence[int], Any]]],
    reference: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    items: Callable[..., int] | None = None,
) -> Callable[..., Any]:
    """Return an op that runs `source` once for each `i` from 0 up to `items`.

    Args:
        source: Statements of OpenCL C, or a dict of those for "opencl" and for "cuda". Each tensor is a
            pointer of its name to its row-major elements, and NAME_size and NAME_shape0, ... are ints.
        outputs: Takes the inputs, and returns a dict from each output's name to its (shape, dtype). The
            names of its parameters are the names of the inputs.
        reference: The same op on NumPy arrays, for the reference device and `GPUBACKEND_CHECK`.
        gradient: Takes the inputs, the outputs and the outputs' gradients, and returns the inputs' gradients.
        items: Takes the inputs, and returns the number of work-items. The default is the first output's size.
    """
    sources = dict.fromkeys(APIS, source) if isinstance(source, str) else dict(source)
    if not sources or set(sources) - set(APIS):
        raise ValueError(f"A kernel's sources must be for {' or '.join(APIS)}, not for {list(sources)}.")
    signature = inspect.signature(outputs)

    def rule(cotangents: list[Tensor], results: list[Tensor], inputs: list[Tensor]) -> Gradients:
        assert gradient
        found = tree.flatten(gradient(*inputs, *results, *cotangents))
        if len(found) != len(inputs):
            raise ValueError(
                f"A kernel has {len(inputs)} inputs, but its gradient gives {len(found)} values."
            )
        return [x if x is None else convert_to_tensor(x) for x in found]

    def op(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        inputs = [convert_to_tensor(x) for x in given.arguments.values()]
        declared = {
            name: Type(tuple(n if isinstance(n, Dim) else int(n) for n in shape), to_dtype(dtype))
            for name, (shape, dtype) in outputs(*inputs).items()
        }
        names = (*given.arguments, *declared)
        if not declared or len({*names, "i"}) <= len(names) or not all(map(str.isidentifier, names)):
            raise ValueError(f"A kernel needs an output, and distinct names other than i; got {names}.")
        results = bind_many(
            "user_kernel",
            *(lax.cast(x, _in_c(x.dtype)) for x in inputs),
            kernel=UserKernel(tuple(sources.items()), names, reference),
            results=tuple(Type(shape, _in_c(dtype)) for shape, dtype in declared.values()),
            items=items(*inputs) if items else None,
        )
        results = [lax.cast(y, type_.dtype) for y, type_ in zip(results, declared.values())]
        results = with_gradient(results, inputs, rule) if gradient else results
        return results[0] if len(results) == 1 else tuple(results)

    return op


def _in_c(dtype: str) -> str:
    """Narrow floats are passed as float32, because not every device has a C type for them."""
    return dtypes.working_float(dtype) if dtype in dtypes.FLOATS else dtype


def _no_gradient(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    raise ValueError(
        "This kernel has no gradient. Give it one, or use keras.ops.stop_gradient on its results."
    )


RULES["user_kernel"] = _no_gradient
