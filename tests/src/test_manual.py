"""The manual's short examples run as they are printed."""

import re
import textwrap

import keras
import pytest

from tests.support import ROOT
from tests.support.graphs import random

pytestmark = pytest.mark.usefixtures("on_reference")


def run(page):
    """Return the names that the page's examples leave behind."""
    text, names = (ROOT / "docs" / page).read_text(), {}
    for block in re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", text):
        exec(textwrap.dedent(block), names)
    return names


def test_the_conversions(capsys):
    names = run("compatibility.rst")
    assert capsys.readouterr().out.startswith("2.500 2.5\n")
    assert names["again"].tolist() == names["array"].tolist() == [[1, 2], [3, 4]]


def test_the_custom_steps(capsys):
    names, x, y = run("custom-steps.rst"), random(8, 3), random(8, 1)
    assert names["slopes"].shape == (8, 2, 3)
    assert float(names["step"](x, y)) > float(names["step"](x, y))
    for kind in ("Regression", "Stateless"):
        model = names[kind]([names["Watched"](), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        assert model.train_on_batch(x, y, return_dict=True)["loss"] > model.test_on_batch(x, y)
        assert f"largest: {x.max()!s}" in capsys.readouterr().out


def test_the_own_kernel():
    cube, x = run("own-kernels.rst")["cube"], keras.ops.convert_to_tensor([2.0])
    assert (cube(x).tolist(), keras.ops.grad(cube)(x).tolist()) == ([8], [12])
