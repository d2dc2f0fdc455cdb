"""The table of a step's launches, and the bounds that they must keep."""

import functools
import json
import math
import multiprocessing
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tools.nvidia_check import sass
from tools.nvidia_check.estimate import Card, Estimate, Launch, estimate

LARGE_FLOPS = 1e9  # The main loop of a smaller launch hardly matters, so it has no bound.
HEADER = (
    f"{'ms':>7} runs {'kernel':30} {'M x N x K / splits':32} bound    TFLOPS    MB regs warps per MMA banks"
    "  global accesses, and layers"
)


class Bounds(NamedTuple):
    """The most for a step's time, and for the instructions per matrix instruction in main loops."""

    ms: float = math.inf
    gemm: float = math.inf
    attention: float = math.inf


NO_BOUNDS = Bounds()


class Row(NamedTuple):
    launch: Launch
    runs: int
    registers: int
    spilled_bytes: int
    estimate: Estimate

    @property
    def ms(self) -> float:
        return 1e3 * self.runs * self.estimate.seconds

    def __str__(self) -> str:
        launch, found, gemm = self.launch, self.estimate, self.launch["gemm"]
        shape = "{m}x{n}x{k}/{splits} in {block_m}x{block_n}".format(**gemm) if gemm else ""
        per_mma = f"{found.loop_instructions_per_mma:.1f}" if found.loop_instructions_per_mma else ""
        return (
            f"{self.ms:7.2f} {self.runs:4} {launch['kernel'][:-14]:30} {shape:32} {found.bound:8}"
            f"{launch['flops'] / found.seconds / 1e12:7.0f}{launch['bytes'] / 1e6:6.0f}{self.registers:5}"
            f"{found.resident_warps:6}{per_mma:>8}{found.bank_conflicts:6.2f}"
            f"  {','.join(found.global_accesses)}  {launch['origin'][:40]}"
        )


def judge(folder: Path, card: Card) -> list[Row]:
    """Return a row for each distinct launch in a folder from `plan --dump`, the slowest first."""
    runs, launches = Counter[str](), dict[str, Launch]()
    for launch in json.loads((folder / "launches.json").read_text()):
        key = json.dumps(launch | {"times": None, "origin": None})
        launches.setdefault(key, launch)
        runs[key] += launch["times"]
    with multiprocessing.Pool() as pool:  # Launches share kernels, so those are compiled first.
        sources = {_source(folder, launch) for launch in launches.values()}
        pool.map(functools.partial(sass.compiled, architecture=card.architecture), sources, 1)
        rows = pool.starmap(functools.partial(_row, folder, card), zip(launches.values(), runs.values()), 1)
    return sorted(rows, key=lambda row: -row.ms)


def _source(folder: Path, launch: Launch) -> Path:
    return folder / f"{launch['kernel']}.cu"


def _row(folder: Path, card: Card, launch: Launch, runs: int) -> Row:
    listing = sass.parse(sass.compiled(_source(folder, launch), card.architecture).read_text())
    return Row(launch, runs, listing.registers, listing.spilled_bytes, estimate(launch, listing, card))


def summary(rows: list[Row], rows_shown: int) -> str:
    kinds = Counter[str]()
    for row in rows:
        kinds[row.launch["kernel"].rpartition("_")[0]] += row.ms
    floor = sum(1e3 * row.runs * row.estimate.floor for row in rows)
    total = f"an estimated {kinds.total():.1f} ms, with a floor of {floor:.1f}"
    parts = ", ".join(f"{kind} {ms:.1f}" for kind, ms in kinds.most_common())
    return "\n".join([total, f"  {parts}", HEADER, *map(str, rows[:rows_shown])])


def faults(rows: list[Row], bounds: Bounds) -> list[str]:
    found = set[str]()
    for row in rows:
        name, most = row.launch["kernel"], bounds.gemm if row.launch["gemm"] else bounds.attention
        if row.spilled_bytes:
            found.add(f"{name} spills registers.")
        if row.launch["flops"] >= LARGE_FLOPS and (ratio := row.estimate.loop_instructions_per_mma) > most:
            found.add(f"{name} takes {ratio:.2f} instructions per MMA in its main loop, more than {most}.")
    if sum(row.ms for row in rows) > bounds.ms:
        found.add(f"The estimate exceeds its bound of {bounds.ms} ms.")
    return sorted(found)
