import importlib.util
import os

import pytest


def need(module):
    """Skip the test unless `module` is installed, or in CI fail it. The module is not imported."""
    if importlib.util.find_spec(module) is None:
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop(f"{module} is not installed. `make loaders hub test` installs all that the tests need.")
