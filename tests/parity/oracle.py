"""What the JAX backend gives for the cases. A process has one Keras backend, so this needs another."""

import functools
import hashlib
import importlib.metadata
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

from tests.support import jax_process

HERE = Path(__file__).parent
# Each program runs once, on a few numbers.
ENVIRONMENT = jax_process.ENVIRONMENT | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
# By default XLA leaves out roundings to 16 bits within a fusion.
ENVIRONMENT["XLA_FLAGS"] += " --xla_allow_excess_precision=false"


def answers(cases, folder):
    """Return by id each case's (values, gradients), or JAX's traceback. They are kept in `folder`."""
    paths = {case.id: folder / _fingerprint(case) for case in cases}
    if missing := {name: path for name, path in paths.items() if not path.exists()}:
        subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps(missing),
            env=os.environ | ENVIRONMENT,
            cwd=HERE.parents[__name__.count(".") - 1],
            check=True,
        )
    return {name: pickle.loads(path.read_bytes()) for name, path in paths.items()}


def _fingerprint(case):
    sources = [(HERE / f"{name}.py").read_text() for name in (f"cases_{case.table}", "table", "oracle")]
    return hashlib.sha256(repr([case.id, *sources, _versions()]).encode()).hexdigest()


@functools.cache
def _versions():
    return [importlib.metadata.version(name) for name in ("jax", "keras", "numpy")]


def _evaluate(case):
    import jax

    function = jax.jit(case.values_and_gradients) if case.compiles else case.values_and_gradients
    try:
        return jax.tree.map(np.asarray, function(*map(jax.numpy.asarray, case.arrays())))
    except Exception:
        return traceback.format_exc()


def _write(cases, paths):
    for name, path in paths.items():
        if name in cases and not path.exists():  # Another worker may have got there first.
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(_evaluate(cases[name])))
            draft.replace(path)


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it, if it is installed.
    from .table import all_cases, wide_cases

    paths = pickle.load(sys.stdin.buffer)
    _write(all_cases(), paths)
    jax_process.enable_x64()
    _write(wide_cases(), paths)
