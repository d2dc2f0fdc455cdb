"""The skeletons that both dialects share. Each writes a kernel's loops, and asks its body for values."""

from keras_gpubackend.codegen.target import Skeleton
from keras_gpubackend.skeletons import (
    depthwise,
    maps,
    matvec,
    merge,
    product,
    reductions,
    segments,
    serial,
    top_k,
    user_kernel,
    winograd,
)

SHARED = {
    "map": Skeleton(maps.emit),
    "reduce": Skeleton(reductions.emit),
    "partial_reduce": Skeleton(reductions.emit),
    "cumulate": Skeleton(serial.cumulate),
    "scatter": Skeleton(serial.scatter),
    "merge": Skeleton(merge.emit),
    "segment_reduce": Skeleton(segments.emit),
    "top_k": top_k.SKELETON,
    "contract": Skeleton(product.emit),
    "matvec": Skeleton(matvec.emit),
    "user_kernel": Skeleton(user_kernel.emit),
    "winograd": Skeleton(winograd.emit),
    **depthwise.SKELETONS,
}
