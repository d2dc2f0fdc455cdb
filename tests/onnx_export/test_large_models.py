"""Keras's applications, the benchmark's models and pretrained ones. With `-s`, each prints its error."""

import importlib.util
import runpy

import keras
import numpy as np
import pytest

from tests.models.test_applications import SIDES, seeded
from tests.onnx_export.support import TOLERANCE, Exported
from tests.support import ROOT
from tests.support.graphs import random

pytestmark = pytest.mark.exhaustive
WORKLOADS = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))


def check(model, *inputs):
    exported = Exported(model)
    error = max(map(exported.error, inputs))
    print(f"{model.name}: {error:.1e}, {dict(exported.operators)}")
    assert error <= TOLERANCE
    return exported


@pytest.mark.parametrize("name", SIDES)
def test_an_application_takes_any_batch_and_image_size(name):
    model, [images, *_], _ = seeded(name)
    exported = check(model, images, images[:1])
    assert exported.operators["Transpose"] == 1 or name == "ConvNeXtTiny"  # Its norms need channels last.
    if name != "NASNetMobile":  # Keras builds it wrongly if it cannot compare the sizes of its images.
        model = seeded(name, include_top=False, input_shape=(None, None, 3))[0]
        check(model, images, np.pad(images[:1], [(0, 0), (0, 33), (0, 46), (0, 0)], "wrap"))


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.endswith(("_train", "_predict"))])
def test_a_model_of_the_benchmark(name):
    work = WORKLOADS[name]()
    check(work.model, work.x[:1], work.x[1:4])


@pytest.mark.usefixtures("with_hub")
@pytest.mark.parametrize(
    "preset",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "openai-community/gpt2",
        "timm/resnet18.a1_in1k",
    ],
)
def test_a_pretrained_backbone(preset):
    model = importlib.import_module("keras_hub").models.Backbone.from_preset(f"hf://{preset}")

    def batch(rows, length):
        if not isinstance(model.input, dict):
            return random(rows, 5 * length, 7 * length, 3)
        ids = np.random.default_rng(0).integers(1, 30_000, (rows, length))
        x = {"token_ids": ids, "padding_mask": np.arange(length) < length - np.arange(rows)[:, None]}
        return keras.tree.map_structure(lambda y, spec: y.astype(spec.dtype), x, dict(model.input))

    check(model, batch(1, 9), batch(3, 20))
