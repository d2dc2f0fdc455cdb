import pytest

from tests.support.libraries import need


@pytest.fixture(autouse=True)
def on_the_reference(on_reference):
    """Export builds no kernels, and the reference is the oracle."""
    need("onnx")
    need("onnxruntime")
