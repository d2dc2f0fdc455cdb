"""Files from `export`, and running them. Nothing here needs Keras, the compiler or ml_dtypes."""

import os
from pathlib import Path

from keras_gpubackend.exported import container
from keras_gpubackend.exported.function import Function
from keras_gpubackend.exported.language_model import LanguageModel

__all__ = ["load"]


def load(path: str | os.PathLike[str]) -> Function:
    """Return the function in a file from `export`, on the device in use. Load only a file that you trust."""
    path = Path(path).expanduser()
    header, blobs = container.read(path)
    return (LanguageModel if "generator" in header else Function)(path, header, blobs)
