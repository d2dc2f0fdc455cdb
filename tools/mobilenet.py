"""Times MobileNet v1 on one image, and prints its share of the device's measured peak."""

import argparse
import functools
from typing import Any

import numpy as np

from keras_gpubackend.cli import models
from keras_gpubackend.cli.timing import seconds_for
from keras_gpubackend.engine import measure


def operations(model: Any) -> int:
    """Return twice the multiply-adds of the convolutions, whatever the kernels add to them."""
    convolutions = [layer for layer in model.layers if hasattr(layer, "kernel_size")]
    return sum(2 * int(np.prod([*layer.output.shape[1:-1], *layer.kernel.shape])) for layer in convolutions)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=models.positive(int), default=224, help="of the image; default: 224")
    parser.add_argument("--dtype", action="append", help="default: float32 and float16")
    arguments = parser.parse_args(argv)
    keras, device = models.import_keras(), models.device_with_kernels()
    rates = measure.rates(device)
    print(f"{device}: {rates}.")
    image = np.random.default_rng(0).random((1, arguments.side, arguments.side, 3), "float32")
    for dtype in arguments.dtype or ("float32", "float16"):
        keras.config.set_dtype_policy(dtype)
        model = keras.applications.MobileNet(image.shape[1:], weights=None)
        seconds = seconds_for(functools.partial(model.predict_on_batch, image), device, least=1)
        own = operations(model) / seconds
        speed = f"{own / 1e9:.1f} GFLOPS, {own / rates.flops:.0%} of the peak"
        print(f"MobileNet v1, {dtype}: {seconds * 1e3:.1f} ms, {speed}.")


if __name__ == "__main__":
    main()
