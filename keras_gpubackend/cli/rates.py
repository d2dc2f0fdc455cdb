"""Measure a device again, and print its rates. `doctor` runs this in a process of its own."""

import sys

from keras_gpubackend.engine import measure
from keras_gpubackend.errors import DeviceError
from keras_gpubackend.runtime import selection
from keras_gpubackend.target.profile import Rates


def report(name: str) -> None:
    device = selection.open_device(name)
    assert device
    print(f"measured: {measure.rates(device, again=True)}")
    if (peak := device.driver.profile.peak) != Rates():
        print(f"in theory: {peak.flops / 1e9:,.1f} GFLOPS in float32")


if __name__ == "__main__":
    try:
        report(sys.argv[1])
    except DeviceError as error:
        sys.exit(str(error))
