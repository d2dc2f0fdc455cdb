"""`model.export()`, which this backend cannot do."""

from typing import Any


class SavedModelExportArchive:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "The gpubackend backend cannot write a TensorFlow SavedModel. Call model.save('model.keras'), "
            "load that file with KERAS_BACKEND=tensorflow, jax or torch, and export it there."
        )
