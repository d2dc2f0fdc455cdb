"""Explains an error in a step that still calls another framework: which line to change, and how."""

import linecache
import re
import traceback
from types import FrameType

LIBRARIES = {"tensorflow": "TensorFlow", "jax": "JAX", "jaxlib": "JAX", "torch": "PyTorch"}
# Only another framework's tensors and models have these attributes.
ATTRIBUTES = {"at": "JAX"} | dict.fromkeys(
    ("backward", "zero_grad", "detach", "grad", "cpu", "to"), "PyTorch"
)
TAPE = "keras_gpubackend.GradientTape, and its gradient(loss, variables)"
# What to write in the place of each word. The first of these words that is on the line chooses the advice.
REMEDIES = {
    **dict.fromkeys(("GradientTape", "gradient", "backward"), TAPE),
    **dict.fromkeys(("value_and_grad", "grad_fn"), "keras_gpubackend.value_and_grad"),
    "grad": f"keras.ops.grad, or {TAPE}",
    **dict.fromkeys(("zero_grad", "no_grad"), "nothing: only a tape records, and gradients never add up"),
    "detach": "keras.ops.stop_gradient",
    "at": "keras.ops.scatter_update or slice_update",
    **dict.fromkeys(("function", "jit"), "keras_gpubackend.jit"),
    "vmap": "keras.ops.vectorized_map",
    "print": "keras_gpubackend.debug_print",
    "random": "keras.random",
}


class ForeignCallError(TypeError):
    pass


def foreign_call(error: BaseException) -> ForeignCallError | None:
    """Return a better error, if `error` came from a line of the user's that calls another framework."""
    frames = list(traceback.walk_tb(error.__traceback__))
    packages = [_package(frame.f_globals.get("__name__")) for frame, _ in frames]
    own = [
        i for i, name in enumerate(packages) if name not in (*LIBRARIES, "keras", "keras_gpubackend", "numpy")
    ]
    if not own or isinstance(error, ForeignCallError):
        return None
    frame, number = frames[own[-1]]
    line = linecache.getline(frame.f_code.co_filename, number).strip()
    words = re.findall(r"[A-Za-z_]\w*", line)
    called = [*packages[own[-1] + 1 :][:1], *(_source(frame, word) for word in words)]
    library = next((LIBRARIES[name] for name in called if name in LIBRARIES), None)
    library = library or ATTRIBUTES.get(_missing_attribute(error))
    if not library:
        return None
    remedy = next(
        (text for word, text in REMEDIES.items() if word in words), "the same function of keras.ops"
    )
    return ForeignCallError(
        f"This line calls {library}, which cannot compute with the gpubackend backend's tensors:\n"
        f"    {frame.f_code.co_filename}:{number}: {line}\nIn its place write {remedy}."
    )


def _missing_attribute(error: BaseException | None) -> str:
    """Return the attribute that `error` found missing, if it was asked of a tensor or a Keras object."""
    while isinstance(error, AttributeError):
        if {"keras", "keras_gpubackend"} & {_package(base.__module__) for base in type(error.obj).__mro__}:
            return error.name or ""
        error = error.__context__  # Keras raises a copy, with the layer's arguments in its message.
    return ""


def _source(frame: FrameType, name: str) -> str:
    """Return the package that the object of that name comes from."""
    x = frame.f_locals.get(name, frame.f_globals.get(name))
    return _package(getattr(x, "__name__" if hasattr(x, "__spec__") else "__module__", None))


def _package(module: object) -> str:
    return str(module).partition(".")[0]
