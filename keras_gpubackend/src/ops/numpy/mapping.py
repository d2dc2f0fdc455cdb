"""`vectorize`: a function of scalars or small arrays, applied across broadcast leading axes."""

import functools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from keras.src import tree

from keras_gpubackend.core import lax
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.control import vectorized_map

_CORES = r"\((\w+(,\w+)*)?\)(,\((\w+(,\w+)*)?\))*"


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[int | str] | None = None, signature: str | None = None
) -> Callable[..., Any]:
    if signature and not re.fullmatch(f"{_CORES}->{_CORES}", signature.replace(" ", "")):
        raise ValueError(
            f"[vectorize] {signature!r} is not a valid gufunc signature, such as '(n,m),(m)->(n)'."
        )
    cores = [re.findall(r"\w+", core) for core in re.findall(r"\(.*?\)", (signature or "").split("->")[0])]

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key in given if key not in (excluded or ())]
        ranks = dict(zip(keys, map(len, cores))) if signature else dict.fromkeys(keys, 0)
        mapped = {key: convert_to_tensor(given[key]) for key in keys if given[key] is not None}
        if (signature and len(cores) != len(keys)) or any(x.ndim < ranks[key] for key, x in mapped.items()):
            shapes = [x.shape for x in mapped.values()]
            raise ValueError(
                f"[vectorize] Arguments of shapes {shapes} do not fit the signature {signature!r}."
            )
        loop = broadcast_shapes((), *(x.shape[: x.ndim - ranks[key]] for key, x in mapped.items()))
        batches = []
        for key, x in mapped.items():
            core = x.shape[x.ndim - ranks[key] :]
            batches.append(lax.reshape(lax.broadcast(x, loop + core), (math.prod(loop), *core)))

        def once(rows: list[Any]) -> Any:
            arguments = given | dict(zip(mapped, rows))
            return pyfunc(*[arguments.pop(i) for i in range(len(args))], **arguments)

        return tree.map_structure(lambda y: lax.reshape(y, loop + y.shape[1:]), vectorized_map(once, batches))

    return vectorized
