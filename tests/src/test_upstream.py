"""The one list of what this backend leans on in Keras beyond its public interface.

Each test says where we lean and why, and fails when Keras no longer holds it up. Go through the failures
before raising the bound on Keras in `setup.cfg`.
"""

import importlib
import inspect
import re
from unittest import mock

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops
from keras.src.backend import config
from keras.src.backend.common import global_state, standardization
from keras.src.trainers.data_adapters import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from keras_gpubackend import ir, jit
from keras_gpubackend.src import compute_output_spec, export, patches, rnn

pytestmark = pytest.mark.usefixtures("on_reference")

# Private names that we use or override: (Keras's module, the names, our file in src, why).
NAMES = [
    (
        "backend.common.variables",
        "_value _trainable _shape _dtype _validate_shape _initialize _initialize_with_initializer "
        "_direct_assign _convert_to_tensor",
        "variable.py",
        "every read and write of a variable has to pass through its cell",
    ),
    (
        "layers.layer",
        "_flatten_layers _clear_losses",
        "trainer/steps.py",
        "a step builds its model ahead, and drops the losses that belong to a trace",
    ),
    (
        "backend.config",
        "_X64_BACKENDS _x64_mode_config",
        "patches.py",
        "Keras refuses its x64 modes to plugins",
    ),
    (
        "layers.layer",
        "_flatten_layers",
        "trainer/batches.py",
        "float64 data is kept if a layer has that type",
    ),
    ("layers.layer", "_untrack_variable", "patches.py", "Keras collects garbage for each dropped variable"),
    ("layers.layer", "_call_has_training_arg", "trainer/stateless.py", "not every `call` takes `training`"),
    (
        "trainers.trainer",
        "_compute_loss _loss_tracker",
        "trainer/stateless.py",
        "the default steps measure as those of Keras's own backends do",
    ),
    (
        "trainers.trainer",
        "_assert_compile_called _should_eval _flatten_metrics_in_order _initial_epoch "
        "_get_unbuilt_components",
        "trainer/loops.py",
        "a backend writes its own loops, from these parts",
    ),
    (
        "layers.layer",
        "_called _losses _loss_ids _losses_override",
        "recording.py",
        "an eager call changes them, which must not make a program stale",
    ),
    *(
        (
            f"layers.attention.{module}",
            "_compute_attention _compute_attention_mask _compute_causal_mask _compute_sliding_window_mask "
            f"_masked_softmax _flash_attention _softmax _dropout_layer {names}",
            "attention_layers.py",
            "masks stay apart and dropout joins the op, so that no (queries, keys) matrix exists",
        )
        for module, names in [
            ("multi_head_attention", "_dropout _sliding_window _attention_axes _inverse_sqrt_key_dim"),
            ("grouped_query_attention", "sliding_window _return_attention_scores _inverse_sqrt_head_dim"),
        ]
    ),
    (
        "layers.attention.attention",
        "_validate_inputs _calculate_scores _calculate_score_mask _apply_scores",
        "attention_layers.py",
        "unless a subclass has changed these, no (queries, keys) matrix exists",
    ),
    (
        "ops.image",
        "_extract_patches_2d _extract_patches_3d _reconstruct_overlapping_patches",
        "patches.py",
        "Keras's versions multiply by zeros, which spreads a NaN",
    ),
    ("models.functional", "_inputs _inputs_struct", "onnx_model.py", "a file's inputs are the model's own"),
    ("export.export_utils", "get_input_signature", "onnx_model.py", "it knows a subclass's inputs"),
    (
        "random.seed_generator",
        "seed_generator_state",
        "onnx_model.py",
        "a seed is no state that a file must keep",
    ),
    ("utils.traceback_utils", "_EXCLUDED_PATHS", "patches.py", "a traceback should end at the user's line"),
    (
        "trainers.trainer",
        "_symbolic_build",
        "trainer/steps.py",
        "a step in JAX's form needs all of its state built first",
    ),
    ("models.functional", "_inputs", "jit.py", "an Input's None axes are dynamic"),
    ("models.sequential", "_functional", "jit.py", "a Sequential keeps its Inputs there"),
    (
        "layers.layer",
        "_clear_losses _losses CallContext entry_layer current_call_ctx",
        "plain_calls.py",
        "a replayed call does the bookkeeping of `Layer.__call__`",
    ),
    ("trainers.trainer", "_run_eagerly", "plain_calls.py", "it turns off the compilation of plain calls"),
    ("layers.layer", "_losses add_loss", "supervision.py", "a trace's losses are taken back from the layer"),
    (
        "layers.preprocessing.image_preprocessing.equalization",
        "_custom_histogram_fixed_width",
        "patches.py",
        "Keras's version is a Python loop over the bins",
    ),
    (
        "layers.preprocessing.image_preprocessing.rand_augment",
        "layer_idxes transforms",
        "augmentation.py",
        "they say which ops were drawn, and with what parameters",
    ),
    ("ops.operation", "_calibration_capture", "supervision.py", "a calibration must see every call"),
    (
        "layers.preprocessing.image_preprocessing.aug_mix",
        "AugMix _is_tracing",
        "supervision.py",
        "it draws other random numbers in a trace, so a plain call of it stays eager",
    ),
    (
        "callbacks.progbar_logger",
        "_called_in_fit",
        "trainer/reporting.py",
        "the bar draws nothing during validation, so nothing waits for it",
    ),
    (
        "callbacks.callback_list",
        "_configure_async_dispatch",
        "trainer/distributed_loops.py",
        "a callback on another thread would stop the ranks at different steps",
    ),
    (
        "distribution.distribution_lib",
        "activate_dtensor_promotion",
        "distribution_lib.py",
        "it is the only call that a backend gets when ModelParallel is set",
    ),
]


@pytest.mark.parametrize(("module", "names", "ours", "why"), NAMES, ids=[row[0] for row in NAMES])
def test_the_private_names_that_we_use_are_still_there(module, names, ours, why):
    our_module = "keras_gpubackend.src." + ours.removesuffix(".py").replace("/", ".")
    for owner in (f"keras.src.{module}", our_module):
        words = set(re.findall(r"\w+", inspect.getsource(importlib.import_module(owner))))
        assert set(names.split()) <= words, f"{owner} has dropped one of these, which we need because {why}."


def test_keras_admits_an_unlisted_plugin_by_an_environment_variable():
    """`__init__.py` and the .pth file set it, or Keras would refuse to load us."""
    assert 'os.environ.get("KERAS_ALLOW_UNOFFICIAL_BACKEND"' in inspect.getsource(config)


def test_keras_is_imported_anew_by_set_backend_and_imports_its_layers_late():
    """The import watcher in `__init__.py` sees `set_backend` by the one, and registers ours at the other."""
    source = inspect.getsource(keras.config.set_backend)
    assert re.search(r"del sys\.modules\[.*\n\s+import keras\n", source, re.DOTALL)
    imports = re.findall(r"^from keras import (\w+)", inspect.getsource(keras), re.MULTILINE)
    assert "layers" in imports[1:]


def test_shapes_ask_about_tensorflow_through_the_name_that_we_replace(monkeypatch):
    """`patches.py` spares each program the import of TensorFlow."""
    asked = []
    monkeypatch.setattr(patches._OnceImported, "available", property(lambda self: asked.append(1)))
    standardization.standardize_shape([2, 3])
    assert asked


def test_augmix_asks_whether_a_tensor_is_traced_through_the_name_that_we_replace():
    """Without `patches.py` it would branch in Python, and its model would run op by op."""
    source = inspect.getsource(inspect.getmodule(layers.AugMix))
    assert "jax_utils.is_in_jax_tracing_scope(layer_idx)" in source
    asks = inspect.getmodule(layers.AugMix).jax_utils.is_in_jax_tracing_scope
    assert jit(asks)(np.ones(2)) and not asks(ops.ones(2))


def test_a_layer_builds_through_the_two_methods_that_we_wrap_on_the_instance():
    """`layer.py` keeps `build` out of the trace, and hands it None for a size that is unknown."""
    seen = []

    class Inner(layers.Layer):
        def build(self, shape):
            seen.append((shape, ops.ones(100).trace))

        def call(self, x):
            return x

    inner = Inner()
    compute_output_spec(lambda x: inner(x), keras.KerasTensor((None, 3)))
    assert seen == [((None, 3), None)]


def test_masks_the_global_seed_and_training_are_where_jit_looks_for_them():
    """`jit.py` carries masks in and out, and keys its programs by the other two."""
    assert layers.Masking()(ops.ones((1, 2, 3)))._keras_mask.shape == (1, 2)
    keras.random.normal(())
    assert global_state.get_global_attribute("global_seed_generator").state.shape == (2,)

    class Asks(layers.Layer):
        def call(self, x, training=None):
            return ops.convert_to_tensor(global_state.get_global_attribute("current_call_ctx").training)

    assert Asks()(ops.ones(1), training=True)


def test_assignments_to_objects_with_state_reach_the_base_class_that_we_hook():
    """`recording.py` gives `KerasSaveable` a `__setattr__`, and during a trace a `__getattribute__`."""
    heard = []
    for x in (layers.ReLU(), keras.optimizers.SGD(), keras.losses.Huber(), keras.metrics.Mean()):
        x.factor = 2
        read = jit(lambda x=x: x.factor)
        heard.append(read())
        x.factor = 3
        heard.append(read())
    assert heard == [2, 3] * 4


def test_a_recurrent_layers_step_closes_over_the_layer(monkeypatch):
    """`rnn.py` finds the cell there, to keep Keras's own cells a loop under `unroll=True`."""
    answers, is_built_in = [], rnn._is_built_in
    monkeypatch.setattr(rnn, "_is_built_in", lambda step: answers.append(is_built_in(step)))
    layers.LSTM(2, unroll=True)(np.ones((1, 2, 3)))
    assert answers == [True]


def test_a_name_scope_says_whether_it_was_entered_for_the_first_time():
    """`scopes.py` must not label a node twice with one layer."""
    caller = object()
    with keras.name_scope("a", caller=caller), keras.name_scope("a", caller=caller):
        assert ir.origin.get() == "a"


def test_an_array_adapter_cuts_its_inputs_with_our_function_and_counts_epochs():
    """`trainer/batches.py` uploads rows without a copy of the whole array; a resumed job sets the count."""
    adapter = ArrayDataAdapter(np.arange(4.0), batch_size=2)
    batches = adapter._get_iterator(lambda array, indices: array[indices].sum(), adapter._inputs)
    assert list(batches) == [1, 5]
    adapter.on_epoch_end()
    assert adapter._epoch == 1


def test_an_epoch_iterator_hands_out_the_iterator_that_we_give_it():
    """`trainer/batches.py` takes batches from it, and `distributed_loops.py` sets their number."""
    ours = iter("abc")

    class Ours(EpochIterator):
        def _get_iterator(self):
            return ours

    epoch = Ours(np.arange(4.0), batch_size=2)
    assert next(iter(epoch)._epoch_iterator) == (0, 0, ours)
    epoch._num_batches = 7
    assert epoch.num_batches == 7


def test_hooks_that_do_nothing_are_marked():
    """`trainer/reporting.py` waits for the device only if a callback listens."""
    hooks = [name for name in vars(callbacks.Callback) if re.fullmatch(r"on_\w*batch_(begin|end)", name)]
    assert len(hooks) == 8
    assert all(getattr(callbacks.Callback, name)._is_default is True for name in hooks)


def test_ctrl_c_arrives_while_a_functional_model_compares_its_inputs(monkeypatch):
    """`layer.py` makes that comparison first, since Keras's catches everything."""
    x = keras.Input((2,))
    model = keras.Model(x, x + 1)
    with pytest.warns(UserWarning, match="structure of `inputs`"):
        keras.Model([x], x + 1)(np.ones((1, 2)))
    monkeypatch.setattr(keras.src.tree, "lists_to_tuples", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model(np.ones((1, 2)))


def test_the_model_class_is_where_we_replace_its_export():
    """`trainer/steps.py` knows it by its module, as it derives from our trainer."""
    assert keras.Model.export is export.export
