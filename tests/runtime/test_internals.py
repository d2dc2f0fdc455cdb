"""Each private name that the runtime relies on still does what it did."""

import ctypes
import os
import re

import numpy as np
import pytest

from keras_gpubackend import process
from keras_gpubackend.runtime.opencl import driver as opencl
from tests.support import ROOT
from tests.support.rig import ADD, FLOAT, fresh_device


@pytest.fixture(scope="module")
def driver():
    return fresh_device().driver


@pytest.fixture(scope="module")
def program(driver):
    program = opencl.private.Program(driver.context, ADD.source)
    opencl.private.build(program, options=b"-w", devices=[driver.device])
    return program


def test_the_environment_is_read_as_it_is_now(monkeypatch):
    read = process.environment_reader("GPUBACKEND_NOTHING")
    assert read() is None
    monkeypatch.setenv("GPUBACKEND_NOTHING", "é")
    assert os.fsdecode(read()) == "é"


def test_a_bare_program_runs_with_scalars_as_bytes_between_bare_copies(driver, program):
    cl, private, x = opencl.cl, opencl.private, np.arange(4, dtype=FLOAT)
    with private.bare_kernels():
        kernel, memory = cl.Kernel(program, ADD.name), driver.allocate(x.nbytes)
    for index, value in ((0, np.int32(0)), (1, np.int32(4)), (4, np.float32(2))):
        private.set_bytes(kernel, index, value.tobytes())
    kernel.set_arg(2, memory)
    kernel.set_arg(3, memory)
    written = private.enqueue_write(driver.queue, memory, x.copy(), is_blocking=False)
    assert isinstance(written, cl.NannyEvent)  # Which keeps the array alive.
    cl.enqueue_nd_range_kernel(driver.queue, kernel, (4,), (1,))
    private.enqueue_read(driver.queue, memory, x)  # It blocks by default.
    assert x.tolist() == [2, 3, 4, 5]


def test_only_the_kernels_of_other_code_get_generated_functions(program, monkeypatch):
    from pyopencl import invoker

    generated, generate = [], invoker._generate_enqueue_and_set_args_module
    monkeypatch.setattr(
        invoker,
        "_generate_enqueue_and_set_args_module",
        lambda *a, **k: generated.append(a) or generate(*a, **k),
    )
    with opencl.private.bare_kernels():
        opencl.cl.Kernel(program, ADD.name)
    assert not generated
    opencl.cl.Kernel(program, ADD.name)
    assert generated


def test_the_loader_is_found_through_the_extension(driver):
    count = ctypes.c_uint()
    assert ctypes.CDLL(opencl.private.extension).clGetPlatformIDs(0, None, ctypes.byref(count)) == 0
    assert count.value == len(opencl.cl.get_platforms())


def test_no_other_file_uses_such_a_name_or_changes_the_process():
    private = r"\b(cl|pyopencl|environ)\._[a-z]|\binvoker\b"
    changes = r"sys\.(meta_path|unraisablehook)|sched_setscheduler|pthread_setattr|Py_IncRef"
    files = (ROOT / "keras_gpubackend").rglob("*.py")
    assert [x.name for x in files if re.search(f"{private}|{changes}", x.read_text())] == ["process.py"]
