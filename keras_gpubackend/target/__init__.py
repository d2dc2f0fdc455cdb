"""Plain data that the compiler and the runtime share: what is compiled for, and what comes out."""

from keras_gpubackend.target.dialect import Dialect
from keras_gpubackend.target.policy import Policy
from keras_gpubackend.target.skeleton import Case, Geometry, Product, ProductSkeleton, Schedule, Skeleton
from keras_gpubackend.target.target import WIDE, Options, Target

__all__ = [
    "WIDE",
    "Case",
    "Dialect",
    "Geometry",
    "Options",
    "Policy",
    "Product",
    "ProductSkeleton",
    "Schedule",
    "Skeleton",
    "Target",
]
