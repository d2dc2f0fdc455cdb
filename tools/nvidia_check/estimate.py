"""Estimating a launch's time from the trace of one warp. The model has NOT been calibrated on a card.

The floor is the time of the busiest unit: the tensor cores, the issue slots, the arithmetic pipes, the L1
cache, the L2 cache or DRAM. The estimate adds the latency that the resident warps fail to hide.
"""

import math
import struct
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tools.nvidia_check.registers import Registers
from tools.nvidia_check.sass import Listing
from tools.nvidia_check.trace import MATRIX_OPS, SECTOR_BYTES, Trace, Warp

Launch = dict[str, Any]  # An entry of the launches.json that `plan --dump` writes.
WARP, SCHEDULERS, REGISTERS = 32, 4, 65536  # The last two are for each multiprocessor.
FLOOR_SECONDS, LAUNCH_SECONDS = 1e-6, 2e-6  # What a launch adds to its floor, and to its estimate.
ALU_OPS = (
    "IADD3 LOP3 SHF ISETP SEL FSEL FSETP FMNMX IMNMX VIMNMX VIADDMNMX LEA PRMT MOV PLOP3 IABS F2FP P2R R2P "
    "SGXT CS2R I2FP"
)
SPECIAL_OPS = "MUFU F2F I2F F2I FRND POPC FLO FCHK"


class Card(NamedTuple):
    architecture: str
    multiprocessors: int
    hertz: float
    dram_rate: float  # 90% of the published bytes a second.
    l2_rate: float  # This one is assumed.
    l2_bytes: float  # The part of the cache that one operand can count on.
    shared_kib: int
    threads: int
    blocks: int
    mma_cycles: int  # For which one `mma.sync` occupies a scheduler's tensor core.
    fma_cycles: int
    memory_cycles: int


CARDS = {
    "h100": Card("sm_90", 132, 1.755e9, 3.0e12, 5.5e12, 30e6, 228, 2048, 24, 6, 1, 550),
    "rtx-4060": Card("sm_89", 24, 2.46e9, 245e9, 1.0e12, 20e6, 100, 1536, 24, 32, 1, 500),
    # This clock is the one that it keeps under its limit of 70 W.
    "tesla-t4": Card("sm_75", 40, 1.1e9, 260e9, 0.9e12, 3.5e6, 64, 1024, 16, 16, 2, 400),
}


class Estimate(NamedTuple):
    floor: float  # In seconds, as the next is.
    seconds: float
    bound: str  # The unit that sets the floor, or "latency".
    resident_warps: int
    loop_instructions_per_mma: float  # In the innermost loop with matrix instructions; 0 if there is none.
    bank_conflicts: float  # Passes through shared memory, over those without conflicts.
    global_accesses: list[str]


def estimate(launch: Launch, listing: Listing, card: Card) -> Estimate:
    traces = _traces(launch, listing, card)
    ops, traffic = Counter[str](), Counter[str]()
    for trace in traces:
        for instruction, count in zip(listing.code, trace.executions):
            ops[instruction.op] += count / len(traces)
        traffic.update({name: count / len(traces) for name, count in trace.traffic.items()})
    warps, blocks = math.ceil(launch["group"] / WARP), math.ceil(launch["items"] / launch["group"])
    resident, per_unit = _resident_blocks(launch, listing, card), math.ceil(blocks / card.multiprocessors)

    block_cycles = {unit: cycles * warps for unit, cycles in _warp_cycles(ops, traffic, card).items()}
    dram_bytes = launch["bytes"] + _bytes_read_again(launch, resident, card)
    is_tiled = launch["gemm"] or launch["kernel"].startswith("attention")
    l2_bytes = traffic["sectors"] * SECTOR_BYTES * warps * blocks if is_tiled else dram_bytes
    memory = {"dram": dram_bytes / card.dram_rate, "l2": l2_bytes / card.l2_rate}
    floors = {unit: cycles * per_unit / card.hertz for unit, cycles in block_cycles.items()} | memory
    bound, busiest = max(floors, key=floors.__getitem__), max(block_cycles.values())
    alone = sum(trace.cycles for trace in traces) / len(traces)
    exposed = max(alone - busiest * SCHEDULERS / max(warps, SCHEDULERS), 0)

    def wave(count: int) -> float:
        """Return the cycles of `count` blocks that share a multiprocessor."""
        return count and max(alone, _smooth_maximum(exposed, count * busiest, 2.5))

    compute = (per_unit // resident * wave(resident) + wave(per_unit % resident)) / card.hertz
    return Estimate(
        floors[bound] + FLOOR_SECONDS,
        _smooth_maximum(compute, max(memory.values()), 4) + LAUNCH_SECONDS,
        "latency" if compute > 1.5 * floors[bound] else bound,
        resident * warps,
        main_loop_ratio(listing, traces),
        traffic["wavefronts"] / traffic["ideal_wavefronts"] if traffic["ideal_wavefronts"] else 1,
        sorted({name for trace in traces for name in trace.global_accesses}),
    )


def main_loop_ratio(listing: Listing, traces: list[Trace]) -> float:
    """Return the instructions executed for each matrix instruction, in the loop that runs most of those."""
    counts = np.sum([trace.executions for trace in traces], axis=0)
    matrix = counts * [x.op in MATRIX_OPS for x in listing.code]
    loops = [
        slice(x.target, end + 1) for end, x in enumerate(listing.code) if x.op == "BRA" and x.target < end
    ]
    loops = [loop for loop in loops if 2 * matrix[loop].sum() > matrix.sum()]
    if not loops:
        return 0
    innermost = min(loops, key=lambda loop: loop.stop - loop.start)
    return counts[innermost].sum() / matrix[innermost].sum()


def _traces(launch: Launch, listing: Listing, card: Card) -> list[Trace]:
    """Follow a typical block, or several where they differ: by causal masking, or horizontal fusion."""
    blocks, name = math.ceil(launch["items"] / launch["group"]), launch["kernel"]
    if name.startswith("attention"):
        chosen = list(range(min(blocks, 16))) if "mma" in name else [min(n, blocks - 1) for n in (3, 12)]
    else:
        chosen = [int(blocks * x) for x in ((1 / 6, 1 / 2, 5 / 6) if name.startswith("several") else (0.37,))]
    bank, repairs = _constant_bank(launch, card), name.startswith(("attention", "repair"))
    registers = (Registers(bank, n, loads_zeros=name.startswith("matvec")) for n in chosen)
    with np.errstate(all="ignore"):
        return [Warp(listing.code, x, card.memory_cycles, card.mma_cycles, repairs).run() for x in registers]


def _constant_bank(launch: Launch, card: Card) -> bytes:
    """It starts with the block's size. Each buffer gets an address whose lower 32 bits are zero."""
    first_argument = 0x210 if card.architecture == "sm_90" else 0x160
    bank = struct.pack("<3I", launch["group"], 1, 1).ljust(first_argument, b"\0")
    bank += struct.pack("<2i", 0, launch["items"])
    for position, (kind, value) in enumerate(launch["arguments"]):
        if kind == "buffer":
            bank += struct.pack("<Q", position + 1 << 32)
        else:
            bank += struct.pack("<f", value) if kind == "float32" else struct.pack("<I", (value or 0) % 2**32)
    return bank


def _resident_blocks(launch: Launch, listing: Listing, card: Card) -> int:
    """A warp's registers are allocated 256 at a time, and from sm_80 on a block reserves 1 KiB."""
    registers = math.ceil(listing.registers / 8) * 256 * math.ceil(launch["group"] / WARP)
    limits = [REGISTERS // registers, card.threads // launch["group"], card.blocks]
    if launch["local_bytes"]:
        limits.append(
            card.shared_kib * 1024 // (launch["local_bytes"] + 1024 * (card.architecture > "sm_75"))
        )
    return max(min(limits), 1)


def _warp_cycles(ops: Counter[str], traffic: Counter[str], card: Card) -> dict[str, float]:
    """Return the cycles for which one warp occupies each unit of a multiprocessor."""

    def cycles(names: str, each: int) -> float:
        return sum(ops[name] for name in names.split()) * each / SCHEDULERS

    return {
        "tensor": cycles(" ".join(MATRIX_OPS), card.mma_cycles),
        "issue": ops.total() / SCHEDULERS,
        "fma": cycles("FFMA FMUL FADD", card.fma_cycles),
        "alu": cycles(ALU_OPS, 2),
        "special": cycles(SPECIAL_OPS, 8),
        "l1": traffic["l1_cycles"] + ops["SHFL"],
    }


def _bytes_read_again(launch: Launch, resident: int, card: Card) -> float:
    """A GEMM's right operand that outgrows the L2 cache is read again for each set of tile rows in flight."""
    if not (gemm := launch["gemm"]) or gemm["right_bytes"] / gemm["splits"] <= card.l2_bytes:
        return 0
    rows_in_flight = max(resident * card.multiprocessors // math.ceil(gemm["n"] / gemm["block_n"]), 1)
    return gemm["right_bytes"] * (math.ceil(math.ceil(gemm["m"] / gemm["block_m"]) / rows_in_flight) - 1)


def _smooth_maximum(a: float, b: float, power: float) -> float:
    return (a**power + b**power) ** (1 / power)
