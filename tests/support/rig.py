"""What the runtime's tests share: hand-written kernels, a small model, and processes of their own."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

from keras_gpubackend.runtime import opencl, selection
from keras_gpubackend.runtime.counters import snapshot
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.target.kernel import Kernel
from tests.support import ROOT

FLOAT = np.dtype("float32")


def adder(name="add_test", group=1, **fields):
    """Return a kernel for y = x + c."""
    source = f"""__kernel void {name}(int first, int end, __global float *y, __global float *x, float c)
    {{
        int i = first + get_global_id(0);
        if (i < end) y[i] = x[i] + c;
    }}"""
    return Kernel(name, source, (), ("buffer", "buffer", "float32"), group, **fields)


ADD = adder()


def launch(device, bound, x, c):
    with device.running():
        y = device.allocate(4 * bound.items)
        for position, value in enumerate((y, x, c)):
            bound.set(position, value)
        bound.launch()
    return y


def assert_adds(device, kernel=ADD, size=100, work=0, origin=""):
    x = np.arange(size, dtype=FLOAT)
    y = launch(device, device.prepare(kernel, size, work, origin), device.upload(x), 2)
    np.testing.assert_array_equal(device.download(y, (size,), FLOAT), x + 2)


def fresh_device(**limits):
    """Open the first OpenCL device anew, with its own queue, pool and kernels, and maybe other limits."""
    driver = opencl.discover()[0]
    driver.open()
    return Device("opencl:0", driver, dataclasses.replace(driver.profile, **limits))


def reopen(profile=""):
    """Discover and open the first OpenCL device as a new process would."""
    selection.discover("opencl")
    return selection._open(selection.Found("opencl:0", opencl.discover()[0]), profile)


def listed(profile, **facts):
    """Return a driver as far as the choice of a device knows it."""
    usual = {"is_gpu": True, "platform_number": 0, "is_third_party": False, "pci_address": None}
    return SimpleNamespace(profile=profile, **usual | facts)


class Growth:
    """How the counters have changed since this was made."""

    def __init__(self):
        self._start = snapshot()

    def __getattr__(self, name):
        return snapshot()[name] - self._start[name]


def small_model(width=12):
    """Return a model with fixed weights, and data for it."""
    import keras

    rng = np.random.default_rng(0)
    hidden = keras.layers.Dense(width, "tanh", kernel_initializer="zeros", name="hidden")
    head = keras.layers.Dense(3, kernel_initializer="zeros", name="head")
    model = keras.Sequential([keras.Input((20,)), hidden, head])
    model.set_weights([rng.normal(0, 0.3, w.shape).astype(FLOAT) for w in model.weights])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model, rng.standard_normal((16, 20), FLOAT), rng.standard_normal((16, 3), FLOAT)


def trained_weights(device):
    with selection.use_device(device):
        model, x, y = small_model()
        model.fit(x, y, batch_size=16, epochs=3, verbose=0)
        return np.concatenate([w.ravel() for w in model.get_weights()])


def python(*arguments, **variables):
    """Run Python with none of our settings but those given."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPUBACKEND_")}
    environment["GPUBACKEND_TUNE"] = "0"  # It goes by the clock.
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, *sys.path)))
    environment.update({name: str(value) for name, value in variables.items()})
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )


def in_own_process(function, *arguments, **variables):
    """Call a test module's function in a new process, which must end well and without a word on stderr."""
    done = python(
        "-c", f"import {function.__module__} as m; m.{function.__name__}(*{arguments})", **variables
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


class Layer:
    """The variables of faulty_layer.c, in a process that has it in OPENCL_LAYERS."""

    def __init__(self):
        vars(self)["library"] = ctypes.CDLL(os.environ["OPENCL_LAYERS"])

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value

    def queries_made(self):
        return set((ctypes.c_long * 256).in_dll(self.library, "queries")[: self.query_count])
