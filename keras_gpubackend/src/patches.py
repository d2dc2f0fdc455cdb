"""What we assign into Keras's modules. `tests/src/test_upstream.py` lists all that we lean on in Keras."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from keras.src.backend import config
from keras.src.backend.common import standardization
from keras.src.utils import jax_utils, traceback_utils
from keras.src.utils.module_utils import tensorflow

from keras_gpubackend.core import Tensor
from keras_gpubackend.src import attention_layers, generation
from keras_gpubackend.src.convert import no_ragged


class _OnceImported:
    """Keras imports TensorFlow to ask whether a shape is a `tf.TensorShape`: seconds and hundreds of
    megabytes, at a functional model's first `a + b`. No such shape exists before that import."""

    @property
    def available(self) -> bool:
        return "tensorflow" in sys.modules and tensorflow.available

    def __getattr__(self, name: str) -> Any:
        return getattr(tensorflow, name)


def _is_traced(x: Any = None) -> bool:
    """`AugMix` picks its steps with `ops.switch` if its random choice has no value yet, and asks a function
    that knows of JAX alone. Without a tensor the question is about limits that only JAX has."""
    return x.trace is not None if isinstance(x, Tensor) else _is_traced_by_jax(x)


def _as_dense(init: Callable[..., None]) -> Callable[..., None]:
    """These two layers would refuse `sparse=True`, whose data is made dense here."""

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


def patch_layer(cls: Any) -> None:
    """Called with each class of layer as it is defined, since Keras imports its layers after its backend."""
    if cls.__module__.startswith("keras.src.layers.attention.") and "_compute_attention_mask" in vars(cls):
        cls._compute_attention_mask = attention_layers.keeping_parts(cls, cls._compute_attention_mask)
        cls._compute_attention = attention_layers.in_one_op(cls, cls._compute_attention)
    if cls.__module__ == "keras.src.layers.attention.attention":
        cls.call = attention_layers.without_scores(cls, cls.call)
    if cls.__module__.startswith("keras.src.") and cls.__name__ in ("InputLayer", "Discretization"):
        cls.__init__ = _as_dense(cls.__init__)
    if cls.__module__ == "keras_hub.src.models.causal_lm":
        cls.make_generate_function = generation.compiling(cls.make_generate_function)


def _allow_64_bits() -> None:
    """Keras keeps its x64 modes from plugins. Ours is TensorFlow's, unless the user has chosen another."""
    config._X64_BACKENDS |= {"gpubackend"}
    is_chosen = os.environ.get("KERAS_X64_MODE") or vars(config).get("_x64_mode_config")
    if not is_chosen:
        config.set_x64_mode("explicit_x64")


_allow_64_bits()
standardization.tf = _OnceImported()
_is_traced_by_jax, jax_utils.is_in_jax_tracing_scope = jax_utils.is_in_jax_tracing_scope, _is_traced
# Keras leaves its own frames out of a traceback, so that it ends at the user's line.
traceback_utils._EXCLUDED_PATHS += (os.path.dirname(os.path.dirname(__file__)) + os.sep,)
