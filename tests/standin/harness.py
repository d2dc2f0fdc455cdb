"""Runs tests in a process of their own, on the stand-in."""

import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
import venv

import pytest

from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device
from tests.standin import build
from tests.support.skeletons import trusted


def require_toolkit():
    if reason := build.missing():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def python(*arguments, **variables):
    """Run `tests/standin/python` with these variables and no inherited settings. Return the ended process."""
    require_toolkit()
    settings = ("GPUBACKEND_", "STANDIN_", "CUDA_VISIBLE_DEVICES", "PYTEST_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    return subprocess.run(
        [build.HERE / "python", *map(str, arguments)],
        env={**inherited, "PYTHON": sys.executable, "GPUBACKEND_TUNE": "0", **variables},
        cwd=build.PROJECT,
        capture_output=True,
        text=True,
    )


def new_python(folder, *requirements):
    """Return the Python of an empty environment, into which pip has installed these with no compiler."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    bare = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
    install = "-m", "pip", "--python", python, "install", "--no-compile", "--only-binary=:all:"
    build.run(sys.executable, *install, *requirements, env={**bare, "PATH": str(python.parent)})
    return str(python)


def on_standin(bindings=("",), **variables):
    """Make a test run on the stand-in, with its parameters. The process must end well, and in silence."""

    def decorate(test):
        @functools.wraps(test)
        def outside(**parameters):
            call = f"{test.__module__}.{test.__name__}.__wrapped__(**{parameters!r})"
            # Keras's `set_random_seed` would import an installed TensorFlow, which is slow and not silent.
            program = f"import sys; sys.modules['tensorflow'] = None; import {test.__module__}; {call}"
            for binding in bindings:
                process = python("-c", program, **{"STANDIN_BINDING": binding, **variables})
                noise = [line for line in process.stderr.splitlines() if not line.startswith("stand-in: ")]
                assert process.returncode == 0 and not noise, f"{binding}\n{process.stdout}{process.stderr}"

        return outside

    return decorate


on_each_binding = functools.partial(on_standin, build.BINDINGS)
on_pycuda = functools.partial(on_standin, ["pycuda"])


def pooled_device():
    """Return the card with its memory pooled, as on hardware; with exact buffers each release would wait."""
    driver = selection.current_device().driver
    return trusted(Device("cuda:0", driver, dataclasses.replace(driver.profile, exact_buffers=False)))


def kernels_run():
    return ctypes.CDLL("libcuda.so.1").standin_kernels_run()
