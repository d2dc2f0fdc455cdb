"""Judges CUDA kernels by their machine code, and estimates a step's time from it. Nothing is run.

With no arguments, the built-in workloads are planned and held to their bounds. No kernel may spill registers.
The exit status is 1 if one does, or if a bound is exceeded. Times are estimates, which no card has confirmed.
"""

import argparse
import functools
import json
import multiprocessing
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tools.nvidia_check import sass
from tools.nvidia_check.estimate import CARDS, Card, Estimate, Launch, estimate
from tools.report import TREE

DUMPS = TREE / "build/nvidia-check"


class Workload(NamedTuple):
    function: str  # In benchmarks/gpu_workloads.py.
    card: str
    most_ms: float


WORKLOADS = {
    "gpt2": Workload("gpt2_train", "h100", 36),
    "gpt2_float32": Workload("gpt2_float32", "h100", 80),
    "resnet50": Workload("resnet50_train", "h100", 12),
    "resnet50_t4": Workload("resnet50_float16", "tesla-t4", 170),
}


class Row(NamedTuple):
    launch: Launch
    count: int
    registers: int
    spilled_bytes: int
    estimate: Estimate

    @property
    def ms(self) -> float:
        return 1e3 * self.count * self.estimate.seconds

    def __str__(self) -> str:
        launch, e, gemm = self.launch, self.estimate, self.launch["gemm"]
        shape = "{m}x{n}x{k}/{splits} in {block_m}x{block_n}".format(**gemm) if gemm else ""
        return (
            f"{self.ms:7.2f} {self.count:4} {launch['kernel'][:-14]:30} {shape:32} {e.bound:8}"
            f"{launch['flops'] / e.seconds / 1e12:7.0f}{launch['bytes'] / 1e6:6.0f}{self.registers:5}"
            f"{e.resident_warps:6}{e.loop_instructions_per_mma or float('nan'):8.1f}{e.bank_conflicts:6.2f}"
            f"  {','.join(e.global_accesses)}  {launch['origin'][:40]}"
        )


HEADER = (
    f"{'ms':>7} runs {'kernel':30} {'M x N x K / splits':32} bound    TFLOPS    MB regs warps per MMA banks"
)


def judged(folder: Path, card: Card, counted: tuple[str, int]) -> Row:
    launch = json.loads(counted[0])
    listing = sass.listing(folder / f"{launch['kernel']}.cu", card.architecture)
    return Row(launch, counted[1], listing.registers, listing.spilled_bytes, estimate(launch, listing, card))


def report(folder: Path, card: str, rows_shown: int, most_ms: float = float("inf")) -> bool:
    """Print the estimate for a folder from `plan --dump`, and say whether all is well."""
    counts, origins = Counter[str](), {}
    for launch in json.loads((folder / "launches.json").read_text()):
        times, origin = launch.pop("times"), launch.pop("origin")
        launch["origin"] = origins.setdefault(json.dumps(launch), origin)
        counts[json.dumps(launch)] += times
    with multiprocessing.Pool() as pool:
        sources = {folder / f"{json.loads(launch)['kernel']}.cu" for launch in counts}
        pool.map(functools.partial(sass.listing, architecture=CARDS[card].architecture), sources, 1)
        rows = pool.map(functools.partial(judged, folder, CARDS[card]), counts.items(), 1)
    kinds = Counter[str]()
    for row in rows:
        kinds[row.launch["kernel"].rpartition("_")[0]] += row.ms
    floor = sum(1e3 * row.count * row.estimate.floor for row in rows)
    print(f"{folder.name} on the {card}: an estimated {kinds.total():.1f} ms, with a floor of {floor:.1f}")
    print("  " + ", ".join(f"{kind} {ms:.1f}" for kind, ms in kinds.most_common()))
    print(HEADER, *sorted(rows, key=lambda row: -row.ms)[:rows_shown], sep="\n")
    faults = sorted({f"{row.launch['kernel']} spills registers." for row in rows if row.spilled_bytes})
    faults += [f"The estimate exceeds its bound of {most_ms} ms."] * (kinds.total() > most_ms)
    print(*faults, sep="\n", flush=True)
    return not faults


def planned(name: str) -> Path:
    model, folder = f"{TREE}/benchmarks/gpu_workloads.py:{WORKLOADS[name].function}", DUMPS / name
    command = sys.executable, "-m", "keras_gpubackend", "plan", model, "--profile", WORKLOADS[name].card
    subprocess.run([*command, "--dump", folder], check=True, stdout=subprocess.DEVNULL)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dump", nargs="?", type=Path, help="a folder from `plan --profile CARD --dump`")
    parser.add_argument("--card", choices=CARDS, default="h100", help="that profile; default: %(default)s")
    parser.add_argument("--only", choices=WORKLOADS, action="append", metavar="NAME", help="%(choices)s")
    parser.add_argument("--rows", type=int, default=14, help="the launches to list; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.dump:
        if not any(arguments.dump.glob("*.cu")):
            parser.error(f"{arguments.dump} has no CUDA kernels. Fill it with `plan --profile h100 --dump`")
        return int(not report(arguments.dump, arguments.card, arguments.rows))
    names = arguments.only or WORKLOADS
    return int(
        not all([report(planned(x), WORKLOADS[x].card, arguments.rows, WORKLOADS[x].most_ms) for x in names])
    )


if __name__ == "__main__":
    sys.exit(main())
