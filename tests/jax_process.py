"""Calls a test's function on the JAX backend. A process has one Keras backend, so this starts another."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "KERAS_BACKEND": "jax",
    "JAX_PLATFORMS": "cpu",
    # Compiling takes longer than the few runs.
    "XLA_FLAGS": f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}",
}


def on_jax(function, *arguments):
    """`function` must be at the top level of a module in this folder."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        call = pickle.dumps((function, arguments))
        subprocess.run(
            [sys.executable, __file__, result], input=call, env=os.environ | ENVIRONMENT, check=True
        )
        return pickle.loads(result.read_bytes())


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it, if it is installed.
    function, arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
