#!/usr/bin/env python3
"""Time one BinaryDense against NumPy's float32 matmul of the same sizes, in one run.

    python benchmarks/binary.py

`predict` starts and ends with NumPy arrays, so it includes the transfers and the packing of the inputs.
`product` is the bit-packed product alone, of words that are already on the device. Each time is the best
of several, after a first call that builds the kernels and whose result must equal NumPy's.
"""

import argparse
import os
import time
from collections.abc import Callable

os.environ["KERAS_BACKEND"] = "gpubackend"
for handicap in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would pin NumPy to an old kernel.
    os.environ.pop(handicap, None)

import keras_gpubackend  # noqa: E402 - It must come before Keras.

# isort: split
import keras  # noqa: E402
import numpy as np  # noqa: E402

from keras_gpubackend.core import bind  # noqa: E402
from keras_gpubackend.layers import BinaryDense  # noqa: E402
from keras_gpubackend.runtime.selection import current_device  # noqa: E402


def best_time(function: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def words(x: np.ndarray) -> np.ndarray:
    """Pack the signs of each row."""
    return np.packbits(np.pad(x < 0, [(0, 0), (0, -x.shape[1] % 32)]), axis=1).copy().view("uint32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--length", type=int, default=4096, help="of a row")
    parser.add_argument("--units", type=int, default=4096)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 1000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if (device := current_device()) is None:
        parser.error("The reference device has no kernels to time.")

    x = np.random.default_rng(0).random((args.rows, args.length), "float32") - 0.5
    model = keras.Sequential([keras.Input((args.length,)), BinaryDense(args.units)])
    kernel = model.get_weights()[0]
    left, right = (np.where(operand >= 0, np.float32(1), np.float32(-1)) for operand in (x, kernel))
    expected = left @ right
    baseline = best_time(lambda: np.matmul(left, right, out=expected), args.repeats)
    print(f"{args.rows} x {args.length} x {args.units} on {device}")

    def report(name: str, seconds: float) -> None:
        rate = 2 * x.size * args.units / seconds / 1e9
        print(f"{name:28} {seconds * 1e3:8.1f} ms {rate:7.0f} G operations/s {baseline / seconds:6.2f} x")

    report("NumPy's matmul", baseline)
    for size in args.batch_sizes:
        if not np.array_equal(model.predict(x, size, verbose=0), expected):
            raise ArithmeticError("predict differs from NumPy.")
        seconds = best_time(lambda size=size: model.predict(x, size, verbose=0), args.repeats)
        report(f"predict, batches of {size}", seconds)

    a, b = map(keras.ops.convert_to_tensor, (words(x)[None, :, None], words(kernel.T).T[None, None]))
    product = keras_gpubackend.jit(lambda a: bind("hamming", a, b))
    if not np.array_equal(
        args.length - 2 * keras.ops.convert_to_numpy(product(a))[0].view("int32"), expected
    ):
        raise ArithmeticError("The product differs from NumPy's.")
    report("product", best_time(lambda: (product(a), device.synchronize()), args.repeats))


if __name__ == "__main__":
    main()
