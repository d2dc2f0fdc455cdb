"""The target for a profile, from `opencl_kernels` or `cuda_kernels`; the other is never loaded."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

# Those packages lie beside ours. They are imported as parts of this module, because under their own names a
# user's cuda_kernels.py would take their place.
__path__ = [str(Path(__file__).parents[2])]

# What kernels of any skeleton can do without. If a case that has no simpler form fails its self-test, these
# are turned off in turn, the least loss first, until it passes. Each has what it changes in a dialect.
FEATURES: dict[str, dict[str, Any]] = {
    "native functions": {"instructions": {}},  # Conversions of halves, and on CUDA exp and its like.
    "built-in logarithms": {},  # See `opencl_kernels.target`.
    "shuffles": {"subgroup": 1},
    "vector loads": {"load": "", "store": "", "aligned": ""},
    "vectors": {},  # See `opencl_kernels.target`, and `Target.width`.
    "workgroup reductions": {},  # See `Target.workgroup`.
}


def target_for(profile: DeviceProfile) -> Target:
    target = importlib.import_module(f"{__name__}.{profile.api}_kernels").target(profile)
    changes = {field: x for name in profile.disabled for field, x in FEATURES.get(name, {}).items()}
    return dataclasses.replace(target, dialect=dataclasses.replace(target.dialect, **changes))
