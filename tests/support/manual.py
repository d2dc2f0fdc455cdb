"""Reads the examples in a page of the manual, and runs them: `python -m tests.support.manual PAGE`."""

import contextlib
import io
import math
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

BLOCK = re.compile(r"^( *)\.\. code-block:: (\w+)\n((?:\n|\1 +.*\n)+)", re.MULTILINE)
TIMING = re.compile(r"\d+s - \d+\w+/step")
FLOAT = re.compile(r"(-?\d+\.\d+)")
MODULES = {"pillow": "PIL"}  # The packages whose import name differs.


@dataclass
class Example:
    language: str
    source: str
    output: str | None = None

    @property
    def requirements(self):
        """The parts of a first line such as `# Requires: grain, pillow`."""
        comment = re.match(r"# Requires: (.*)", self.source)
        return comment[1].split(", ") if comment else []

    @property
    def downloads(self):
        return any("download" in part for part in self.requirements)


def examples(page):
    found = []
    for _, language, body in BLOCK.findall(page.read_text()):
        text = textwrap.dedent(body).strip("\n") + "\n"
        if language == "text":
            found[-1].output = text
        else:
            found.append(Example(language, text))
    return found


def required_modules(page):
    packages = {name for example in examples(page) if not example.downloads for name in example.requirements}
    return sorted(MODULES.get(name, name) for name in packages)


def matches(printed, shown):
    """Compare two outputs. Timings are ignored, and floats may differ as they do between CPUs."""
    ours, theirs = (FLOAT.split(TIMING.sub("", text)) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.02) for a, b in zip(ours[1::2], theirs[1::2])
    )


def run_python(example, names):
    code = compile(example.source, "<example>", "exec")
    if not example.downloads:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        assert example.output is None or matches(printed.getvalue(), example.output), (
            f"This example:\n{example.source}\nprinted:\n{printed.getvalue()}\nand not:\n{example.output}"
        )


def run_commands(example):
    from keras_gpubackend import cli

    for line in re.findall(r"^\$ (.*)", example.source, re.MULTILINE):
        assert cli.main(shlex.split(line.removeprefix("python -m keras_gpubackend "))) == 0, line


def run(page):
    """Run a page from top to bottom, and return the names that its examples define."""
    names = {}
    for example in examples(page):
        if example.language == "console":
            run_commands(example)
        else:
            run_python(example, names)
    return names


class WithoutOtherFrameworks(PathFinder):
    """Finds modules as Python does, but not those that a new user would lack."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        is_hidden = name in ("tensorflow", "jax", "torch", "sklearn", "pandas")
        return None if is_hidden else super().find_spec(name, path, target)


if __name__ == "__main__":
    sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutOtherFrameworks
    import keras_gpubackend  # noqa: F401 - It must come before Keras.

    run(Path(sys.argv[1]))
