"""The manual's examples run as they are printed. docs/contributing/testing.rst gives the conventions."""

import re

import keras
import pytest

from tests.support import ROOT, manual, rig
from tests.support.graphs import random
from tests.support.libraries import need

USER_PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]


@pytest.mark.parametrize("page", [*filter(manual.examples, USER_PAGES)], ids=lambda page: page.stem)
def test_the_examples_run_without_other_frameworks_and_print_what_is_shown(page, tmp_path, monkeypatch):
    for module in manual.required_modules(page):
        need(module)
    monkeypatch.chdir(tmp_path)
    done = rig.python("-m", "tests.support.manual", page, GPUBACKEND_DEVICE="cpu")
    assert done.returncode == 0, done.stderr


def test_an_example_fails_if_it_prints_something_else(tmp_path):
    page = tmp_path / "page.rst"
    page.write_text(".. code-block:: python\n\n    print(0.5)\n\n.. code-block:: text\n\n    0.6\n")
    with pytest.raises(AssertionError, match=r"printed:\n0\.5"):
        manual.run(page)


@pytest.mark.usefixtures("on_reference")
def test_the_custom_steps_learn(capsys):
    names, x, y = manual.run(ROOT / "docs/custom-steps.rst"), random(8, 3), random(8, 1)
    assert names["jacobians"].shape == (8, 2, 3)
    assert float(names["step"](x, y)) > float(names["step"](x, y))
    for kind in ("Regression", "Stateless"):
        model = names[kind]([names["Watched"](), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        assert model.train_on_batch(x, y, return_dict=True)["loss"] > model.test_on_batch(x, y)
        assert f"largest: {x.max()!s}" in capsys.readouterr().out


def test_the_source_files_that_the_pages_cite_exist():
    pages = [*USER_PAGES, *ROOT.glob("docs/contributing/*.rst")]
    cited = {path for page in pages for path in re.findall(r"``(\w+/[\w/]+\.py)``", page.read_text())}
    cited -= {"opencl_kernels/adreno/__init__.py", "skeletons/rms.py"}  # The worked examples add these.
    missing = [
        path for path in cited if not any((top / path).exists() for top in (ROOT, ROOT / "keras_gpubackend"))
    ]
    assert cited and not missing
