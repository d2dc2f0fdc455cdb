"""A device's theoretical rates, from facts that are published or queried. Nothing here is measured."""

import re

from keras_gpubackend.target.profile import Rates

# The float32 multiply-adds that one compute unit does in a cycle, by "vendor name". The first match wins.
LANES = {
    # AMD's own driver calls an RDNA card by its architecture, and counts pairs of the units that Mesa counts.
    r"inc\. gfx1[12]\d\d": 256,
    r"inc\. gfx10\d\d": 128,
    r"navi[34]\d|gfx1[12]\d\d": 128,  # From RDNA 3 on, a lane issues two at once.
    r"\bamd\b|advanced micro|radeon": 64,
    r"mesa intel": 128,  # Mesa counts subslices, and Intel's own driver the vector engines in them.
    r"intel.*(\bb\d{2,3}\b|\b1[34]0v\b|gpu max)": 16,
    r"intel": 8,
    r"apple|nvidia": 128,
}
# By compute capability, the multiply-adds per cycle of one multiprocessor: in float32, and in float16 on
# tensor cores. A row applies up to the next.
NVIDIA_LANES = {
    (0, 0): (32, 0),
    (3, 0): (192, 0),
    (5, 0): (128, 0),
    (6, 0): (64, 0),
    (6, 1): (128, 0),
    (7, 0): (64, 512),
    (8, 0): (64, 1024),
    (8, 6): (128, 512),
    (8, 7): (128, 1024),
    (8, 9): (128, 512),
    (9, 0): (128, 2048),
    (10, 0): (128, 4096),
    (12, 0): (128, 512),
}
# These have Turing's instructions, but no tensor cores to run them on.
WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bMX[45]\d0|\bT(400|500|550|600|1000|1200|2000)\b")
# How many times faster AMD's and Intel's matrix units multiply halves than their lanes do float32.
MATRIX_SPEEDUPS = {"rdna3": 2, "rdna4": 4, "xmx8": 8, "xmx16": 8}
# OpenCL has no query for bandwidth. Desktop GPUs do 10 to 60 operations for each byte that they move.
FLOPS_PER_BYTE = 30
# These are typical times of back-to-back launches. No vendor publishes them.
CUDA_LAUNCH_SECONDS = 1.5e-6  # As a node of a graph.
DESKTOP_LAUNCH_SECONDS = 3e-6


def of_nvidia(
    name: str, capability: tuple[int, int], units: int, megahertz: float, bandwidth: float = 0
) -> Rates:
    """Return the rates of an NVIDIA card under CUDA. `bandwidth` is in bytes a second, or 0 if unknown."""
    lanes, matrix_lanes = NVIDIA_LANES[max(first for first in NVIDIA_LANES if first <= capability)]
    if WITHOUT_TENSOR_CORES.search(name):
        matrix_lanes = 0
    elif "GeForce" in name:  # Its tensor cores run at half their rate when they sum in float32.
        matrix_lanes //= 2
    flops, matrix_flops = (2e6 * megahertz * units * count for count in (lanes, matrix_lanes))
    return Rates(flops, bandwidth or flops / FLOPS_PER_BYTE, CUDA_LAUNCH_SECONDS, matrix_flops)


def of_desktop(
    vendor_and_name: str, units: int, megahertz: float, bandwidth: float = 0, matrix_unit: str = ""
) -> Rates:
    """Return the rates of a desktop GPU under OpenCL."""
    lanes = next((count for pattern, count in LANES.items() if re.search(pattern, vendor_and_name, re.I)), 32)
    flops = 2e6 * megahertz * units * lanes
    return Rates(
        flops,
        bandwidth or flops / FLOPS_PER_BYTE,
        DESKTOP_LAUNCH_SECONDS,
        flops * MATRIX_SPEEDUPS.get(matrix_unit, 0),
    )
