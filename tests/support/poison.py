"""A device whose buffers start out as poison and end in more of it, so that a stray access shows."""

import dataclasses
import gc

import numpy as np

from keras_gpubackend.runtime.device import Device

POISON = 0xFF  # Every float type reads these bytes as NaN.
MARGIN = 2**16  # Bytes after each buffer.


class _Poisoning:
    """Stands in front of a driver."""

    def __init__(self, driver):
        self._driver, self._sizes = driver, {}
        self.overruns = []  # The sizes of the buffers that were written past.

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def allocate(self, nbytes):
        driver = self._driver
        memory = driver.allocate(nbytes + MARGIN)
        driver.write(memory, np.full(nbytes + MARGIN, POISON, np.uint8), None)
        driver.wait(driver.mark())  # The next write may take another queue.
        self._sizes[memory] = nbytes
        return memory

    def free(self, memory):
        nbytes = self._sizes.pop(memory)
        self._driver.read(memory, data := np.empty(nbytes + MARGIN, np.uint8))
        if (data[nbytes:] != POISON).any():
            self.overruns.append(nbytes)
        self._driver.free(memory)


class PoisonedDevice(Device):
    """Each value has a new buffer of exactly its size, with the margin after it."""

    def __init__(self, like):
        super().__init__(
            like.label, _Poisoning(like.driver), dataclasses.replace(like.profile, exact_buffers=True)
        )

    def overruns(self):
        """Return the sizes of the buffers that were written past, among those dropped since the last call."""
        gc.collect()
        with self.running():
            found, self.driver.overruns = self.driver.overruns, []
        return found
