"""Skeletons are kernel templates. Each writes a kernel's loops, and asks a `Body` for the fused values."""

import functools

from keras_gpubackend.skeletons import (
    cases,
    depthwise,
    merge_sort,
    pointwise,
    reductions,
    repair,
    segments,
    serial,
    top_k,
    user_kernel,
    winograd,
)
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.target import Case, Skeleton

_general = functools.partial(Skeleton, is_general=True)
REDUCTION = _general(reductions.emit, cases=dict.fromkeys(("reduce", "generic"), Case(cases.reductions)))

# OpenCL and CUDA share these. Each target adds its matmul, "contract", with self-tests that suit its tiles.
SHARED = {
    "elementwise": _general(
        pointwise.emit, cases={"elementwise": Case(cases.loads_and_stores, by_dtype=True)}
    ),
    "reduce": REDUCTION,
    "partial_reduce": REDUCTION,
    "cumulate": _general(serial.cumulate, cases={"cumulate": Case(cases.cumulative)}),
    "scatter": _general(serial.scatter, cases={"scatter": Case(cases.scatter)}),
    "merge": _general(merge_sort.emit, cases={"merge": Case(cases.sort)}),
    "segment_reduce": _general(
        segments.emit, cases={"segments": Case(cases.sorted_scatter, "sorted scatter")}
    ),
    "top_k": Skeleton(
        merge_sort.emit,
        functools.partial(top_k.lower, top_k.by_blocks),
        {"top_k": Case(cases.top_k, "top_k")},
    ),
    "matvec": Skeleton(matvec.emit, matvec.lower, {"matvec": Case(cases.matvec, "matvec", by_dtype=True)}),
    "user_kernel": _general(user_kernel.emit, cases={"user": Case(cases.user_kernel)}),
    "repair": repair.SKELETON,
    "winograd": Skeleton(winograd.emit, cases={"winograd": Case(cases.winograd)}),
    **cases.tested_by(cases.depthwise_cases((3, 5)), depthwise.SKELETONS),
}
