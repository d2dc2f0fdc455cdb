"""A family of skeletons that fails its self-test gives way to its plain form."""

import dataclasses
import re
import warnings

import pytest

from keras_gpubackend.codegen import kernels
from keras_gpubackend.compiler import families, measure
from keras_gpubackend.core import lax
from keras_gpubackend.runtime.errors import DeviceWarning
from tests.support.graphs import check, random
from tests.support.skeletons import depthwise, imitating, maps, row_reductions


@pytest.fixture
def board(monkeypatch, tmp_path):
    """Return a function that opens a pretended embedded GPU anew, with verdicts of this test's own."""
    monkeypatch.setattr(families, "_is_embedded", lambda device: True)

    def opened():
        device = imitating("mali-t860")
        device.library.cache.directory = tmp_path
        return device

    return opened


def spoil(monkeypatch, pattern, replacement):
    assemble = kernels.assemble

    def spoilt(part, target):
        kernel = assemble(part, target)
        source, *helpers = (re.sub(pattern, replacement, text) for text in (kernel.source, *kernel.helpers))
        return dataclasses.replace(kernel, source=source, helpers=tuple(helpers))

    monkeypatch.setattr(kernels, "assemble", spoilt)


def matmul(device):
    return check(device, lax.matmul, random(9, 12), random(12, 8))


@pytest.mark.parametrize(
    ("family", "case", "pattern", "replacement", "failure"),
    [
        ("products", matmul, r"(p\d+) \+= \d+;", r"\1 += 0;", "gave wrong results"),
        ("depthwise", depthwise, r"0\.0f \*", "no such thing", "did not compile"),
        ("maps", maps, r"float4 \*\)", "no such thing", "did not compile"),
        ("reductions", row_reductions, r"\.lo\b", ".none", "did not compile"),
    ],
    ids=lambda x: x if x in families.FAMILIES else "",
)
def test_a_family_that_fails_is_plain_with_a_warning_and_is_not_tested_again(
    board, monkeypatch, family, case, pattern, replacement, failure
):
    monkeypatch.setattr(families, "FAMILIES", {family: families.FAMILIES[family]})
    spoil(monkeypatch, pattern, replacement)
    with pytest.warns(DeviceWarning, match=f"{family} {failure}.*plain"):
        case(board())
    monkeypatch.setattr(families, "test", None)
    with pytest.warns(DeviceWarning, match=family):
        families.decide(later := board())
    assert later.profile.plain == (family,)


def test_a_sound_gpu_keeps_its_skeletons(board, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", {"maps": families.FAMILIES["maps"]})
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        [kernel] = matmul(device := board()).executable.kernels()
    assert kernel.name.startswith("matmul")
    families.decide(later := board())
    assert later.profile == device.profile


def test_an_embedded_gpu_is_timed_once(board, monkeypatch):
    monkeypatch.setattr(measure, "TIMED_SIDE", 32)
    first, later = board(), board()
    monkeypatch.setattr(first.driver, "is_gpu", True)
    monkeypatch.setattr(first.driver, "profile", first.profile)
    measure.decide(first)
    measure.decide(later)
    assert later.profile.rate == first.profile.rate > 0
