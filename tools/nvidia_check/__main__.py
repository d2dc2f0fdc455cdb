"""Judges CUDA kernels by their machine code, and estimates a step's time from it. Nothing is run.

With no arguments, the built-in workloads are planned and held to their bounds. No kernel may spill registers.
The exit status is 1 if one does, or if a bound is exceeded. Times are estimates, which no card has confirmed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.nvidia_check.estimate import CARDS
from tools.nvidia_check.report import NO_BOUNDS, Bounds, faults, judge, summary
from tools.report import TREE

DUMPS = TREE / "build/nvidia-check"
# Each has a function in benchmarks/, a card, and its bounds. ResNet's GEMMs are convolutions.
WORKLOADS = {
    "gpt2": ("gpu_workloads.py:gpt2_train", "h100", Bounds(ms=36, gemm=3.6, attention=8)),
    "gpt2_float32": ("gpu_workloads.py:gpt2_float32", "h100", Bounds(ms=80, gemm=3.6, attention=8)),
    "resnet50": ("gpu_workloads.py:resnet50_train", "h100", Bounds(ms=12, gemm=5)),
    "resnet50_t4": ("gpu_workloads.py:resnet50_float16", "tesla-t4", Bounds(ms=170, gemm=5)),
    "decode_float16": ("decoding.py:float16", "rtx-4060", Bounds(ms=0.9)),
    "decode_int8": ("decoding.py:int8", "rtx-4060", Bounds(ms=0.5)),
    "decode_int4": ("decoding.py:int4", "rtx-4060", Bounds(ms=0.55)),
    "decode_int4_batch": ("decoding.py:int4_batch", "rtx-4060", Bounds(ms=2.7)),
}


def check(folder: Path, card: str, rows_shown: int, bounds: Bounds = NO_BOUNDS) -> bool:
    """Print the estimate for a folder from `plan --dump`, and say whether all is well."""
    rows = judge(folder, CARDS[card])
    found = faults(rows, bounds)
    print(f"{folder.name} on the {card}: {summary(rows, rows_shown)}", *found, "", sep="\n", flush=True)
    return not found


def check_workload(name: str, rows_shown: int) -> bool:
    function, card, bounds = WORKLOADS[name]
    command = (
        sys.executable,
        "-m",
        "keras_gpubackend",
        "plan",
        f"{TREE}/benchmarks/{function}",
    )
    subprocess.run(
        [*command, "--profile", card, "--dump", DUMPS / name], check=True, stdout=subprocess.DEVNULL
    )
    return check(DUMPS / name, card, rows_shown, bounds)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "nvidia_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dump", nargs="?", type=Path, help="a folder from `plan --profile CARD --dump`")
    parser.add_argument("--card", choices=CARDS, default="h100", help="that profile; default: %(default)s")
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="NAME", help="%(choices)s")
    parser.add_argument("--rows", type=int, default=14, help="the launches to list; default: %(default)s")
    arguments = parser.parse_args(argv)
    if not (dump := arguments.dump):
        passed = [check_workload(name, arguments.rows) for name in arguments.only or WORKLOADS]
        return int(not all(passed))
    if not ((dump / "launches.json").exists() and any(dump.glob("*.cu"))):
        parser.error(
            f"{dump} has no CUDA kernels. Fill it with `plan --profile {arguments.card} --dump {dump}`"
        )
    return int(not check(dump, arguments.card, arguments.rows))


if __name__ == "__main__":
    sys.exit(main())
