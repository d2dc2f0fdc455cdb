"""What `pycuda_binding.py` relies on and PyCUDA does not promise. Run these before raising the bound."""

import configparser
import inspect
import re
import signal

import pytest
from packaging.requirements import Requirement

from tests.standin import build, harness
from tests.standin.harness import on_pycuda
from tests.support import ROOT

PUSH = """import resource, threading, pycuda.driver as cuda
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cuda.init()
context = cuda.Device(0).retain_primary_context()
context.push()
"""


def test_the_stand_in_runs_the_newest_pycuda_that_the_extra_allows():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    allowed = Requirement(setup["options.extras_require"]["cuda"].split()[0]).specifier
    year, release = map(int, build.PYCUDA.split("==")[1].split(".")[:2])
    assert f"{year}.{release}" in allowed and f"{year}.{release + 1}" not in allowed


@on_pycuda()
def test_the_public_launch_still_ends_in_the_private_one_and_a_refusal_has_no_code():
    import pycuda.driver as cuda

    from keras_gpubackend.runtime import selection

    public = inspect.getsource(cuda.Function.prepared_async_call)
    assert re.search(r"func\._launch_kernel\(grid, block, arg_buf, shared_size, stream\)", public)

    driver = selection.open_device("cuda:0").driver
    loan, _ = driver.build('extern "C" __global__ void empty() {}')
    function = driver.card._owned[loan.item].get_function("empty")
    with pytest.raises(cuda.LaunchError, match="too many resources") as raised:
        function._launch_kernel((1,), (1,), bytes(8), 0, driver._stream)
    assert not hasattr(raised.value, "code")


def test_pycuda_still_aborts_a_process_that_ends_with_a_context_pushed():
    process = harness.python("-c", PUSH, STANDIN_BINDING="pycuda")
    assert process.returncode == -signal.SIGABRT and "context stack was not empty" in process.stderr


def test_pycuda_still_warns_of_an_object_that_dies_in_another_thread():
    drop = "held = [cuda.Event()]; context.pop(); threading.Thread(target=held.clear).start()"
    process = harness.python("-c", PUSH + drop, STANDIN_BINDING="pycuda")
    assert "out-of-thread context" in process.stderr
