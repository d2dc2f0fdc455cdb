"""Running kernels in Oclgrind, a simulator of OpenCL. The fixture is a plugin of `conftest`."""

import os
import shutil
import subprocess
import sys

import pytest

from keras_gpubackend.runtime import opencl
from keras_gpubackend.runtime.device import Device
from tests.support import ROOT, skeletons

CHECKS = ("--data-races", "--uniform-writes", "--uninitialized", "--check-api")


@pytest.fixture
def oclgrind(tmp_path):
    """Calls a module's function under Oclgrind, and returns what it printed and the findings."""
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Oclgrind is not installed.")

    def call(function, *arguments, options=CHECKS):
        log = tmp_path / "findings"
        program = f"import {function.__module__} as tests; tests.{function.__name__}(*{arguments})"
        command = ["oclgrind", *options, "--num-threads", "1", "--log", log]
        done = subprocess.run(
            [*command, sys.executable, "-c", program],
            env={**os.environ, "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        findings = log.read_text() if log.exists() else ""  # It exits with 0 whatever it finds.
        assert done.returncode == 0, findings[:3000] + done.stderr
        return done.stdout, findings

    return call


def simulated(profile):
    [driver] = opencl.discover()
    assert driver.profile.exact_buffers, "This is not Oclgrind."
    driver.open()
    # Oclgrind gives a new buffer the record of written bytes that a freed one had, so none is freed.
    driver.free = [].append
    return skeletons.trusted(Device("opencl:0", driver, skeletons.profile_like(driver.profile, profile)))
