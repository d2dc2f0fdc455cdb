"""`keras.Variable`. Its value lives in a `Cell`, so that traces and tapes see each read and write."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from keras.src.backend.common import KerasVariable, in_stateless_scope

from keras_gpubackend import ir
from keras_gpubackend.core import Cell, Tensor, TracedValueError, lax, replay
from keras_gpubackend.core.array import HOST_ELEMENTS
from keras_gpubackend.core.tensor import DLPACK_HOST
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.src.convert import convert_to_tensor, to_dtype

_owners: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()
_is_blank = ContextVar("is_blank", default=False)


@contextmanager
def without_values() -> Iterator[None]:
    """Create variables that skip their initializers and take no memory, for a model that is only planned."""
    token = _is_blank.set(True)
    try:
        yield
    finally:
        _is_blank.reset(token)


class Variable(KerasVariable):
    __array_priority__ = 100  # Makes NumPy leave `ndarray + variable` to `__radd__`.

    cell: Cell | None = None  # None while Keras defers the initializer.

    @staticmethod
    def of_cell(cell: Cell) -> "Variable | None":
        return _owners.get(id(cell))

    @property
    def value(self) -> Tensor:
        """On TensorFlow this is the variable itself, so a tape treats the result as the variable."""
        x = super().value
        if not in_stateless_scope():  # In such a scope `x` is the caller's own tensor.
            x.variable = self
        return x

    @property
    def _value(self) -> Tensor | None:
        return self.cell.read() if self.cell else None

    @_value.setter
    def _value(self, value: Any) -> None:
        if value is None:
            self.cell = None
        elif self.cell is None:
            self.cell = Cell(_evaluated(convert_to_tensor(value)), self._trainable)
            _owners[id(self.cell)] = self
        else:
            device = self.cell.array.device
            self.cell.write(x := convert_to_tensor(value))
            if device and x.trace is None and x.size > HOST_ELEMENTS and x.array.is_on_host:
                with device.running():  # Weights are being loaded, so the initial ones' memory is now spare.
                    device.pool.settle()

    @property
    def _trainable(self) -> bool:
        return bool(self.__dict__["_trainable"])

    @_trainable.setter
    def _trainable(self, trainable: bool) -> None:
        self.__dict__["_trainable"] = trainable
        if self.cell:
            self.cell.set_trainable(trainable)

    def _direct_assign(self, value: Any) -> None:
        self._value = value

    _initialize = _direct_assign

    def _initialize_with_initializer(self, initializer: Any) -> None:
        # A layer may be built in the middle of a trace; its initial weights are not part of that graph.
        with outside_traces():
            value = (
                lax.full(self._shape, 0, to_dtype(self._dtype))
                if _is_blank.get()
                else initializer(self._shape, dtype=self._dtype)
            )
            self._value = convert_to_tensor(value, self._dtype)

    def _validate_shape(self, shape: Any) -> tuple[int, ...]:
        return tuple(map(int, super()._validate_shape(shape)))

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Tensor:
        return convert_to_tensor(value, dtype)

    def numpy(self) -> np.ndarray:
        return self.value.numpy()

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar variable has no len().")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __dlpack__(self, **options: Any) -> Any:
        return self.value.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "cell": self.cell and self.cell.array.numpy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, cell=None)
        self._value = state["cell"]


def _evaluated(x: Tensor) -> Tensor:
    """Evaluate an initial value that was made during a trace, such as `ops.zeros(shape)`."""
    if not isinstance(x.value, ir.Value):
        return x
    graph = ir.Graph([], [x.value])
    if x.value.node is None or any(value.node is None for node in graph.nodes for value in node.inputs):
        raise TracedValueError(
            "A variable cannot start from a value that a compiled function computes from its inputs. Create "
            "it beforehand, or from an initializer, and assign to it."
        )
    with outside_traces():
        return replay(graph, [])[0]
