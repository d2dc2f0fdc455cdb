"""`model.export(format="onnx")` writes what `predict` computes, in the operators that converters know."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import layers as binary
from tests.onnx_export import fuzz
from tests.onnx_export.support import TOLERANCE, Exported, exported_function
from tests.support.graphs import random


def randomized(model):
    """Give the biases and the moving statistics values other than 0 and 1."""
    for seed, weight in enumerate(model.weights):
        if len(weight.shape) == 1:
            weight.assign(np.abs(random(*weight.shape, seed=seed)) + 0.1)
    return model


def sequential(shape, *stack, dtype="float32"):
    return randomized(keras.Sequential([keras.Input(shape, dtype=dtype), *stack]))


def test_a_convnet_is_its_standard_operators_after_one_transpose():
    x = images = keras.Input((None, None, 3))
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(8, 3, 2, "same")(x)))
    y = layers.DepthwiseConv2D(3, use_bias=False)(layers.ZeroPadding2D(1)(x))
    y = layers.Activation("hard_silu")(layers.BatchNormalization()(y))
    gate = layers.Conv2D(8, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    x = layers.Concatenate()([x + y * gate, x[..., :4]])
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(layers.BatchNormalization()(x)))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.UpSampling2D(3)(x))
    x = layers.BatchNormalization()(layers.Conv2DTranspose(4, 3, 2, "same")(x))
    x = layers.GlobalMaxPooling2D()(layers.AveragePooling2D(2, padding="same")(x))
    exported = Exported(randomized(keras.Model(images, layers.Dense(5, activation="softmax")(x))))
    exported.check(random(1, 16, 12, 3), random(3, 9, 15, 3))
    once = "Transpose Clip HardSwish GlobalAveragePool Sigmoid Mul Add Slice Concat BatchNormalization Relu "
    once += "MaxPool ConvTranspose AveragePool ReduceMax Squeeze Gemm Softmax"
    assert exported.operators == dict.fromkeys(once.split(), 1) | {"Conv": 3, "Resize": 2}


def test_channels_first_needs_no_transpose():
    options = {"data_format": "channels_first"}
    stack = layers.Conv2D(4, 3, **options), layers.BatchNormalization(1), layers.MaxPooling2D(**options)
    exported = Exported(sequential((3, 8, 8), *stack)).check(random(2, 3, 8, 8))
    assert exported.operators == {"Conv": 1, "MaxPool": 1}


@pytest.mark.parametrize("pooling", [layers.MaxPooling2D, layers.AveragePooling2D])
def test_zeros_that_are_padded_before_a_pooling_count(pooling):
    model = sequential((6, 6, 2), layers.ZeroPadding2D(1), pooling(3, 2))
    Exported(model).check(-1 - np.abs(random(2, 6, 6, 2)))


def test_the_stem_of_a_resnet_needs_no_pad():
    stem = layers.ZeroPadding2D(((1, 2), (3, 0))), layers.Conv2D(4, 3, 2, activation="relu")
    model = sequential(
        (None, None, 3), *stem, layers.ZeroPadding2D(((0, 1), (2, 1))), layers.MaxPooling2D(3, 2)
    )
    exported = Exported(model).check(random(2, 9, 8, 3))
    assert exported.operators == {"Transpose": 2, "Conv": 1, "Relu": 1, "MaxPool": 1}


@pytest.mark.parametrize("opset", [13, 18, 23])
def test_a_transformer_uses_the_operators_that_its_opset_has(opset):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(10, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.RMSNormalization()(layers.Dense(8, activation="gelu")(x))
    exported = Exported(randomized(keras.Model(tokens, x)), opset_version=opset)
    exported.check(np.int32([[4]]), np.int32([[1, 2, 3, 0], [9, 0, 0, 0]]), np.ones((1, 300), "int32"))
    since = {"Softmax": 13, "Gather": 13, "LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23}
    assert {op for op in since if exported.operators[op]} == {op for op in since if since[op] <= opset}
    assert not exported.operators["Scan"]


def test_inputs_and_outputs_have_the_models_names():
    first, second = keras.Input((3,), name="price"), keras.Input((2,), dtype="int32", name="shop")
    total = layers.Dense(1, name="total")(ops.concatenate([first, ops.cast(second, "float32")], -1))
    x = random(4, 3), random(4, 2, dtype="int32")
    as_lists = Exported(keras.Model([first, second], [total, layers.Identity(name="same")(first)])).check(x)
    as_dicts = Exported(keras.Model({"shop": second, "price": first}, {"b": total, "a": {"c": total}}))
    as_dicts.check({"price": x[0], "shop": x[1]})
    for exported, outputs in ((as_lists, ["total", "same"]), (as_dicts, ["a.c", "b"])):
        inputs = [(y.name, y.shape) for y in exported.session.get_inputs()]
        assert inputs == [("price", ["batch", 3]), ("shop", ["batch", 2])]
        assert [y.name for y in exported.session.get_outputs()] == outputs


def test_the_signature_says_which_axes_are_open():
    class Sum(keras.Model):
        def call(self, x, y=1.0):
            return ops.sum(x, 1) * y

    def shapes(model, signature=None):
        return [x.shape for x in Exported(model, input_signature=signature).session.get_inputs()]

    model = Sum()
    with pytest.raises(ValueError, match="built"):
        shapes(model)
    model(random(2, 5))
    assert (
        shapes(model)
        == shapes(model, [random(2, 5)])
        == shapes(model, [keras.KerasTensor((2, 5))])
        == [["batch", 5]]
    )
    specs = [keras.InputSpec("float32", (1, None), name="x"), keras.InputSpec("float32", ())]
    assert shapes(model, specs) == [[1, "x_axis1"], []]
    assert shapes(keras.Sequential([keras.Input((3,), batch_size=2), layers.ReLU()])) == [[2, 3]]
    with pytest.raises(TypeError, match="shape and a dtype"):
        shapes(model, [keras.InputSpec(ndim=2)])


def test_masked_recurrent_layers_take_any_length():
    recurrent = layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.GRU(3, go_backwards=True)
    exported = Exported(
        sequential((None,), layers.Embedding(10, 3, mask_zero=True), *recurrent, dtype="int32")
    )
    exported.check(np.int32([[5]]), np.int32([[1, 0, 3, 0, 0], [9, 8, 7, 6, 5]]))
    assert exported.operators["Scan"] == 3


def test_loops_and_branches_follow_their_data():
    def function(x):
        grown, steps = ops.while_loop(
            lambda y, n: ops.sum(ops.abs(y)) < 50, lambda y, n: (y * 2, n + 1), (x, 0)
        )
        chosen = ops.switch(steps - 2, [ops.sin, ops.cos, ops.tanh], grown)
        return ops.cond(
            ops.mean(x) > 0, lambda: chosen, lambda: ops.fori_loop(0, 3, lambda i, y: y + x, chosen)
        )

    exported = exported_function(function, random(2, 3), open_axes=[0])
    exported.check(
        *([np.full((rows, 3), value, "float32")] for rows in (1, 4) for value in (-99, -1, 0.1, 2))
    )


@pytest.mark.parametrize("policy", ["float16", "mixed_float16", "bfloat16", "mixed_bfloat16"])
def test_half_types_give_their_results_from_weights_of_half_the_size(policy):
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(256, "relu", dtype=policy), layers.Dense(64, dtype=policy)]
    )
    assert Exported(model).check(random(3, 64)).size < 2.1 * model.count_params()


def test_float64_is_kept_or_a_warning_names_the_operator():
    model = sequential((4, 2), layers.Dense(3, "tanh", dtype="float64"), dtype="float64")
    Exported(model).check(random(2, 4, 2, dtype="float64"), tolerance=1e-14)
    with pytest.warns(UserWarning, match="computes Conv in float32"):
        model = sequential((4, 2), layers.Conv1D(3, 2, dtype="float64"), dtype="float64")
        Exported(model).check(random(2, 4, 2, dtype="float64"))


@pytest.mark.parametrize(("mode", "bytes_each"), [("int8", 1.1), ("int4", 0.65)])
def test_quantized_weights_stay_small(mode, bytes_each):
    projection = layers.EinsumDense("abc,cde->abde", (None, 4, 128))
    model = sequential((None,), layers.Embedding(1000, 256), layers.Dense(512), projection, dtype="int32")
    count = model.count_params()
    model.quantize(mode)
    exported = Exported(model).check(np.int32([[1, 999, 5], [0, 7, 7]]))
    assert exported.size < bytes_each * count


def test_float8_gets_the_opset_that_has_it():
    model = sequential((8,), layers.Dense(4))
    model.quantize("float8")
    Exported(model).check(random(3, 8))


def test_binary_layers():
    stack = binary.BinaryConv2D(5, 3, 2, "same"), layers.GlobalAveragePooling2D(), binary.BinaryDense(3)
    Exported(sequential((7, 6, 40), *stack)).check(random(2, 7, 6, 40))


def test_a_layer_that_samples_draws_new_numbers_in_each_run():
    exported = exported_function(
        lambda x: x + keras.random.normal(ops.shape(x)), random(2, 500), open_axes=[0]
    )
    [first], [second] = (exported([np.zeros((8, 500), "float32")]) for _ in range(2))
    assert abs(first.mean()) < 0.1 and abs(first.std() - 1) < 0.1 and abs(np.mean(first * second)) < 0.1


def test_what_onnx_cannot_say_is_refused_by_the_name_of_its_layer(tmp_path):
    cube = keras_gpubackend.kernel(
        "y[i] = x[i] * x[i] * x[i];", lambda x: {"y": (x.shape, x.dtype)}, lambda x: x**3
    )
    for layer, reason in [
        (layers.Lambda(cube, output_shape=(3, 3), name="culprit"), "kernel of your own"),
        (layers.Lambda(lambda x: ops.eigh(x)[1], name="culprit"), "runs on the host"),
        (
            layers.Lambda(lambda x: x if ops.sum(x) > 0 else -x, output_shape=(3, 3), name="culprit"),
            "tensor's value",
        ),
        (layers.SimpleRNN(2, stateful=True, name="culprit"), "keeps state"),
    ]:
        model = keras.Sequential([keras.Input((3, 3), batch_size=2), layers.Dense(3), layer, layers.ReLU()])
        with pytest.raises(ValueError, match=f"Layer '[^']*culprit' cannot be exported.*{reason}"):
            model.export(tmp_path / "model.onnx", format="onnx")
    assert not list(tmp_path.iterdir())


def test_an_operator_that_the_opset_lacks_is_refused():
    with pytest.raises(ValueError, match=r"'custom'.*BitwiseAnd.*opset_version"):
        exported_function(lambda x: x & 3, random(2, dtype="int32"), opset_version=17)
    with pytest.raises(ValueError, match="from 13 to"):
        exported_function(ops.sin, random(2), opset_version=9)


@pytest.mark.parametrize("seed", [*range(20), 72, 140, 258])
def test_a_random_model(seed):
    found = fuzz.largest_error(seed)
    assert found is None or found[1] <= TOLERANCE
