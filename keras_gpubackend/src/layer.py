"""The base class that Keras puts under every layer."""

import functools
from collections.abc import Callable
from typing import Any

from keras.src import tree

from keras_gpubackend.core.trace import current_trace, outside_traces
from keras_gpubackend.ir import Dim
from keras_gpubackend.src.symbolic import is_unknown


class BackendLayer:
    build: Callable[..., Any]

    def __init__(self) -> None:
        self.__dict__["build"] = _for_good(self.build)


def _for_good(build: Callable[..., Any]) -> Callable[..., Any]:
    """A layer is built once, often in the middle of a trace, and what it makes must outlive that trace."""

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
