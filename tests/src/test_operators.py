import operator

import keras
import numpy as np
import pytest
from keras import ops

from keras_gpubackend.core import Tensor

A, B = np.int32([[7, 2], [3, 5]]), np.int32([[1, 2], [4, 3]])
BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift eq ne lt le gt ge"


@pytest.mark.parametrize("name", BINARY.split())
def test_an_operator_takes_tensors_arrays_lists_and_variables(name):
    function, x = getattr(operator, name), ops.array(A)
    others, variable = (ops.array(B), B, B.tolist()), keras.Variable(B, dtype="int32", trainable=False)
    pairs = [(function(x, other), function(A, B)) for other in (*others, variable)]
    pairs += [(function(other, x), function(B, A)) for other in others]

    for result, expected in pairs:
        assert isinstance(result, Tensor)
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_an_operand_that_is_not_a_number_handles_the_operator_itself():
    x = ops.ones((2,))

    assert isinstance(x + keras.Input((2,)), keras.KerasTensor)
    assert x not in (None, "auto")
    with pytest.raises(TypeError):
        x + None


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (-x, +x, abs(-x), ~x, *divmod(x, 2), x.T, x.mT, x.astype("float16"), x.flatten()),
        lambda x: (x.reshape(4, 1), x.reshape((-1,)), x.transpose(1, 0), x.transpose(), x.clip(max=3)),
        lambda x: (x.sum(), x.mean(0), x.max(axis=1, keepdims=True), x.argmax(1), x.std(ddof=1), x.all()),
        lambda x: (np.sum(x), np.mean(x, axis=0), np.var(x), np.max(x), np.argmax(x), np.reshape(x, 4)),
        lambda x: (np.clip(x, 3, 5), np.squeeze(x), np.transpose(x), np.cumsum(x), np.round(x), np.exp(x)),
        lambda x: (x.item(1), x.item(1, 0), x.nbytes / x.itemsize, x.diagonal(), *(x > 2).nonzero()),
        lambda x: (
            x.astype("float16").nbytes,
            list(x.astype("uint8").tobytes()),
            [7, 8][round(x[0, 0] * 0 + 0.7)],
        ),
        lambda x: (*x, x.tolist(), 3 in x, 4 in x),
    ],
)
def test_methods_and_numpy_functions_treat_a_tensor_as_an_array(use):
    for result, expected in zip(use(ops.array(A)), use(A), strict=True):
        assert np.shape(result) == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_assigning_to_an_element_names_the_way_round():
    with pytest.raises(TypeError, match="slice_update"):
        ops.ones((2,))[0] = 3
