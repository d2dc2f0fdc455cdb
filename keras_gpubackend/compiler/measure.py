"""Timing a device once, before its first kernel. The figure is kept with its kernels."""

import dataclasses
import time

import numpy as np

from keras_gpubackend.compiler.passes import compile
from keras_gpubackend.ir import Graph, Value, apply
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.loaded import Loaded

TIMED_SIDE = 512  # Of the product that is timed. The gate cuts up no more work than that on an unknown GPU.


def decide(device: Device) -> None:
    """Settle `rate` in the profile of an embedded GPU."""
    if device.profile.rate or not (device.driver.is_gpu and device.driver.profile.family == "mobile"):
        return
    found = device.library.cache.find("rate")
    rate = float(found[1]) if found else _rate(device)
    device.library.cache.store(["rate"], repr(rate).encode())
    device.profile = dataclasses.replace(device.profile, rate=rate)


def _rate(device: Device) -> float:
    """Return the operations a second of a product. Its launch and the host count too, which errs low."""
    operands = [Value((TIMED_SIDE, TIMED_SIDE), "float32") for _ in range(2)]
    graph = Graph(operands, [apply("matmul", *operands)])
    arguments, seconds = [device.upload(np.ones(x.shape, "float32")) for x in operands], []
    with device.running():
        loaded = Loaded(compile(graph, device.profile), device, resident=False)
        for _ in range(3):
            start = time.perf_counter()
            loaded.run(arguments)
            device.synchronize()
            seconds.append(time.perf_counter() - start)
    return 2 * TIMED_SIDE**3 / min(seconds)
