"""The estimate from NVIDIA's machine code, on listings that are written by hand."""

import json

import numpy as np
import pytest

from tools.nvidia_check import report, trace
from tools.nvidia_check.__main__ import main
from tools.nvidia_check.estimate import CARDS
from tools.nvidia_check.registers import ALL_LANES

H100 = CARDS["h100"]
# It takes six instructions for every two HMMA, and loops as often as its first scalar argument says.
GEMM = """MOV R0, RZ
HMMA.16816.F32 R4, R12, R16, R4
HMMA.16816.F32 R8, R12, R18, R8
IADD3 R0, R0, 0x1, RZ
ISETP.GE.AND P0, PT, R0, c[0x0][0x218], PT
NOP
@!P0 BRA 0x10
EXIT"""


def dump(folder, iterations=100, spilled=0, moved=0):
    """Write what `plan --dump` would for two such launches, and the listing that NVRTC would leave."""
    control = (1 | 7 << 5 | 7 << 8) << 41  # It stalls for one cycle, and signals no scoreboard.
    lines = (f"/*{16 * i:04x}*/ {x} ; /* 0x0 */ /* {control:#x} */" for i, x in enumerate(GEMM.splitlines()))
    name, log = f"matmul_mma_{'0' * 20}", f"Used 32 registers, {spilled} bytes spill stores"
    (folder / f"{name}.cu").touch()
    (folder / f"{name}.sm_90.sass").write_text("\n".join([log, *lines]))
    gemm = {"m": 1, "n": 1, "k": 1, "splits": 1, "block_m": 1, "block_n": 1, "right_bytes": 1}
    launch = {"kernel": name, "times": 1, "items": 132 * 1024, "group": 1024, "local_bytes": 0, "gemm": gemm}
    launch |= {"flops": 1e10, "bytes": moved, "arguments": [["int32", iterations]]}
    (folder / "launches.json").write_text(json.dumps([launch | {"origin": x} for x in ("one", "other")]))
    return folder


@pytest.mark.parametrize(
    "moved, bound, seconds",
    [(0, "tensor", 8 * 200 * 6 / 1.755e9), (3e9, "dram", 1e-3)],  # Each tensor core serves eight warps.
)
def test_the_floor_is_the_time_of_the_busiest_unit(tmp_path, moved, bound, seconds):
    [row] = report.judge(dump(tmp_path, moved=moved), H100)
    assert (row.runs, row.estimate.bound, row.estimate.loop_instructions_per_mma) == (2, bound, 3)
    assert row.estimate.floor == pytest.approx(seconds + 1e-6) and row.estimate.seconds > row.estimate.floor


def test_a_slow_step_and_a_long_main_loop_are_faults(tmp_path):
    rows = report.judge(dump(tmp_path, moved=3e9), H100)
    assert not report.faults(rows, report.Bounds(ms=2.1, gemm=3, attention=1))
    step, loop = report.faults(rows, report.Bounds(ms=2, gemm=2.9))
    assert "bound of 2 ms" in step and "3.00 instructions per MMA" in loop


@pytest.mark.parametrize("spilled", [0, 8])
def test_a_spill_sets_the_exit_status(tmp_path, capsys, spilled):
    assert main([str(dump(tmp_path, spilled=spilled))]) == bool(spilled)
    assert ("spills registers" in capsys.readouterr().out) == bool(spilled)


def test_a_folder_without_kernels_is_refused_with_the_remedy(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "plan --profile h100 --dump" in capsys.readouterr().err


@pytest.mark.parametrize(
    "stride, size, matrices, passes",
    [(4, 4, 0, (1, 1)), (0, 4, 0, (1, 1)), (128, 4, 0, (32, 1)), (16, 16, 0, (4, 4)), (64, 16, 4, (16, 4))],
)
def test_bank_conflicts_are_counted(stride, size, matrices, passes):
    assert trace.wavefronts(np.arange(32) * stride, ALL_LANES, size, matrices) == passes
