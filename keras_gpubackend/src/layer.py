"""The base class that Keras gives every layer. It lets layers be built during a trace."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from keras.src import tree

from keras_gpubackend.core.trace import current_trace, outside_traces
from keras_gpubackend.ir import Dim
from keras_gpubackend.src.guards import GuardedDict
from keras_gpubackend.src.patches import patch_layer
from keras_gpubackend.src.symbolic import as_symbolic, is_unknown


class BackendLayer:
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        patch_layer(cls)

    def __init__(self) -> None:
        # `Layer` defines both methods and comes first in the lookup, so they are wrapped on the instance.
        layer: Any = self
        attributes = GuardedDict(
            vars(self),
            build=_outside_traces(layer.build),
            _build_from_call_spec=_with_unknown_sizes(layer._build_from_call_spec),
        )
        object.__setattr__(self, "__dict__", attributes)


def _outside_traces(build: Callable[..., Any]) -> Callable[..., Any]:
    """What `build` creates must outlive the trace, and must not be created again by each compiled call."""

    def static(n: Any) -> Any:
        return n if not isinstance(n, Dim) else None if is_unknown(n) else int(n)

    @functools.wraps(build)
    def build_eagerly(*args: Any, **kwargs: Any) -> Any:
        if current_trace() is None:
            return build(*args, **kwargs)
        args, kwargs = tree.map_structure(static, (args, kwargs))
        with outside_traces():
            return build(*args, **kwargs)

    return build_eagerly


def _with_unknown_sizes(build_from: Callable[[Any], None]) -> Callable[[Any], None]:
    """During shape inference `build` gets None, as on JAX, and not our placeholder size."""

    def build_from_call(call: Any) -> None:
        if current_trace():
            call = copy.copy(call)
            call.tensor_arguments_dict = tree.map_structure(as_symbolic, call.tensor_arguments_dict)
        build_from(call)

    return build_from_call
