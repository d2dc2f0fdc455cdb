"""Generates kernels with run-time assertions of everything that the code generator assumes.

A skeleton *promises* the range and alignment of each index variable, and the generator trusts that to drop
divisions and bounds checks. A promise may be made before the guard that makes it true, so we assert it where
the variable is used for a value or an address. We also assert the bounds of each buffer and array, and the
alignment of each aligned vector. A work-item prints the first assertion that fails.

The generator also assumes that a snapshot never changes, so snapshots are declared `const`.
"""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

from keras_gpubackend.codegen import body, kernels, source
from keras_gpubackend.codegen.index import LANE
from keras_gpubackend.ir.dim import divides

# NVRTC has `printf` built in, but the stand-in's compiler needs a declaration.
PRINTF = """#if defined(__cplusplus) && !defined(__CUDACC_RTC__)
extern "C" int printf(const void *, ...);
#endif"""
ASSERT = "void assert_that(int *broken, int holds, int n) { *broken = *broken || holds ? *broken : n; }"
REPORT = 'if (broken) printf("broken promise %d\\n", broken);'
CLAIMS = {}  # What each assertion says, by its number.
_WRITERS = {source.__file__, contextlib.__file__, __file__}


def _assertion(condition, claim):
    number = zlib.crc32(claim.encode()) >> 2 | 1
    CLAIMS[number] = claim
    return f"assert_that(&broken, {condition}, {number})"


def _caller():
    """Return the line of the skeleton that is being written."""
    frame = sys._getframe()
    while frame.f_code.co_filename in _WRITERS:
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class AssertingBody(body.Body):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._promisers = {}  # By variable name: the source line that promised its range.
        self._arrays = {}  # By pointer: the start of the buffer or array that it points into, and its size.
        self.helpers.update(dict.fromkeys([PRINTF, self.dialect.function + ASSERT]))
        self.line("int broken = 0;")

    def _assert(self, assertions):
        for assertion in assertions:
            if not self.recall(assertion):
                self.scopes[-1][assertion] = True
                self.line(f"{assertion};")

    def _promises(self, index):
        for atom in index.terms:
            if atom.of:
                yield from self._promises(atom.of)
            elif atom.name != LANE:
                name, place = atom.name, self._promisers.get(atom.name, "Index.variable")
                yield _assertion(f"{name} >= 0 && {name} <= {self.text(atom.high)}", f"the range at {place}")
                if atom.step > 1:
                    yield _assertion(f"{name} % {atom.step} == 0", f"the multiple of {atom.step} at {place}")

    def _access_is_sound(self, memory, offset):
        if offset.width > 1 and offset.lane_stride != 1:
            return  # A gather or scatter is checked later, lane by lane.
        yield from self._promises(offset)
        start, size = self._arrays.get(memory.pointer, (None, 0))
        if not start or (memory.pointer == start and offset.is_at_least(0) and offset.is_below(size)):
            return  # The rest follows from the promises.
        first = f"((int)({memory.pointer} - {start}) + {self.text(offset.first_lane)})"
        last = f"{self.text(size)} - {offset.width}"
        yield _assertion(f"{first} >= 0 && {first} <= {last}", f"the bounds at {_caller()}")
        if offset.width > 1 and self._aligned(memory, offset):
            yield _assertion(f"{first} % {offset.width} == 0", f"the alignment at {_caller()}")

    def _promised(self, index):
        [atom] = index.terms
        self._promisers[atom.name] = _caller()
        return index

    def _sized(self, memory, size):
        self._arrays[memory.pointer] = memory.pointer, size
        return memory

    def snapshot(self, x, *prefix):
        variable = super().snapshot(x, *prefix)
        if not self.may_change(variable.text):
            self.lines[-1] = re.sub(r"^ *", r"\g<0>const ", self.lines[-1])
        return variable

    def named(self, *arguments):
        return self._promised(super().named(*arguments))

    @contextlib.contextmanager
    def loop(self, *arguments):
        with super().loop(*arguments) as i:
            yield self._promised(i)

    def vector_loop(self, start, stop, extent, width):
        """Vectors must not run on into the next block, and the tail must not reach back before this one."""
        first, last = self.text(start), self.text(stop)
        self._assert([_assertion(f"{first} <= {last}", f"the order of the ends at {_caller()}")])
        if start.is_multiple_of(width) and divides(width, extent):
            self._assert([_assertion(f"{last} % {width} == 0", f"the end of the vectors at {_caller()}")])
        return super().vector_loop(start, stop, extent, width)

    def overlapping_vector_loop(self, start, *arguments):
        for unshifted, position in super().overlapping_vector_loop(start, *arguments):
            if position != unshifted:
                back = f"{self.text(position.first_lane)} >= {self.text(start)}"
                self._assert([_assertion(back, f"the overlap within a block at {_caller()}")])
            yield unshifted, position

    def memory(self, value):
        return self._sized(super().memory(value), value.size)

    def array(self, element, size, *arguments):
        return self._sized(super().array(element, size, *arguments), size)

    def local_array(self, element, size):
        return self._sized(super().local_array(element, size), size)

    def pointer_at(self, memory, offset):
        moved = super().pointer_at(memory, offset)
        self._arrays[moved.pointer] = self._arrays[memory.pointer]
        return moved

    def value(self, root, position):
        self._assert(self._promises(position))
        return super().value(root, position)

    def read(self, memory, offset):
        """The assertions go into the expression, since the caller may put that under a guard."""
        assertions = [x for x in self._access_is_sound(memory, offset) if not self.recall(x)]
        return f"({', '.join([*assertions, super().read(memory, offset)])})"

    def write(self, memory, offset, text):
        self._assert(self._access_is_sound(memory, offset))
        super().write(memory, offset, text)


@contextlib.contextmanager
def asserting():
    """Generate kernels with assertions inside this block. Yields a list, filled on exit with broken promises.

    The caller must wait for the device before it leaves the block.
    """
    generate, broken = kernels.generate, []

    def reporting(*arguments):
        part = generate(*arguments)
        return part._replace(text=f"{part.text}\n  {REPORT}")

    with (
        mock.patch.multiple(kernels, Body=AssertingBody, generate=reporting),
        tempfile.TemporaryFile() as log,
    ):
        stdout = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            yield broken
        finally:
            ctypes.CDLL(None).fflush(None)  # NVIDIA's driver prints through the C library's buffer.
            os.dup2(stdout, 1)
            os.close(stdout)
            log.seek(0)
            numbers = dict.fromkeys(re.findall(rb"broken promise (\d+)", log.read()))
            broken += [CLAIMS[int(number)] for number in numbers]
