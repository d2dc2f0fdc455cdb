"""Refuses `model.export()`, because only other frameworks can write its formats."""

from typing import Any, NoReturn


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    """Not available on this backend. See `keras_gpubackend.export`."""
    raise NotImplementedError(
        "model.export() is not available on the gpubackend backend. For one file that runs on a GPU without "
        "Keras, call keras_gpubackend.export(model, path). For a SavedModel, ONNX or LiteRT, call "
        "model.save('model.keras'), load that file with KERAS_BACKEND=tensorflow or torch, "
        "and export it there."
    )


class SavedModelExportArchive:
    __init__ = refuse
