"""A pytest plugin that holds every program to what the oldest embedded drivers build."""

import re

import pytest

from keras_gpubackend.runtime.driver import BuildFailed
from keras_gpubackend.runtime.opencl.driver import OpenCL
from keras_gpubackend.runtime.selection import current_device

OPTIONAL = re.compile(
    r"(?<![a-zA-Z])(u?long|double|half)\d*(?![a-zA-Z])|OPENCL EXTENSION"
    r"|(?<![\w.])(\d+\.\d*(e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])"  # A float without its f is a double,
    r"|\b(\d+|0x[\da-f]+)u?[lL]\b|(?<![\w.])\d{11,}"  # and these are longs.
)
# Comments, what only a device with an extension sees, and the conversions of halves that need no extension.
ALLOWED = re.compile(
    r"#if(def cl_khr_fp16| defined\(cl_arm_integer_dot_product_int8\))\n.*?#e(lse|ndif)"
    r"|(vload_half\(|vstore_half_rte\(x, )0, \(half \*\)|//[^\n]*",
    re.S,
)


@pytest.fixture(autouse=True)
def only_opencl_1_1(monkeypatch):
    def built_as_1_1(driver, source):
        # The compiler writes these types only if the profile has them.
        is_wide = "typedef long i64;" in source and "int64" not in current_device().profile.missing_types
        if not is_wide and (found := OPTIONAL.search(ALLOWED.sub("", source))):
            raise BuildFailed(f"{found[0]!r} needs a type that a device may lack")
        return driver._built(source, options=b" -cl-std=CL1.1")

    monkeypatch.setattr(OpenCL, "_from_source", built_as_1_1)
