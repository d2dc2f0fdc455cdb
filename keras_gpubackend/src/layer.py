"""The base class that Keras puts under every layer. It is about layers that are built during a trace."""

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
            build=_for_good(layer.build),
            _build_from_call_spec=_with_unknown_extents(layer._build_from_call_spec),
        )
        object.__setattr__(self, "__dict__", attributes)


def _for_good(build: Callable[..., Any]) -> Callable[..., Any]:
    """What `build` makes must outlive the trace, and must not be made again by each run of its program."""

    def plain(n: Any) -> Any:
        return n if not isinstance(n, Dim) else None if is_unknown(n) else int(n)

    @functools.wraps(build)
    def build_for_good(*args: Any, **kwargs: Any) -> Any:
        if current_trace() is None:
            return build(*args, **kwargs)
        args, kwargs = tree.map_structure(plain, (args, kwargs))
        with outside_traces():
            return build(*args, **kwargs)

    return build_for_good


def _with_unknown_extents(build_from: Callable[[Any], None]) -> Callable[[Any], None]:
    """During shape inference `build` gets None, as on JAX, and not the size that stands in for it."""

    def build_from_call(call: Any) -> None:
        if current_trace():
            call = copy.copy(call)
            call.tensor_arguments_dict = tree.map_structure(as_symbolic, call.tensor_arguments_dict)
        build_from(call)

    return build_from_call
