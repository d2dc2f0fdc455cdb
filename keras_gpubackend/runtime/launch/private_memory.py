"""Counting a kernel's private arrays in its source, which is all we have of a user's or an exported one."""

import functools
import math
import re

from keras_gpubackend.target.kernel import Kernel

_BYTES = {"bool": 1, "char": 1, "half": 2, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}
_ARRAYS = re.compile(rf"({'|'.join(_BYTES)})(\d*) +(\w+ *\[[^;=]*)")
_EXTENTS = re.compile(r"(?:\[[^][]*\])+")
_FACTORS = re.compile(r"<< *\d+|[-+/] *\w+|\w+")  # A term that is added counts for nothing.
_OUTLINED_PART = re.compile(r"__attribute__\(\(noinline.* void \w+_part_[0-9a-f]{20}\(")
_MACROS = re.compile(r"#define +(\w+) +\(?(\d+)\)?\s")


@functools.lru_cache(2048)
def private_bytes(kernel: Kernel) -> int:
    """Return the bytes that one work-item needs. The parts that it calls in turn use the same stack."""
    parts = list(filter(_OUTLINED_PART.match, kernel.helpers))
    rest = [x for x in kernel.helpers if x not in parts]
    return _declared("\n".join((*rest, kernel.source))) + max(map(_declared, parts), default=0)


def _declared(text: str) -> int:
    """An array's size is a number, a product or a shift."""
    macros, total = dict(_MACROS.findall(text)), 0
    for array in _ARRAYS.finditer(text):
        qualifiers = text[text.rfind("\n", 0, array.start()) + 1 : array.start()].rpartition(";")[2]
        if not re.search("local|constant|__shared__", qualifiers):
            for extents in _EXTENTS.findall(array[3]):
                words = [macros.get(word, word) for word in _FACTORS.findall(extents)]
                factors = [2 ** int(x[2:]) if "<<" in x[:2] else int(x) if x.isdigit() else 1 for x in words]
                total += _BYTES[array[1]] * int(array[2] or 1) * math.prod(factors)
    return total
