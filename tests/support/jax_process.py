"""Calls a test's function on the JAX backend. A process has one Keras backend, so this starts another."""

import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

# Compiling takes longer than the few runs.
XLA_FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if any(found.version.startswith("0.10.") for found in importlib.metadata.distributions(name="jaxlib")):
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")  # It halves the time, but aborts jaxlib 0.12.
ENVIRONMENT = {
    "KERAS_BACKEND": "jax",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": " ".join([*XLA_FLAGS, os.environ.get("XLA_FLAGS", "")]),
}


def enable_x64():
    """Put a JAX process into JAX's x64 mode, and have Keras keep 64-bit types."""
    import jax
    import keras

    keras.config.set_x64_mode("explicit_x64")
    jax.config.update("jax_enable_x64", True)


def on_jax(function, *arguments):
    """`function` must be at the top level of a module."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        call = pickle.dumps((function, arguments))
        command = [sys.executable, "-m", __name__, result]
        subprocess.run(command, input=call, env=os.environ | ENVIRONMENT, cwd=ROOT, check=True)
        return pickle.loads(result.read_bytes())


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it, if it is installed.
    function, arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
