"""Following one warp through a kernel's SASS, to count what it executes and how long it takes alone.

The time comes from the stall counts and scoreboards that the compiler encoded. A branch on unknown data is
not taken, unless it skips a rare path: a call, such as a division's, or a loop that only a NaN enters.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tools.nvidia_check.registers import ALL_LANES, LANE_IDS, NO_LANES, Lanes, Registers, Unknown
from tools.nvidia_check.sass import Instruction, is_predicate

MOST_INSTRUCTIONS = 1_000_000
SHARED_ACCESSES, GLOBAL_ACCESSES = {"LDS", "STS", "LDSM", "LDGSTS"}, {"LDG", "STG", "LDGSTS", "LD", "ST"}
ACCESSES = SHARED_ACCESSES | GLOBAL_ACCESSES
ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
MATRIX_OPS = ("HMMA", "IMMA")
BANK_ROW_BYTES, SECTOR_BYTES, LINE_BYTES = 128, 32, 128
SCOREBOARDS = 6
SLOW_PATH_REACH = 40  # The most instructions that a branch skips to avoid a call.
# Assumed latencies, in cycles.
BARRIER_CYCLES, BRANCH_CYCLES, SHARED_CYCLES = 20, 6, 24
OPERAND_CYCLES, OTHER_CYCLES, MASKED_CYCLES = 10, 18, 2


class Traffic(NamedTuple):
    """What one memory instruction of a warp costs."""

    wavefronts: int = 0  # Passes through shared memory,
    ideal_wavefronts: int = 0  # and the passes that it would take without bank conflicts.
    sectors: int = 0
    lines: int = 0


@dataclass
class Trace:
    executions: list[int]  # Of each instruction.
    cycles: int = 0
    traffic: Counter[str] = field(default_factory=Counter)  # The fields of `Traffic`, and "l1_cycles".
    global_accesses: Counter[str] = field(default_factory=Counter)  # By op and bytes, as in "LDG.16".


class Warp:
    """Set `skips_loops` for a kernel in which only a NaN enters a loop that depends on data."""

    def __init__(
        self,
        code: list[Instruction],
        registers: Registers,
        memory_cycles: int,
        mma_cycles: int,
        skips_loops: bool = False,
    ) -> None:
        self._code, self._registers, self._skips_loops = code, registers, skips_loops
        self._memory_cycles, self._mma_cycles = memory_cycles, mma_cycles
        self._trace = Trace([0] * len(code))
        self._scoreboards, self._tensor_core_free = [0] * SCOREBOARDS, 0
        self._copy_groups: list[int] = []  # When each committed group of asynchronous copies ends.
        self._sampled: dict[int, Traffic] = {}
        self._waiting: dict[int, Lanes] = {}  # Lanes that have diverged, by where they resume.

    def run(self) -> Trace:
        position, active = 0, ALL_LANES
        for _ in range(MOST_INSTRUCTIONS):
            if position in self._waiting:
                active = active | self._waiting.pop(position)
            instruction = self._code[position]
            self._trace.executions[position] += 1
            mask = self._under(instruction.guard, active)
            is_live = mask is None or mask is active or mask.any()
            self._issue(position, active if mask is None else mask, is_live)
            if instruction.op not in ("BRA", "EXIT", "CALL", "RET"):
                self._execute(instruction, mask, is_live)
                position += 1
            elif self._branch(position, active, mask):
                active = self._waiting.pop(position := min(self._waiting))
            else:
                return self._trace
        raise ValueError(f"One warp executes more than {MOST_INSTRUCTIONS:,} instructions.")

    def _under(self, predicate: str, mask: Lanes | None) -> Lanes | None:
        """Return the lanes of `mask` in which `predicate` holds, or None if that is unknown."""
        try:
            return mask & self._registers[predicate] if predicate and mask is not None else mask
        except Unknown:
            return None

    def _execute(self, instruction: Instruction, mask: Lanes | None, is_live: bool) -> None:
        if mask is None:
            self._registers.forget(instruction)
        elif is_live:
            self._registers.execute(instruction, mask)

    def _branch(self, position: int, active: Lanes, mask: Lanes | None) -> bool:
        """Note where the lanes go on, and say whether any do."""
        instruction = self._code[position]
        op, operands = instruction.op, instruction.operands
        if op == "BRA" and len(operands) > 1 and is_predicate(operands[0]):
            mask = self._under(operands[0], mask)
        if "DIV" in instruction.modifiers or (op == "CALL" and not instruction.guard):
            mask = NO_LANES  # The warp is converged, and an unconditional call is a slow path.
        elif mask is None:
            mask = active if op in ("BRA", "EXIT") and self._skips_rare_path(position) else NO_LANES
        if op in ("BRA", "CALL") and mask.any():
            self._waiting[instruction.target] = self._waiting.get(instruction.target, NO_LANES) | mask
            self._trace.cycles += BRANCH_CYCLES
        if (others := active & ~mask).any():
            self._waiting[position + 1] = self._waiting.get(position + 1, NO_LANES) | others
        return bool(self._waiting)

    def _skips_rare_path(self, position: int) -> bool:
        branch = self._code[position]
        skipped = list(
            enumerate(self._code[position : branch.target if branch.op == "BRA" else None], position)
        )
        if branch.op == "BRA" and len(skipped) < SLOW_PATH_REACH and any(x.op == "CALL" for _, x in skipped):
            return True
        return self._skips_loops and any(x.op == "BRA" and position < x.target < at for at, x in skipped)

    def _issue(self, position: int, mask: Lanes, is_live: bool) -> None:
        """Advance the clock past one instruction."""
        instruction, now, boards = self._code[position], self._trace.cycles, self._scoreboards
        op, busy = instruction.op, 0
        if instruction.wait_mask:
            now = max(now, *(time for i, time in enumerate(boards) if instruction.wait_mask >> i & 1))
        if op in MATRIX_OPS:
            now = max(now, self._tensor_core_free)
            self._tensor_core_free = now + self._mma_cycles
        elif op in ACCESSES and is_live:
            busy = self._access(position, mask)
        elif op == "LDGDEPBAR":  # This is cp.async.commit_group,
            self._copy_groups.append(now + self._memory_cycles)
        elif op == "DEPBAR" and instruction.operands[0] == "SB0":  # and this is cp.async.wait_group.
            pending = int(instruction.operands[1], 16)
            if len(self._copy_groups) > pending:
                now = max(now, self._copy_groups[-pending - 1])
        elif op == "BAR":
            now += BARRIER_CYCLES
        if (board := instruction.write_scoreboard) < SCOREBOARDS and op != "LDGDEPBAR":
            boards[board] = max(boards[board], now + (self._latency(op, busy) if is_live else MASKED_CYCLES))
        if (board := instruction.read_scoreboard) < SCOREBOARDS:
            boards[board] = max(boards[board], now + OPERAND_CYCLES)
        self._trace.cycles = now + max(instruction.stall, 1)

    def _latency(self, op: str, busy: int) -> int:
        if op in ("LDG", "LD"):
            return self._memory_cycles
        return SHARED_CYCLES + 2 * busy if op in ("LDS", "LDSM", "SHFL") else OTHER_CYCLES

    def _access(self, position: int, mask: Lanes) -> int:
        """Count a memory instruction, and return the cycles for which it occupies the L1 cache."""
        instruction, count = self._code[position], self._trace.executions[position]
        sizes = (ACCESS_BYTES[x] for x in instruction.modifiers if x in ACCESS_BYTES)
        size = 16 if instruction.op == "LDSM" else next(sizes, 4)
        if count < 6 or count % 16 == 0 or position not in self._sampled:  # Most iterations are alike.
            self._sampled[position] = self._traffic(instruction, mask, size)
        traffic = self._sampled[position]
        self._trace.traffic.update(traffic._asdict(), l1_cycles=max(traffic.wavefronts, traffic.lines))
        if instruction.op in GLOBAL_ACCESSES:
            self._trace.global_accesses[f"{instruction.op}.{size}"] += 1
        return max(traffic.wavefronts, traffic.lines)

    def _traffic(self, instruction: Instruction, mask: Lanes, size: int) -> Traffic:
        is_shared, is_global = instruction.op in SHARED_ACCESSES, instruction.op in GLOBAL_ACCESSES
        try:
            addresses = [self._registers.address(x) for x in instruction.operands if "[" in x]
        except Unknown:  # It is taken to be coalesced and free of conflicts.
            passes = max(size // 4, 1) * is_shared
            return Traffic(passes, passes, size * is_global, -(-size // 4) * is_global)
        matrices = instruction.matrices if instruction.op == "LDSM" else 0
        passes = wavefronts(addresses[0], mask, size, matrices) if is_shared else (0, 0)
        touched = (
            len(set((addresses[-1][mask] // n).tolist())) * is_global for n in (SECTOR_BYTES, LINE_BYTES)
        )
        return Traffic(*passes, *touched)


def wavefronts(addresses: Lanes, mask: Lanes, size: int, matrices: int = 0) -> tuple[int, int]:
    """Return the passes through shared memory for `size` bytes in each lane, and those without conflicts.

    Wide accesses go by half or quarter warps. Two of those merge if pairs of neighbours share an address.
    """
    unit = max(size, 4)
    lanes = units_in_row = BANK_ROW_BYTES // unit
    if not matrices and size > 4 and any(np.array_equal(addresses, addresses[LANE_IDS ^ n]) for n in (1, 2)):
        lanes *= 2
    parts = (slice(first, first + lanes) for first in range(0, 8 * matrices or 32, lanes))
    touched = [set((addresses[part][mask[part]] // unit).tolist()) for part in parts]
    passes = [max(Counter(x % units_in_row for x in units).values()) for units in touched if units]
    return sum(passes), len(passes)
