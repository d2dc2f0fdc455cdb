"""Every change that we make to Keras. `process.py` has the changes to the process and to pyopencl.

`tests/src/test_upstream.py` lists all the private names of Keras that we rely on.
"""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from keras.src import tree
from keras.src.backend import config
from keras.src.backend.common import KerasVariable, standardization
from keras.src.utils import jax_utils, traceback_utils
from keras.src.utils.module_utils import tensorflow

from keras_gpubackend.core import Tensor
from keras_gpubackend.src import attention_layers, augmentation, export, time_distributed
from keras_gpubackend.src.convert import no_ragged
from keras_gpubackend.src.ops.image import patches as image_patches
from keras_gpubackend.src.supervision import RepeatableWarnings

_IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing"
_reads_lock, _read_observers = threading.RLock(), 0  # The count is of running traces, in all threads.


class _OnceImported:
    """Keras imports TensorFlow to check whether a shape is a `tf.TensorShape`, which costs seconds and
    hundreds of megabytes at a functional model's first `a + b`. No such shape exists before that import."""

    @property
    def available(self) -> bool:
        return "tensorflow" in sys.modules and tensorflow.available

    def __getattr__(self, name: str) -> Any:
        return getattr(tensorflow, name)


def _is_traced(x: Any = None) -> bool:
    """`AugMix` uses `ops.switch` if its random choice is being traced, but Keras recognizes only JAX's
    traces. Callers that pass no tensor are asking about restrictions that only JAX has."""
    return x.trace is not None if isinstance(x, Tensor) else _is_traced_by_jax(x)


def _as_dense(init: Callable[..., None]) -> Callable[..., None]:
    """Make a layer accept `sparse=True`, which Keras would refuse. This backend makes the data dense."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def dense_init(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs)
        if given.arguments.get("ragged"):
            raise no_ragged()
        if given.arguments.get("sparse"):
            given.arguments["sparse"] = False
        init(*given.args, **given.kwargs)

    dense_init.__signature__ = signature  # type: ignore[attr-defined]  # Keras reads it for `get_config`.
    return dense_init


def _interruptible(warn: Callable[..., None]) -> Callable[..., None]:
    """`Functional` compares its inputs at each call under a bare `except`, which would swallow Ctrl-C."""

    def warn_of_mismatch(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(Exception):
            return tree.assert_same_structure(*map(tree.lists_to_tuples, (inputs, model._inputs_struct)))
        warn(model, inputs, *args, **kwargs)

    return warn_of_mismatch


def _without_collection(cls: Any) -> Callable[[Any, str], None]:
    """Keras collects all garbage when a layer drops a variable, so quantizing a model takes minutes."""

    def delete(layer: Any, name: str) -> None:
        if isinstance(x := getattr(layer, name), KerasVariable):
            layer._untrack_variable(x)
        super(cls, layer).__delattr__(name)

    return delete


def patch_layer(cls: Any) -> None:
    """Patch a layer class as it is defined, since Keras imports its layers after its backend."""
    if cls.__module__ == "keras.src.layers.layer":  # Keras has imported its ops by now.
        from keras_gpubackend.src import plain_calls  # It imports this module, by way of `jit`.

        cls.__call__ = plain_calls.compiling(cls.__call__)
        cls.__delattr__ = _without_collection(cls)
        # Keras's versions convolve with an identity kernel, which spreads a NaN.
        image: Any = sys.modules["keras.src.ops.image"]
        image._extract_patches_2d = functools.partial(image_patches.extract, 2)
        image._extract_patches_3d = functools.partial(image_patches.extract, 3)
        image._reconstruct_overlapping_patches = image_patches.reconstruct_overlapping
    if cls.__module__ in ("keras.src.layers.layer", "keras.src.models.functional"):
        vars(sys.modules[cls.__module__])["warnings"] = RepeatableWarnings()
    if cls.__module__ == "keras.src.models.model":
        cls.export = export.export  # Keras's own method knows only the other backends.
    if warn := vars(cls).get("_maybe_warn_inputs_struct_mismatch"):
        cls._maybe_warn_inputs_struct_mismatch = _interruptible(warn)
    if cls.__module__.startswith("keras.src.layers.attention.") and "_compute_attention_mask" in vars(cls):
        cls._compute_attention_mask = attention_layers.wrap_attention_mask(cls, cls._compute_attention_mask)
        cls._compute_attention = attention_layers.wrap_compute_attention(cls, cls._compute_attention)
    if cls.__module__ == "keras.src.layers.attention.attention":
        cls.call = attention_layers.wrap_attention_call(cls, cls.call)
    if cls.__module__ == "keras.src.layers.rnn.time_distributed":
        cls.call = time_distributed.over_any_length(cls.call)
    if cls.__module__ == f"{_IMAGE_LAYERS}.equalization":
        slow = cls._custom_histogram_fixed_width
        cls._custom_histogram_fixed_width = augmentation.unless_in_tf_data(slow, augmentation.histogram)
    if cls.__module__ == f"{_IMAGE_LAYERS}.rand_augment":
        cls.transform_images = augmentation.unless_in_tf_data(cls.transform_images, augmentation.apply_chosen)
    if cls.__module__.startswith("keras.src.") and cls.__name__ in ("InputLayer", "Discretization"):
        cls.__init__ = _as_dense(cls.__init__)
    if cls.__module__.startswith("keras_hub."):
        _patch_hub(cls, vars(sys.modules[cls.__module__]))


def _has_no_weights(layer: Any, *args: Any, **kwargs: Any) -> None:
    """`Model.quantize` skips a layer that raises this. It would fail at a preprocessor that is not built."""
    raise NotImplementedError(f"{layer.name} has no weights to quantize.")


def _patch_hub(cls: Any, names: dict[str, Any]) -> None:
    """`names` are the globals of the module that defines the class."""
    from keras_gpubackend.src.generation import generator, hooks, top_p  # They import this module.

    if "fused_attention_op_available" in names:  # KerasHub says so only of the backends that it knows.
        names["fused_attention_op_available"] = lambda: True
    if cls.__module__ == "keras_hub.src.layers.preprocessing.preprocessing_layer":
        cls.quantize = _has_no_weights
    if "call_with_cache" in vars(cls):
        cls.call_with_cache = hooks.wrap_call_with_cache(cls.call_with_cache)
    if cls.__module__ == "keras_hub.src.models.causal_lm":
        cls.make_generate_function = generator.compiling(cls.make_generate_function)
        sampler = sys.modules[hooks.SAMPLER].Sampler
        sampler.run_loop = hooks.wrap_run_loop(sampler.run_loop)
        sampler = sys.modules["keras_hub.src.samplers.top_p_sampler"].TopPSampler
        sampler.get_next_token = top_p.wrap_get_next_token(sampler.get_next_token)


def observe_assignments(base: type, observer: Callable[..., None]) -> None:
    """Call `observer(owner, name, value)` after each assignment to an attribute of an instance of `base`,
    and `observer(owner, name)` after each deletion."""

    def observed(method: str) -> Callable[..., None]:
        def change(owner: Any, name: str, *value: Any) -> None:
            getattr(super(base, owner), method)(name, *value)
            observer(owner, name, *value)

        return change

    for method in ("__setattr__", "__delattr__"):
        setattr(base, method, observed(method))


@contextmanager
def observing_reads(bases: Sequence[Any], observer: Callable[[Any, str], None]) -> Iterator[None]:
    """Call `observer(owner, name)` before each read of an attribute. That is slow, so it is temporary."""
    global _read_observers

    def observed(base: Any) -> Callable[[Any, str], Any]:
        def get(owner: Any, name: str) -> Any:
            observer(owner, name)
            return super(base, owner).__getattribute__(name)

        return get

    with _reads_lock:
        _read_observers += 1
        for base in bases:
            base.__getattribute__ = observed(base)
    try:
        yield
    finally:
        with _reads_lock:
            _read_observers -= 1
            for base in () if _read_observers else bases:
                del base.__getattribute__


# Keras allows plugins no x64 mode. Our default is TensorFlow's; the environment or keras.json may override.
config._X64_BACKENDS |= {"gpubackend"}
config.set_x64_mode(
    os.environ.get("KERAS_X64_MODE") or vars(config).get("_x64_mode_config") or "explicit_x64"
)
standardization.tf = _OnceImported()
_is_traced_by_jax, jax_utils.is_in_jax_tracing_scope = jax_utils.is_in_jax_tracing_scope, _is_traced
# Keras hides its own frames so that a traceback ends at the user's line. This hides ours too.
traceback_utils._EXCLUDED_PATHS += (os.path.dirname(os.path.dirname(__file__)) + os.sep,)
