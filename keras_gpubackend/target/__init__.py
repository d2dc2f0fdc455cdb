"""Plain data that the compiler and the runtime share: what is compiled for, and what comes out."""

from keras_gpubackend.target.dialect import Dialect
from keras_gpubackend.target.policy import Policy
from keras_gpubackend.target.skeleton import (
    Case,
    GemmProblem,
    GemmSchedule,
    GemmSkeleton,
    LaunchConfig,
    Skeleton,
)
from keras_gpubackend.target.target import WIDEST_LOAD, Options, Target

__all__ = [
    "WIDEST_LOAD",
    "Case",
    "Dialect",
    "GemmProblem",
    "GemmSchedule",
    "GemmSkeleton",
    "LaunchConfig",
    "Options",
    "Policy",
    "Skeleton",
    "Target",
]
