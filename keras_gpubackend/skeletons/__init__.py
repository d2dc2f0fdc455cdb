"""The skeletons that both dialects share. Each writes a kernel's loops, and asks its body for values."""

from keras_gpubackend.codegen.target import Case, Skeleton
from keras_gpubackend.skeletons import (
    cases,
    depthwise,
    maps,
    matvec,
    merge,
    reductions,
    segments,
    serial,
    top_k,
    user_kernel,
    winograd,
)

REDUCTION = Skeleton(reductions.emit, cases=dict.fromkeys(("reduce", "generic"), Case(cases.reductions)))

# Each family adds its own row for "contract", with cases that suit its tiles.
SHARED = {
    "map": Skeleton(maps.emit, cases={"map": Case(cases.moves, by_dtype=True)}),
    "reduce": REDUCTION,
    "partial_reduce": REDUCTION,
    "cumulate": Skeleton(serial.cumulate, cases={"cumulate": Case(cases.running_totals)}),
    "scatter": Skeleton(serial.scatter, cases={"scatter": Case(cases.scatter)}),
    "merge": Skeleton(merge.emit, cases={"merge": Case(cases.sort)}),
    "segment_reduce": Skeleton(
        segments.emit, cases={"segments": Case(cases.sorted_scatter, "sorted scatter")}
    ),
    "top_k": top_k.SKELETON._replace(cases={"heap": Case(cases.top_k, "top_k")}),
    "matvec": Skeleton(matvec.emit, cases={"matvec": Case(cases.matvec, "matvec", by_dtype=True)}),
    "user_kernel": Skeleton(user_kernel.emit, cases={"user": Case(cases.user_kernel)}),
    "winograd": Skeleton(winograd.emit, cases={"winograd": Case(cases.winograd)}),
    **cases.tested_by(cases.depthwise_cases((3, 5)), depthwise.SKELETONS),
}
