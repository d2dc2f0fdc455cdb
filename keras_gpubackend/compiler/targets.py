"""Finding a profile's target in `opencl_kernels` or `cuda_kernels`. The other package is never imported."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

# Those packages are installed next to ours. We import them as submodules of this module, because a user's own
# cuda_kernels.py would shadow a top-level name.
__path__ = [str(Path(__file__).parents[2])]

# The optional features of all skeletons, each with the dialect fields that disable it. If a kernel with no
# fallback fails its self-test, they are disabled one by one, the least valuable first, until it passes.
FEATURES: dict[str, dict[str, Any]] = {
    "native functions": {"instructions": {}, "byte_dot": ""},  # Conversions, dot products and CUDA's exp.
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
