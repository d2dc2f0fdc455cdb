"""The targets for OpenCL devices. Each folder is one kind of device, and has a function `target(profile)`.

A folder with a function `serves(profile)` takes the devices that it claims. Any other device goes to the
folder of its family: `cpu`, `mobile` or `desktop`.
"""

import dataclasses
import functools
import importlib
import pkgutil
from types import ModuleType

from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from . import logarithms


def target(profile: DeviceProfile) -> Target:
    if "vectors" in profile.disabled and profile.family != "desktop":  # A CPU's kernels all need vectors.
        profile = dataclasses.replace(profile, family="mobile", vector_width=1)
    claims = (x for x in folders().values() if hasattr(x, "serves") and x.serves(profile))
    chosen = next(claims, folders()[profile.family]).target(profile)
    if "built-in logarithms" in profile.disabled:
        return dataclasses.replace(chosen, dialect=dataclasses.replace(chosen.dialect, ops=logarithms.OPS))
    return chosen


@functools.cache
def folders() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return {name: importlib.import_module(f".{name}", __name__) for name in names}
