"""Which device is in use."""

from keras_gpubackend.runtime.device import Device


def current_device() -> Device | None:
    """Return this thread's device, opening it on first use; None stands for the reference."""
    return None
